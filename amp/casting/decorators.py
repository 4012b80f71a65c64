"""Give any function the treatment of one of the O1 lists."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor

from amp.casting import auto, flags, operands
from amp.casting.settings import settings
from amp.torch_internals import casting as internals

_F = TypeVar("_F", bound=Callable[..., Any])

# "none" puts a function on no list: it runs in whatever dtypes it is given.
ListName = Literal["half", "float", "promote", "none"]


def with_casts(function: _F, list_name: ListName, *, is_op: bool = False) -> _F:
    """Wrap `function`. Inside a torch op the lists are off, or ours would have the last word."""
    if not callable(function):
        raise TypeError(f"amp can only cast the arguments of a callable, not of {function!r}.")
    name = getattr(function, "__name__", type(function).__name__)

    @functools.wraps(function, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        tensors = operands.find(args, kwargs) if settings.has_lists else []
        listed = [tensor for tensor in tensors if _half_for(tensor) is not None]
        if not listed or (is_op and kwargs.get("out") is not None):
            return function(*args, **kwargs)
        if list_name != "none":
            wide = operands.widest(listed) if list_name == "promote" else torch.float32

            def change(tensor: Tensor) -> Tensor:
                half = _half_for(tensor)
                if half is None:
                    return tensor
                return operands.cast_one(tensor, half if list_name == "half" else wide, name)

            args, kwargs = operands.convert(args, kwargs, change)
        if not is_op:
            return function(*args, **kwargs)
        with flags.disable_casts():
            return function(*args, **kwargs)

    internals.teach_torchscript(wrapper, function)
    return cast(_F, wrapper)


def _half_for(tensor: Tensor) -> torch.dtype | None:
    return auto.half_for(tensor) if auto.is_inside() else flags.list_dtype(tensor)


def half_function(function: _F) -> _F:
    """At O1 and "auto", cast the floating-point arguments of `function` to the half dtype."""
    return with_casts(function, "half")


def float_function(function: _F) -> _F:
    """At O1 and "auto", cast the floating-point arguments of `function` to fp32."""
    return with_casts(function, "float")


def promote_function(function: _F) -> _F:
    """At O1 and "auto", cast the floating-point arguments of `function` to their widest."""
    return with_casts(function, "promote")
