"""The private parts of torch that fp8 layers need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# Not a view for autograd, which forbids in-place ops on one that a Function returns.
reshaped: Callable[..., torch.Tensor] = torch.ops.aten._unsafe_view.default

# torch.cuda's functions without their Python. A build without CUDA has neither.
current_gpu: Any = getattr(torch._C, "_cuda_getDevice", None)
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def scaled_mm(*operands: Any) -> torch.Tensor:
    """Takes a, b, their scales, the bias, None, the result's dtype and whether sums may be fast."""
    return torch._scaled_mm(*operands)


def gathers_weights(module: nn.Module) -> bool:
    """Whether FSDP makes its weights for a forward, and again for the backward."""
    return "_is_fsdp_managed_module" in module.__dict__
