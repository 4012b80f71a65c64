"""Both optimizers against fp32 training by plain torch, on gradients that fp16 holds exactly."""

import copy
import io
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import amp
from amp.compat.colossal import (
    ConstantGradScaler,
    DynamicGradScaler,
    FP16Optimizer,
    MixedPrecisionOptimizer,
    convert_to_naive_amp,
)
from tests.rig import Dot, assert_identical, mlp, mlp_loss, one_weight, output

pytestmark = pytest.mark.filterwarnings("error")

SGD = partial(torch.optim.SGD, lr=0.25)
ADAM = partial(torch.optim.AdamW, lr=0.01)
RMSPROP = partial(torch.optim.RMSprop, lr=0.01)  # steps through its own code


def naive(model, make=SGD, max_norm=0, **schedule):
    config = {"initial_scale": 128, "clip_grad_norm": max_norm, **schedule}
    _, optimizer = convert_to_naive_amp(model, make(model.parameters()), config)
    return optimizer


def mixed(model, make=SGD, **settings):
    return MixedPrecisionOptimizer(make(model.half().parameters()), initial_scale=128, **settings)


both = pytest.mark.parametrize("wrap", [naive, mixed])


def scale_of(optimizer):
    return optimizer.state_dict()["grad_scaler"]["scale"].item()


def masters(optimizer):
    return [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]


def loss_of(model, factor=1.0):
    return model(model.weight.new_ones(1, 1)).float().sum() * factor


@both
@pytest.mark.parametrize("make", [SGD, ADAM, RMSPROP], ids=["sgd", "adam", "rmsprop"])
@pytest.mark.parametrize("max_norm", [0, 0.5])
def test_training_matches_fp32_through_growth_and_overflow(wrap, make, max_norm, device):
    model = Dot(37, device)
    twin = copy.deepcopy(model)
    optimizer = wrap(model, make, max_norm=max_norm, growth_interval=2, hysteresis=1)
    reference, scales = make(twin.parameters()), []
    for index in range(8):
        batches = torch.randint(-8, 8, (2, 37), device=device) / 8
        optimizer.zero_grad(set_to_none=index % 2 == 0)
        for x in batches:
            optimizer.backward(model(x.half() * (30000 if index == 4 else 1)))
        optimizer.step()
        scales.append(scale_of(optimizer))
        assert amp.last_step(optimizer).skipped == (index == 4)
        if index != 4:
            twin.weight.grad = batches.sum(0)
            norm = nn.utils.clip_grad_norm_(twin.parameters(), max_norm or math.inf)
            reference.step()
            assert amp.last_step(optimizer).grad_norm == pytest.approx(norm.item(), rel=1e-6)
        torch.testing.assert_close(masters(optimizer), [twin.weight], rtol=1e-6, atol=1e-6)
        assert_identical(model.weight, masters(optimizer)[0].half())
    assert scales == [128, 256, 256, 512, 256, 256, 512, 512]


@both
def test_fp32_parameters_beside_half_ones_and_no_zero_grad(wrap, device):
    model, extra = one_weight(device), nn.Parameter(torch.ones(1, device=device))
    optimizer = wrap(model, growth_interval=1)
    optimizer.add_param_group({"params": [extra]})
    for _ in range(3):
        optimizer.backward(loss_of(model) + 2 * extra.sum())
        optimizer.step()
    assert (model.weight.item(), extra.item()) == (0.25, -0.5)


@both
def test_backward_by_grad_takes_a_scaled_gradient(wrap, device):
    model = one_weight(device)
    optimizer = wrap(model, growth_interval=1)
    for scale in (128, 256):
        out = model(model.weight.new_ones(1, 1))
        optimizer.backward_by_grad(out, torch.full_like(out, scale))
        optimizer.step()
    assert model.weight.item() == 0.5


@both
@pytest.mark.parametrize("clear", ["optimizer", "model", "model in place"])
def test_zero_grad_discards_an_overflow(wrap, clear):
    model = one_weight()
    optimizer = wrap(model)
    optimizer.backward(loss_of(model, 1e4))
    (optimizer if clear == "optimizer" else model).zero_grad(clear != "model in place")
    optimizer.backward(loss_of(model))
    optimizer.step()
    assert model.weight.item() == 0.75


@both
def test_edits_of_the_scaled_gradients_count(wrap):
    model = one_weight()
    optimizer = wrap(model)
    optimizer.backward(loss_of(model))
    assert model.weight.grad.item() == 128
    model.weight.grad.data /= 2  # as an average over ranks would
    optimizer.step()
    assert model.weight.item() == 0.875


