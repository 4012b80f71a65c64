"""The private parts of torch that fp8 layers need."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

_C: Any = torch._C

# Takes a, b, their scales, the bias, None, the result's dtype and whether sums may be fast.
scaled_mm: Callable[..., torch.Tensor] = torch._scaled_mm

# torch.cuda's functions without their Python. A build without CUDA has neither.
current_gpu: Any = getattr(_C, "_cuda_getDevice", None)
raw_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)

# An attribute of a module whose weights FSDP makes for a forward, and again for the backward.
GATHERS_WEIGHTS = "_is_fsdp_managed_module"


def is_watched() -> bool:
    """Whether a transform, a tracer or a dispatch mode sees the ops that run."""
    watcher = _C._len_torch_dispatch_stack() or _C._are_functorch_transforms_active()
    return watcher or _C._is_tracing() or forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python, which only serves torch.func's transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
