"""What an fp8 layer computes, and what it works with."""

import copy
import functools
import gc
import io
import sys
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import checkpoint

import amp
from amp.casting.fp8 import devices
from amp.kernels import backends
from amp.optim.in_backward import sweep
from tests.L0.fp8 import rig
from tests.L0.fp8.rig import Gated, gradients, start
from tests.rig import assert_identical, backward, everything

levels = pytest.mark.parametrize("level", ["O1", "O2", "auto"])


def check_layer(device, level, half, shape, **settings):
    model = nn.Sequential(layer := nn.Linear(32, 48, device=device))
    start(model, None, level, half_dtype=half, cast_model_outputs=half, **settings)
    x = torch.randn(*shape, 32, device=device, dtype=half if level == "O2" else torch.float32)
    output = model(x.requires_grad_())
    grad = torch.randn_like(output)
    dx, dw, db = torch.autograd.grad(output, [x, layer.weight, layer.bias], grad)
    for got, want in zip((output, dx, dw), rig.expected(layer, x, grad), strict=True):
        rig.assert_rounds_to(got, want)
    rig.assert_rounds_to(db, grad.cpu().double().reshape(-1, 48).sum(0))
    with torch.inference_mode():
        assert_identical(model(x.clone()), output)


@levels
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(), (1,), (32,), (3, 7)])
def test_output_and_gradients_are_those_of_the_rounded_operands(device, level, half, shape):
    check_layer(device, level, half, shape)


@levels
def test_emulation_needs_neither_fp8_products_nor_our_kernels(device, level, monkeypatch, products):
    monkeypatch.setattr(devices, "has_scaled_mm", lambda device: False)
    with backends.forced("torch"):
        check_layer(device, level, torch.bfloat16, (3, 7))
    assert products == []


@levels
def test_odd_calls(device, level):
    model = start(nn.Linear(16, 16, bias=False, device=device), None, level)
    x = torch.randn(2, 3, 16, device=device)
    model(input=x).relu_().sum().backward()
    assert model.weight.grad.any()
    assert model(x[:0]).shape == (0, 3, 16)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(torch.ones(4, 32, device=device))


@pytest.mark.parametrize(
    ("for_x", "for_weight"), [(True, True), (True, False), (False, True), (False, False)]
)
def test_only_what_backward_reads_is_made_and_saved(device, casts, for_x, for_weight):
    model = start(nn.Linear(32, 48, device=device), None, "O1")
    model.weight.requires_grad_(for_weight)
    x, saved = torch.randn(5, 32, device=device, requires_grad=for_x), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        output = model(x)
    kept = [(32, 16)] * for_weight + [(32, 48)] * for_x
    assert [(t.shape, t.dtype) for t in saved if t.dim()] == [(shape, rig.E4M3) for shape in kept]
    assert casts.alive() == kept
    output.sum().backward()
    assert casts.of(5, 32) == [(True, for_weight)]
    assert casts.of(48, 32) == [(True, for_x)]
    assert casts.of(5, 48) == [(for_x, for_weight)] * (for_x or for_weight)


def test_a_call_runs_little_python():
    """The size filter counts on it."""
    model, lines = start(nn.Linear(16, 16, bias=False), None, "O2"), []
    x = torch.randn(1, 16, 16).bfloat16().requires_grad_()
    gradients(model, x)
    torch.autograd.graph.increment_version(model.weight)

    def count(frame, event, _):
        lines.append(event == "line" and frame.f_globals.get("__name__", "").startswith("amp."))
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        model.forward(x).backward(x)
    finally:
        sys.settrace(before)
    assert 50 < sum(lines) < 160


def test_a_bias_may_lie_anywhere(device):
    model = start(nn.Linear(16, 16, device=device), None, "O2")
    x = torch.randn(3, 16, device=device)
    want = model(x)
    model.bias.data = torch.cat([model.bias.data[:1], model.bias.data])[1:]
    assert_identical(model(x), want)


