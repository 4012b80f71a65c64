"""Keeps a tensor's native cast to e4m3 for its next use.

A stamp only spares work. A version counter misses many writes and every replay of a CUDA graph, so
at each use the device reads the tensor, and casts again if the values have changed.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from amp.kernels import fp8_casts
from amp.kernels.fp8_casts import E4M3, Cast
from amp.torch_internals.casting import version
from amp.torch_internals.fp8 import raw_stream
from amp.torch_internals.tensors import have_aliases

Entry = tuple[tuple[Any, ...], Cast]  # a stamp, and the cast


_kept: dict[int, Entry] = {}  # by the id of its memo

# For the end of a step, which it costs no Python.
drop_all = _kept.clear


class _Memo:
    def drop(self, _: object = None) -> None:
        _kept.pop(id(self), None)

    def _take(self, x: Tensor, turned: bool) -> Entry:
        # Taken out, so that neither another thread nor an interrupt finds it half written.
        entry = _kept.pop(id(self), None)
        writes = None if x.is_inference() else version(x)
        stream = raw_stream(x.get_device()) if x.is_cuda else None
        stamp = id(x), writes, x.data_ptr(), x.shape, x.dtype, stream, turned
        if entry and entry[0] == stamp:
            fp8_casts.write(x, E4M3, entry[1], again=True)
            return entry
        del entry  # its memory can serve the new one
        return stamp, fp8_casts.natively(x, E4M3, True, turned)


def _is_captured(x: Tensor) -> bool:
    """A graph must own what it reads, and what it makes has no values before a replay."""
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class InputMemo(_Memo):
    """Layers that read one input save one transpose, as in torch they save one tensor."""

    def cast(self, x: Tensor, turned: bool) -> Cast:
        if _is_captured(x):
            return fp8_casts.natively(x, E4M3, True, turned)
        entry = self._take(x, turned)
        self._source, _kept[id(self)] = weakref.ref(x, self.drop), entry
        return entry[1]

    def drop(self, _: object = None) -> None:
        super().drop()
        vars(self).clear()  # torch.utils.swap_tensors refuses a tensor with a weak reference


class WeightMemo(_Memo):
    """It keeps a cast only under accumulation, where that is worth its memory."""

    _writes = -1
    # Whether a forward has followed a backward, in this step and in the one before.
    _accumulates = _accumulated = False
    has_had_backward = False

    def __init__(self) -> None:
        weakref.finalize(self, _kept.pop, id(self), None)

    def cast(self, weight: Tensor, turned: bool, trains: bool) -> Cast:
        keeps = trains and self._expects_another_pass(weight)
        before = _kept.get(id(self))
        if not (keeps or before) or _is_captured(weight):
            return fp8_casts.natively(weight, E4M3, True, turned)
        if before and before[1].turned is not None and have_aliases([before[1].turned]):
            self.drop()  # A backward has yet to read it, so it must not follow a later write.
        entry = self._take(weight, turned)
        if keeps or entry is before:
            _kept[id(self)] = entry
        cast = entry[1]  # Each caller gets an alias, which shows for as long as autograd holds it.
        return cast if cast.turned is None else cast._replace(turned=cast.turned.detach())

    def _expects_another_pass(self, weight: Tensor) -> bool:
        if (now := version(weight)) != self._writes:
            self._writes, self._accumulated = now, self._accumulates
            self.has_had_backward = False
        self._accumulates = self.has_had_backward
        return self._accumulates or self._accumulated


# The latest input of any layer, for the next one that reads it.
latest_input = InputMemo()
