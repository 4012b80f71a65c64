"""`apex.normalization`, on torch's layer norm and RMS norm.

The result has the input's dtype, and in the "mixed" forms the weight's. In a `torch.autocast`
block both are first cast to its dtype, as in Apex.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp import casting

__all__ = [
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedRMSNorm",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]

Shape = int | Sequence[int]


def _normalize(
    op: Callable[..., Tensor],
    input: Tensor,
    shape: Shape,
    eps: float,
    *weights: Any,
    mixed: bool = False,
) -> Tensor:
    shape, device = [shape] if isinstance(shape, int) else list(shape), input.device.type
    if _in_autocast(device) and input.dtype != torch.float64:
        input, weights = casting.cast_floats((input, weights), torch.get_autocast_dtype(device))
        with torch.autocast(device, enabled=False):
            return op(input, shape, *weights, eps)
    if weights[0] is None or (weights[0].dtype == input.dtype and not mixed):
        return op(input, shape, *weights, eps)
    wide = torch.promote_types(input.dtype, weights[0].dtype)  # torch takes one dtype only
    widened = [None if weight is None else weight.to(wide) for weight in weights]
    return op(input.to(wide), shape, *widened, eps).to((weights[0] if mixed else input).dtype)


def _in_autocast(device: str) -> bool:
    """O1 sets the same flag, and there the norms are fp32."""
    has_flag = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return has_flag and not casting.lists_active()


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    """The ONNX exporter that works on TorchScript does not know torch's op."""
    if not (torch.jit.is_scripting() or torch.jit.is_tracing()):
        return F.rms_norm(input, shape, weight, eps)
    wide = input if input.dtype == torch.float64 else input.float()
    mean = (wide * wide).mean([-1 - dim for dim in range(len(shape))], keepdim=True)
    output = wide * torch.rsqrt(mean + eps)
    return (output if weight is None else output * weight).to(input.dtype)


def _warn_if(memory_efficient: bool) -> None:
    if memory_efficient:
        warnings.warn(
            "memory_efficient=True has no effect: torch's norms save their input for backward. "
            "Use torch.utils.checkpoint to trade time for that memory.",
            stacklevel=3,
        )


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    _warn_if(memory_efficient)
    return _normalize(F.layer_norm, input, normalized_shape, eps, weight, bias)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_layer_norm_affine(input, None, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    _warn_if(memory_efficient)
    return _normalize(F.layer_norm, input, normalized_shape, eps, weight, bias, mixed=True)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    _warn_if(memory_efficient)
    return _normalize(_rms_norm, input, normalized_shape, eps, weight)


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return fused_rms_norm_affine(input, None, normalized_shape, eps, memory_efficient)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    _warn_if(memory_efficient)
    return _normalize(_rms_norm, input, normalized_shape, eps, weight, mixed=True)


class FusedLayerNormAffineFunction:
    """Megatron calls `apply`, after reading the signature of `forward`."""

    apply = forward = staticmethod(fused_layer_norm_affine)


class FusedLayerNorm(nn.LayerNorm):
    function: Any = staticmethod(fused_layer_norm_affine)

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        _warn_if(memory_efficient)
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self.function(input, self.weight, self.bias, self.normalized_shape, self.eps)
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class FusedRMSNorm(nn.RMSNorm):
    function: Any = staticmethod(fused_rms_norm_affine)

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        _warn_if(memory_efficient)
        super().__init__(normalized_shape, eps, elementwise_affine)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return self.function(input, self.weight, self.normalized_shape, self.eps)
        return _rms_norm(input, self.normalized_shape, self.weight, self.eps)  # type: ignore[arg-type]


class _Mixed:
    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        *,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        if not elementwise_affine:
            raise RuntimeError("A mixed norm takes its dtype from its weight. Use the plain one.")
        super().__init__(normalized_shape, eps, True, memory_efficient)  # type: ignore[call-arg]


class MixedFusedLayerNorm(_Mixed, FusedLayerNorm):
    function = staticmethod(mixed_dtype_fused_layer_norm_affine)


class MixedFusedRMSNorm(_Mixed, FusedRMSNorm):
    function = staticmethod(mixed_dtype_fused_rms_norm_affine)
