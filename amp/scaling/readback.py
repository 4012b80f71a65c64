"""Brings small tensors to the host without waiting for the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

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


class Readback:
    """Calls back with host copies: at once on a CPU, and from a GPU when they have arrived."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[list[Tensor], list[Any], Callable[..., None]]] = deque()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Readback, ()

    def post(self, tensors: Sequence[Tensor], callback: Callable[..., None]) -> None:
        """Nothing is read inside a CUDA graph, whose replays run no Python."""
        if any(capturing(t.device) for t in tensors):
            return
        self.deliver()
        if not self._waiting and all(map(is_free_to_read, tensors)):
            callback(*tensors)
        else:
            self._waiting.append((*_start_copies(tensors), callback))

    def deliver(self, wait: bool = False) -> None:
        while self._waiting:
            copies, events, callback = self._waiting[0]
            if not wait and not all(event.query() for event in events):
                return
            for event in events if wait else ():
                event.synchronize()
            self._waiting.popleft()
            callback(*copies)
