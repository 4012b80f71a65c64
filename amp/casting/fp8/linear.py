"""A linear layer's products, on operands in fp8 with one scale for each tensor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from amp.casting.fp8 import devices
from amp.kernels import fp8_casts, fp8_memos
from amp.kernels.fp8_casts import E4M3, E5M2, in_torch
from amp.torch_internals import fp8 as internals
from amp.torch_internals.casting import is_mapping, without_autocast

FORMATS = {"input": E4M3, "weight": E4M3, "gradient": E5M2}
# Gets a key of FORMATS, that operand, and the inverse of its scale.
Listener = Callable[[str, Tensor, Tensor], None]

# What a layer has decided for one call. A named tuple would cost Python. It holds:
# - the result's dtype
# - whether gradients are on
# - whether the weight is gathered, and so is there only while FSDP runs its module
# - whether our kernels cast
# - the weight's memo, or None if no cast may be used again
# - the listeners, or None in compiled code
Call = tuple[torch.dtype, bool, bool, bool, fp8_memos.WeightMemo | None, dict[int, Listener] | None]


class Linear(torch.autograd.Function):
    """It is flat because the host's time decides which layers gain."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        dtype, has_grad, gathered, native, memo, listeners = call
        for_x, for_weight = ctx.needs_input_grad[:2] if has_grad else (False, False)
        turns_weight = for_x and not gathered
        if memo is None:
            cast = fp8_casts.natively if native else in_torch
            x8, x_turned, x_inverse, _ = cast(x, E4M3, True, for_weight)
            w8, w_turned, w_inverse, _ = cast(weight, E4M3, True, turns_weight)
        else:
            x8, x_turned, x_inverse, _ = fp8_memos.latest_input.cast(x, for_weight)
            trains = for_weight and not gathered
            w8, w_turned, w_inverse, _ = memo.cast(weight, turns_weight, trains)
        # An fp8 copy of each whole weight would undo the sharding, and the weight costs nothing.
        saved_weight = weight if gathered and for_x else w_turned
        ctx.save_for_backward(x_turned, x_inverse, saved_weight, w_inverse)
        ctx.call, ctx.dtypes = call, (x.dtype, weight.dtype, None if bias is None else bias.dtype)
        if listeners and has_grad:
            _show(listeners, "input", x, x_inverse)
            _show(listeners, "weight", weight, w_inverse)
        if bias is not None:
            bias = bias.to(dtype).contiguous()
            # It may lie anywhere in a flat buffer, and torch does not tell cuBLASLt.
            bias = bias.clone() if native and bias.data_ptr() % 16 else bias
        out = _product(x8, w8.t(), x_inverse, w_inverse, bias, dtype, True)
        # Autograd forbids in-place ops on a view that a Function returns.
        return out if x.dim() == 2 else out.view(*x.shape[:-1], -1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (_, _, gathered, native, memo, listeners), (x_dtype, w_dtype, b_dtype) = (
            ctx.call,
            ctx.dtypes,
        )
        if listeners is not None and torch.is_grad_enabled():
            raise RuntimeError(
                "An fp8 layer saves only rounded operands, so its gradient has no gradient, as "
                "create_graph=True asks. Leave the layer out with fp8=amp.Fp8(modules=...)."
            )
        x_turned, x_inverse, w_turned, w_inverse = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        cast, dx, dw, db = in_torch, None, None, None
        # A backward may be compiled or mapped though its forward was not.
        if native and type(grad) is Tensor and not (is_dynamo_compiling() or is_mapping()):
            cast = fp8_casts.natively
            if memo is not None:
                memo.has_had_backward = True
        if for_x or for_weight:
            g8, g_turned, g_inverse, _ = cast(grad, E5M2, for_x, for_weight)
            if listeners:
                _show(listeners, "gradient", grad, g_inverse)
        if for_x:
            if gathered:
                _, w_turned, w_inverse, _ = cast(w_turned, E4M3, False, True)
            dx = _product(g8, w_turned.t(), g_inverse, w_inverse, None, x_dtype, False)
            dx = dx if grad.dim() == 2 else dx.view(*grad.shape[:-1], -1)
        if for_weight:
            dw = _product(g_turned, x_turned.t(), g_inverse, x_inverse, None, w_dtype, False)
        if for_bias:
            db = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=b_dtype)
        return dx, dw, db, None


apply_eagerly = internals.bare_apply(Linear)


def _show(listeners: dict[int, Listener], role: str, operand: Tensor, inverse: Tensor) -> None:
    for listener in listeners.values():
        listener(role, operand, inverse)


def _product(
    a: Tensor,
    b: Tensor,
    a_inverse: Tensor,
    b_inverse: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_sums: bool,
) -> Tensor:
    """A GPU wants `a` to lie by rows, and `b` by columns."""
    if a.is_cuda and devices.has_scaled_mm(a.device):
        return internals.scaled_mm(a, b, a_inverse, b_inverse, bias, None, dtype, fast_sums)
    # Any other product is made of fp32 ops, which autocast would round.
    compiles = is_dynamo_compiling()
    with torch.autocast(a.device.type, enabled=False) if compiles else without_autocast():
        if devices.has_scaled_mm(a.device):
            return internals.scaled_mm(a, b, a_inverse, b_inverse, bias, None, dtype, fast_sums)
        # The scales come last, so that TF32 rounds nothing.
        out = torch.ops.aten.mm.default(a.float(), b.float()) * a_inverse * b_inverse
    return (out if bias is None else out + bias).to(dtype)