def test_a_forward_without_gradients_makes_no_transpose(device, casts):
    model = start(nn.Linear(32, 48, device=device))
    with torch.no_grad():
        model(torch.randn(5, 32, device=device))
    assert [made for _, made in casts] == [(True, False)] * 2


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize(("level", "half"), [("O1", "fp16"), ("O2", "fp16"), ("auto", "bf16")])
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["input", "weight", "gradient"])
def test_one_bad_value_skips_the_step(device, level, half, where, bad):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False, device=device) for _ in range(2)))
    model[1].requires_grad_(False)
    optimizer = torch.optim.SGD(model[0].parameters(), lr=1)
    start(model, optimizer, level, half_dtype=half, loss_scale=amp.DynamicScale(2))
    x, grad = torch.randn(2, 5, 16, device=device)
    for spoils in (False, True):
        if spoils:
            {"input": x, "weight": model[1].weight, "gradient": grad}[where][4, 15] = bad
        before = model[0].weight.detach().clone()
        optimizer.zero_grad()
        backward((model(x) * grad).sum(), optimizer)
        optimizer.step()
        assert amp.last_step(optimizer).skipped == torch.equal(model[0].weight, before) == spoils


def test_a_gradient_beyond_fp16_lowers_the_scale(device):
    model = nn.Linear(16, 16, bias=False, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, "O2", half_dtype="fp16", loss_scale=amp.DynamicScale(2**13))
    backward(model(torch.ones(16, 16, device=device)).sum(), optimizer)
    optimizer.step()
    assert amp.last_step(optimizer).skipped


@levels
def test_accumulated_gradients_are_the_sum_of_each_pass(device, level):
    model = nn.Linear(32, 48, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, level)
    for _ in range(2):
        total, before = 0, model.state_dict()["weight"].clone()
        optimizer.zero_grad()
        for _ in range(3):
            x, grad = (torch.randn(5, n, device=device).bfloat16() for n in (32, 48))
            want, _, dw = rig.expected(model, x, grad)
            output = model(x)
            rig.assert_rounds_to(output.bfloat16(), want)
            backward((output * grad).sum(), optimizer)
            total += dw
        optimizer.step()
        moved = (before - model.state_dict()["weight"]).cpu()
        assert (moved - total).norm() < 2**-8 * total.norm()


def test_at_o3_each_step_follows_the_rounded_operands(device, casts):
    model = nn.Linear(32, 48, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, "O3")
    for _ in range(3):
        x, grad = (torch.randn(5, n, device=device).bfloat16() for n in (32, 48))
        (want, _, dw), before = rig.expected(model, x, grad), model.weight.detach().cpu().double()
        optimizer.zero_grad()
        rig.assert_rounds_to((output := model(x)).bfloat16(), want)
        backward((output * grad).sum(), optimizer)
        assert casts.alive() == []
        optimizer.step()
        assert (before - dw - model.weight.detach().cpu()).norm() < 2**-7 * (before - dw).norm()


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.options = Gated(), None

    def forward(self, x):
        if self.options is None:
            return self.block(x)
        return checkpoint.checkpoint(self.block, x, **self.options)


SELECTIVE = functools.partial(
    checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten._scaled_mm.default]
)


@levels
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": SELECTIVE},
    ],
)
def test_checkpointing_changes_no_bit(device, level, options, casts):
    model = start(Checkpointed().to(device), None, level)
    x, results = torch.randn(5, 32, device=device, requires_grad=True), []
    for model.options in (options, options, None):
        model.zero_grad()
        output = model(x)
        if not results:
            assert casts.alive() == []
        output.square().sum().backward()
        results.append([p.grad for p in model.parameters()])
    assert_identical(results[:2], results[2:] * 2)


@pytest.mark.parametrize("options", [None, {"use_reentrant": True}, {"use_reentrant": False}])
def test_updating_in_the_backward_changes_no_bit(device, options, casts, monkeypatch):
    monkeypatch.setattr(sweep, "SMALLEST_BUCKET", 1)
    first, x = Checkpointed().to(device), torch.randn(5, 32, device=device, requires_grad=True)
    first.options, results = options, []
    for early in (False, True):
        model = nn.Sequential(block := copy.deepcopy(first), copy.deepcopy(first), block)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        start(model, optimizer, update_in_backward=early)
        for _ in range(3):
            before = block.block.left.weight.detach().clone()
            model(x).square().sum().backward()
            assert torch.equal(block.block.left.weight, before) != early
            assert casts.alive() == []
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    assert_identical(*results)


