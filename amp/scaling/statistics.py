"""Puts back the batch norm statistics that an overflowing forward made non-finite."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress, repeat
from operator import attrgetter, is_not, itemgetter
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

    def after_step(self, was_clean: bool) -> None:
        if not (self._checked_since_step and was_clean):
            self.check()
        self._checked_since_step = False

    def check(self) -> None:
        """Remember the statistics of each layer if they are finite, else restore them."""
        found = list(map(_statistics, map(buffers_of, self.layers)))
        tracked = map(all, map(map, repeat(is_not), found, repeat((None, None, None))))
        means, variances, counts = list(zip(*compress(found, tracked), strict=True)) or [()] * 3
        if (kinds := list(map(_kind, means))) != self._kinds:
            self._start([means, variances, counts])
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


_statistics = itemgetter("running_mean", "running_var", "num_batches_tracked")
_kind = attrgetter("shape", "dtype", "device")
