"""Keeps a tensor's native cast to e4m3 for its next use.

A stamp only spares work. A version counter misses many writes and every replay of a CUDA graph, so
at each use the device reads the tensor, and casts again if the values have changed.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from amp.kernels import fp8_casts
from amp.kernels.fp8_casts import E4M3, Cast
from amp.torch_internals.casting import in_backward, version
from amp.torch_internals.fp8 import raw_stream
from amp.torch_internals.tensors import have_aliases

Entry = tuple[tuple[Any, ...], Cast]  # a stamp, and the cast


_kept: dict[int, Entry] = {}  # by the id of its memo

# For the end of a step, which it costs no Python.
drop_all = _kept.clear


def _is_captured(x: Tensor) -> bool:
    """A graph must own what it reads, and what it makes has no values before a replay."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def _take(key: int, x: Tensor, turned: bool) -> Entry:
    # Taken out, so that neither another thread nor an interrupt finds it half written.
    entry = _kept.pop(key, None)
    stream = x.is_cuda and raw_stream(x.get_device())
    stamp = id(x), x.is_inference() or version(x), x.data_ptr(), x.shape, x.dtype, stream, turned
    if entry and entry[0] == stamp:
        codes, transpose, _, state = entry[1]
        fp8_casts.write(x, codes, transpose, state, False, True)
        return entry
    del entry  # its memory can serve the new one
    return stamp, fp8_casts.natively(x, E4M3, True, turned)


class InputMemo:
    """Layers that read one input save one transpose, as in torch they save one tensor."""

    _source: weakref.ref[Tensor] | None = None

    def cast(self, x: Tensor, turned: bool) -> Cast:
        if _is_captured(x):
            return fp8_casts.natively(x, E4M3, True, turned)
        entry = _take(id(self), x, turned)
        self._source, _kept[id(self)] = weakref.ref(x, self.drop), entry
        return entry[1]

    def drop(self, _: object = None) -> None:
        _kept.pop(id(self), None)
        self._source = None  # torch.utils.swap_tensors refuses a tensor with a weak reference


class WeightMemo:
    """It keeps a cast only under accumulation, where that is worth its memory."""

    _writes = -1
    # Whether a forward has followed a backward, in this step and in the one before.
    _accumulates = _accumulated = False
    has_had_backward = is_training = False  # its layer sets these

    def __init__(self) -> None:
        weakref.finalize(self, _kept.pop, id(self), None)

    def drop(self) -> None:
        _kept.pop(id(self), None)

    def cast(self, weight: Tensor, turned: bool, trains: bool) -> Cast:
        keeps = trains and self.is_training and self._expects_another_pass(weight)
        before = _kept.get(id(self))
        if not (keeps or before) or _is_captured(weight):
            return fp8_casts.natively(weight, E4M3, True, turned)
        if before and before[1][1] is not None and have_aliases([before[1][1]]):
            self.drop()  # A backward has yet to read it, so it must not follow a later write.
        entry = _take(id(self), weight, turned)
        if keeps or entry is before:
            _kept[id(self)] = entry
        # Each caller gets an alias, which shows for as long as autograd holds it.
        codes, transpose, inverse, state = entry[1]
        return codes, transpose.detach() if turned else None, inverse, state

    def _expects_another_pass(self, weight: Tensor) -> bool:
        """A checkpoint's second run does not count: it is there to save memory."""
        if type(weight) is not nn.Parameter or in_backward() or weight.is_inference():
            return False
        if (now := version(weight)) != self._writes:
            self._writes, self._accumulated, self.has_had_backward = now, self._accumulates, False
        self._accumulates = self.has_had_backward
        return self._accumulates or self._accumulated


# The latest input of any layer, for the next one that reads it.
latest_input = InputMemo()
