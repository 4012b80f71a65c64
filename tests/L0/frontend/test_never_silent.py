"""Programs that could go wrong without a word. Each is right, or warned about, or refused."""

import copy
import json
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import amp
from tests.rig import (
    START_AT_128,
    assert_identical,
    backward,
    everything,
    master_grads,
    on_another_thread,
    one_weight,
    output,
    rig,
    scale,
    start,
    train_step,
)

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:.*finite"),
]
BF16 = {"half_dtype": "bf16", "loss_scale": None}
COMPACT = {**BF16, "master_weights": "compact"}
LEAN = {"materialize_master_grads": False}
RECIPES = [("O1", {}), ("O1", BF16), ("O2", {}), ("O2", BF16), ("O2", LEAN), ("O2", COMPACT)]
every_recipe = pytest.mark.parametrize(("level", "settings"), RECIPES)


def only_warning(match, work):
    with pytest.warns(UserWarning, match=match) as caught:
        work()
    assert len(caught) == 1


def failing_block(model, optimizer):
    with pytest.raises(MemoryError), amp.scale_loss(output(model), optimizer) as scaled:  # noqa: PT012
        scaled.backward()
        raise MemoryError


# ---- exceptions ----


@every_recipe
def test_a_retry_after_a_failed_block(level, settings):
    model, optimizer = rig(level, **settings)
    failing_block(model, optimizer)
    backward(output(model), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.75


def test_a_failed_block_that_has_added_in_place():
    model, optimizer = rig("O1", **BF16)
    backward(output(model), optimizer)
    failing_block(model, optimizer)
    only_warning("part of that backward", optimizer.step)
    failing_block(model, optimizer)
    train_step(model, optimizer)


def test_a_warning_that_is_an_error_leaves_no_scale_behind():
    model, optimizer = rig("O2", **BF16 | {"loss_scale": 128.0})
    backward(output(model), optimizer)
    model.weight.grad.mul_(2)
    with pytest.raises(UserWarning):
        backward(output(model), optimizer)
    optimizer.zero_grad()
    output(model).backward()
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("settings", [{}, COMPACT])
def test_a_step_that_raises_can_be_tried_again(settings):
    class Flaky(torch.optim.SGD):
        errors = 1

        def step(self):
            self.errors -= 1
            if self.errors >= 0:
                raise MemoryError
            super().step()

    model, optimizer = rig("O2", make=Flaky, **settings)
    with pytest.raises(MemoryError):
        train_step(model, optimizer)
    optimizer.step()
    assert model.weight.item() == 0.75


# ---- late gradients ----


@pytest.mark.parametrize("how", ["plain backward", "master_params", "the model's, uncounted"])
@every_recipe
def test_a_nan_after_the_block_skips(level, settings, how):
    warnings.filterwarnings("ignore", "The half .grad")
    model, optimizer = rig(level, **settings)
    backward(output(model), optimizer)
    if how == "plain backward":
        (output(model) * torch.nan).backward()
    else:
        grad = master_grads(optimizer)[0] if how == "master_params" else model.weight.grad
        torch.from_dlpack(grad).fill_(torch.nan)
    optimizer.step()
    assert (amp.last_step(optimizer).skipped, model.weight.item()) == (True, 1)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_plain_backward_onto_scaled_gradients(level):
    model, optimizer = rig(level)
    backward(output(model), optimizer, delay_unscale=True)
    output(model).backward()
    only_warning("delay_unscale", optimizer.step)


@every_recipe
def test_a_group_that_is_added_to_a_pile(level, settings):
    model = nn.Linear(1, 1)
    nn.init.ones_(model.bias)
    optimizer = torch.optim.SGD([model.weight], lr=1)
    start(model, optimizer, level, **{"loss_scale": 128.0, **settings})
    backward(output(model), optimizer, delay_unscale=True)
    optimizer.add_param_group({"params": [model.bias]})
    backward(output(model), optimizer)
    optimizer.step()
    assert model.bias.item() == -1


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_copy_knows_its_model(level):
    model = nn.ModuleDict({"own": one_weight(), "stray": one_weight()})
    optimizer = torch.optim.SGD(model["own"].parameters())
    start(model, optimizer, level, loss_scale=START_AT_128)
    optimizer, model = copy.deepcopy((optimizer, model))
    backward(output(model["own"]) * 1e9 + output(model["stray"]), optimizer)
    optimizer.step()
    assert model["stray"].weight.grad.item() == 1
    assert amp.last_step(optimizer).overflowed == ["own.weight"]


@pytest.mark.parametrize("was_trained", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_optimizer_of_another_call_and_thread(level, was_trained):
    (first, optimizer), (second, other) = (rig(level, loss_scale=128.0) for _ in range(2))
    if was_trained:
        train_step(second, other, 0)
    on_another_thread(lambda: backward(output(first) + output(second), optimizer))
    assert master_grads(other)[0].item() == 1


# ---- writes ----


@pytest.mark.parametrize("through", ["state_dict", "master_params", "an older state_dict"])
def test_a_write_after_a_load(through):
    model, optimizer = rig("O2")
    older = model.state_dict()
    model.load_state_dict({"weight": torch.full((1, 1), 2.0)})
    if through == "master_params":
        next(amp.master_params(optimizer)).data.fill_(5)
    else:
        (model.state_dict() if through == "state_dict" else older)["weight"].fill_(5)
    assert output(model).item() == 5


@pytest.mark.parametrize("how", ["counted", "uncounted", "kept"])
@pytest.mark.parametrize(("level", "settings"), [("O3", {}), ("O2", COMPACT), ("O2", None)])
def test_a_write_into_a_copied_state(level, settings, how):
    model = start(one_weight().requires_grad_(settings is not None), None, level, **settings or {})
    assert model.state_dict()["weight"].item() == 1
    kept = model.state_dict() if how == "kept" else None

    def average():
        for _ in range(3):
            value = (kept or model.state_dict())["weight"]
            (value.data if how == "uncounted" else value).add_(1)
        model.state_dict()

    only_warning("amp.EMA", average)


# ---- the scale ----


@pytest.mark.parametrize(("level", "settings"), [("O0", {"loss_scale": None}), *RECIPES[1::2]])
def test_the_state_of_a_run_without_scaling(level, settings):
    train_step(*rig(level, **settings))
    saved = amp.state_dict()
    assert list(saved) == ["loss_scaler0"]
    amp.reset()
    model, optimizer = rig("O2", loss_scale=2.0**16)
    amp.load_state_dict(saved)
    backward(output(model) * 2**-26, optimizer)
    assert master_grads(optimizer)[0].item() == 2**-26


@pytest.mark.parametrize(("unskipped", "expected"), [(0, 128), (5000, 128), (7, 1)])
def test_an_older_state_with_a_scale_of_one(unskipped, expected):
    rig("O2")
    saved = json.loads(f'{{"loss_scaler0": {{"loss_scale": 1.0, "unskipped": {unskipped}}}}}')
    only_warning("loss scale of 1", lambda: amp.load_state_dict(saved))
    assert scale() == expected


def test_a_dynamic_scale_that_has_come_down_to_one_is_loaded():
    rig("O2", loss_scale=amp.DynamicScale(1))
    saved = amp.state_dict()
    rig("O2")
    amp.load_state_dict(saved)
    assert scale() == 1


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_plain_backward_in_fp16(level, fused):
    model, optimizer = rig(level, fused=fused)

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            output(model).backward()
            optimizer.step()

    only_warning("scale_loss", train)
    assert model.weight.item() == 0.25


@pytest.mark.parametrize(("level", "settings"), [("O1", {}), ("O2", {}), ("O2", BF16)])
def test_an_optimizer_that_is_built_later(level, settings):
    model = start(one_weight(), None, level, **{"loss_scale": START_AT_128, **settings})
    late = torch.optim.SGD(model.parameters(), lr=0)
    only_warning("amp.prepare_optimizer", lambda: [late.step() for _ in range(2)])

    optimizer = torch.optim.SGD(model.parameters(), lr=2**-14)
    assert amp.prepare_optimizer(optimizer, torch.compile(model)) is optimizer
    for factor in (1, torch.inf):
        train_step(model, optimizer, factor)
    assert model.state_dict()["weight"].item() == 1 - 2**-14


def test_prepare_optimizer_goes_by_the_models_own_call():
    model = start(one_weight(), None, "O2", **COMPACT)
    start(one_weight(), None, "O3", **BF16)
    optimizer = amp.prepare_optimizer(torch.optim.SGD(model.parameters(), lr=2**-14), model)
    train_step(model, optimizer)
    assert model.state_dict()["weight"].item() == 1 - 2**-14


def test_what_prepare_optimizer_refuses():
    model, optimizer = rig("O2")
    other = one_weight()
    bare = torch.optim.SGD(other.parameters())
    with pytest.raises(RuntimeError, match="has not been through"):
        amp.prepare_optimizer(bare, other)
    with pytest.raises(ValueError, match="no parameter of this model"):
        amp.prepare_optimizer(bare, model)
    with pytest.raises(RuntimeError, match="already passed"):
        amp.prepare_optimizer(optimizer, model)
    assert type(bare) is torch.optim.SGD


def test_a_second_initialize():
    student = rig("O1")
    only_warning("O1's casts", lambda: start(one_weight(), None, "O2"))
    amp.reset()
    student = rig("O2")
    train_step(*student)
    only_warning("scale afresh", lambda: start(one_weight(), None, "O2"))


def test_enabled_as_a_string():
    assert start(one_weight(), None, "O2", enabled="False").weight.dtype == torch.float32
    with pytest.raises(ValueError, match="enabled must be"):
        start(one_weight(), None, "O2", enabled="no")


# ---- wrappers and hooks ----


class EveryFourth:
    """Passes `step` and `zero_grad` on only when told to."""

    def __init__(self, params, lr):
        self.optimizer, self.syncs = torch.optim.SGD(params, lr=lr), False
        self.param_groups = self.optimizer.param_groups

    def step(self):
        if self.syncs:
            self.optimizer.step()

    def zero_grad(self):
        if self.syncs:
            self.optimizer.zero_grad()


class AcceleratedOptimizer(EveryFourth):
    pass


@pytest.mark.parametrize("make", [EveryFourth, AcceleratedOptimizer])
@every_recipe
def test_a_wrapper_that_adds_up_micro_batches(level, settings, make):
    model, optimizer = rig(level, make=make, **settings)
    for index in range(8):
        optimizer.syncs = index % 4 == 3
        backward(output(model) * (index % 4 + 1) / 4, optimizer)
        optimizer.step()
        optimizer.zero_grad()
    assert model.weight.item() == 1 - 2 * 0.25 * 2.5


@pytest.mark.parametrize("is_global", [False, True])
@pytest.mark.parametrize("fused", [True, False])
def test_step_hooks_run_on_every_call(fused, is_global):
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    (model, optimizer), seen = rig("O2", fused=fused, max_grad_norm=1.0), []
    register = register_optimizer_step_pre_hook if is_global else optimizer.register_step_pre_hook
    optimizer.register_step_post_hook(lambda *_: seen.append("after"))
    with register(lambda o, *_: seen.append(o.param_groups[0]["params"][0].grad.item())):
        for factor in (4, torch.inf):
            train_step(model, optimizer, factor)
    assert seen == [4, "after", torch.inf, "after"]


def test_what_is_built_from_amps_classes():
    model, optimizer = rig("O2")
    backward(output(model), optimizer)
    master = next(amp.master_params(optimizer))
    made = [nn.Parameter(tensor) for tensor in (model.weight.grad, master.grad, master)]
    assert [(isinstance(p, nn.Parameter), p.item()) for p in made] == [
        (True, 128),
        (True, 1),
        (True, 1),
    ]
    assert type(type(optimizer)(made[1:], lr=1)) is torch.optim.SGD


def test_stock_adamw_ignores_apexs_keys():
    model = one_weight()
    optimizer = torch.optim.AdamW([{"params": model.parameters(), "bias_correction": False}], 0.25)
    start(model, optimizer, "O2", loss_scale=8.0)
    train_step(model, optimizer)
    assert model.weight.item() == pytest.approx(0.75, abs=0.01)


# ---- files ----

KINDS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1, momentum=0.9),
    "plain SGD": torch.optim.SGD,
    "AdamW": torch.optim.AdamW,
    "Adamax": torch.optim.Adamax,
    "RMSprop": torch.optim.RMSprop,
    "Adagrad": torch.optim.Adagrad,
    "FusedAdam": amp.optim.FusedAdam,
    "subclass": type("Mine", (torch.optim.AdamW,), {}),
    "Adafactor": torch.optim.Adafactor,
    "Muon": torch.optim.Muon,
}


