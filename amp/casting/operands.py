"""Find and cast the floating-point operands of one call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp.casting import flags
from amp.casting.settings import HALF_DTYPES, settings
from amp.kernels.packed import is_packed
from amp.torch_internals import casting as internals

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# An argument's position and keyword.
Slot = tuple[int, str]

# float64 is always somebody's choice, so it is neither cast nor a reason to cast.
CASTABLE = (torch.float32, *HALF_DTYPES)


def find(args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The castable tensors among the arguments, and in lists and tuples of tensors."""
    found = []
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, Tensor):
            if value.dtype in CASTABLE:
                found.append(value)
        elif type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
            found += find(value, {})
    return found


def convert(args: Args, kwargs: Kwargs, change: Callable[[Tensor], Tensor]) -> tuple[Args, Kwargs]:
    """Apply `change` to each tensor that `find` finds."""
    if kwargs:
        kwargs = {key: _convert(value, change) for key, value in kwargs.items()}
    return tuple([_convert(value, change) for value in args]), kwargs


def _convert(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value) if value.dtype in CASTABLE else value
    if type(value) in (list, tuple) and value and isinstance(value[0], Tensor):
        return type(value)([_convert(item, change) for item in value])
    return value


def cast(args: Args, kwargs: Kwargs, dtype: torch.dtype, op: str) -> tuple[Args, Kwargs]:
    return convert(args, kwargs, lambda tensor: cast_one(tensor, dtype, op))


def get(args: Args, kwargs: Kwargs, slot: Slot) -> Any:
    position, keyword = slot
    return args[position] if position < len(args) else kwargs.get(keyword)


def put(args: Args, kwargs: Kwargs, slot: Slot, value: Any) -> tuple[Args, Kwargs]:
    position, keyword = slot
    if position < len(args):
        return (*args[:position], value, *args[position + 1 :]), kwargs
    return args, {**kwargs, keyword: value}


def widest(tensors: list[Tensor]) -> torch.dtype:
    first = tensors[0].dtype
    return first if all(tensor.dtype is first for tensor in tensors) else torch.float32


def packed(tensors: list[Tensor]) -> Tensor | None:
    """A weight among them that must be neither cast nor widened."""
    for tensor in tensors:
        if (
            type(tensor) is not nn.Parameter
            and isinstance(tensor, nn.Parameter)
            and is_packed(tensor)
        ):
            return tensor
    return None


def is_sparse(tensor: Tensor) -> bool:
    return tensor.layout not in (torch.strided, torch.jagged)


def log_cast(source: torch.dtype, target: torch.dtype, op: str) -> None:
    print(f"{source} -> {target} ({op})".replace("torch.", ""))


def cast_one(tensor: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    """Cast `tensor`; a weight only once in each forward of an O1 model."""
    if tensor.dtype is dtype:
        return tensor
    if torch.compiler.is_dynamo_compiling():
        return tensor.to(dtype)
    weights = flags.weights() if type(tensor) is nn.Parameter else None
    if weights is None or tensor.is_inference() or is_sparse(tensor) or internals.is_transforming():
        return _copy(tensor, dtype, op)
    (weights.shared if id(tensor) in weights.seen else weights.seen).add(id(tensor))
    cache, key = weights.copies, (id(tensor), dtype)
    if key in cache:
        _, copy, stamp = cache[key]
        if stamp == _stamp(tensor, copy):
            return _Reuse.apply(tensor, copy)
    copy = _copy(tensor, dtype, op)
    # The entry holds the weight so that its id cannot pass to another.
    cache[key] = (tensor, copy.detach(), _stamp(tensor, copy))
    return copy


def _stamp(weight: Tensor, copy: Tensor) -> tuple[int, ...]:
    """Changes when either is written to, or the weight gets other memory."""
    # Inference tensors count no writes, and cannot be used once that mode has ended.
    writes = torch.is_inference_mode_enabled() if copy.is_inference() else internals.version(copy)
    return internals.version(weight), weight.data_ptr(), writes


def _copy(tensor: Tensor, dtype: torch.dtype, op: str) -> Tensor:
    if settings.verbose:
        log_cast(tensor.dtype, dtype, op)
    return tensor.to(dtype=dtype)


class _Reuse(torch.autograd.Function):
    """A weight's cached copy, with its own edge in the graph.

    Through one shared cast, autograd would add up the gradients of all its uses in half.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        ctx.dtype = weight.dtype
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None
