"""Keeps a tensor's cast to fp8 for its next use."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import fp8_casts
from amp.kernels.fp8_casts import E4M3, Cast
from amp.torch_internals.casting import version
from amp.torch_internals.fp8 import raw_stream


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class _Entry(NamedTuple):
    stamp: tuple[Any, ...]
    cast: Cast
    guard: object  # may drop the entry when the tensor dies


class Memo:
    """The latest e4m3 cast of one tensor, which the native kernels must be able to take.

    Its stamp only spares work. A version counter misses many writes and every replay of a CUDA
    graph, so at each use the device reads the tensor, and casts again if the values have changed.
    """

    def __init__(self) -> None:
        self._entry: _Entry | None = None

    def cast(self, x: Tensor, turned: bool, keep: bool) -> Cast:
        """Without `keep`, it leaves only a cast that it had already."""
        # A graph must own what it reads, and what it makes has no values before a replay.
        if not (keep or self._entry) or _is_captured(x):
            return fp8_casts.natively(x, E4M3, True, turned)
        entry, self._entry = self._entry, None  # so that no other thread writes it meanwhile
        writes = None if x.is_inference() else version(x)
        stream = raw_stream(x.get_device()) if x.is_cuda else None
        stamp = id(x), writes, x.data_ptr(), x.shape, x.dtype, stream
        if entry and entry.stamp == stamp and not (turned and entry.cast.turned is None):
            fp8_casts.write(x, E4M3, entry.cast, again=True)
            self._entry = entry
            return entry.cast
        del entry  # its memory serves the new one
        made = fp8_casts.natively(x, E4M3, True, turned)
        if keep:
            self._entry = _Entry(stamp, made, self._guard(x))
        return made

    def drop(self, _: object = None) -> None:
        self._entry = None

    def _guard(self, x: Tensor) -> object:
        """A weight gets no weak reference: torch.utils.swap_tensors would refuse it."""
        _holding.add(self)
        return None


class _InputMemo(Memo):
    def _guard(self, x: Tensor) -> object:
        return weakref.ref(x, self.drop)


# The latest input of any layer, for the next one that reads it.
latest_input = _InputMemo()
_holding: weakref.WeakSet[Memo] = weakref.WeakSet()


def drop_all() -> None:
    """When a step ends."""
    latest_input.drop()
    while _holding:
        _holding.pop().drop()