@pytest.mark.parametrize("source", KINDS)
def test_a_checkpoint_of_another_optimizer(source):
    def trained(kind):
        amp.reset()
        model = one_weight()
        pair = start(model, KINDS[kind](model.parameters()), "O2", loss_scale=8.0)
        train_step(*pair)
        return pair

    saved = trained(source)[1].state_dict()
    families = {"SGD", "plain SGD"}, {"AdamW", "FusedAdam", "subclass"}
    kin = next((family for family in families if source in family), {source})
    for target in sorted(KINDS.keys() - kin):
        model, optimizer = trained(target)
        before = everything(model, optimizer), optimizer.state_dict()["param_groups"]
        with pytest.raises(ValueError, match="another kind of optimizer"):
            optimizer.load_state_dict(saved)
        assert_identical(everything(model, optimizer), before[0])
        assert optimizer.state_dict()["param_groups"] == before[1]


def test_a_load_that_raises_leaves_an_unknown_optimizer_as_it_was():
    class Own(torch.optim.AdamW):
        def step(self):
            super().step()

    source, target = rig("O2", make=partial(torch.optim.SGD, momentum=0.9)), rig("O2", make=Own)
    for pair in (source, target):
        train_step(*pair)
    before = everything(*target)
    with pytest.raises(KeyError):
        target[1].load_state_dict(source[1].state_dict())
    assert_identical(everything(*target), before)


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_a_checkpoint_that_was_loaded_before_the_optimizer_was_prepared(level):
    trained = torch.optim.AdamW((plain := one_weight()).parameters())
    output(plain).backward()
    trained.step()
    model = start(one_weight(), None, level)
    late = torch.optim.AdamW(model.parameters())
    late.load_state_dict(trained.state_dict())
    only_warning("load its checkpoint afterwards", lambda: amp.prepare_optimizer(late, model))


