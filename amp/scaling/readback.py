"""Brings small tensors to the host without waiting for the device."""

from __future__ import annotations

import atexit
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from amp.kernels import host


def is_free_to_read(tensor: Tensor) -> bool:
    """Whether looking at a value costs no wait. Every shortcut that looks asks here first."""
    return host.is_host(tensor.device)


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _start_copies(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Any]]:
    """Host copies, and the events after which they hold their values."""
    copies = [t.to("cpu", non_blocking=t.is_cuda, copy=True) for t in tensors]
    devices = {t.device for t in tensors if t.is_cuda}
    return copies, [torch.cuda.current_stream(device).record_event() for device in devices]


class _Thread(threading.local):
    def __init__(self) -> None:
        self.readbacks: WeakSet[Any] = WeakSet()  # those with something to deliver


_this_thread = _Thread()


def deliver_all(wait: bool = False) -> None:
    """Each step calls this, since whoever posted a value may never post another."""
    for readback in list(_this_thread.readbacks) if _this_thread.readbacks else ():
        readback.deliver(wait)


def at_each_step(owner: Any, wanted: bool) -> None:
    """Have this thread's steps call `owner.deliver(wait)`, or no longer."""
    (_this_thread.readbacks.add if wanted else _this_thread.readbacks.discard)(owner)


def forget_all() -> None:
    while _this_thread.readbacks:
        if isinstance(owner := _this_thread.readbacks.pop(), Readback):
            owner._waiting.clear()


atexit.register(deliver_all, wait=True)


class Readback:
    """Calls back with host copies: at once on a CPU, and from a GPU when they have arrived."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[Tensor], list[Any], Callable[..., None]]] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Readback, ()

    def __del__(self) -> None:
        if self._waiting:
            self.deliver()

    @property
    def is_waiting(self) -> bool:
        return bool(self._waiting)

    def post(self, tensors: Sequence[Tensor], callback: Callable[..., None]) -> None:
        """Nothing is read inside a CUDA graph, whose replays run no Python."""
        if any(capturing(t.device) for t in tensors):
            return
        self.deliver()
        if not self._waiting and all(map(is_free_to_read, tensors)):
            callback(*tensors)
        else:
            self._waiting.append((*_start_copies(tensors), callback))
            at_each_step(self, True)

    def deliver(self, wait: bool = False) -> None:
        while self._waiting:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                return  # asking an event would end the capture with an error
            copies, events, callback = entry = self._waiting.popleft()
            if not wait and not all(event.query() for event in events):
                self._waiting.appendleft(entry)
                return
            for event in events if wait else ():
                event.synchronize()
            if not self._waiting:
                at_each_step(self, False)
            callback(*copies)
