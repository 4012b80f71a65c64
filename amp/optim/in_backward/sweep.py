"""One backward, in which gradients are gathered into buckets, used and freed."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp.optim.in_backward.tripwires import Updated
from amp.optim.table import ParamTable
from amp.torch_internals.tensors import ignoring_subclasses

# A bucket's gradients are held together, and each bucket costs a few launches.
BUCKETS, SMALLEST_BUCKET = 32, 2**20


class Sweep:
    """`update` gets a gradient or None for each row. Weights not `ready` wait for the end."""

    def __init__(
        self, table: ParamTable, ready: set[int], update: Callable[[list[Any]], None]
    ) -> None:
        self._weights, self._ready, self._update = table.weights, ready, update
        self._trained = [weight for weight in table.weights if weight.requires_grad]
        self._row = dict(zip(map(id, table.weights), range(len(table.weights)), strict=True))
        self._limit = max(sum(map(Tensor.numel, self._trained)) // BUCKETS, SMALLEST_BUCKET)
        devices = {weight.device for weight in self._trained if not weight.is_cpu}
        self._streams = {device: torch.accelerator.current_stream(device) for device in devices}
        self._lock = threading.Lock()  # autograd has a thread for each device
        self._bucket: list[Tensor] = []
        self._size = 0
        self._is_over = False
        self._waiting: dict[int, Tensor] = {}
        self.arrivals: Counter[int] = Counter()
        self.updated: dict[int, Any] = {}
        self.too_early: list[Tensor] = []  # used again after their update

    @contextmanager
    def running(self) -> Iterator[None]:
        handles: list[Any] = []
        try:
            handles += (w.register_post_accumulate_grad_hook(self._arrive) for w in self._trained)
            yield
            self._note_reads()
            for weight in self._waiting.values():
                self._add(weight)
            self._flush()
        finally:
            self._is_over = True  # first, since an interrupt may leave some hooks in place
            self._note_reads()
            for weight in self.updated.values():
                if type(weight) is Updated:
                    weight.__class__ = nn.Parameter  # type: ignore[assignment]
            for handle in handles:
                handle.remove()

    def _note_reads(self) -> None:
        read = Updated.read.intersection(self.updated)
        self.too_early += map(self.updated.__getitem__, read)
        Updated.read.difference_update(read)

    def _arrive(self, weight: Tensor) -> None:
        if self._is_over:
            return
        with self._lock:
            key = id(weight)
            self.arrivals[key] += 1
            if key in self.updated:
                Updated.read.add(key)
            elif self.arrivals[key] > 1 and key not in self._waiting:
                self._bucket = [other for other in self._bucket if other is not weight]
                self._waiting[key] = weight
            elif key in self._ready and self._is_on_usual_stream(weight.device):
                self._add(weight)
            else:
                self._waiting[key] = weight

    def _is_on_usual_stream(self, device: torch.device) -> bool:
        """Autograd makes the usual one wait for any other only at the end."""
        usual = self._streams.get(device)
        return usual is None or usual == torch.accelerator.current_stream(device)

    def _add(self, weight: Tensor) -> None:
        # Only now, so that the user's hooks on the last weight of a bucket see its gradient.
        if self._size >= self._limit:
            self._flush()
        self._bucket.append(weight)
        self._size += weight.numel()

    @ignoring_subclasses
    @torch.no_grad()
    def _flush(self) -> None:
        bucket = [weight for weight in self._bucket if weight.grad is not None]
        self._bucket, self._size = [], 0
        grads: list[Any] = [None] * len(self._weights)
        for weight in bucket:
            grads[self._row[id(weight)]] = weight.grad.to_dense()  # type: ignore[union-attr]
        if bucket:
            self._update(grads)
        for weight in bucket:
            weight.grad, self.updated[id(weight)] = None, weight
            if type(weight) is nn.Parameter:
                weight.__class__ = Updated