@pytest.mark.parametrize("how", ["through .data", "into one that is kept"])
def test_a_write_into_a_copied_state_is_reported_by_the_next_step(how):
    model, optimizer = rig("O2", **COMPACT)
    if how == "through .data":
        model.state_dict()["weight"].data.copy_(torch.full((1, 1), 5.0))
    else:
        (_kept := model.state_dict())["weight"].fill_(5)
    only_warning("amp.EMA", lambda: train_step(model, optimizer))


def test_a_copied_state_is_freed_when_it_is_dropped():
    model, _ = rig("O2", **COMPACT)
    memory = StorageWeakRef(model.state_dict()["weight"].untyped_storage())
    assert memory.expired()


def test_measuring_does_not_hide_a_plain_backward():
    model, optimizer = rig("O2")
    output(model).backward()
    amp.clip_grad_norm_(optimizer, 10)
    only_warning("scale_loss", optimizer.step)


def test_a_second_initialize_that_ends_a_static_scale():
    _student = rig("O2", loss_scale=1024.0)
    only_warning("ends their loss scale of 1024", lambda: start(one_weight(), None, "O3"))


@pytest.mark.parametrize(
    "write",
    [
        lambda master: nn.init.constant_(master, 5),
        lambda master: master[0].fill_(5),
        lambda master: master[0].data.fill_(5),
        lambda master: master.view(-1).detach().numpy().fill(5),
    ],
)
def test_any_write_to_a_master_follows_one_to_its_weight(write):
    model, optimizer = rig("O2")
    with torch.no_grad():
        (master,) = amp.master_params(optimizer)
        model.weight.fill_(2)
        write(master)
    train_step(model, optimizer)
    assert model.weight.item() == 4.75


def test_adding_a_group_does_not_look_at_the_others():
    from tests.L0.optim.test_host_cost import lines_of_amp

    model = nn.ModuleList(one_weight() for _ in range(40))
    optimizer = torch.optim.SGD(model[0].parameters())
    start(model, optimizer, "O2")
    groups = [{"params": layer.parameters()} for layer in model[1:]]
    counts = [lines_of_amp(partial(optimizer.add_param_group, group)) for group in groups]
    assert counts[0] == counts[-1]