@levels
def test_modules_and_checkpoints_stay_as_they_were(level):
    plain = Gated()
    model = copy.deepcopy(plain)
    parts = [(m, type(m)) for m in model.modules()]
    start(plain, None, level, fp8=False), start(model, None, level)
    assert [(m, type(m)) for m in model.modules()] == parts
    assert_identical(model.state_dict(), plain.state_dict())


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@levels
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_trains_by_itself(device, level, duplicate, casts):
    def train(model, optimizer):
        for _ in range(2):
            backward(model(x).square().sum(), optimizer)
        optimizer.step()
        optimizer.zero_grad()
        return everything(model, optimizer)

    model, x = Gated().to(device), torch.randn(5, 32, device=device)
    pair = start(model, torch.optim.SGD(model.parameters(), lr=0.01), level)
    train(*pair)
    twin = duplicate(pair)
    want = train(*pair)
    assert_identical(train(*twin), want)
    assert casts.alive() == []


def test_a_shallow_copy_is_refused_and_a_new_class_is_followed():
    class Doubled(nn.Linear):
        def forward(self, x, times=2):
            return times * super().forward(x)

    layer, x = start(Gated()).left, torch.randn(5, 32).bfloat16()
    with pytest.raises(RuntimeError, match="shallow copy"):
        copy.copy(layer)(x)
    with mock.patch.object(nn.Linear, "forward", lambda self, x: x):
        assert layer(x) is x
    layer.__class__ = Doubled
    assert_identical(layer(x, times=4), 4 * nn.functional.linear(x, layer.weight, layer.bias))


def test_a_model_dies_with_its_last_reference(casts):
    model, x = start(Gated(), None, "O1"), torch.randn(5, 32)
    gradients(model, x), gradients(model, x)
    layer = weakref.ref(model.left)
    assert casts.alive()
    gc.disable()
    try:
        del model
        assert (layer(), casts.alive()) == (None, [])
    finally:
        gc.enable()


def test_a_second_initialize_replaces_the_choice(products):
    model, x = start(Gated()), torch.randn(5, 32)
    model.left.forward = functools.partial(model.left.forward)  # as accelerate's hooks wrap it
    for option, count in [(amp.Fp8("down", emulate=True), 1), (False, 0)]:
        products.clear()
        start(model, fp8=option)(x)
        assert len(products) == count
    assert "forward" not in vars(model.down)


@pytest.mark.parametrize(("level", "count"), [("O1", 0), ("O2", 3), ("auto", 3)])
def test_after_reset_fp8_lasts_where_half_does(level, count, products):
    model = start(Gated(), None, level)
    amp.reset()
    assert model(torch.randn(5, 32)).dtype == torch.float32
    assert len(products) == count


@pytest.mark.parametrize("level", ["O1", "auto"])
def test_a_block_that_asks_for_fp32_gets_it(level, products):
    class Careful(Gated):
        def forward(self, x):
            with torch.autocast("cpu", enabled=False):
                return self.left(x)

    model, x = Careful(), torch.randn(5, 32)
    want = model(x)
    torch.testing.assert_close(start(model, None, level)(x), want)
    assert products == []


def test_a_derived_weight_is_cast_at_each_call():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(32, 48))
    start(layer, None, "O1")
    x = torch.randn(5, 32)
    for _ in range(3):
        output = layer(x)
        rig.assert_rounds_to(output, rig.expected(layer, x, output)[0])
        layer.parametrizations.weight.original0.data.mul_(2)


def test_a_gradient_of_the_gradient_is_refused():
    model, x = start(Gated()), torch.randn(5, 32, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: torch.vmap(model)(x),
        lambda model, x: model(x.as_subclass(Tagged)).as_subclass(torch.Tensor),
    ],
)
def test_what_fp8_cannot_serve_runs_in_half_with_one_warning(call):
    plain = nn.Linear(32, 48)
    model, x = start(copy.deepcopy(plain), None, "O2"), torch.randn(2, 5, 32)
    with pytest.warns(UserWarning, match="stay in half") as caught:
        results = [call(model, x), call(model, x)]
    assert len(caught) == 1
    assert_identical(results, [call(start(plain, None, "O2", fp8=False), x)] * 2)
