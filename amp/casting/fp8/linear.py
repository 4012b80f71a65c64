"""A linear layer's products, on operands in fp8 with one scale for each tensor."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.casting.fp8 import devices
from amp.kernels import fp8_casts, fp8_memos
from amp.kernels.fp8_casts import E4M3, E5M2, Cast, in_torch
from amp.torch_internals import fp8 as internals
from amp.torch_internals.casting import is_mapping, without_autocast
from amp.torch_internals.diagnostics import unseen_by_modes

FORMATS = {"input": E4M3, "weight": E4M3, "gradient": E5M2}
# Gets a key of FORMATS, that operand, and the inverse of its scale.
Listener = Callable[[str, Tensor, Tensor], None]


class Eager(NamedTuple):
    """What a call has only outside compiled code."""

    weight: fp8_memos.WeightMemo | None  # None without the native kernels
    trains: bool
    listeners: dict[int, Listener]

    def show(self, role: str, operand: Tensor, cast: Cast) -> None:
        for listener in self.listeners.values():
            listener(role, operand, cast.inverse)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    gathered: bool,
    eager: Eager | None,
) -> Tensor:
    """The result has `dtype`. A `gathered` weight is there only while FSDP runs its module."""
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, dtype, gathered, eager)
    return _output(x, *_operands(x, weight, False, False, eager), bias, dtype)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        gathered: bool,
        eager: Eager | None,
    ) -> Tensor:
        for_x, for_weight = ctx.needs_input_grad[:2]
        x8, w8 = _operands(x, weight, for_weight, for_x and not gathered, eager)
        # An fp8 copy of each whole weight would undo the sharding, and the weight costs nothing.
        saved_weight = (weight, None) if gathered else (w8.turned, w8.inverse)
        ctx.save_for_backward(
            *((x8.turned, x8.inverse) if for_weight else (None, None)),
            *(saved_weight if for_x else (None, None)),
        )
        ctx.dtypes = x.dtype, weight.dtype, dtype if bias is None else bias.dtype
        ctx.gathered, ctx.eager = gathered, eager
        if eager is not None and eager.listeners:
            eager.show("input", x, x8)
            eager.show("weight", weight, w8)
        return _output(x, x8, w8, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.eager is not None and torch.is_grad_enabled():
            raise RuntimeError(
                "An fp8 layer saves only rounded operands, so its gradient has no gradient, as "
                "create_graph=True asks. Leave the layer out with fp8=amp.Fp8(modules=...)."
            )
        x_turned, x_inverse, w_turned, w_inverse = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        cast = in_torch
        if ctx.eager is not None and ctx.eager.weight is not None and _is_plain(grad):
            cast, ctx.eager.weight.has_had_backward = fp8_casts.natively, True
        dx = dw = db = None
        if for_x or for_weight:
            g8 = cast(grad, E5M2, for_x, for_weight)
            if ctx.eager is not None and ctx.eager.listeners:
                ctx.eager.show("gradient", grad, g8)
        if for_x:
            if ctx.gathered:
                _, w_turned, w_inverse, _ = cast(w_turned, E4M3, False, True)
            dx = _product(g8.plain, g8.inverse, w_turned, w_inverse, ctx.dtypes[0])
            dx = dx.view(*grad.shape[:-1], -1)
        if for_weight:
            dw = _product(g8.turned, g8.inverse, x_turned, x_inverse, ctx.dtypes[1])
        if for_bias:
            db = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=ctx.dtypes[2])
        return dx, dw, db, None, None, None


def _is_plain(grad: Tensor) -> bool:
    """A backward may be compiled or mapped though its forward was not."""
    return not torch.compiler.is_dynamo_compiling() and type(grad) is Tensor and not is_mapping()


def _operands(
    x: Tensor, weight: Tensor, turns_x: bool, turns_weight: bool, eager: Eager | None
) -> tuple[Cast, Cast]:
    if eager is None or eager.weight is None:
        return in_torch(x, E4M3, True, turns_x), in_torch(weight, E4M3, True, turns_weight)
    # A selective checkpoint counts the ops that it sees, and its second run may find other casts.
    with unseen_by_modes():
        x8 = fp8_memos.latest_input.cast(x, turns_x)
        return x8, eager.weight.cast(weight, turns_weight, eager.trains)


def _output(x: Tensor, x8: Cast, w8: Cast, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if bias is not None:
        bias = bias.to(dtype).contiguous()
    out = _product(x8.plain, x8.inverse, w8.plain, w8.inverse, dtype, bias, fast_sums=True)
    return out if x.dim() == 2 else internals.reshaped(out, (*x.shape[:-1], out.shape[1]))


def _product(
    a: Any,
    a_inverse: Tensor,
    b: Any,
    b_inverse: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    fast_sums: bool = False,
) -> Tensor:
    """`a` times the transpose of `b`: a GPU sums along the rows of both."""
    operands = a, b.t(), a_inverse, b_inverse, bias, None, dtype, fast_sums
    if a.is_cuda and devices.has_scaled_mm(a.device):
        return internals.scaled_mm(*operands)
    # Any other product is made of fp32 ops, which autocast would round.
    compiles = torch.compiler.is_dynamo_compiling()
    with torch.autocast(a.device.type, enabled=False) if compiles else without_autocast():
        if devices.has_scaled_mm(a.device):
            return internals.scaled_mm(*operands)
        # The scales come last, so that TF32 rounds nothing.
        out = torch.ops.aten.mm.default(a.float(), b.float().t()) * a_inverse * b_inverse
    return (out if bias is None else out + bias).to(dtype)
