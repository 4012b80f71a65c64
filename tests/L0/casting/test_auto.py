"""What computes in which dtype at opt_level="auto"."""

import copy
import math
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.casting import routes
from tests.rig import assert_identical, interrupted, needs_torchscript, on_another_thread, start

HALVES = [torch.bfloat16, torch.float16]


class Net(nn.Module):
    def __init__(self, run, device="cpu"):
        super().__init__()
        self.run, self.layer = run, nn.Linear(2, 2, bias=False, device=device)
        with torch.no_grad():
            self.layer.weight.copy_(torch.eye(2))

    def forward(self, *args):
        return self.run(self, *args)


@pytest.fixture(params=HALVES, ids=str)
def half(request):
    return request.param


@pytest.fixture(params=["native", "python"])
def auto(request, half, device, monkeypatch):
    """Builds a model around `run`. Under a function mode, Python serves every call."""

    def build(run, **settings):
        model = start(Net(run, device), None, "auto", half_dtype=half, **settings)
        if request.param == "native" and device.type == "cpu":
            return model

        def in_python(*args):
            with device:
                return model(*(arg.to(device) for arg in args))

        return in_python

    return build


def flags(device="cpu"):
    return (
        torch.is_autocast_enabled(device),
        torch.get_autocast_dtype(device),
        torch.is_autocast_cache_enabled(),
    )


def test_the_native_wrappers_are_in_use():
    start(Net(None), None, "auto")
    assert routes.native() is not None


def test_a_timestep_reaches_its_sinusoid_whole(auto):
    model = auto(lambda net, t: net.layer(torch.stack([t.cos(), t.sin()], -1)))
    result = model(torch.tensor([998.3897]))
    assert result.dtype is torch.float32
    assert result[0, 0].item() == pytest.approx(math.cos(998.3897), abs=4e-3)


@pytest.mark.parametrize(
    "product",
    [
        lambda a, b: a @ b,
        lambda a, b: torch.mm(a, b),
        lambda a, b: F.linear(a, b),
        lambda a, b: torch.einsum("ij,jk->ik", a, b),
        lambda a, b: F.conv1d(a[None].mT, b[..., None])[0].T,
    ],
)
def test_a_product_of_fp32_values_stays_fp32(auto, product):
    spectrum = torch.tensor([[512.0**2 + 1, 0]])
    assert auto(lambda net, x: product(x, torch.eye(2)))(spectrum)[0, 0] == 512**2 + 1


@pytest.mark.parametrize(
    "product",
    [
        lambda net, x: net.layer(x),
        lambda net, x: x @ net.layer.weight.T,
        lambda net, x: torch.einsum("ij,kj->ik", x, net.layer(x)),
        lambda net, x: net.layer(x).softmax(-1) @ net.layer(x).T,
    ],
)
def test_the_first_op_with_a_half_operand_casts(auto, half, product):
    assert auto(lambda net, x: product(net, x).dtype)(torch.ones(1, 2)) is half


@pytest.mark.parametrize(
    ("op", "value"),
    [
        (lambda y: y.expand(1000, 2).sum(), 2000 * 256),
        (lambda y: y.expand(1000, 2).cumsum(0)[-1, 0], 1000 * 256),
        (lambda y: y.expand(2, 2).prod(), 256**4),
        (lambda y: y.expand(1, 3, 2).softmax(1)[0, :, 0].sum(), 1),
        (lambda y: (y / 16).exp()[0, 0], math.exp(16)),
        (lambda y: y.pow(2)[0, 0], 256**2),
        (lambda y: (y**2)[0, 0], 256**2),
        (lambda y: y.expand(2**17, 2).norm(), 256 * 512),
    ],
)
def test_fragile_ops_are_right(auto, op, value):
    result = auto(lambda net, x: op(net.layer(x)))(torch.full((1, 2), 256.0))
    assert result.item() == pytest.approx(value, rel=1e-6)


