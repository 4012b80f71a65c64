"""What must hold behind ColossalAI's and Apex's optimizer wrappers alike.

The model has an fp16 and an fp32 weight, both 0, with gradients 3 and 4. SGD's rate is 1.
"""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import amp
from amp.compat import colossal
from amp.compat.apex import optimizers as apex
from amp.compat.apex.fp16_optimizer import FP16_Optimizer
from amp.compat.apex.larc import LARC
from amp.compat.colossal.layout import LayoutPeers
from tests.rig import assert_identical, backward, start

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*finite")

SGD = partial(torch.optim.SGD, lr=1)


class Pair(nn.Module):
    def __init__(self, device="cpu", dtype=torch.float16):
        super().__init__()
        self.a = nn.Parameter(torch.zeros(2, dtype=dtype, device=device))
        self.b = nn.Parameter(torch.zeros(2, device=device))

    def forward(self, factor=1.0):
        return (self.a.float()[0] * 3 + self.b.float()[0] * 4) * factor

    def moved_by(self, *steps):
        return [-self.a[0].item(), -self.b[0].item()] == pytest.approx(steps, rel=1e-3)


class OwnScale(colossal.BF16MixedPrecisionMixin):
    """Only `get_grad_div_scale` tells its scale, once for each step."""

    scale, is_scaled = 64.0, False

    def pre_backward(self, loss):
        self.is_scaled = True
        return loss * self.scale

    def get_grad_div_scale(self):
        assert self.is_scaled
        self.is_scaled = False
        return self.scale


class Doubling(colossal.FP16MixedPrecisionMixin):
    def check_local_overflow(self):
        return False

    def pre_backward(self, loss):
        return super().pre_backward(loss) * 2

    def get_grad_div_scale(self):
        return super().get_grad_div_scale() * 2


def naive(model, inner, **config):
    return amp.convert_to_naive_amp(model, inner, {"initial_scale": 128, **config})[1]


def mixed(model, inner, mixin=None):
    optimizer = colossal.MixedPrecisionOptimizer(inner, initial_scale=128)
    optimizer.mixed_precision = mixin() if mixin else optimizer.mixed_precision
    return optimizer


def apex_fp16(model, inner):
    schedule = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 128}}
    return FP16_Optimizer(inner, verbose=False, **schedule)


def apex_handle(model, inner):
    optimizer = amp.init().wrap_optimizer(inner)
    optimizer._loss_scaler[0]._loss_scale = 128
    return optimizer


def larc(model, inner, inside=False):
    """With zero weights, LARC leaves the first step as it is."""
    settings = {"loss_scale": amp.DynamicScale(128), "cast_model_type": False}
    if inside:
        return start(model, LARC(inner), "O2", **settings)[1]
    return LARC(start(model, inner, "O2", **settings)[1])


COLOSSAL = {
    "naive": naive,
    "mixed": mixed,
    "own mixin": partial(mixed, mixin=OwnScale),
    "own divisor": partial(mixed, mixin=partial(Doubling, 128)),
}
DOORS = {
    **COLOSSAL,
    "FP16_Optimizer": apex_fp16,
    "OptimWrapper": apex_handle,
    "LARC outside": larc,
    "LARC inside": partial(larc, inside=True),
    "LARC in FP16_Optimizer": lambda model, inner: apex_fp16(model, LARC(inner)),
}
every_door = pytest.mark.parametrize("door", DOORS)


def build(door, device="cpu", make=SGD):
    model = Pair(device)
    return model, DOORS[door](model, make(model.parameters()))


def run_backward(optimizer, loss):
    if hasattr(optimizer, "backward"):
        optimizer.backward(loss)
    elif hasattr(optimizer, "scale_loss"):
        with optimizer.scale_loss(loss) as scaled:
            scaled.backward()
    else:
        backward(loss, optimizer)


def true_gradients(optimizer):
    return [param.grad[0].item() for param in amp.master_params(optimizer)]


# ---- clipping and reading the gradients ----


@every_door
@pytest.mark.parametrize("looks", [False, True])
def test_clipping_goes_by_the_true_norm(door, looks, device):
    model, optimizer = build(door, device)
    for _ in range(2):
        run_backward(optimizer, model())
    assert amp.clip_grad_norm_(optimizer, 1).item() == 10
    if looks:
        assert true_gradients(optimizer) == pytest.approx([0.6, 0.8])
    optimizer.step()
    assert model.moved_by(0.6, 0.8)


