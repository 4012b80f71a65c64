"""Ops that torch gets wrong in half, on long or large inputs, against float64."""

import contextlib
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
aten = torch.ops.aten
TERMS = 5000


class AddsLikeAGpu(TorchDispatchMode):
    """Adds each term to its half element in turn, and refuses the half ops that do so inside."""

    REFUSED = (
        *("scatter_add", "scatter_reduce", "index_reduce", "put", "cumsum", "cumprod", "addbmm"),
        *("replication_pad2d_backward", "grid_sampler_2d_backward"),
        *(f"upsample_{mode}_backward" for mode in ("linear1d", "bilinear2d", "bicubic2d")),
    )

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if (kwargs.get("dtype") or getattr(args[0], "dtype", None)) in (F16, BF16):
            assert name not in self.REFUSED
            if name == "index_add":
                total, dim, index, source = args
                places = torch.arange(total.numel()).view(total.shape).index_select(dim, index)
                flat = aten.index_add(
                    total.flatten(), 0, places.flatten(), source.flatten(), **kwargs
                )
                result = flat.view(total.shape)
                return total.copy_(result) if op is aten.index_add_.default else result
        return op(*args, **kwargs)


def same(x, *shape):
    """An index that names element 1 again and again."""
    return torch.ones(shape or TERMS, dtype=torch.long, device=x.device)


def written(target, write):
    target = target.clone()
    assert write(target) is target
    return target


def blend(mode, size):
    return lambda x: F.interpolate(x, size, mode=mode)


VECTORS, ROWS = [(3,), (TERMS,)], [(3, 2), (TERMS, 2)]

# name: (function, the shapes of its operands)
REPEATS = {
    "index_add": (lambda x, y: x.index_add(0, same(x), y), VECTORS),
    "index_add_": (lambda x, y: written(x, lambda z: z.index_add_(0, same(x), y)), ROWS),
    "index_add_, large": (
        lambda x, y: written(x, lambda z: z.index_add_(-1, same(x).int(), y, alpha=0.5)),
        [(2, 3 * TERMS), (2, TERMS)],
    ),
    "index_add_, view": (
        lambda x, y: written(x, lambda z: (z[:, 0].index_add_(0, same(x), y), z)[1]),
        [(3, 2), (TERMS,)],
    ),
    "index_add, keywords": (
        lambda x, y: torch.index_add(source=y, index=same(x), dim=0, input=x),
        ROWS,
    ),
    "scatter_add": (lambda x, y: x.scatter_add(0, same(x, TERMS, 2), y), ROWS),
    "scatter_add_": (lambda x, y: written(x, lambda z: z.scatter_add_(0, same(x), y)), VECTORS),
    "scatter": (lambda x: x * x.detach().scatter(0, same(x), 1.0, reduce="add"), [(3,)]),
    "scatter_reduce": (lambda x, y: x.scatter_reduce(0, same(x), y, "mean"), VECTORS),
    "index_reduce": (lambda x, y: x.index_reduce(0, same(x), y, "mean"), ROWS),
    "index_put": (lambda x, y: x.index_put((same(x),), y, True), ROWS),
    "index_put_": (
        lambda x, y: written(x, lambda z: z.index_put_((same(x),), y, accumulate=True)),
        VECTORS,
    ),
    "put": (lambda x, y: x.put(same(x), y, accumulate=True), VECTORS),
    "segment_reduce": (
        lambda x: torch.segment_reduce(x, "sum", lengths=same(x, 1) * TERMS),
        [(TERMS,)],
    ),
    "fold": (lambda x: F.fold(x, (1, 800), (1, 400)), [(1, 400, 401)]),
    "index_select": (lambda x: x.index_select(0, same(x)), [(3,)]),
    "index_select, large": (lambda x: torch.index_select(x, 1, same(x)), [(2, 3 * TERMS)]),
    "gather": (lambda x: x.gather(dim=-1, index=same(x, 2, TERMS)), [(2, 3)]),
    "take": (lambda x: x.take(same(x)), [(3,)]),
    "take_along_dim": (lambda x: x.take_along_dim(same(x, 1, TERMS), 1), [(2, 3)]),
    "repeat_interleave": (lambda x: x.repeat_interleave(same(x, 2) * TERMS, 0), [(2, 2)]),
    "repeat_interleave, one count": (lambda x: x.repeat_interleave(TERMS), [(2,)]),
    "replicate": (lambda x: F.pad(x, (64, 64, 64, 64), "replicate"), [(1, 1, 2, 2)]),
    "linear": (blend("linear", TERMS), [(1, 1, 2)]),
    "bilinear": (blend("bilinear", 96), [(1, 1, 2, 2)]),
    "bicubic": (blend("bicubic", 96), [(1, 1, 2, 2)]),
    "grid_sample": (
        lambda x: F.grid_sample(x, x.new_zeros(1, 1, TERMS, 2), align_corners=True),
        [(1, 1, 3, 3)],
    ),
    "cumsum": (lambda x: x.cumsum(0), [(TERMS, 2)]),
    "cumprod": (lambda x: x.cumprod(0), [(8, 2)]),
    "addbmm": (lambda x, a, b: x.addbmm(a, b), [(1, 1), (1000, 1, 1), (1000, 1, 1)]),
}