def test_an_angle_that_the_model_has_rounded_itself_is_reported(auto):
    model = auto(lambda net, t: t.to(net.layer.weight.dtype).cos())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model(torch.tensor([-30.0]))
    with pytest.warns(UserWarning, match="sine or cosine.*keep_fp32"):
        [model(torch.tensor([998.3897])).cpu() for _ in range(33)]


def test_what_is_not_fragile_stays_half(auto, half):
    def run(net, x):
        y = net.layer(x)
        return F.layer_norm(y, [2], net.layer.weight[0]).dtype, F.gelu(y).dtype, y.pow(3).dtype

    power = torch.float32 if half is torch.float16 else half
    assert auto(run)(torch.ones(1, 2)) == (half, half, power)


@pytest.mark.filterwarnings("ignore:In CPU autocast")
@pytest.mark.parametrize("block", [{"dtype": torch.float32}, {"enabled": False}, "amp"], ids=str)
def test_a_router_in_an_fp32_block_sees_the_exact_weights(block, half, device):
    def route(net, x):
        with amp.disable_casts() if block == "amp" else torch.autocast(device.type, **block):
            return net.layer(x.to(half) if "dtype" in block else x)

    model = Net(route, device)
    model.layer.weight.data = torch.tensor([[1, 0], [1 + 2**-12, 0]], device=device)
    start(model, torch.optim.SGD(model.parameters()), "auto", half_dtype=half)
    logits = model(torch.ones(1, 2, device=device))
    assert logits.tolist() == [[1, 1 + 2**-12]]
    logits.sum().backward()
    assert model.layer.weight.grad.tolist() == [[1, 1], [1, 1]]


def test_a_block_without_casts_keeps_its_operands_dtypes(auto, half, device):
    def run(net, x):
        y = net.layer(x)
        with torch.autocast(device.type, enabled=False):
            return (y @ y.T).dtype, (x @ y.T).dtype, y.sum().dtype

    assert auto(run)(torch.ones(1, 2)) == (half, torch.float32, half)


def test_functions_that_ask_for_fp32_get_it(auto, device):
    class Kernel(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type=device.type, cast_inputs=torch.float32)
        def forward(ctx, x):
            seen.append(x.dtype)
            return x.clone()

    def run(net, x):
        amp.float_function(lambda y: seen.append(y.dtype))(net.layer(x))
        return Kernel.apply(net.layer(x))

    seen = []
    auto(run)(torch.ones(1, 2))
    assert seen == [torch.float32] * 2


def test_a_registered_op_follows_its_list(auto):
    amp.register_float_function(torch, "tanh")
    assert auto(lambda net, x: torch.tanh(net.layer(x)).dtype)(torch.ones(2)) is torch.float32


@needs_torchscript
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("join", ["a @ b", "torch.cat([a, b]) @ b", "torch.stack([a, b])[0] @ b"])
def test_a_scripted_helper_takes_half_beside_fp32(auto, join):
    helper = torch.jit.CompilationUnit(f"def f(a, b):\n    return {join}\n").f
    model = auto(lambda net, x: helper(net.layer(x), torch.eye(2, device=x.device)))
    for _ in range(4):  # TorchScript compiles anew after it has profiled
        assert model(torch.eye(2))[:2].tolist() == [[1, 0], [0, 1]]


def test_code_outside_the_model_is_as_before(half):
    def outside():
        a = torch.rand(1, 1, 8, 8, generator=torch.Generator().manual_seed(0))
        plain = F.conv2d(a, a[..., :3, :3]), a @ a
        with torch.autocast("cpu"):
            return *plain, a @ a, F.linear(a, a[0, 0]), flags()[0]

    expected, before = outside(), flags()
    model = start(Net(lambda net, x: net.layer(x)), None, "auto", half_dtype=half)
    model(torch.ones(2)).sum().backward()
    assert_identical(outside(), expected)
    assert flags() == before


def test_a_part_that_is_called_directly_is_inside(half):
    inner = Net(lambda net, x: net.layer(x).expand(1000, 2).sum())
    model = start(nn.ModuleDict({"list": nn.ModuleList([inner])}), None, "auto", half_dtype=half)
    assert model["list"][0](torch.full((1, 2), 100.0)) == 200_000


