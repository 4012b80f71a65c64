"""torch's own samples of its ops, forward and backward, against float64. It takes minutes.

Each sample runs in half and in mixes with fp32, and in half again with a first operand that is
large, or far from zero. What this has found is also in test_fragile.py, which CI runs.
"""

import itertools
import os
import pkgutil

import pytest
import torch
from torch.utils import _pytree

if not os.environ.get("AMP_LONG_TESTS"):
    pytest.skip("set AMP_LONG_TESTS=1", allow_module_level=True)

from torch.testing._internal.common_methods_invocations import op_db

F32, F64 = torch.float32, torch.float64
SAMPLES, ROUNDINGS = 5, 16
CHANGES = {"plain": lambda x: x, "large": lambda x: x * 64, "far": lambda x: x + 256}

# Parts of names. These draw numbers, read undefined memory, or are no ops that a user calls.
LEFT_OUT = (
    *("empty", "rand", "dropout", "bernoulli", "normal", "uniform", "exponential", "geometric"),
    *("cauchy", "multinomial", "lowrank", "rrelu", "fractional", "resize", "as_strided"),
    *("jiterator", "native_", "masked."),
)

# These may be off, by what the rounding of a half value on the way explains. They may not raise.
ILL_CONDITIONED = {
    "gradient": "the difference of neighbours that are far from zero",
    "linalg.pinv": "of a matrix that was singular before it was rounded",
    "nn.functional.instance_norm": "less a rounded mean",
    "nn.functional.multi_head_attention_forward": "its scores pass fp16's range",
    "nn.functional.normalize": "over one element, two bf16 terms of its gradient nearly cancel",
    "nn.functional.softmin": "the gradient of a rounded probability near 1",
    "polygamma": "near its poles",
    "pow": "a factor of its gradient passes fp16's range just before the product would",
    "special.polygamma": "near its poles",
    **dict.fromkeys(("std", "var", "std_mean", "var_mean"), "less a rounded mean"),
}


def is_float(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def public_name(op):
    """Where the op is found, so that the call goes through its wrapper."""
    try:
        return f"torch:{op.name}" if pkgutil.resolve_name(f"torch:{op.name}") is op.op else None
    except AttributeError:
        return None


OPS = [
    (op, public_name(op))
    for op in op_db
    if {F32, F64} <= set(op.supported_dtypes("cpu"))
    and not op.name.startswith("_")
    and not any(part in op.name.replace("normalize", "") for part in LEFT_OUT)
]


def run(function, leaves, spec, dtypes):
    """The results and then the gradients, in float64."""
    dtypes, inputs, given = iter(dtypes), [], []
    for leaf in leaves:
        if is_float(leaf):
            leaf = leaf.detach().to(next(dtypes), copy=True).requires_grad_(leaf.requires_grad)
            inputs += [leaf] * leaf.requires_grad
            leaf = leaf.clone()
        given.append(leaf)
    args, kwargs = _pytree.tree_unflatten(given, spec)
    results = [
        torch.view_as_real(y.resolve_conj()) if y.is_complex() else y.to_dense()
        for y in _pytree.tree_leaves(function(*args, **kwargs))
        if is_float(y) or (isinstance(y, torch.Tensor) and y.is_complex())
    ]
    if ends := [y for y in results if y.requires_grad]:
        weights = [((torch.arange(y.numel()) * 5 % 7 + 1) / 8).view(y.shape).to(y) for y in ends]
        results += torch.autograd.grad(ends, inputs, weights, materialize_grads=True)
    return [y.detach().to_dense().double() for y in results]


def error(got, want):
    """The largest of any tensor, relative to its largest value."""
    worst = 0.0
    for g, w in zip(got, want, strict=True):
        g, w = g[w.isfinite()], w[w.isfinite()]
        if w.numel():
            ratio = (g - w).abs().max() / (w.abs().max() + 0.01)
            worst = max(worst, ratio.nan_to_num(torch.inf).item())
    return worst


def cases(op, half):
    """(kind, leaves, spec, float64's answer) wherever fp32 finds that, and half can hold it."""
    info = torch.finfo(half)
    samples = list(itertools.islice(op.sample_inputs("cpu", F32, op.supports_autograd), 40))
    for sample in samples[:: max(1, len(samples) // SAMPLES)]:
        leaves, spec = _pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        if not any(map(is_float, leaves)) or any(isinstance(x, torch.dtype) for x in leaves):
            continue
        for kind, change in CHANGES.items():
            rounded = [
                (change(x) if i == 0 and x.layout is torch.strided else x).to(half)
                if is_float(x)
                else x
                for i, x in enumerate(leaves)
            ]
            try:
                want, single = (run(op.op, rounded, spec, itertools.repeat(d)) for d in (F64, F32))
            except Exception:
                continue  # Large values are not in every op's domain.
            fits = all(w.nan_to_num(0, 0, 0).abs().lt(info.max).all() for w in want)
            if fits and error(single, want) < info.eps / 8:
                yield kind, rounded, spec, want


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_every_op_in_the_sweep(at_level, half, level):
    found = {}
    prepared = [(op, name, list(cases(op, half))) for op, name in OPS]
    within, eps = at_level(level, half), torch.finfo(half).eps
    for op, name, its_cases in prepared:
        function = within(pkgutil.resolve_name(name) if name else op.op)
        for kind, leaves, spec, want in its_cases:
            rest = sum(map(is_float, leaves)) - 1
            mixes = {(half, *[half] * rest)}
            if kind == "plain":
                mixes |= {(half, *[F32] * rest), (F32, *[half] * rest), (F32, *[F32] * rest)}
            for mix in mixes:
                # Only O1 may round where every operand is fp32.
                limit = eps * (ROUNDINGS / 2 if half in mix or level == "O1" else 1 / 8)
                try:
                    size = error(run(function, leaves, spec, mix), want)
                except Exception as raised:
                    found[op.name, kind] = mix, str(raised)[:80]
                    continue
                if size > limit and op.name not in ILL_CONDITIONED:
                    found[op.name, kind] = mix, size / eps
    assert not found, "\n".join(map(str, found.items()))
