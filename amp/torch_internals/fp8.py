"""The private parts of torch that fp8 layers need."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    fast_sums: bool,
) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, bias, None, dtype, fast_sums)


def reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Not a view for autograd, which forbids in-place ops on one that a Function returns."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def raw_stream(device_index: int) -> int:
    """torch's current stream, without the Python object around it."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def gathers_weights(module: nn.Module) -> bool:
    """Whether FSDP makes its weights for a forward, and again for the backward."""
    return getattr(module, "_is_fsdp_managed_module", False)