def block(net, x):
    with torch.autocast(x.device.type, enabled=False):
        gate = x.float() @ x.float().T
    return (gate @ gate @ net.layer(x).softmax(-1)) @ net.layer.weight


def gradients(run, half, device="cpu", wrap=lambda model: model):
    model = start(Net(run, device), None, "auto", half_dtype=half)
    x = torch.tensor([[0.3, 0.7], [1.1, -0.2]], device=device, requires_grad=True)
    before = flags()
    (result := wrap(model)(x)).square().sum().backward()
    assert flags() == before
    return result, x.grad, model.layer.weight.grad


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_sees_the_same_casts(reentrant, half, device):
    def saving(net, x):
        return checkpoint(block, net, x, use_reentrant=reentrant)

    assert_identical(gradients(saving, half, device), gradients(block, half, device))


def test_another_thread_sees_the_same_casts(half):
    def threaded(model):
        return lambda x: on_another_thread(lambda: model(x))

    assert_identical(gradients(block, half, wrap=threaded), gradients(block, half))


@pytest.mark.parametrize("form", ["model", "caller", "graph break"])
def test_a_compiled_model_sees_the_same_casts(form):
    def broken(net, x):
        torch._dynamo.graph_break()
        return block(net, x)

    def compiled(model):
        called = model if form == "model" else lambda x: model(x)
        return torch.compile(called, backend="aot_eager", fullgraph=form != "graph break")

    torch.compiler.reset()
    result = gradients(broken if form == "graph break" else block, torch.float16, wrap=compiled)
    expected = gradients(block, torch.float16)
    assert_identical(result, expected)


def test_code_outside_the_model_is_as_before_in_the_same_graph():
    def both(x):
        with torch.autocast("cpu"):
            cast = x @ x
        return model(x), cast, F.linear(x, model.layer.weight)

    model, x = start(Net(block), None, "auto"), torch.rand(2, 2)
    torch.compiler.reset()
    assert_identical(torch.compile(both, backend="aot_eager", fullgraph=True)(x), both(x))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_needs_no_amp(strict):
    model = start(Net(block), None, "auto")
    x = torch.rand(2, 2)
    expected, exported = model(x), torch.export.export(model, (x,), strict=strict).module()
    assert_identical(exported(x), expected)
    amp.reset()
    assert_identical(exported(x), expected)


def test_copies_work_even_without_the_wrappers():
    model = start(nn.Sequential(nn.Linear(2, 2)), None, "auto")
    expected, saved = model(torch.ones(2)), pickle.dumps(model)
    assert_identical(copy.deepcopy(model)(torch.ones(2)), expected)
    amp.reset()
    torch.testing.assert_close(pickle.loads(saved)(torch.ones(2)), expected, rtol=2**-7, atol=0)


def test_the_next_call_after_an_interrupt_puts_the_flags_back():
    model, before, line = start(Net(block), None, "auto"), flags(), 0
    expected = model(torch.eye(2))
    while interrupted(lambda: model(torch.eye(2)), line):
        assert_identical(model(torch.eye(2)), expected)
        assert flags() == before
        line += 1


@pytest.mark.parametrize("later", ["plain", "in a block", "in a block without casts"])
@pytest.mark.parametrize("first", ["plain", "in a block"])
def test_an_interrupt_beside_an_autocast_block_leaves_no_flag_on(first, later, monkeypatch):
    monkeypatch.setattr("amp.casting.flags._BUILT_IN_DEVICES", ("cpu", "cuda"))  # a CUDA build's

    def run(net, x):
        if net.training:
            raise KeyboardInterrupt
        return net.layer(x).sum().dtype, (x @ x).dtype

    def call(how):
        block = torch.autocast("cpu", enabled=how == "in a block")
        return (model if how == "plain" else block(model))(torch.ones(2))

    outer = nn.Sequential(Net(run))
    model, before = start(outer, None, "auto", half_dtype=torch.float16), (flags(), flags("cuda"))
    with pytest.raises(KeyboardInterrupt):
        call(first)
    model.eval()
    assert call(later) == call("plain") == (torch.float32, torch.float32)
    assert (flags(), flags("cuda")) == before


