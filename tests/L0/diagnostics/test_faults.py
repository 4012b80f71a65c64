"""Plant a fault, read where the report puts it, follow the advice, and see the run cured."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.diagnostics import trace
from amp.diagnostics.recorder import VIGIL
from tests.rig import needs_torchscript

from .rig import (
    WIDTH,
    Apply,
    Block,
    advice,
    backward,
    batch,
    hook_count,
    inflate,
    nan_in_data,
    net,
    root_at_zero,
    said,
    start,
    steep,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*finite")

LOW = amp.DynamicScale(init_scale=16)  # never too high for these models


def watch(model, steps, device="cpu", spoil=None, **settings):
    model, optimizer = start(model, device, **settings)
    with amp.monitor(model, optimizer) as monitor:
        train(model, optimizer, steps, spoil)
    return monitor


def assert_cured(model, device="cpu", **settings):
    model, optimizer = start(model, device, **settings)
    before = model[0].weight.float().clone()
    with amp.monitor(model, optimizer, every=1) as monitor:
        losses = train(model, optimizer, 12)
    assert "No fault found." in said(monitor)
    assert all(map(math.isfinite, losses))
    assert not amp.last_step(optimizer).skipped
    assert not torch.equal(model[0].weight.float(), before)


def inflated(name="b"):
    model = net() if name in "ab" else net(**{name: Block()})
    inflate(model.get_submodule(name))
    return model


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize("block", ["a", "b"])
def test_overflowing_activation(device, opt_level, block):
    settings = {"opt_level": opt_level, "lr": 1e-12}
    monitor = watch(inflated(block), 3, device, **settings)
    assert f"3 steps from 1 to 3: the forward of {block}.up (Linear) is the first" in said(monitor)
    assert advice(monitor) == {"keep_fp32": [f"{block}.up", f"{block}.down"]}

    model, optimizer = start(inflated(block), device, **settings, **advice(monitor))
    losses = train(model, optimizer, 8)
    assert not amp.last_step(optimizer).skipped
    assert losses[-1] < losses[0]


def test_of_two_faults_the_first_is_named_and_advice_adds_up():
    def model():
        both = inflated("a")
        inflate(both.b)
        return both

    first = advice(watch(model(), 1))
    assert first == {"keep_fp32": ["a.up", "a.down"]}
    second = advice(watch(model(), 1, **first))
    assert second == {"keep_fp32": ["a.up", "a.down", "b.up", "b.down"]}
    assert "No fault" in said(watch(model(), 1, loss_scale=LOW, **second))


@pytest.mark.parametrize("name", ["x[0]", "*", 'it\'s "?"\\'])
def test_advice_selects_exactly_the_module_whatever_its_name(name):
    fix = advice(watch(inflated(name), 1))
    model, _ = start(inflated(name), **fix)
    wide = {n for n, p in model.named_parameters() if p.dtype == torch.float32}
    assert wide == {f"{name}.{a}.{b}" for a in ("up", "down") for b in ("weight", "bias")}


def test_code_between_children_belongs_to_their_parent():
    class Squares(Block):
        def forward(self, x):
            return x + self.down((self.up(x) * 2000).square() / 2000 / 2000)

    monitor = watch(net(mid=Squares()), 2)
    assert "the forward of mid (Squares) is the first" in said(monitor)
    assert_cured(net(mid=Squares()), **advice(monitor))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_data(device, value):
    monitor = watch(net(), 2, device, spoil=lambda x, y: x[0, 0, :1].fill_(value))
    assert "the input data of the model itself was already non-finite" in said(monitor)
    assert advice(monitor) is None
    assert_cured(net(), device)


def test_data_in_a_keyword_and_a_container():
    class Keyed(nn.Sequential):
        def forward(self, *, batch):
            return super().forward(batch["x"][0])

    model, optimizer = start(Keyed(net()))
    monitor = amp.monitor(model, optimizer)
    backward(model(batch={"x": [torch.full([WIDTH], torch.nan)]}).sum(), optimizer)
    optimizer.step()
    assert "the input data of the model itself" in said(monitor)


def test_data_too_large_for_fp16():
    def spoil(x, y):
        x[0, 0, 0] = 1e5

    monitor = watch(net(), 1, spoil=spoil)
    assert "input data of the model itself is too large for fp16" in said(monitor)
    assert "No fault found." in said(watch(net(), 1, spoil=spoil, **advice(monitor)))


def test_bad_targets_are_the_losss_fault():
    monitor = watch(net(), 1, spoil=lambda x, y: y.fill_(torch.nan))
    assert "outputs were finite, but the loss was not" in said(monitor)


def test_a_weight_that_is_broken_already():
    model = net()
    model.b.down.bias.data[0] = torch.nan
    assert "a weight of b.down (Linear) was non-finite before" in said(watch(model, 1))


def test_masks_of_minus_infinity_are_no_fault():
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.softmax = nn.Softmax(-1)

        def forward(self, x):
            return self.softmax(x.masked_fill(torch.arange(WIDTH) > 4, -torch.inf)) * 16

    model = net(masked=Masked())
    inflate(model.b)
    assert "the forward of b.up" in said(watch(model, 1))


def test_an_overflow_to_minus_infinity_is_traced_to_its_start():
    model = net(sink=Apply(lambda x: x.abs() * -6e4 * 100))
    assert "the forward of sink" in said(watch(model, 1))


@pytest.mark.parametrize("function", [root_at_zero, steep])
def test_overflow_in_backward_only(device, function):
    monitor = watch(net(odd=Apply(function)), 20, device)
    assert "the backward of odd (Apply) is the first" in said(monitor)
    assert advice(monitor) == {"keep_fp32": ["odd"]}
    assert_cured(net(odd=Apply(function)), device, **advice(monitor))


def test_backward_order_names_the_fault_nearest_the_loss():
    model = net(early=Apply(root_at_zero), late=Apply(root_at_zero))
    report = said(watch(model, 8, loss_scale=LOW))
    assert "the backward of late" in report
    assert "early" not in report


def test_a_nan_born_in_fp32_is_a_fault_at_any_scale():
    model = net(odd=Apply(lambda x: x + (x * 0).sqrt()))
    monitor = watch(model, 1, keep_fp32=["odd"], loss_scale=LOW)
    assert "Step 1: the backward of odd" in said(monitor)
    assert "More range will not help" in said(monitor)
    assert advice(monitor) is None


def test_a_fault_in_the_backward_of_the_loss():
    model, optimizer = start(net(), half_dtype="bf16")
    monitor = amp.monitor(model, optimizer)
    backward((model(batch()[0]) * 0).sqrt().sum(), optimizer)
    optimizer.step()
    assert "the backward of the loss function" in said(monitor)


def test_a_static_scale_that_is_too_high():
    monitor = watch(net(), 2, loss_scale=2.0**24)
    assert advice(monitor) == {"loss_scale": "dynamic"}
    assert_cured(net(), **advice(monitor))


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_routine_back_offs_are_no_fault(device, opt_level):
    scale = amp.DynamicScale(init_scale=2.0**24, growth_interval=3)
    model, optimizer = start(net(), device, opt_level=opt_level, loss_scale=scale)
    monitor, skips = amp.monitor(model, optimizer, every=1), 0
    for _ in range(24):
        train(model, optimizer)
        skips += amp.last_step(optimizer).skipped
    assert skips > 8
    assert f"{skips} skipped. Routine back-offs of the scale: {skips}." in said(monitor)
    assert "No fault" in said(monitor)


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
def test_vanishing_gradient(device, opt_level):
    def model():
        return net(faint=Apply(lambda x: x * 2.0**-18 * 2.0**-18))

    def gradient(**settings):
        trained, optimizer = start(model(), device, **settings)
        x, y = batch(device)
        backward(F.mse_loss(trained(x), y), optimizer)
        return next(amp.master_params(optimizer)).grad

    settings = {"opt_level": opt_level, "loss_scale": LOW}
    trained, optimizer = start(model(), device, **settings)
    monitor = amp.monitor(trained, optimizer, every=1)
    train(trained, optimizer, 2)
    assert "the gradient that reaches a (Block) is too small for fp16" in said(monitor)
    true = gradient(opt_level="O0")
    assert not gradient(**settings).any()
    assert (gradient(**settings, **advice(monitor)) - true).norm() < 0.05 * true.norm()


def test_a_scale_that_is_too_low(device):
    def gradient(**settings):
        model, optimizer = start(net(), device, **settings)
        x, y = batch(device)
        with amp.monitor(model, optimizer) as monitor:
            backward(F.mse_loss(model(x), y) * 2.0**-16, optimizer)
            grad = next(amp.master_params(optimizer)).grad.clone()
            optimizer.step()
        return grad, monitor

    true, _ = gradient(opt_level="O0")
    starved, monitor = gradient(loss_scale=1)
    cured, after = gradient(**advice(monitor))
    assert isinstance(advice(monitor)["loss_scale"], amp.DynamicScale)
    assert (starved - true).norm() > 0.02 * true.norm() > 10 * (cured - true).norm()
    assert "No fault found." in said(after)


def test_a_zero_initialised_layer_is_not_a_vanishing_gradient():
    model = net()
    nn.init.zeros_(model.b.down.weight)
    assert "No fault found." in said(watch(model, 3, loss_scale=LOW))


def test_updates_too_small_for_half_weights():
    settings = {"opt_level": "O3", "half_dtype": "bf16", "lr": 1e-4}
    monitor = watch(net(), 1, **settings)
    assert "too small to move their half weight, and are lost" in said(monitor)
    stuck = train(*start(net(), **settings), 40)
    cured = train(*start(net(), **settings, **advice(monitor)), 40)
    assert cured[0] - cured[-1] > 3 * (stuck[0] - stuck[-1])
    assert "No fault found." in said(watch(net(), 1, **settings, **advice(monitor)))


# ---- faults on steps that are not sampled ----


@pytest.mark.parametrize("like_a_gpu", [False, True])
def test_a_lasting_fault_is_caught_after_its_first_skip(device, like_a_gpu, request):
    if like_a_gpu:
        request.getfixturevalue("late")
    model, optimizer = start(net(), device, loss_scale=LOW)
    monitor = amp.monitor(model, optimizer)
    train(model, optimizer, 5)
    inflate(model.b)
    train(model, optimizer, 4)
    assert "the forward of b.up" in said(monitor)


def test_a_fault_that_comes_and_goes_is_caught_the_second_time():
    model, optimizer = start(net(), loss_scale=LOW)
    bare = hook_count(model)
    monitor = amp.monitor(model, optimizer, every=1000)
    train(model, optimizer, 6)
    train(model, optimizer, 1, nan_in_data)
    train(model, optimizer, 6)
    assert "Step 7: gradients were non-finite" in said(monitor)
    assert "every=1" in said(monitor)
    train(model, optimizer, 1, nan_in_data)
    train(model, optimizer, 1)
    assert "Step 14: the input data" in said(monitor)
    assert hook_count(model) == bare


def test_the_wait_for_a_fault_to_return_ends():
    model, optimizer = start(nn.Linear(WIDTH, 1), loss_scale=LOW)
    bare = hook_count(model)
    with amp.monitor(model, optimizer, every=1000):
        train(model, optimizer, 2)
        train(model, optimizer, 1, nan_in_data)
        train(model, optimizer, VIGIL - 1)
        assert hook_count(model) > bare
        train(model, optimizer, 1)
        assert hook_count(model) == bare


# ---- other shapes of a run ----


def test_a_fault_in_the_first_of_several_micro_batches():
    model, optimizer = start(net(), loss_scale=LOW)
    monitor = amp.monitor(model, optimizer)
    for factor in (torch.nan, 1, 1):
        backward(model(batch()[0] * factor).mean(), optimizer)
    optimizer.step()
    assert "Step 1: the input data" in said(monitor)


def test_a_fault_beyond_what_a_trace_holds_is_not_put_elsewhere(monkeypatch):
    monkeypatch.setattr(trace, "MAX_ENTRIES", 200)
    model, optimizer = start(net(), loss_scale=LOW)
    monitor = amp.monitor(model, optimizer)
    for factor in (1, 1, 1, torch.nan):
        backward(model(batch()[0] * factor).mean(), optimizer)
    optimizer.step()
    assert "too long to record whole" in said(monitor)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@needs_torchscript
def test_a_scripted_module_is_part_of_its_parent():
    inflate(block := Block())
    monitor = watch(net(mid=nn.Sequential(torch.jit.script(block))), 1)
    assert "the forward of mid (Sequential)" in said(monitor)


@pytest.mark.parametrize("reentrant", [False, True])
def test_inside_a_checkpoint(reentrant):
    class Saved(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    def model(inner):
        return net(saved=Saved(Block(), inner, Block()))

    assert "backward of saved.1" in said(watch(model(Apply(root_at_zero)), 7, loss_scale=LOW))
    inflate(block := Block())
    assert "forward of saved.1.up" in said(watch(model(block), 1))


def test_two_models_and_two_losses():
    models = [net(), nn.Sequential(nn.Linear(1, WIDTH), inflated())]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", num_losses=2, loss_scale=LOW, verbosity=0)
    healthy, broken = (amp.monitor(models, optimizer) for optimizer in optimizers)
    hidden = models[0](batch()[0])
    backward(models[1](hidden.detach() + 4).mean(), optimizers[1], loss_id=1)
    backward(hidden.mean(), optimizers[0], loss_id=0)
    for optimizer in optimizers:
        optimizer.step()
    assert "No fault found." in said(healthy)
    assert "the forward of models[1].1.b.up" in said(broken)
    assert advice(broken) == {"keep_fp32": ["1.b.up", "1.b.down"]}
    assert (healthy.scalars()["loss0/scale"], broken.scalars()["loss1/scale"]) == (16, 8)


def test_gradients_that_were_spoilt_after_the_backward():
    model, optimizer = start(net(), loss_scale=LOW, max_grad_norm=1.0)
    monitor = amp.monitor(model, optimizer)
    backward(model(batch()[0]).mean(), optimizer)
    next(amp.master_params(optimizer)).grad.fill_(torch.nan)
    optimizer.step()
    assert "all that this monitor saw was finite" in said(monitor)


class Clamping(Block):
    def forward(self, x):
        return x + self.down(self.up(x).clamp(-1, 1))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_inf_that_the_model_clamps_away(level, sign):
    def build():
        model = net(c=Clamping())
        nn.init.constant_(model.c.up.bias, sign * 6e4)
        nn.init.constant_(model.c.up.weight, sign * 1e3)
        nn.init.constant_(model.first.bias, 8)
        return model

    monitor = watch(build(), 1, opt_level=level, loss_scale=1, lr=0)
    assert "0 skipped" in said(monitor)
    assert "clamps or replaces such values, but the forward of c.up (Linear) went" in said(monitor)
    assert advice(monitor) == {"keep_fp32": ["c.up"]}
    cured = watch(build(), 1, opt_level=level, loss_scale=1, lr=0, **advice(monitor))
    assert "No fault found" in said(cured)


def test_missing_values_that_the_model_fills_in_are_no_fault():
    model = nn.Sequential(Apply(torch.nan_to_num), net())
    assert "No fault found" in said(watch(model, 2, spoil=nan_in_data, loss_scale=LOW))
