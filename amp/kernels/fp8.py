"""Casts to fp8 on the back end that can serve them, and keeps one for a tensor's next use."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import fp8_casts
from amp.kernels.backends import backend
from amp.kernels.extensions import PLAIN_TYPES
from amp.kernels.fp8_casts import E4M3, Cast
from amp.torch_internals.casting import has_values, version
from amp.torch_internals.diagnostics import unseen_by_modes
from amp.torch_internals.fp8 import raw_stream


def cast(x: Tensor, dtype: torch.dtype, plain: bool, turned: bool) -> Cast:
    """Makes only the copies that are asked for."""
    if not _is_native(x):
        return fp8_casts.in_torch(x, dtype, plain, turned)
    with unseen_by_modes():
        return fp8_casts.natively(x, dtype, plain, turned)


def _is_native(x: Tensor) -> bool:
    if torch.compiler.is_dynamo_compiling():
        return False
    return type(x) in PLAIN_TYPES and has_values(x) and backend(x.device) != "torch"


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class _Entry(NamedTuple):
    stamp: tuple[Any, ...]
    cast: Cast
    guard: object  # its callback drops the entry


class Memo:
    """The latest e4m3 cast of one tensor.

    Its stamp only spares work. A version counter misses many writes and every replay of a CUDA
    graph, so at each use the device reads the tensor, and casts again if the values have changed.
    """

    def __init__(self, dies_with_tensor: bool = False) -> None:
        # torch.utils.swap_tensors refuses a weight that has a weak reference.
        self._dies_with_tensor = dies_with_tensor
        self._entry: _Entry | None = None

    def cast(self, x: Tensor, turned: bool, keep: bool) -> Cast:
        """Without `keep`, it leaves only a cast that it had already."""
        # A graph must own what it reads, and what it makes has no values before a replay.
        if not (keep or self._entry) or _is_captured(x) or not _is_native(x):
            return cast(x, E4M3, True, turned)
        entry, self._entry = self._entry, None  # so that no other thread writes it meanwhile
        writes = None if x.is_inference() else version(x)
        stream = raw_stream(x.get_device()) if x.is_cuda else None
        stamp = id(x), writes, x.data_ptr(), x.shape, x.dtype, stream
        with unseen_by_modes():
            if entry and entry.stamp == stamp and not (turned and entry.cast.turned is None):
                fp8_casts.write(x, E4M3, entry.cast, again=True)
                self._entry = entry
                return entry.cast
            del entry  # its memory serves the new one
            made = fp8_casts.natively(x, E4M3, True, turned)
        if keep:
            _holding.add(self)
            guard = weakref.ref(x, self.drop) if self._dies_with_tensor else None
            self._entry = _Entry(stamp, made, guard)
        return made

    def drop(self, _: object = None) -> None:
        self._entry = None


_holding: weakref.WeakSet[Memo] = weakref.WeakSet()


def drop_all() -> None:
    """When a step ends."""
    while _holding:
        _holding.pop().drop()
