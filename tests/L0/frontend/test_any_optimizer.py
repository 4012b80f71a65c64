"""Anything with param_groups and step is an optimizer, and closures work."""

import copy
import warnings

import pytest
import torch
from torch import nn

import amp
from tests.rig import (
    LEVELS,
    Dot,
    assert_identical,
    backward,
    everything,
    one_weight,
    output,
    rig,
    scale,
    start,
    train_step,
)


class Bare:
    def __init__(self, params, lr):
        self.param_groups = [{"params": list(params), "lr": lr}]

    def step(self, slowdown=1):
        for param in self.param_groups[0]["params"]:
            param.data -= self.param_groups[0]["lr"] * param.grad / slowdown
        return "stepped"


class Wrapper:
    def __init__(self, params, lr):
        self.optim = torch.optim.SGD(params, lr=lr)

    @property
    def param_groups(self):
        return self.optim.param_groups

    def step(self):
        self.optim.step()


class TwoPass(torch.optim.Optimizer):
    """Looks at the gradient one unit uphill, and steps from where it was."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        (param,) = self.param_groups[0]["params"]
        self.state[param]["count"] = self.state[param].get("count", 0) + 1
        uphill = param.grad.sign()
        param += uphill
        self.zero_grad()
        closure()
        param -= uphill + self.defaults["lr"] * param.grad


@pytest.mark.parametrize("make", [Bare, Wrapper])
@pytest.mark.parametrize("level", LEVELS)
def test_a_users_own_optimizer(level, make):
    model, optimizer = rig(level, make=make)
    for factor in (1, 2.0**125, 1):
        train_step(model, optimizer, factor)
    assert isinstance(optimizer, make)
    assert model.weight.item() == 0.5
    twin, twin_optimizer = copy.deepcopy((model, optimizer))
    train_step(twin, twin_optimizer)
    assert (model.weight.item(), twin.weight.item()) == (0.5, 0.25)


def test_arguments_and_the_result_of_step_pass_through():
    model, optimizer = rig("O2", make=Bare)
    backward(output(model), optimizer)
    assert optimizer.step(slowdown=2) == "stepped"
    assert model.weight.item() == 0.875


def test_a_step_that_was_replaced_on_the_instance_still_runs():
    model, calls = one_weight(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    original = optimizer.step
    optimizer.step = lambda: calls.append(original())
    start(model, optimizer, "O2", loss_scale=8.0)
    train_step(model, optimizer)
    assert (len(calls), model.weight.item()) == (1, 0.75)


@pytest.mark.parametrize("settings", [{}, {"fused": False}, {"materialize_master_grads": False}])
def test_step_hooks_see_true_gradients_and_may_edit_them(settings):
    model, optimizer = rig("O2", max_grad_norm=8.0, **settings)
    seen = []

    def double(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].grad.mul_(2)

    optimizer.register_step_pre_hook(double)
    optimizer.register_step_post_hook(
        lambda o, *_: seen.append(o.param_groups[0]["params"][0].item())
    )
    train_step(model, optimizer)
    assert seen == [0.5]


def test_o1_casts_are_off_in_step_and_on_in_its_closure():
    seen = []

    class Probe(Bare):
        def step(self, closure):
            look()
            closure()
            look()

    def look():
        seen.append(torch.mm(torch.ones(2, 2), torch.ones(2, 2)).dtype)

    rig("O1", make=Probe)[1].step(look)
    assert seen == [torch.float32, torch.float16, torch.float32]


def closure_for(model, optimizer, loss):
    def closure():
        optimizer.zero_grad()
        value = loss(output(model))
        backward(value, optimizer)
        return value

    return closure


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.ASGD, amp.optim.FusedSGD])
@pytest.mark.parametrize("level", LEVELS)
def test_a_closure_with_an_ordinary_optimizer(level, make):
    model, optimizer = rig(level, make=make)
    assert optimizer.step(closure=closure_for(model, optimizer, lambda w: w)).item() == 1
    assert model.weight.item() == pytest.approx(0.75, abs=1e-3)


@pytest.mark.parametrize("line_search", [None, "strong_wolfe"])
@pytest.mark.parametrize(
    ("level", "settings"),
    [*((n, {}) for n in LEVELS), ("O2", {"half_dtype": "bf16", "master_weights": "compact"})],
)
def test_lbfgs_backs_the_scale_off_inside_its_step(level, settings, line_search):
    model = one_weight()
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn=line_search)
    start(model, optimizer, level, loss_scale="dynamic", **settings)
    optimizer.step(closure_for(model, optimizer, lambda w: (w - 3) ** 2))
    assert model.weight.item() == pytest.approx(3, abs=1e-2)


@pytest.mark.parametrize("level", LEVELS)
def test_each_closure_call_sees_current_weights_and_true_gradients(level):
    model, optimizer = rig(level, make=TwoPass)
    closure = closure_for(model, optimizer, lambda w: w**2 / 2)
    closure()
    optimizer.step(closure)
    assert model.weight.item() == 1 - 0.25 * 2


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("bad_pass", [0, 1])
@pytest.mark.parametrize("level", LEVELS)
def test_a_step_whose_closure_cannot_be_cured_is_undone(level, bad_pass):
    model, optimizer = rig(level, make=TwoPass)
    before = everything(model, optimizer)
    passes = [closure_for(model, optimizer, lambda w, f=f: w * f) for f in (1, torch.nan)]
    passes[1 - bad_pass]()
    assert optimizer.step(passes[bad_pass]) is None
    assert amp.last_step(optimizer).skipped
    assert scale() == 64
    assert_identical(everything(model, optimizer), before)


@pytest.mark.parametrize("fused", [True, False])
def test_adam_at_o3_survives_a_zero_gradient(fused, device):
    model = Dot(2, device)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.125)
    start(model, optimizer, "O3", fused=fused)
    backward(model(torch.tensor([0.0, 1.0], device=device)), optimizer)
    optimizer.step()
    assert model.weight.tolist() == [1, 0.875]


def test_another_optimizer_at_o3_is_warned_about_its_epsilon():
    with pytest.warns(UserWarning, match="epsilon"):
        rig("O3", make=torch.optim.RMSprop)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        rig("O2", make=torch.optim.RMSprop)


STOCK = ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop"]


@pytest.mark.parametrize("name", STOCK)
def test_every_stock_optimizer_follows_fp32_at_o2(name, device):
    model = Dot(8, device)
    plain = copy.deepcopy(model)
    optimizer, reference = (getattr(torch.optim, name)(m.parameters()) for m in (model, plain))
    start(model, optimizer, "O2", loss_scale=8.0)
    for _ in range(5):
        x = torch.randn(8, device=device).half().float()
        optimizer.zero_grad()
        reference.zero_grad()
        backward(model(x), optimizer)
        plain(x).backward()
        optimizer.step()
        reference.step()
    assert_identical(model.state_dict(), plain.state_dict())


class Outer(Wrapper):
    """Has a state of its own beside the wrapped optimizer's, as Lookahead does."""

    def __init__(self, params, lr):
        self.optim, self.state = torch.optim.SGD(params, lr=lr, momentum=0.5), {}


