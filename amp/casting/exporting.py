"""A graph that is exported at O1 holds its casts, and may then run while O1 is still on.

torch's own autocast kernels would cast its fp32 layers again, so the graph has to turn them off.
"""

from collections.abc import Callable
from typing import Any

import torch

from amp.casting import operands
from amp.casting.settings import settings


def is_at_o1() -> bool:
    """If so, a call is treated before the exporter sees it: from inside, it records no block."""
    return bool(settings.list_devices) and torch.compiler.is_exporting()


def protecting(op: Callable[..., Any]) -> Callable[..., Any]:
    """For an op that keeps torch's autocast kernel."""

    def protected(*args: Any, **kwargs: Any) -> Any:
        for tensor in operands.find(args, kwargs) if is_at_o1() else ():
            device = tensor.device.type
            if tensor.dtype is not settings.half_dtype and device in settings.list_devices:
                with torch.autocast(device, enabled=False):
                    return op(*args, **kwargs)
        return op(*args, **kwargs)

    return protected