@every_door
def test_master_params_may_come_between_backward_passes(door):
    model, optimizer = build(door)
    assert [param.grad for param in amp.master_params(optimizer)] == [None, None]
    for count in (1, 2):
        run_backward(optimizer, model())
        assert true_gradients(optimizer) == [3 * count, 4 * count]
    run_backward(optimizer, model())
    optimizer.step()
    assert model.moved_by(9, 12)


@every_door
def test_a_clipped_overflow_is_skipped_and_the_next_step_is_right(door):
    model, optimizer = build(door)
    for factor in (1e9, 1):
        optimizer.zero_grad()
        run_backward(optimizer, model(factor))
        amp.clip_grad_norm_(optimizer, 100)
        optimizer.step()
    assert model.moved_by(3, 4)


@pytest.mark.parametrize("door", ["naive", "mixed", "own mixin", "FP16_Optimizer"])
def test_two_optimizers_are_clipped_together(door):
    runs = [build(door) for _ in range(2)]
    for (model, optimizer), factor in zip(runs, (3, 4), strict=True):
        run_backward(optimizer, model(factor))
    assert amp.clip_grad_norm_([optimizer for _, optimizer in runs], 5).item() == 25
    for (model, optimizer), factor in zip(runs, (3, 4), strict=True):
        optimizer.step()
        assert model.moved_by(0.6 * factor, 0.8 * factor)


@pytest.mark.parametrize("door", COLOSSAL)
def test_zero_grad_drops_an_overflow_that_was_looked_at(door):
    model, optimizer = build(door)
    before = copy.deepcopy(optimizer.state_dict().get("grad_scaler"))
    optimizer.backward(model(1e9))
    amp.clip_grad_norm_(optimizer, 1)
    optimizer.zero_grad()
    assert_identical(optimizer.state_dict().get("grad_scaler"), before)
    optimizer.backward(model())
    optimizer.step()
    assert model.moved_by(3, 4)


def test_a_backward_by_hand_is_still_unscaled_after_master_params():
    model, optimizer = build("naive")
    list(amp.master_params(optimizer))
    (model() * optimizer.loss_scale).backward()
    optimizer.step()
    assert model.moved_by(3, 4)


def test_a_mixin_that_changes_its_mind_gets_a_warning():
    model, optimizer = build("own mixin")
    optimizer.backward(model())
    amp.clip_grad_norm_(optimizer, 1)
    optimizer.mixed_precision.scale = 32.0
    with pytest.warns(UserWarning, match="divided by 64.*gives 32"):
        optimizer.step()


def test_a_norm_that_would_count_duplicates_twice_is_refused(monkeypatch):
    model, optimizer = build("naive")
    model.a.is_tensor_parallel = True
    optimizer.backward(model())
    monkeypatch.setattr(LayoutPeers, "groups", ["two ranks"])
    monkeypatch.setattr(colossal.layout, "resolve_group", lambda group: group)
    with pytest.raises(ValueError, match="tp_process_group"):
        amp.clip_grad_norm_(optimizer, 1)


@pytest.mark.parametrize("door", ["FP16_Optimizer", "OptimWrapper"])
@pytest.mark.parametrize("clips", [False, True])
def test_apex_says_when_it_takes_a_gradient_for_unscaled(door, clips):
    model, optimizer = build(door)
    (model() * 128).backward()
    if clips:
        amp.clip_grad_norm_(optimizer, 1)
    with pytest.warns(UserWarning, match="update_master_grads"):
        optimizer.step()


def test_apex_shows_the_gradients_and_overflow_of_a_delayed_backward():
    model, optimizer = build("FP16_Optimizer")
    optimizer.backward(model(), update_master_grads=False)
    assert [grad[0] for grad in optimizer.inspect_master_grad_data()[0]] == [3, 4]
    optimizer.backward(model(1e9), update_master_grads=False)
    amp.clip_grad_norm_(optimizer, 1)
    assert (optimizer.overflow, optimizer.clip_master_grads(1)) == (True, -1)


@pytest.mark.parametrize("door", ["FP16_Optimizer", "OptimWrapper"])
def test_apex_skips_a_non_finite_bf16_gradient_at_a_static_scale(door):
    model = Pair(dtype=torch.bfloat16)
    if door == "OptimWrapper":
        optimizer = amp.init(loss_scale=1).wrap_optimizer(SGD(model.parameters()))
    else:
        optimizer = FP16_Optimizer(SGD(model.parameters()))
    run_backward(optimizer, model(torch.nan))
    assert getattr(optimizer, "overflow", True)
    optimizer.step()
    assert model.moved_by(0, 0)


# ---- checkpoints ----


def scale_of(optimizer):
    return float(getattr(optimizer, "mixed_precision", optimizer).loss_scale)