@pytest.mark.parametrize(
    ("level", "settings"),
    [("O2", {}), ("O2", {"master_weights": "compact"}), ("O3", {"stochastic_rounding": True})],
)
def test_the_state_of_a_wrapped_optimizer_is_kept(level, settings):
    model = one_weight()
    optimizer = Outer(model.parameters(), lr=0.25)
    output(model).backward()
    optimizer.step()
    start(model, optimizer, level, half_dtype="bf16", **settings)
    for _ in range(2):
        train_step(model, optimizer)
    assert model.weight.item() == 1 - 0.25 * (1 + 1.5 + 1.75)
    assert len(optimizer.optim.state) == 1


@pytest.mark.parametrize("fused", [True, False])
def test_a_post_hook_sees_the_new_weights_and_may_write_them(fused):
    model, optimizer = rig("O2", fused=fused)
    optimizer.register_step_post_hook(lambda *_: model.weight.data.mul_(2))
    for expected in (1.5, 2.5):
        train_step(model, optimizer)
        assert model.weight.item() == expected


def test_an_update_that_bypasses_a_pending_skip_is_warned_about():
    model, optimizer = rig("O2", make=Wrapper)
    backward(output(model) * 1e9, optimizer)
    optimizer.optim.step()
    with pytest.warns(UserWarning, match="could not be skipped"):
        optimizer.zero_grad()


def test_an_optimizer_that_goes_around_its_param_groups_is_warned_about():
    class Around(Bare):
        def step(self):
            model.weight.detach().fill_(4)

    model, optimizer = rig("O2", make=Around)
    with pytest.warns(UserWarning, match="tensors in its param_groups"):
        train_step(model, optimizer)


class Switching(torch.optim.SGD):
    """As a schedule-free optimizer, it evaluates at other weights than it trains."""

    @torch.no_grad()
    def eval(self):
        self.param_groups[0]["params"][0].add_(2**-12)


@pytest.mark.parametrize("level", ["O2", "auto"])
def test_a_switch_of_mode_moves_the_masters(level):
    model, optimizer = rig(level, make=Switching, half_dtype="bf16")
    optimizer.eval()
    assert model.state_dict()["weight"].item() == 1 + 2**-12
    assert not hasattr(optimizer, "train")
