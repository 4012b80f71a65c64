"""What lets code that was written for fp32 run on half tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.casting import operands
from amp.casting.operands import Args, Kwargs, Slot
from amp.casting.settings import HALF_DTYPES
from amp.torch_internals import casting as internals

LARGEST = {dtype: torch.finfo(dtype).max for dtype in HALF_DTYPES}
SMALLEST = {dtype: torch.finfo(dtype).tiny * torch.finfo(dtype).eps for dtype in HALF_DTYPES}

# Bound before any wrapper is installed.
_clamp, _clamp_, _where = torch.clamp, torch.clamp_, torch.where


# ---- numbers that half cannot hold ----


def saturate(value: Any, dtype: torch.dtype) -> Any:
    """Bring a finite number into the range of `dtype`."""
    largest = LARGEST[dtype]
    if isinstance(value, (float, int)) and largest < abs(value) < math.inf:
        return math.copysign(largest, value)
    # A computed value that is too large is an overflow, which the loss scaler has to see.
    is_constant = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    if is_constant and value.dtype in (torch.float32, torch.float64):
        return _where(value.isinf(), value, _clamp(value, -largest, largest))
    return value


def fit_bound(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, float) and 0 < abs(value) < SMALLEST[dtype]:
        return math.copysign(SMALLEST[dtype], value)
    if isinstance(value, (float, int)) and abs(value) > LARGEST[dtype]:
        return math.copysign(math.inf, value)
    return value


def fit_numbers(
    name: str, args: Args, kwargs: Kwargs, fit: Callable[[Any, torch.dtype], Any]
) -> tuple[Args, Kwargs]:
    """Apply `fit` to each argument, if the result of the call is going to be half."""
    dtype = kwargs.get("dtype") or _result_dtype((*args, *kwargs.values()), name == "where")
    if dtype not in HALF_DTYPES:
        return args, kwargs
    return tuple([fit(a, dtype) for a in args]), {k: fit(v, dtype) for k, v in kwargs.items()}


def _result_dtype(values: Args, promotes: bool) -> torch.dtype | None:
    """That of the first floating tensor; as in torch, one with dimensions outranks a scalar."""
    dtype = None
    for value in values:
        if isinstance(value, Tensor) and value.is_floating_point():
            if value.dim():
                return value.dtype
            dtype = dtype or value.dtype
            if promotes and dtype is not value.dtype:
                dtype = torch.float32
    return dtype


def fit_mask(args: Args, kwargs: Kwargs, slot: Slot, dtype: torch.dtype) -> tuple[Args, Kwargs]:
    """Keep a fully masked row finite, as it is in fp32."""
    mask = operands.get(args, kwargs, slot)
    if isinstance(mask, Tensor) and mask.dtype is torch.float32 and dtype in HALF_DTYPES:
        mask = _where(mask.isneginf(), mask, _clamp(mask, min=-LARGEST[dtype]))
        return operands.put(args, kwargs, slot, mask)
    return args, kwargs


def fit_assigned(target: Tensor, value: Any) -> Any:
    """The right-hand side for `target[index] = value`."""
    dtype = target.dtype
    if dtype in HALF_DTYPES:
        value = saturate(value, dtype)
    mixed = isinstance(value, Tensor) and value.dtype is not dtype
    if mixed and dtype in operands.CASTABLE and value.dtype in operands.CASTABLE:
        return value.to(dtype)
    return value


def keep_positive(drawn: Tensor) -> None:
    if drawn.dtype is torch.float16:
        _clamp_(drawn, min=SMALLEST[drawn.dtype])


# ---- mixed dtypes that need more than one cast for all ----

_WEIGHT, _BIAS, _MEAN = (1, "weight"), (2, "bias"), (3, "running_mean")


def match_running_norm(args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Batch and instance norm update their statistics in place, so the rest adapts to those."""
    state = (operands.get(args, kwargs, slot) for slot in (_MEAN, _WEIGHT, _BIAS))
    dtype = next((tensor.dtype for tensor in state if tensor is not None), None)
    if dtype not in operands.CASTABLE:
        return args, kwargs
    # The kernels take a half input with fp32 state, but not the reverse.
    for slot in (_WEIGHT, _BIAS) if dtype is torch.float32 else (_WEIGHT, _BIAS, (0, "input")):
        tensor = operands.get(args, kwargs, slot)
        if tensor is not None and tensor.dtype is not dtype and tensor.dtype in operands.CASTABLE:
            args, kwargs = operands.put(args, kwargs, slot, tensor.to(dtype))
    return args, kwargs


def match_mapped_norm_gradient(args: Args) -> Args:
    """The kernels take a half input with fp32 weights, but vmap's rules for their gradients not."""
    if len({tensor.dtype for tensor in operands.find(args, {})}) > 1:
        args, _ = operands.convert(args, {}, Tensor.float)
    return args


def compact_rnn_weights(op: str, args: Args) -> Args:
    """Copy scattered weights into one block, which cuDNN would else do with a warning."""
    # A packed sequence puts its batch sizes second, and moves everything after them.
    packed = isinstance(args[1], Tensor) and not args[1].is_floating_point()
    position = 3 if packed else 2
    weights, has_biases, layers, _, _, bidirectional = args[position : position + 6]
    if internals.is_transforming() or not internals.cudnn_runs_rnn(weights[0]):
        return args
    if len({weight.untyped_storage().data_ptr() for weight in weights}) == 1:
        return args
    # Flattening rebinds the tensors that it is given, so give it copies.
    weights = [weight.clone() for weight in weights]
    internals.flatten_for_cudnn(op, weights, has_biases, layers, bidirectional)
    return (*args[:position], weights, *args[position + 1 :])
