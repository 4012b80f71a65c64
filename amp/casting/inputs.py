"""Notices when the cast of a model's input loses what was no activation."""

import warnings
from functools import partial

import torch
from torch import Tensor

from amp.casting.containers import tensors_in
from amp.casting.operands import Args, Kwargs
from amp.scaling import readback
from amp.torch_internals import casting as internals

_WIDE = (torch.float32, torch.float64)
# On a GPU a look costs kernel launches, so after the first calls only some get one.
_FIRST_CALLS, _THEN_EVERY = 2, 16
# Beyond this every fp32 value is whole, and those that occur are masks rather than counts.
_LARGEST_COUNT = 2**24


class LossyInputs:
    """Warns once, for one model."""

    def __init__(self) -> None:
        self.calls, self.has_warned = 0, False
        self._late = readback.Readback()

    def look(self, args: Args, kwargs: Kwargs, dtype: torch.dtype) -> None:
        self.calls += 1
        for value in () if self.has_warned else tensors_in(args, kwargs):
            if value.dtype in _WIDE and internals.has_values(value) and self._is_due(value, dtype):
                self._late.post([_worst(value.detach(), dtype)], partial(self._warn, dtype))

    def _is_due(self, value: Tensor, dtype: torch.dtype) -> bool:
        if not readback.is_free_to_read(value):
            return self.calls <= _FIRST_CALLS or self.calls % _THEN_EVERY == 0
        least, most = map(Tensor.item, value.detach().aminmax())
        return not max(-least, most) <= 2 / torch.finfo(dtype).eps

    def _warn(self, dtype: torch.dtype, worst: Tensor) -> None:
        if worst.item() and not self.has_warned:
            self.has_warned = True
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
