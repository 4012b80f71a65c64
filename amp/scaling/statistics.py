"""Puts back the batch norm statistics that an overflowing forward made non-finite."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from amp.kernels import table as ops
from amp.kernels.apply import Launcher
from amp.kernels.formats import sum_dtype
from amp.torch_internals.optimizers import (
    NormWithStatistics,
    buffers_of,
    find_hook,
    is_ordinary_forward,
)


class StatisticsGuard:
    """A model's forward pre-hook, which its optimizers also call after each step."""

    def __init__(self, layers: Sequence[nn.Module] = ()) -> None:
        self.layers = list(layers)
        self._checked_since_step = False
        self._buffers: list[Any] = []
        self._columns: Any = None
        self._kinds: list[Any] | None = None
        self._spares: list[list[Tensor]] = []

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        StatisticsGuard.__init__(self, state["layers"])

    @classmethod
    def of(cls, model: nn.Module) -> StatisticsGuard | None:
        layers = [m for m in model.modules() if isinstance(m, NormWithStatistics)]
        layers = [m for m in layers if m.running_mean is not None and not m.running_mean.is_meta]
        if not layers:
            return None
        if (guard := find_hook(model, cls)) is None:
            model.register_forward_pre_hook(guard := cls())
        cls.__init__(guard, layers)
        guard.check()
        return guard

    def __call__(self, module: nn.Module, args: Any) -> None:
        if is_ordinary_forward(module) and module.training:
            self.check()
            self._checked_since_step = True

    @property
    def constants(self) -> tuple[Any, ...]:
        """The lists that a captured check is tied to."""
        return self._columns, self._spares

    def after_step(self, was_clean: bool) -> None:
        if not (self._checked_since_step and was_clean):
            self.check()
        self._checked_since_step = False

    def check(self) -> None:
        """Remember the statistics of each layer if they are finite, else restore them."""
        buffers = list(chain.from_iterable(map(dict.values, map(buffers_of, self.layers))))
        if self._columns is None or list(map(id, buffers)) != list(map(id, self._buffers)):
            self._buffers, self._columns = buffers, _statistics_of(self.layers)
        means, variances, counts = self._columns
        if (kinds := list(map(_kind, means))) != self._kinds:
            self._start(self._columns)
            self._kinds = kinds
        elif means:  # a mean and a variance are both finite if their sum is
            self._launch(ops.SCALE, [means, None, variances], (1, 0), sums=self._sums)
            lists: list[Any] = [means, variances, *self._spares[:2], counts, self._spares[2]]
            self._launch(ops.KEEP_FINITE, lists, stats=self._sums)

    def _start(self, columns: list[Any]) -> None:
        device = columns[0][0].device if columns[0] else torch.device("cpu")
        with torch.inference_mode(False):
            self._spares = [[tensor.detach().clone() for tensor in column] for column in columns]
            self._sums = torch.zeros(len(columns[0]), 2, dtype=sum_dtype(device), device=device)
        self._launch = Launcher(device)


def _statistics_of(layers: Sequence[Any]) -> list[list[Tensor]]:
    """Means, variances and counts. Those that several layers share come once."""
    columns: list[list[Tensor]] = [[], [], []]
    seen: set[int] = set()
    for layer in layers:
        mean, variance, count = layer.running_mean, layer.running_var, layer.num_batches_tracked
        if mean is None or variance is None or seen & {id(mean), id(variance)}:
            continue
        if count is None or id(count) in seen:
            count = mean.new_zeros([], dtype=torch.int64)
        for column, tensor in zip(columns, (mean, variance, count), strict=True):
            column.append(tensor)
            seen.add(id(tensor))
    return columns


_kind = attrgetter("shape", "dtype", "device")