# name: (function, the shape of its operand, the size of its values)
RANGES = {
    "logsumexp": (lambda x: x.logsumexp(1), (2, 2), 256),
    "special.logsumexp": (lambda x: torch.special.logsumexp(x, 0), (70000,), 1),
    "log_softmax": (lambda x: F.log_softmax(x, 0), (70000,), 2**-10),
    "special.log_softmax": (lambda x: torch.special.log_softmax(x, 1), (1, 70000), 2**-10),
    "nanmean": (lambda x: x.nanmean(), (70000,), 1),
    "prod": (lambda x: torch.cat([x, 1 / x.detach().flip(0)]).prod(), (2,), 512),
    "normalize": (lambda x: F.normalize(x), (2, 1024), 4096),
    "local_response_norm": (lambda x: F.local_response_norm(x, 2, 1e-8), (1, 4, 4), 512),
    "lp_pool": (lambda x: F.lp_pool2d(x, 2, 2), (1, 4, 4), 512),
    "norm": (lambda x: x.norm(3), (8,), 512),
    "linalg.norm": (lambda x: torch.linalg.norm(x, ord=4), (8,), 512),
    "dist": (lambda x: torch.dist(x, torch.zeros_like(x), 3), (8,), 512),
    "pairwise_distance": (lambda x: F.pairwise_distance(x, -x.detach(), 3), (2, 8), 512),
    "cov": (lambda x: x.cov(), (2, 512), 512),
    "asinh": (lambda x: x.asinh(), (8,), 512),
    "acosh": (lambda x: x.acosh(), (8,), 512),
    "sinc": (lambda x: x.sinc(), (8,), 32),
    "atan2": (lambda x: torch.atan2(x, x.detach().flip(0)), (8,), 2**-10),
}


@contextlib.contextmanager
def named(case):
    """For tests that go through a table, since installing the wrappers takes longer than a case."""
    try:
        yield
    except Exception as error:
        raise AssertionError(case) from error


def compare(function, values, half, roundings=2):
    """`values` are rounded first, so what is left is the op's own error."""
    narrow = [value.to(half).requires_grad_() for value in values]
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    got, want = function(*narrow), function(*wide)
    grad = (torch.rand_like(want) + 0.5).to(half)
    for g, w in zip(
        (got, *torch.autograd.grad(got, narrow, grad.to(got.dtype))),
        (want, *torch.autograd.grad(want, wide, grad.double())),
        strict=True,
    ):
        info = torch.finfo(half)
        assert (g - w).abs().max() <= roundings * info.eps / 2 * (w.abs().max() + info.tiny)
    return got


