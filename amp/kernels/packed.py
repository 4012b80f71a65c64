"""Tells the weights whose memory is not simply their values."""

from __future__ import annotations

from torch import Tensor, nn

from amp.kernels.extensions import PLAIN_TYPES
from amp.torch_internals.tensors import is_sharded, is_traced


def is_packed(tensor: Tensor) -> bool:
    """Whether it is of a class that amp does not know, as quantized weights are.

    Its dtype then says nothing: bitsandbytes keeps four 4-bit weights in what it calls a bf16.
    """
    return not (
        type(tensor) in PLAIN_TYPES
        or is_sharded(tensor)
        or is_traced(tensor)
        or nn.parameter.is_lazy(tensor)
    )


def is_quantized(module: nn.Module) -> bool:
    """Whether it has packed tensors of its own, or weights of 8-bit floats or integers.

    Its other tensors are then scales and the like, in the dtypes that its kernels expect.
    """
    weights = list(module.parameters(recurse=False))
    return (
        any(map(is_packed, (*weights, *module.buffers(recurse=False))))
        or any(map(_holds_codes, weights))
        # FSDP takes the class from a 4-bit weight, so bitsandbytes marks its module too.
        or getattr(module, "quant_state", None) is not None
    )


def _holds_codes(weight: Tensor) -> bool:
    if weight.is_floating_point():
        return weight.dtype.itemsize == 1
    return not weight.is_complex() and not nn.parameter.is_lazy(weight) and weight.dim() > 1