def test_the_end_of_an_interrupted_call_leaves_a_later_block_its_casts():
    def run(net, x):
        if net.training:
            raise KeyboardInterrupt

    model, x, before = start(Net(run), None, "auto"), torch.ones(2, 2), flags()
    with pytest.raises(KeyboardInterrupt), torch.autocast("cpu", enabled=False):
        model(x)
    with torch.autocast("cpu"):
        model.eval()(x)
        assert (x @ x).dtype is torch.bfloat16
    model(x)
    assert flags() == before


def test_a_gradient_that_the_model_takes_itself_stays_fp32(auto):
    def forces(net, x):
        energy = (x.requires_grad_() @ torch.eye(2, device=x.device)).sum() * (2**20 + 1)
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    assert auto(forces)(torch.ones(1, 2)).tolist() == [[2**20 + 1] * 2]


@pytest.mark.filterwarnings("ignore:In CPU autocast")
def test_a_fragile_op_in_an_fp32_block_runs_in_fp32(auto, device):
    def run(net, x):
        y = net.layer(x)
        with torch.autocast(device.type, torch.float32):
            return y.expand(1001, 2).sum()

    assert auto(run)(torch.full((1, 2), 256.0)) == 2002 * 256


def test_a_sampling_grid_is_not_rounded(auto, half):
    def grid(net, theta):
        return F.affine_grid(theta.to(half), [1, 1, 2, 4097], align_corners=True)[0, 0, :, 0]

    assert len(auto(grid)(torch.eye(2, 3)[None]).unique()) == 4097


@pytest.mark.parametrize(
    "total",
    [
        lambda y: y.diag().trace(),
        lambda y: y.dot(torch.ones_like(y)),
        lambda y: torch.linalg.vecdot(y, torch.ones_like(y)),
        lambda y: torch.trapezoid(y, dx=2),
        lambda y: y.sum_to_size(1),
        lambda y: y[:1].mul(0).index_add(0, y.new_zeros(2).long(), y),
        lambda y: y[:1].mul(0).scatter_add(0, y.new_zeros(2).long(), y),
    ],
)
def test_other_sums_may_pass_the_range_of_fp16(auto, total):
    assert auto(lambda net, x: total(net.layer(x)))(torch.full((2,), 2.0**15)) == 2**16


def test_a_later_initialize_leaves_it_alone(half):
    model = start(Net(lambda net, x: x @ x), None, "auto", half_dtype=half)
    start(nn.Linear(1, 1), None, "O2")
    assert model(torch.tensor([257.0])) == 257**2


# ---- the cast of inputs at O2 and O3 ----


@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize(
    ("dtype", "value", "words"),
    [("bf16", 999.0, "999 into 1000"), ("fp16", 2049.0, "into 2048"), ("fp16", -70000.5, "inf")],
)
def test_a_lossy_cast_of_an_input_warns_once(level, dtype, value, words):
    model = start(Net(lambda net, batch: net.layer(batch["x"])), None, level, half_dtype=dtype)
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        for harmless in (0.1, 256, 998.3897, math.inf, math.nan):
            model({"x": torch.tensor([harmless, 1.0])})
        assert not heard
        for _ in range(2):
            model({"x": torch.tensor([0.5, value])})
    (warning,) = heard
    assert words in str(warning.message)
    assert "cast_model_inputs=False" in str(warning.message)


@pytest.mark.parametrize(("level", "casts"), [("O2", False), ("O3", False), ("auto", True)])
def test_the_cast_of_inputs_can_be_chosen(level, casts):
    model = Net(lambda net, x: (x.dtype, net.layer(x).dtype))
    start(model, None, level, half_dtype="bf16", cast_model_inputs=casts)
    assert model(torch.ones(2)) == (torch.bfloat16 if casts else torch.float32, torch.bfloat16)