@pytest.mark.filterwarnings("ignore:.*(beta|deprecated)")
@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_sums_over_repeated_indices(at_level, device, half, level):
    within = at_level(level, half)
    for name, (function, shapes) in REPEATS.items():
        with named(name):
            values = [torch.rand(shape, device=device) + 0.5 for shape in shapes]
            got = compare(within(function), values, half)
            assert level != "O2" or got.dtype is half
            if device.type == "cpu":
                with AddsLikeAGpu():
                    compare(within(function), values, half)


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_values_that_pass_the_range_on_the_way(at_level, device, half, level):
    within = at_level(level, half)
    for name, (function, shape, size) in RANGES.items():
        with named(name):
            # A chain of half ops that stays in range is left alone, and rounds several times.
            values = (torch.rand(shape, device=device) / 2 + 0.5) * size
            compare(within(function), [values], half, 6)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_the_plainest_cases_are_exact(start, half, level):
    start(level, half=half)
    x = torch.full((2,), 256.0, dtype=half, requires_grad=True)
    assert torch.autograd.grad(x.logsumexp(0), x)[0].tolist() == pytest.approx([0.5, 0.5], 1e-4)
    logs = torch.zeros(70000, dtype=half).log_softmax(0)
    assert logs[0].item() == pytest.approx(-math.log(70000), torch.finfo(half).eps)
    large, out = torch.full((1, 1024), 2048.0, dtype=half), torch.empty(1, 1024, dtype=half)
    F.normalize(large, 2, 1, 1e-12, out)
    assert out.unique().tolist() == F.normalize(large).unique().tolist() == [1 / 32]
    ones = torch.ones(4096, dtype=half)
    torch.index_add(ones[:2] * 0, 0, same(x, 4096), ones, out=(out := ones.new_empty(2)))
    assert out.tolist() == [0, 4096]


@pytest.mark.parametrize("transform", ["compile", "grad", "vmap", "twice", "batched"])
@pytest.mark.parametrize("name", ["index_select", "gather", "index_add"])
def test_repeats_under_transforms(start, name, transform):
    def loss(x):
        index = same(x, 1024)
        if name == "index_add":
            return x.index_add(0, index, x[:1].expand(1024)).float().square().sum() / 2
        return getattr(x, name)(0, index).float().square().sum() / 2

    def gradient(x):
        if transform == "grad":
            return torch.func.grad(loss)(x)
        x.requires_grad_()
        if transform == "compile":
            y = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=False)(x)
        else:
            y = torch.vmap(loss)(x[None])[0] if transform == "vmap" else loss(x)
        if transform == "twice":
            y = torch.autograd.grad(y, x, create_graph=True)[0].sum()
        if transform == "batched":
            return torch.vmap(lambda v: torch.autograd.grad(y, x, v)[0])(y.new_ones(2))
        return torch.autograd.grad(y, x)[0]

    want = gradient(torch.ones(2))
    start("O2", half=BF16)
    torch.testing.assert_close(gradient(torch.ones(2, dtype=BF16)), want.to(BF16))
    torch.compiler.reset()


def test_repeats_save_only_their_indices(start):
    x, index, saved = torch.ones(64, 4, dtype=F16, requires_grad=True), same(torch.ones(()), 32), []
    start("O2")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.dtype), lambda t: t):
        x.index_add(0, index, x.index_select(0, index)).gather(0, index[:, None])
    assert saved == [torch.long] * 3


def test_a_wrong_sum_is_refused_and_changes_nothing(start):
    start("O2")
    total, index = torch.zeros(64, dtype=F16), torch.arange(16)
    with pytest.raises(IndexError):
        total.index_add_(0, index + 60, total[:16] + 1)
    with pytest.raises(RuntimeError, match="Number of indices"):
        total.index_add_(0, index, total[:17] + 1)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        total.requires_grad_().index_add_(0, index, total[:16] + 1)
    assert not total.any()


PLAIN_CALLS = {
    "a read with no gradient": lambda x, i: x.detach().index_select(0, i).gather(0, i[:, None]),
    "one count": lambda x, i: x.repeat_interleave(2, dim=0),
    "no accumulation": lambda x, i: x.index_put((i,), x, accumulate=False).scatter(0, i[None], 1),
    "padding": lambda x, i: F.pad(x, (1, 1)),
    "the usual norms": lambda x, i: x.norm() + torch.linalg.vector_norm(x, 1),
    "fp32": lambda x, i: x.float().index_add(0, i, x.float()).gather(0, i[None]).cumsum(0),
}


