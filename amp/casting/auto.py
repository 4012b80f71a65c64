"""Where the casts of opt_level="auto" apply: inside the model's calls.

Such a call runs with torch's autocast on, so whatever asks for that flag, or has an autocast kernel
of its own, works as it does under `torch.autocast`. The ops that amp wraps follow amp's rules
instead. Autocast's cache is off for the call, which is how the wrappers tell it from a block
outside: nested blocks inherit that setting, checkpoints restore it, and compilers guard on it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.casting import flags, operands
from amp.casting.operands import Args, Kwargs
from amp.casting.settings import HALF_DTYPES, settings
from amp.torch_internals import casting as internals

# A weight's fp32 master, or None. The front end sets it, since casting knows nothing of masters.
exact_value: Callable[[Tensor], Tensor | None] = lambda weight: None  # noqa: E731


def is_inside() -> bool:
    if not settings.auto or torch.is_autocast_cache_enabled():
        return False
    # A compiler turns the cache off too, once its first pass has made a graph.
    return (
        torch.compiler.is_dynamo_compiling() or not internals.is_compiling() or flags.in_auto_call()
    )


def half_for(tensor: Tensor) -> torch.dtype | None:
    """Inside the model: the half dtype, or None in a block that has turned it off."""
    device = tensor.device.type
    if not (_has_autocast(device) and torch.is_autocast_enabled(device)):
        return None
    dtype = torch.get_autocast_dtype(device)
    return dtype if dtype in HALF_DTYPES else None


@internals.run_while_tracing  # torch 2.11's compiler cannot trace it
def _has_autocast(device_type: str) -> bool:
    return torch.amp.is_autocast_available(device_type)


def uncast_inside(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    """torch's autocast would round the gradients of fp32 products, in a backward that starts here.

    The model may start one itself, and a compiler does when it traces a part of the model.
    """

    @functools.wraps(run_backward)
    @internals.never_compile_alone
    def run(*args: Any, **kwargs: Any) -> Any:
        if not is_inside():
            return run_backward(*args, **kwargs)
        with internals.without_autocast():
            return run_backward(*args, **kwargs)

    return run


def asks_for_fp32(tensor: Tensor) -> bool:
    """Whether the block is a `torch.autocast(dtype=torch.float32)`."""
    device = tensor.device.type
    available = torch.amp.is_autocast_available(device)
    return available and torch.get_autocast_dtype(device) is torch.float32


def as_in_fp32_block(args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> tuple[Args, Kwargs]:
    """For a listed op in a block without half, where autocast would have fp32 weights."""
    if asks_for_fp32(tensors[0]) or any(tensor.dtype is torch.float32 for tensor in tensors):
        return operands.convert(args, kwargs, _widen)
    return args, kwargs


def _widen(tensor: Tensor) -> Tensor:
    """A weight gets back the bits that it has lost."""
    if tensor.dtype is torch.float32:
        return tensor
    wide = tensor.float()
    if (exact := exact_value(tensor)) is not None:
        wide.detach().copy_(exact)
    return wide