UNSCALED = {
    "naive": partial(naive, dynamic_grad_scale=False, initial_scale=1),
    "mixed": lambda model, inner: colossal.MixedPrecisionOptimizer(inner, "bf16"),
    "FP16_Optimizer": lambda model, inner: FP16_Optimizer(inner),
}


@pytest.mark.parametrize("door", UNSCALED)
def test_a_run_without_scaling_does_not_turn_it_off(door):
    model = Pair(dtype=torch.float16 if door == "naive" else torch.bfloat16)
    unscaled = UNSCALED[door](model, SGD(model.parameters()))
    unscaled.backward(model())
    unscaled.step()
    model, optimizer = build(door)
    optimizer.load_state_dict(unscaled.state_dict())
    assert scale_of(optimizer) == 128
    assert model.a[0] == -3


@pytest.mark.parametrize("door", ["naive", "FP16_Optimizer"])
def test_a_dynamic_scale_that_fell_to_one_is_loaded(door):
    _, fallen = build(door)
    scaler = fallen.grad_scaler.loss_scaler if door == "naive" else fallen.loss_scaler
    scaler._loss_scale = 1
    _, optimizer = build(door)
    optimizer.load_state_dict(fallen.state_dict())
    assert scale_of(optimizer) == 1


ALGORITHMS = {
    "SGD": partial(SGD, momentum=0.9),
    "AdamW": torch.optim.AdamW,
    "Adamax": torch.optim.Adamax,
    "LAMB": apex.FusedLAMB,
    "NovoGrad": apex.FusedNovoGrad,
}


@pytest.mark.parametrize("door", [door for door in DOORS if not door.startswith("own")])
@pytest.mark.parametrize("saver", ALGORITHMS)
def test_another_algorithms_checkpoint_is_refused(door, saver):
    model, optimizer = build(door, make=ALGORITHMS[saver])
    run_backward(optimizer, model())
    optimizer.step()
    saved = optimizer.state_dict()
    for loader in ALGORITHMS.keys() - {saver}:
        amp.reset()
        model, optimizer = build(door, make=ALGORITHMS[loader])
        before = repr(optimizer.state_dict())
        with pytest.raises(ValueError, match="another kind of optimizer"):
            optimizer.load_state_dict(saved)
        assert repr(optimizer.state_dict()) == before


@pytest.mark.parametrize("door", ["mixed", "OptimWrapper", "LARC inside"])
def test_another_wrappers_checkpoint_is_refused(door):
    saved = build("naive")[1].state_dict()
    with pytest.raises(ValueError, match="nothing was loaded"):
        build(door)[1].load_state_dict(saved)


# ---- where the scale is ----


def test_the_loss_scale_multiplies_a_loss_before_any_backward(device):
    model, optimizer = build("naive", device)
    (model() * optimizer.loss_scale * optimizer.grad_scaler.inv_scale * 128).backward()
    optimizer.step()
    assert model.moved_by(3, 4)
    assert (model() * Doubling(4).grad_scaler.scale).device == model.a.device


def test_the_loss_scale_is_beside_the_weights():
    _, optimizer = build("naive", "meta")
    assert optimizer.grad_scaler.scale.is_meta
    assert optimizer.loss_scale.is_meta


def test_a_scaler_on_its_own_is_on_the_gpu_in_use_until_it_meets_a_loss(monkeypatch):
    monkeypatch.setattr(colossal.scalers, "_gpu_in_use", lambda: torch.device("meta"))
    mixin = Doubling()
    assert mixin.grad_scaler.scale.is_meta
    assert mixin.grad_scaler.inv_scale.is_meta
    assert mixin.grad_scaler.state_dict()["scale"].item() == 2**16
    mixin.pre_backward(torch.ones([]))
    assert mixin.grad_scaler.scale.is_cpu


@pytest.mark.parametrize("door", ["naive", "mixed", "FP16_Optimizer", "OptimWrapper"])
@pytest.mark.parametrize("use", ["another optimizer", "a new group"])
def test_a_gradient_that_nothing_has_unscaled_is_reported(door, use):
    model = Pair()
    optimizer = DOORS[door](model, SGD([model.a]))
    if door == "OptimWrapper":
        with optimizer.scale_loss(model()) as scaled:
            scaled.backward()
    else:
        optimizer.backward(model())
    amp.clip_grad_norm_(optimizer, 10)
    uses = {
        "another optimizer": SGD([model.b]).step,
        "a new group": partial(optimizer.add_param_group, {"params": [model.b]}),
    }
    with pytest.warns(UserWarning, match="still multiplied by the loss scale"):
        uses[use]()