@both
@pytest.mark.parametrize("on_wrapper", [False, True])
def test_schedulers_and_hooks(wrap, on_wrapper):
    model, made, calls = one_weight(), [], []

    def make(params):
        inner = SGD(params)
        made.extend([] if on_wrapper else [torch.optim.lr_scheduler.ExponentialLR(inner, 0.5)])
        return inner

    optimizer = wrap(model, make)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) if on_wrapper else made[0]
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    for _ in range(2):
        optimizer.backward(loss_of(model))
        optimizer.step()
        scheduler.step()
    assert (model.weight.item(), len(calls)) == (0.625, 2)


def train(model, optimizer, steps):
    for index in steps:
        loss = mlp_loss(HalfInputs(model), index)
        optimizer.backward(loss * (1e5 if index in (1, 4) else 1))
        optimizer.step()
    return copy.deepcopy((list(model.parameters()), masters(optimizer), scale_of(optimizer)))


class HalfInputs(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x.half())


@both
@pytest.mark.parametrize("order", [1, -1], ids=["model first", "optimizer first"])
def test_resuming_is_exact(wrap, order, device):
    model, fresh = mlp(device), mlp(device)
    optimizer, second = (wrap(m, ADAM, max_norm=1, growth_interval=3) for m in (model, fresh))
    train(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save([model.state_dict(), optimizer.state_dict()], file)
    file.seek(0)
    for owner, state in list(zip((fresh, second), torch.load(file), strict=True))[::order]:
        owner.load_state_dict(state)
    assert_identical(train(fresh, second, range(3, 9)), train(model, optimizer, range(3, 9)))


@both
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_alone_and_alike(wrap, clone):
    model = mlp()
    optimizer = wrap(model, ADAM, growth_interval=3)
    train(model, optimizer, range(3))
    copied = clone((model, optimizer))
    assert_identical(train(*copied, range(3, 7)), train(model, optimizer, range(3, 7)))


@both
@pytest.mark.parametrize("damage", ["version", "scaler", "shape"])
def test_a_bad_checkpoint_loads_nothing(wrap, damage):
    model, other = Dot(4), Dot(5 if damage == "shape" else 4)
    optimizer, saved = wrap(model), wrap(other, partial(torch.optim.SGD, lr=9)).state_dict()
    saved["version"] += damage == "version"
    saved["grad_scaler"]["scale"] = 0 if damage == "scaler" else 2
    before = masters(optimizer)
    with pytest.raises(ValueError, match=r"version 2|saved scale|shape"):
        optimizer.load_state_dict(saved)
    assert (scale_of(optimizer), optimizer.param_groups[0]["lr"]) == (128, 0.25)
    assert_identical(masters(optimizer), before)


@both
def test_a_closure_is_refused(wrap):
    with pytest.raises(TypeError, match="no closure"):
        wrap(one_weight()).step(lambda: 0)


# ---- FP16Optimizer ----


@pytest.mark.parametrize("dynamic", [True, False])
def test_what_step_returns(dynamic):
    for max_norm, norm in ((0, None), (1, 3)):
        model = one_weight()
        optimizer = naive(model, max_norm=max_norm, dynamic_grad_scale=dynamic)
        optimizer.backward(loss_of(model, 1e4))
        assert optimizer.step() == (False, None)
        assert (model.weight.item(), model.weight.grad) == (1, None)
        optimizer.backward(loss_of(model, 3))
        assert optimizer.step() == (True, norm)


def test_an_overflow_is_named():
    model = one_weight()
    model, optimizer = convert_to_naive_amp(model, SGD(model.parameters()))
    optimizer.backward(output(model))
    optimizer.step()
    assert amp.last_step(optimizer).overflowed == ["model.weight"]


def test_a_loss_scaled_by_hand_adds_to_the_others():
    model = one_weight()
    optimizer = naive(model)
    (loss_of(model) * optimizer.loss_scale).backward()
    optimizer.backward(loss_of(model))
    (loss_of(model) * optimizer.loss_scale).backward()
    optimizer.step()
    assert model.weight.item() == 0.25


def test_a_plain_backward_gets_a_warning():
    model = one_weight()
    optimizer = naive(model)
    loss_of(model).backward()
    with pytest.warns(UserWarning, match=r"optimizer\.backward\(loss\)"):
        optimizer.step()


def test_two_optimizers_may_share_a_scaler_that_grows_between_their_steps():
    models, scaler = [one_weight().half() for _ in range(2)], DynamicGradScaler(8, 2, 0.5, 1)
    optimizers = [FP16Optimizer(SGD(model.parameters()), scaler) for model in models]
    optimizers[0].backward(sum(map(loss_of, models)))
    for optimizer in optimizers:
        optimizer.step()
    assert [model.weight.item() for model in models] == [0.75, 0.75]


def test_clipping_by_hand(device):
    model = one_weight(device).half()
    optimizer = FP16Optimizer(SGD(model.parameters()), DynamicGradScaler(128, hysteresis=1))
    optimizer.backward(loss_of(model, 4))
    assert optimizer.clip_grad_norm(2) == 4
    assert optimizer.step() == (True, None)
    assert model.weight.item() == 0.5
    optimizer.backward(loss_of(model, 1e4))
    assert optimizer.clip_grad_norm(2) == math.inf
    assert optimizer.step() == (False, None)
    assert (model.weight.item(), scale_of(optimizer)) == (0.5, 64)


def test_the_naive_optimizer_only_confirms_its_norm():
    model = one_weight()
    optimizer = naive(model, max_norm=2)
    optimizer.clip_grad_norm(model, 2.0)
    with pytest.raises(RuntimeError, match="clip_grad_norm=3"):
        optimizer.clip_grad_norm(model, 3)


def test_existing_state_follows_to_the_masters():
    model = one_weight()
    inner = SGD(model.parameters(), momentum=0.5)
    output(model).backward()
    inner.step()
    inner.zero_grad()
    _, optimizer = convert_to_naive_amp(model, inner, {"initial_scale": 4})
    optimizer.backward(loss_of(model))
    optimizer.step()
    assert model.weight.item() == 0.75 - 0.25 * 1.5


def test_gradients_from_before_the_conversion_are_not_taken_for_scaled_ones():
    model = one_weight()
    output(model).backward()
    optimizer = naive(model)
    optimizer.backward(loss_of(model))
    optimizer.step()
    assert model.weight.item() == 0.75


def test_a_checkpoint_in_colossalais_layout():
    weights = [nn.Parameter(torch.ones(1, dtype=dtype)) for dtype in (torch.float, torch.half)]
    optimizer = FP16Optimizer(SGD(weights), ConstantGradScaler(2))
    stored = {
        "optimizer": SGD(weights).state_dict(),
        "grad_scaler": {"scale": torch.tensor([8.0])},
        "fp32_master_param_groups": [[torch.tensor([3 + 2**-20])]],
    }
    optimizer.load_state_dict(stored)
    assert (weights[1].item(), masters(optimizer)[1].item()) == (3, 3 + 2**-20)
    stored["grad_scaler"]["version"] = stored["version"] = 1
    assert optimizer.state_dict() == stored


def test_a_skip_restores_batch_norm_statistics():
    model = mlp()
    model, optimizer = convert_to_naive_amp(model, SGD(model.parameters()))
    before = copy.deepcopy(list(model.buffers()))
    optimizer.backward(model(torch.full((4, 8), math.inf)).sum())
    with pytest.warns(UserWarning, match="already non-finite"):
        assert optimizer.step() == (False, None)
    assert_identical(list(model.buffers()), before)


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose(verbose, capsys):
    model = one_weight()
    optimizer = naive(model, verbose=verbose)
    optimizer.backward(loss_of(model, 1e4))
    optimizer.step()
    printed = capsys.readouterr().out
    assert ("Skipping step" in printed) == ("1 fp32 masters" in printed) == verbose


@both
def test_a_monitor_watches_without_changing_the_step(wrap):
    model = one_weight()
    optimizer = wrap(model)
    with amp.monitor(model, optimizer) as monitor:
        optimizer.backward(loss_of(model))
        optimizer.step()
    assert model.weight.item() == 0.75
    assert 128 in monitor.scalars().values()


@both
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
@pytest.mark.parametrize("by_hand", [False, True])
def test_torchs_clips_warn_while_the_gradients_are_scaled(wrap, clip, by_hand):
    model, other = one_weight(), one_weight()
    optimizer = wrap(model)
    optimizer.backward(loss_of(model))
    loss_of(other).backward()
    clip(other.parameters(), 0.5)
    clip(amp.master_params(optimizer), 0.5)
    optimizer.step()
    assert masters(optimizer)[0].item() == pytest.approx(1 - 0.25 * 0.5)
    if by_hand:
        loss_of(model, 128).backward()
    else:
        optimizer.backward(loss_of(model))
    with pytest.warns(UserWarning, match="stay multiplied by the loss scale"):
        clip(model.parameters(), 0.5)
    clip(model.parameters(), 0.5)  # once is enough


def test_torchs_clip_is_right_and_quiet_with_no_scale():
    model = one_weight().bfloat16()
    optimizer = MixedPrecisionOptimizer(SGD(model.parameters()), precision="bf16")
    optimizer.backward(loss_of(model))
    clip_grad_value_(model.parameters(), 0.5)
    optimizer.step()
    assert masters(optimizer)[0].item() == 1 - 0.25 * 0.5
