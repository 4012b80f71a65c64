"""An exported graph holds amp's casts, and torch's autocast must not add its own when it runs.

It would at O1, whose flag stays on, and at "auto", whose blocks a strict export records.
"""

from collections.abc import Callable
from typing import Any

import torch

from amp.casting import operands
from amp.casting.settings import settings
from amp.torch_internals import casting as internals


def is_at_o1() -> bool:
    return bool(settings.list_devices) and torch.compiler.is_exporting()


def is_inside_auto() -> bool:
    """Whether a strict export is going through a model's call, with no flag to show it."""
    return settings.auto and internals.exports_traced_autocast()


def needs_blocks() -> bool:
    """If so, a call is treated before the exporter sees it: from inside, it records no block."""
    return is_at_o1() or is_inside_auto()


def recorded_half(device_type: str) -> torch.dtype | None:
    dtype, enabled = internals.exported_block(device_type) or (None, False)
    return (dtype or settings.half_dtype) if enabled and dtype is not torch.float32 else None


def uncast(tensor: torch.Tensor) -> torch.autocast:
    """Of all the ways to turn autocast off, the only one that is recorded."""
    return torch.autocast(tensor.device.type, enabled=False)


def protecting(op: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that keeps torch's autocast kernel."""

    def protected(*args: Any, **kwargs: Any) -> Any:
        for tensor in operands.find(args, kwargs) if is_at_o1() else ():
            if (
                tensor.dtype is not settings.half_dtype
                and tensor.device.type in settings.list_devices
            ):
                with uncast(tensor):
                    return op(*args, **kwargs)
        return op(*args, **kwargs)

    return protected
