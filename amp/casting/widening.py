"""Half compute on a CPU without half arithmetic: half in, fp32 inside, rounded once.

The plain form suits any op, but autograd then saves the fp32 copies. The heavy ops also have a
lean form: an autograd.Function that saves the half operands, and widens them again in backward.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from amp.casting import operands
from amp.casting.operands import Args, Kwargs
from amp.casting.settings import HALF_DTYPES, settings
from amp.torch_internals import casting as internals

Op = Callable[..., Any]
Grads = tuple[Tensor | None, ...]

# Bound before any wrapper is installed.
_convolution, _matmul, _sum = torch.convolution, torch.matmul, torch.sum

# If every operand has fewer elements, the copies cost more than the slow kernel. For square
# matrices, this many mean 2**15 multiply-adds.
SMALL_BELOW = 2**10
# With fewer rows, linear is limited by reading its weight, which torch does well in half.
_MIN_LINEAR_ROWS = 6
# See cpu.short_attention_is_slow. Fewer queries mean decoding, which has no backward.
_SHORT_SEQUENCES = range(8, 257)
# How finely a convolution splits its batch: elements in a part, and parts.
_PART_PER_THREAD, _MAX_PARTS = 2**17, 8


def may_pay_off(is_attention: bool, dtype: torch.dtype, small: bool) -> bool:
    """Never a matter of grad mode: a checkpoint has to recompute the very same values."""
    if dtype not in settings.widened:
        return is_attention and settings.widen_short_attention
    return settings.widen_small or not small


def pays_off(is_attention: bool, tensors: list[Tensor]) -> bool:
    first = tensors[0]
    small = all(_has_fixed_shape(tensor) and tensor.numel() < SMALL_BELOW for tensor in tensors)
    if not may_pay_off(is_attention, first.dtype, small):
        return False
    return first.dtype in settings.widened or (
        _has_fixed_shape(first) and first.dim() == 4 and first.size(2) in _SHORT_SEQUENCES
    )


def _has_fixed_shape(tensor: Tensor) -> bool:
    """Comparing a symbolic size would tie a compiled graph to the outcome."""
    return not tensor.is_nested and isinstance(tensor.numel(), int)


def run(name: str, op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    masks = name == "scaled_dot_product_attention"
    with internals.without_autocast():
        if name in _LEAN_FORMS and can_use_function(*args, *kwargs.values(), masks=masks):
            result = _LEAN_FORMS[name](op, *args, **kwargs)
            if result is not None:
                return result
        result = _plain(op, args, kwargs, tensors[0].dtype)
    in_place = name.endswith("_") and not name.endswith("__")
    return tensors[0].copy_(result) if in_place else result


def run_grouped(name: str, op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    """A grouped product needs rows of whole 16-byte units: 4 elements in fp32, but 8 in half."""
    # A compiler takes this op in bf16 only.
    if not internals.is_compiling():
        misaligned = any(step > 1 and step % 8 for tensor in tensors for step in tensor.stride())
        groups = max((len(tensor) for tensor in tensors if tensor.dim() == 3), default=1)
        has_rows = tensors[0].shape[:-1].numel() >= _MIN_LINEAR_ROWS * groups
        if misaligned or (tensors[0].is_cpu and has_rows and pays_off(False, tensors)):
            return run(name, op, args, kwargs, tensors)
    return op(*args, **kwargs)


def _plain(op: Op, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> Any:
    args, kwargs = operands.convert(args, kwargs, Tensor.float)
    result = op(*args, **kwargs)
    if isinstance(result, tuple):
        return tuple(tensor.to(dtype) for tensor in result)
    return result.to(dtype) if isinstance(result, Tensor) else result


def can_use_function(*values: Any, masks: bool = False) -> bool:
    # Any other dtype is a mistake, and the plain form lets torch say so.
    allowed = (*HALF_DTYPES, torch.bool) if masks else HALF_DTYPES
    return not internals.is_transforming() and all(
        type(value) in (Tensor, nn.Parameter)
        and value.dtype in allowed
        and value.layout is torch.strided
        and not value.is_nested
        for value in values
        if isinstance(value, Tensor)
    )


def _wide(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float()


def _rounded(dtype: torch.dtype, *grads: Tensor | None) -> Grads:
    return tuple(None if grad is None else grad.to(dtype) for grad in grads)


def _rows(tensor: Tensor) -> Tensor:
    # Not flatten, which a vectorized jacobian cannot batch.
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.size(-1))


# The backward methods use differentiable ops only, which is all that double backward needs.


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, op: Op) -> Tensor:
        needs_x, needs_weight = ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        if x.shape[:-1].numel() < _MIN_LINEAR_ROWS and not settings.widen_small:
            return op(x, weight, bias).detach()  # A view could not be written to in place.
        return op(x.float(), weight.float(), _wide(bias)).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, weight = ctx.saved_tensors
        dtype, grad = grad.dtype, grad.float().contiguous()
        with internals.without_autocast():
            grad_x = None if weight is None else _matmul(grad, weight.float()).to(dtype)
            grad_weight = None if x is None else _matmul(_rows(grad).T, _rows(x.float()))
            grad_bias = _sum(_rows(grad), 0) if ctx.needs_input_grad[2] else None
        return grad_x, *_rounded(dtype, grad_weight, grad_bias), None


def _linear(op: Op, /, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if weight.dim() != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    return _Linear.apply(input, weight, bias, op)


class _Product(torch.autograd.Function):
    """`op(a, b)`, or `op(addend, a, b, beta=, alpha=)`, for matrices and batches of them."""

    @staticmethod
    def forward(
        ctx: Any, a: Tensor, b: Tensor, addend: Tensor | None, op: Op, factors: Kwargs
    ) -> Tensor:
        needs_a, needs_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.shapes = (a.shape, b.shape, None if addend is None else addend.shape)
        ctx.alpha, ctx.beta = factors.get("alpha", 1), factors.get("beta", 1)
        first = () if addend is None else (addend.float(),)
        return op(*first, a.float(), b.float(), **factors).to(a.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        a, b = ctx.saved_tensors
        a_shape, b_shape, addend_shape = ctx.shapes
        dtype, grad = grad.dtype, grad.float()
        grad_a = grad_b = grad_addend = None
        if ctx.needs_input_grad[2]:
            grad_addend = (grad if ctx.beta == 1 else grad * ctx.beta).sum_to_size(addend_shape)
        if ctx.alpha != 1:
            grad = grad * ctx.alpha
        with internals.without_autocast():
            if b is not None:
                grad_a = _matmul(grad, b.float().mT).sum_to_size(a_shape).to(dtype)
            if a is not None and len(b_shape) == 2:
                # One product over all rows, in place of one per batch and then their sum.
                grad_b = _matmul(_rows(a.float()).T, _rows(grad))
            elif a is not None:
                grad_b = _matmul(a.float().mT, grad).sum_to_size(b_shape)
        return grad_a, *_rounded(dtype, grad_b, grad_addend), None, None


def _product(op: Op, /, *args: Any, **factors: Any) -> Tensor | None:
    if len(args) not in (2, 3) or not factors.keys() <= {"alpha", "beta"}:
        return None
    if not all(isinstance(arg, Tensor) for arg in args):
        return None
    *addend, a, b = args
    if a.dim() < 2 or b.dim() < 2:
        return None
    return _Product.apply(a, b, addend[0] if addend else None, op, factors)


class _Convolution(torch.autograd.Function):
    """Goes through the batch in parts: whole fp32 copies would undo most of the memory saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Args) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.bias_shape = geometry, None if bias is None else bias.shape
        weight, bias = weight.float(), _wide(bias)
        return _join(
            [
                _convolution(part.float(), weight, bias, *geometry).to(x.dtype)
                for (part,) in _split_batch(weight, x)
            ]
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        x, weight = ctx.saved_tensors
        weight, wanted = weight.float(), ctx.needs_input_grad[:3]
        parts, grad_weight, grad_bias = [], None, None
        with internals.without_autocast():
            for x_part, grad_part in _split_batch(weight, x, grad):
                part, for_weight, for_bias = torch.ops.aten.convolution_backward.default(
                    grad_part.float(), x_part.float(), weight, ctx.bias_shape, *ctx.geometry, wanted
                )
                if wanted[0]:
                    parts.append(part.to(x.dtype))
                if wanted[1]:
                    grad_weight = for_weight if grad_weight is None else grad_weight + for_weight
                if wanted[2]:
                    grad_bias = for_bias if grad_bias is None else grad_bias + for_bias
                del part
            grad_x = _join(parts) if parts else None
        return grad_x, *_rounded(x.dtype, grad_weight, grad_bias), None


def _split_batch(weight: Tensor, *batches: Tensor) -> list[tuple[Tensor, ...]]:
    # A part must keep every thread busy, and repay the reordering of the weight.
    smallest = max(_PART_PER_THREAD * torch.get_num_threads(), 4 * weight.numel())
    count = min(max(batch.numel() for batch in batches) // smallest, _MAX_PARTS)
    if count < 2:
        return [batches]
    return list(zip(*(batch.chunk(count) for batch in batches), strict=True))


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _convolve(
    dims: int, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Args
) -> Tensor | None:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    if not x.dim() == weight.dim() == dims + 2:
        return None

    def each(value: Any) -> tuple[int, ...]:
        values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
        return values * dims if len(values) == 1 else values

    if isinstance(padding, str):
        spans = [d * (k - 1) for d, k in zip(each(dilation), weight.shape[2:], strict=False)]
        if padding == "valid":
            padding = 0
        elif padding == "same" and set(each(stride)) == {1} and all(s % 2 == 0 for s in spans):
            padding = [span // 2 for span in spans]
        else:
            return None
    geometry = (*map(each, (stride, padding, dilation)), transposed, each(output_padding), groups)
    return _Convolution.apply(x, weight, bias, geometry)


def _conv(
    dims: int,
    op: Op,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    return _convolve(dims, input, weight, bias, (stride, padding, dilation, False, 0, groups))


def _conv_transpose(
    dims: int,
    op: Op,
    /,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor | None:
    geometry = (stride, padding, dilation, True, output_padding, groups)
    return _convolve(dims, input, weight, bias, geometry)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        out, logsumexp = internals.flash_attention(
            *map(_wide_rows, (q, k, v)), 0.0, causal, attn_mask=_additive(mask), scale=scale
        )
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, logsumexp, mask)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        *saved, logsumexp, mask = ctx.saved_tensors
        q, k, v, out = map(_wide_rows, saved)
        mask, scale = _additive(mask), ctx.scale
        with internals.without_autocast():
            if torch.is_grad_enabled():
                # The flash kernel's backward has no derivative, so go through the formula.
                q, k, v = (t if t.requires_grad else t.requires_grad_() for t in (q, k, v))
                out, _ = internals.math_attention(
                    q, k, v, mask, 0.0, ctx.causal, scale=scale, enable_gqa=q.size(1) != k.size(1)
                )
                grads = torch.autograd.grad(out, (q, k, v), grad.float(), create_graph=True)
            else:
                grads = internals.flash_attention_backward(
                    grad.float(), q, k, v, out, logsumexp, 0.0, ctx.causal,
                    attn_mask=mask, scale=scale,
                )  # fmt: skip
        return *_rounded(grad.dtype, *grads), None, None, None


def _wide_rows(tensor: Tensor) -> Tensor:
    """The flash kernel assumes dense rows, which a copy of overlapping windows need not have."""
    wide = tensor.float()
    return wide if wide.stride(-1) == 1 else wide.contiguous()


def _additive(mask: Tensor | None) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return _wide(mask)
    return torch.where(mask, 0.0, -math.inf).float()


def _attention(
    op: Op,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not query.numel() or not internals.picks_flash_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    ):
        return None
    return _Attention.apply(query, key, value, attn_mask, is_causal, scale)


# Each returns None for a call that it leaves to the plain form.
_LEAN_FORMS: dict[str, Op] = {
    "linear": _linear,
    "scaled_dot_product_attention": _attention,
    **dict.fromkeys(
        ("matmul", "__matmul__", "linalg.matmul", "mm", "bmm", "addmm", "baddbmm"), _product
    ),
    **{f"conv{dims}d": partial(_conv, dims) for dims in (1, 2, 3)},
    **{f"conv_transpose{dims}d": partial(_conv_transpose, dims) for dims in (1, 2, 3)},
}
