"""Notices when half has rounded what was no activation: a model's input, or an angle."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from itertools import compress, count
from operator import attrgetter, ge
from typing import Any

import torch
from torch import Tensor

from amp.casting.containers import tensors_in
from amp.casting.settings import HALF_DTYPES
from amp.scaling import readback
from amp.torch_internals import casting as internals

_WIDE = (torch.float32, torch.float64)
# On a GPU a look costs kernel launches, so only some calls get one.
_ONE_CALL_IN = 16
# Beyond this every fp32 value is whole, and those that occur are masks rather than counts.
_LARGEST_COUNT = 2**24

_device, _dtype = attrgetter("device"), attrgetter("dtype")
_largest = partial(torch.linalg.vector_norm, ord=math.inf)
_COARSE_STEP = 0.5
_angle_calls, _late_angles = count(), readback.Readback()


class LossyInputs:
    """Warns once, for one model."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._calls, self.is_done = dtype, count(), dtype not in HALF_DTYPES
        self._holds = partial(ge, 2 / torch.finfo(dtype).eps)  # every whole number up to this
        self._late = readback.Readback()

    def look(self, values: Sequence[Any]) -> None:
        """Like the cast itself, this runs no Python for each input."""
        wide = list(compress(ts := tensors_in(values), map(_WIDE.__contains__, map(_dtype, ts))))
        if wide and not (self.is_done or torch.jit.is_tracing()) and self._is_due(wide):
            for value in filter(internals.has_values, wide):
                self._late.post([_worst(value.detach(), self.dtype)], self._warn)

    def _is_due(self, wide: list[Tensor]) -> bool:
        if not (readback.is_free_to_read(wide[0]) and len(set(map(_device, wide))) == 1):
            return next(self._calls) % _ONE_CALL_IN == 0
        try:
            return not all(map(self._holds, map(float, map(_largest, map(Tensor.detach, wide)))))
        except RuntimeError:  # one is empty, sparse or without values
            return True

    def _warn(self, worst: Tensor) -> None:
        if worst.is_nonzero() and not self.is_done:
            self.is_done, dtype = True, self.dtype
            warnings.warn(
                f"The cast of the model's inputs to {dtype} turns {worst.item():.10g} into "
                f"{worst.to(dtype).item():.10g}. If that is a timestep, a coordinate or a target, "
                "pass cast_model_inputs=False to amp.initialize, or use opt_level='auto'.",
                stacklevel=2,
            )


def _worst(value: Tensor, dtype: torch.dtype) -> Tensor:
    """The size of the largest value that becomes infinite, or is whole and changes. 0 for none."""
    size = value.abs()
    rounded = size.to(dtype)
    is_count = (size == size.round()) & (size <= _LARGEST_COUNT)
    return torch.where((rounded != size) & (is_count | rounded.isinf()), size, 0).max()


def look_at_angles(angles: Tensor) -> None:
    """For the operand of a sine or cosine."""
    if angles.dtype in HALF_DTYPES and type(angles) is Tensor and internals.has_values(angles):
        is_due = readback.is_free_to_read(angles) or next(_angle_calls) % _ONE_CALL_IN == 0
        if is_due:
            _late_angles.post([_largest(angles.detach())], _warn_of_angles)


def _warn_of_angles(largest: Tensor) -> None:
    if _COARSE_STEP <= largest.item() * torch.finfo(largest.dtype).eps < math.inf:
        warnings.warn(
            f"The model takes the sine or cosine of {largest.dtype} values so large that rounding "
            "has changed the result. If it computes positions or timesteps in the "
            "dtype of a weight, name that weight's module in keep_fp32.",
            stacklevel=2,
        )