@pytest.mark.parametrize("name", PLAIN_CALLS)
def test_a_call_that_needs_no_repair_runs_no_python(start, lines_of_amp, name):
    x, index = torch.ones(2, 2, dtype=F16, requires_grad=True), torch.arange(2)
    start("O2")
    assert lines_of_amp(lambda: PLAIN_CALLS[name](x, index)) == 0


# ---- draws ----


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_draw_does_not_round_to_zero(start, level):
    assert not torch.empty(4096, dtype=F16).exponential_(1e6).all()
    start(level)
    assert torch.empty(4096, dtype=F16).exponential_(1e6).all()


@pytest.mark.parametrize("hard", [False, True])
def test_gumbel_softmax_and_multinomial_draw_as_in_fp32(start, half, hard):
    def draw(logits):
        torch.manual_seed(0)
        return F.gumbel_softmax(logits, 1e-3, hard), torch.multinomial(logits, 4)

    logits = (torch.rand(64, 64) + 100).to(half)
    soft, chosen = draw(logits.float())
    start("O2", half=half)
    torch.testing.assert_close(draw(logits), (soft.to(half), chosen), rtol=0, atol=0)


# ---- outer products at O1 ----

# Each takes a column of frequencies and a row of positions.
OUTER_PRODUCTS = {
    "operator": lambda a, b: a @ b,
    "batched": lambda a, b: (a[None].expand(2, -1, -1) @ b[None])[0],
    "keywords": lambda a, b: torch.matmul(other=b, input=a),
    "linalg.matmul": lambda a, b: torch.linalg.matmul(a, b),
    "vector": lambda a, b: a[0] @ b,
    "mm": lambda a, b: a.mm(b),
    "bmm": lambda a, b: torch.bmm(a[None], b[None]),
    "mv": lambda a, b: b.T.mv(a[0]),
    "addmm": lambda a, b: torch.addmm(b, a, b),
    "addmv": lambda a, b: torch.addmv(b[0], b.T, a[0]),
    "baddbmm": lambda a, b: torch.baddbmm(b, batch1=a[None], batch2=b[None]),
    "inner": lambda a, b: torch.inner(a, b.T),
    "outer": lambda a, b: torch.outer(a[:, 0], b[0]),
    "kron": lambda a, b: torch.kron(a, b),
    "linear": lambda a, b: F.linear(b.T, a),
    "einsum": lambda a, b: torch.einsum("i,j->ij", a[:, 0], b[0]),
    "einsum over 1": lambda a, b: torch.einsum("ik, kj", a, b),
    "einsum with dots": lambda a, b: torch.einsum("...ik,...kj->...ij", a[None], b[None]),
    "tensordot": lambda a, b: torch.tensordot(a[:, 0], b[0], 0),
    "tensordot over 1": lambda a, b: torch.tensordot(a, b, 1),
    "multi_dot": lambda a, b: torch.linalg.multi_dot([a, b]),
}


def test_an_outer_product_is_not_rounded(start, device, half):
    a = torch.tensor([[1.0], [0.1]], device=device)
    b = torch.tensor([[4097.0, 4098.0, 4099.0]], device=device)
    wanted = {name: product(a, b) for name, product in OUTER_PRODUCTS.items()}
    start("O1", half=half)
    for name, product in OUTER_PRODUCTS.items():
        with named(name):
            torch.testing.assert_close(product(a, b), wanted[name], rtol=0, atol=0)
    assert (a.to(half) @ b)[0, 2].cos().item() == pytest.approx(math.cos(4099))


def test_other_thin_products_are_still_cast(start):
    row, layer = torch.ones(1, 3), torch.nn.Linear(1, 1)
    start("O1")
    products = [
        row @ row.T,
        torch.einsum("bi,bi->b", row, row),
        torch.tensordot(row, row, 2),
        torch.addbmm(row, torch.ones(2, 1, 1), torch.ones(2, 1, 3)),
        layer(row.T),
    ]
    assert {product.dtype for product in products} == {F16}


def test_a_compiled_outer_product_is_not_rounded(start):
    start("O1")
    product = torch.compile(lambda a, b: a @ b, backend="aot_eager", fullgraph=True, dynamic=True)
    assert product(torch.ones(2, 1), torch.full((1, 3), 4099.0)).unique().tolist() == [4099]
    torch.compiler.reset()
