"""The native wrappers do what the Python ones do, and serve the common calls by themselves."""

import contextlib
import copy
import dataclasses
import itertools
import math
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from amp import casting
from amp.casting import (
    cpu,
    lists,
    lookups,
    norms,
    operands,
    patching,
    routes,
    rules,
    treatments,
    widening,
)
from amp.casting.stand_in import stand_in
from amp.torch_internals import casting as internals
from amp.torch_internals import direct
from tests.L0.casting.test_lists import FP32_OPS, HALF_OPS, Repeat
from tests.L0.casting.test_repairs import TWO_OPERANDS
from tests.rig import needs_torchscript

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64

# Compilers know a wrapper by its id, so these last too.
PYTHON_WRAPPERS = {}


@contextlib.contextmanager
def without_native_module():
    casting.reset()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routes, "native", lambda: None)
        patch.setattr(patching, "_wrappers", PYTHON_WRAPPERS)
        try:
            yield
        finally:
            casting.reset()


@pytest.fixture
def like_a_gpu(monkeypatch):
    """After a call of this, both kinds of wrapper take CPU tensors for those of a GPU."""

    def start(level, **options):
        monkeypatch.setattr(Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(direct, "CUDA", direct.CPU)
        monkeypatch.setattr(direct, "CPU", -2)
        options = {"half_dtype": F16, "widen": "auto", **options}
        casting.activate(use_lists=level == "O1", device_types=["cpu", "cuda"], **options)

    return start


def test_the_module_is_built_and_finds_its_way_into_torch(start):
    start("O2")
    assert type(torch.mm).__module__ == type(Tensor.mm).__module__ == "amp.casting._native"


@pytest.mark.parametrize("missing", ["module", "function"])
def test_what_is_missing_leaves_everything_to_python(monkeypatch, missing):
    if missing == "module":
        monkeypatch.setitem(sys.modules, "amp.casting._native", None)
    else:
        monkeypatch.setitem(direct._SYMBOLS, "dtype", "a_function_that_torch_has_dropped")
    assert routes.native.__wrapped__() is None


# ---- every kind of op and every mix of dtypes, with a spy in the op's place ----


def described(value):
    if isinstance(value, Tensor):
        return value.dtype, value.item() if value.dim() == 0 else None
    if isinstance(value, dict):
        return {key: described(item) for key, item in value.items()}
    return type(value)(map(described, value)) if isinstance(value, (list, tuple)) else value


def spy_for(name):
    """Returns what it is given, after what torch's own autocast kernel would do to that."""

    def spy(*args, **kwargs):
        has_text = any(isinstance(value, str) for value in (*args, *kwargs.values()))
        if name in lists.NATIVE_AUTOCAST and torch.is_autocast_enabled("cpu") and not has_text:
            half = torch.get_autocast_dtype("cpu")
            args, kwargs = operands.convert(args, kwargs, lambda x: x.to(half))
        return described(args), described(kwargs)

    return spy


def calls(name):
    """Arguments that need not suit the op, only its wrapper."""
    its = rules.rules_of(name)
    keyword = (its.mask or its.leader or (0, "input"))[1]
    for size in (2, widening.SMALL_BELOW):
        tensors = [torch.ones(size, dtype=dtype) for dtype in (F32, F16, BF16, F64, torch.int64)]
        for a, b, c in itertools.product(tensors, tensors, tensors[:3]):
            if its.einsum:
                yield from (((equation, (a, b, c)), {}) for equation in ("i,i,i", "i,j,k"))
                continue
            yield (a, b, c), {}
            if its.assigns or size > 2:
                continue
            yield (a, b, c, c), {}
            yield (c, c, b, a), {}
            yield (), {"bias": a, "running_mean": b, keyword: c}
            if not its.running_norm:
                yield (c, [a, b]), {}
    if its.einsum or its.running_norm:
        return
    numbers = [0, 1, True, 0.5, 1e-12, 1e-45, 65504, 65505, -1e9, 10**30, 3.4e38, -math.inf]
    scalars = [torch.tensor(1e9, dtype=dtype) for dtype in (F32, F64, BF16)]
    for x in (torch.ones(2, dtype=dtype) for dtype in (F32, F16, BF16)):
        for number in (*numbers, *scalars):
            yield (x, 70000, number), {}
            yield (x, x, number), {}
            if not its.assigns:
                yield (x,), {"value": number}
                yield ((2,), number), {"dtype": x.dtype}
        if not its.assigns:
            yield from (((x, 0, extra), {}) for extra in (None, F16, F32))
            yield from (((x, x), {"dtype": dtype}) for dtype in (None, F16, F32))
            yield from (((x, x), {"out": out}) for out in (None, x, x.float()))
            yield (x, x, None, 1, "same"), {}


def kind_of(name):
    its = rules.rules_of(name)
    return dataclasses.replace(its, concern=its.concern.kind == "OPTION")


def outcome(function, args, kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        return type(error), str(error)


SETTINGS = {
    "O2": {},
    "O2, nothing widened": {"widen": False},
    "O2, all widened": {"widen": True},
    "O1": {},
    "O1, bf16, nothing widened": {"half_dtype": BF16, "widen": False},
    "O1, bans": {"ban": True},
    "O1, casts off": {},
    "O1, another thread": {"widen": False},
    "O2, GPU": {},
    "O1, GPU": {},
    "O1, bf16, GPU": {"half_dtype": BF16},
    "auto": {"auto": True, "widen": False},
}
# The others vary what the ops that always compute in fp32 do not depend on.
MAIN_SETTINGS = ("O2", "O1", "O1, bf16, GPU", "auto")


@pytest.mark.parametrize("setting", SETTINGS)
def test_an_op_is_given_the_same_arguments(monkeypatch, like_a_gpu, setting):
    monkeypatch.setattr(cpu, "has_arithmetic", lambda dtype: dtype is BF16)
    for module in (lookups, norms, widening):
        monkeypatch.setattr(module, "run", lambda *_, name=module.__name__: name)
    level, options = setting[:2], SETTINGS[setting]
    if "GPU" in setting:
        like_a_gpu(level, **options)
    else:
        options = {"half_dtype": F16, "widen": "auto", **options}
        casting.activate(use_lists=level == "O1", device_types=["cpu"], **options)

    def differences():
        found = []
        for name in {kind_of(name): name for name in rules.names_to_wrap()}.values():
            its_rules, spy = rules.rules_of(name), spy_for(name)
            if (its_rules.fp32_inside or its_rules.reads) and setting not in MAIN_SETTINGS:
                continue
            treat = treatments.treatment(name, spy)
            wrapper = stand_in(spy, treat, "torch.Tensor", name, its_rules)
            for args, kwargs in calls(name):
                got, want = (outcome(f, args, kwargs) for f in (wrapper, wrapper.in_python))
                if got != want:
                    found.append((name, described(args), described(kwargs), got, want))
        return found

    if "thread" in setting:
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(differences).result()[:3] == []
    elif "auto" in setting:
        with torch.autocast("cpu", F16, cache_enabled=False):
            assert differences()[:3] == []
    else:
        with casting.disable_casts() if "off" in setting else contextlib.nullcontext():
            assert differences()[:3] == []


# ---- real ops ----


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("widen", ["auto", False])
def test_results_and_gradients_have_the_same_bits(start, device, half, level, widen):
    ops = TWO_OPERANDS | {
        f"{kind}: {name}": lambda a, b, op=op: op(a) + op(b)
        for kind, table in (("half", HALF_OPS), ("fp32", FP32_OPS))
        for name, op in table.items()
    }

    def run(op, dtypes):
        a = torch.tensor([[7, 2, 4], [1, 6, 3], [2, 5, 7]], device=device) / 9
        a, b = (nn.Parameter(x.to(d)) for x, d in zip((a, 1 - a.T), dtypes, strict=True))
        y = op(a, b)
        return y, torch.autograd.grad(y.flatten()[-1], (a, b), materialize_grads=True)

    def results():
        start(level, half=half, widen=widen)
        mixes = list(itertools.product((F32, half), repeat=2))
        return {(name, mix): run(op, mix) for name, op in ops.items() for mix in mixes}

    with without_native_module():
        want = results()
        assert type(torch.mm).__module__ == "amp.casting.stand_in"
    torch.testing.assert_close(results(), want, rtol=0, atol=0, equal_nan=True)


def test_the_python_wrappers_compile_and_pickle(start):
    with without_native_module():
        model, x = start("O1", nn.Sequential(nn.Linear(4, 4), nn.Softmax(-1))), torch.randn(2, 4)
        assert torch.equal(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))
        assert pickle.loads(pickle.dumps(Tensor.softmax)) is Tensor.softmax
        torch.compiler.reset()


# ---- no Python ----


def assign(target, index, value):
    target[index] = value


IDLE = {
    "function": lambda x, mask: F.linear(x, x, bias=x[0]),
    "method": lambda x, mask: x.matmul(x),
    "operator": lambda x, mask: x @ x,
    "einsum": lambda x, mask: torch.einsum("ij,jk", x, x),
    "attention": lambda x, mask: F.scaled_dot_product_attention(x[None], x[None], x[None], mask),
    "assignment of a number": lambda x, mask: assign(x, (..., slice(1)), 2.5),
    "assignment of a tensor": lambda x, mask: assign(x, [1, 0], x * 2),
    "fill": lambda x, mask: x.masked_fill(mask, torch.finfo(x.dtype).min),
    "infinite fill": lambda x, mask: torch.where(mask, x, -math.inf),
    "constructor": lambda x, mask: torch.full(x.shape, -1e4, dtype=x.dtype, device=x.device),
    "bound": lambda x, mask: x.clamp(min=1e-4, max=6),
    "named dtype": lambda x, mask: F.softmax(x, -1, dtype=F32),
}


@pytest.mark.parametrize("name", IDLE)
@pytest.mark.parametrize("state", ["O2", "O2, fp32", "O1", "O1, off", "O1, autocast off", "fp64"])
def test_a_wrapper_with_nothing_to_do_runs_no_python(
    monkeypatch, start, lines_of_amp, device, state, name
):
    monkeypatch.setattr(cpu, "short_attention_is_slow", lambda: False)
    dtype = {"O2": F16, "O1": F16, "fp64": F64}.get(state, F32)
    x = torch.ones(2, 2, dtype=dtype, device=device)
    mask = x > 0
    start("O2" if "O2" in state else "O1")
    IDLE["einsum"](torch.ones(2, 2), None)  # An equation is read once.
    blocks = {
        "O1, off": casting.disable_casts(),
        "O1, autocast off": torch.autocast(device.type, enabled=False),
    }
    with blocks.get(state, contextlib.nullcontext()):
        assert lines_of_amp(lambda: IDLE[name](x, mask)) == 0


@pytest.mark.parametrize("where", ["cpu", "meta", "like a GPU"])
def test_norms_with_fp32_state_or_off_the_cpu_run_no_python(start, like_a_gpu, lines_of_amp, where):
    device = "meta" if where == "meta" else "cpu"
    x = torch.randn(4, 2, dtype=F16, device=device)
    batch, layer = nn.BatchNorm1d(2, device=device), nn.LayerNorm(2, dtype=F16, device=device)
    (like_a_gpu if where == "like a GPU" else start)("O2")
    assert lines_of_amp(lambda: batch(x)) == 0
    assert (lines_of_amp(lambda: layer(x)) == 0) is (where != "cpu")


def test_an_o1_forward_on_a_gpu_runs_only_its_hooks(like_a_gpu, lines_of_amp):
    def build(layers):
        block = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
        model = nn.Sequential(*(copy.deepcopy(block) for _ in range(layers)), nn.LogSoftmax(-1))
        options = {"dtype": None, "keep_batchnorm_fp32": False, "output_dtype": None}
        casting.plan_conversion([model], use_lists=True, **options).apply()
        assert model(x).dtype is F32
        return lambda: model(x)

    x = torch.randn(2, 4, 32)
    like_a_gpu("O1")
    assert lines_of_amp(build(3)) == lines_of_amp(build(0))


# ---- torch's own autocast ----


def casts_of(work):
    """Who made each cast of the forward: "amp", or the op whose autocast kernel did."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        work()
    callers = [e.cpu_parent.cpu_parent for e in profile.events() if e.name == "aten::_to_copy"]
    return ["amp" if caller is None else caller.name.removeprefix("aten::") for caller in callers]


def test_torch_casts_for_the_ops_that_keep_its_kernel(start):
    x, image = torch.ones(2, 2), torch.ones(1, 1, 3)
    start("O1", widen=False)
    assert casts_of(lambda: F.linear(x, x)) == ["linear"] * 2
    assert casts_of(lambda: F.conv1d(image, image))[:2] == ["conv1d"] * 2
    assert casts_of(lambda: F.conv1d(image, image, padding="same"))[:2] == ["amp"] * 2
    assert casts_of(lambda: x @ x) == ["amp"] * 2


def test_torch_has_those_kernels_on_both_devices():
    assert internals.autocast_has(("cpu", "cuda"), lists.NATIVE_AUTOCAST)
    assert not internals.autocast_has(("cuda",), ("linear", "relu"))


def test_torch_does_not_cast_while_its_cache_is_on(start):
    weight, x = nn.Parameter(torch.ones(1, 1)), torch.ones(1)
    start("O1", half=BF16, widen=False)
    with torch.autocast("cpu", BF16, cache_enabled=True):
        torch.cat([F.linear(x, weight) for _ in range(512)]).sum().backward()
        weight.data.add_(1)
        assert F.linear(x, weight).item() == 2
    assert weight.grad.item() == 512


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_transforms_see_the_casts(start):
    x, weight = torch.randn(3, 4), torch.randn(5, 4)
    start("O1", widen=False)
    want = F.linear(x, weight)
    assert torch.equal(torch.vmap(F.linear, (0, None))(x, weight), want)
    assert torch.equal(torch.func.vjp(F.linear, x, weight)[0], want)
    assert torch.equal(torch.func.functionalize(F.linear)(x, weight), want)
    graph = make_fx(lambda x, weight: F.linear(x, weight), pre_dispatch=True)(x, weight)
    casting.reset()
    torch.testing.assert_close(graph(x, weight), want, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_a_trace_keeps_the_casts_that_torch_made(start):
    model, x = start("O1", nn.Linear(4, 4), widen=False), torch.randn(2, 4)
    traced = torch.jit.trace(model, x)
    nn.init.normal_(model.weight)
    want = model(x)
    casting.reset()
    torch.testing.assert_close(traced(x), want, rtol=0, atol=0)


def test_a_symbolic_size_behind_a_plain_tensor_stays_one(monkeypatch, start):
    monkeypatch.setattr(cpu, "has_arithmetic", lambda dtype: False)
    start("O1")
    mapped = torch.vmap(lambda x: torch.mm(x, x.T))
    function = torch.compile(mapped, backend="aot_eager", fullgraph=True, dynamic=True)
    function(torch.ones(2, 3, 4))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert function(torch.ones(5, 6, 7)).unique().tolist() == [7]
    torch.compiler.reset()


# ---- weights ----


@pytest.mark.parametrize(("cache", "casts"), [(True, [2, 1, 1]), (False, [4, 4, 4])])
def test_a_shared_weight_is_cast_once_when_it_is_known(start, cache, casts):
    model, counts = start("O1", Repeat(4, width=2), widen=False, cache=cache), []
    fresh, x = pickle.dumps(model._forward_pre_hooks), torch.ones(2, dtype=F16)
    for _ in casts:
        # The other cast is that of the result.
        counts.append(len(casts_of(lambda: model(x))) - 1)
    assert counts == casts
    assert pickle.dumps(model._forward_pre_hooks) == fresh


# ---- the object ----


def test_modes_and_proxies_see_the_wrapper(start):
    class Record(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    class Proxy:
        __torch_function__ = classmethod(Record.__torch_function__)

    x = torch.ones(2, 2)
    start("O2")
    assert torch.mm(x, Proxy()) is torch.mm
    with Record():
        seen = torch.mm(x, x)
    assert seen is torch.mm


def test_calls_and_errors_leak_no_reference(start):
    x, weight, wrong = torch.ones(2, 2), nn.Parameter(torch.ones(2, 2)), torch.ones(3, 3)

    class Net(nn.Module):
        def forward(self):
            torch.einsum("ij,jk", [x, weight]).softmax(dim=0)
            with pytest.raises(RuntimeError, match="cannot be multiplied"):
                x.mm(mat2=wrong)

    model = start("O1", Net(), widen=False)
    model()
    watched = (x, weight, wrong, torch.mm, Tensor.mm, Tensor.softmax)
    before = list(map(sys.getrefcount, watched))
    for _ in range(10):
        model()
    assert list(map(sys.getrefcount, watched)) == before


def test_an_assignment_fails_as_it_does_in_torch(start):
    start("O2")
    x = torch.zeros(2)
    assert x.__setitem__(1, 3) is None
    assert x.tolist() == [0, 3]
    with pytest.raises(IndexError):
        x[2] = 1
    with pytest.raises(TypeError, match="requires"):
        Tensor.__setitem__([0], 0, 1)


def test_a_wrapper_binds_like_its_op_and_can_die(start):
    start("O1")
    x = torch.ones(2, 2)
    bound = x.mm
    assert (bound.__self__ is x, bound.__name__, bound(x).dtype) == (True, "mm", F16)
    assert Tensor.mm.__call__(x, mat2=x).dtype is F16
    wrapper = stand_in(x.add, lambda args, kwargs: args, "torch", "add")
    assert wrapper(1) == (1,)
    reference = weakref.ref(wrapper)
    del wrapper
    assert reference() is None
