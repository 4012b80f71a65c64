"""Every kernel in plain torch ops, one row of tensors at a time.

It serves what the native kernels do not take (sparse, strided, float64, complex, other devices)
and machines without a compiler. Like them, it never reads a value on the host.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amp.kernels import formats
from amp.kernels.formats import HALF_DTYPES, widened


class Row:
    """The i-th tensor of every list, with the launch's shared tensors."""

    def __init__(
        self, tensors: Sequence[Tensor | None], shared: Mapping[str, Tensor], index: int, key: int
    ) -> None:
        self.tensors: Sequence[Any] = tensors
        self.shared = shared
        self.index = index
        self.key = key

    def has(self, column: int) -> bool:
        return self.tensors[column] is not None

    def load(self, column: int) -> Tensor:
        return widened(self.tensors[column])

    def store(self, column: int, value: Tensor, noise_slice: int | None = None) -> Tensor:
        """Write unless the launch is skipped, and return what a load will give."""
        target = self.tensors[column]
        if value.is_sparse and not target.is_sparse:
            value = value.to_dense()
        if noise_slice is not None and "rounding" in self.shared and target.dtype in HALF_DTYPES:
            bits = formats.noise(target, self.shared["rounding"], self.key, noise_slice)
            value = formats.stochastic(value.float(), target.dtype, bits)
        value = value.to(target.dtype)
        target.copy_(self.unless_skipped(value, target))
        return widened(value)

    def unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        skip = self.shared.get("skip")
        if skip is None:
            return new
        skipped = skip.reshape(()) != 0
        if old.is_sparse:  # torch.where takes no sparse tensors
            return _zero_if(skipped, new) + _zero_if(~skipped, old)
        return torch.where(skipped, old, new)

    def clear_sums(self) -> None:
        if (sums := self.shared.get("sums")) is not None:
            cells = sums.view(-1, 2)[self.index]
            cells.copy_(self.unless_skipped(torch.zeros_like(cells), cells))

    def report(self, slot: int, value: Tensor) -> None:
        if (sums := self.shared.get("sums")) is not None:
            cell = sums.view(-1, 2)[self.index, slot]
            cell.copy_(self.unless_skipped(value, cell))
        if slot == 0 and (total := self.shared.get("total")) is not None:
            total.copy_(self.unless_skipped(total + value, total))

    def add_squares(self, value: Tensor, slot: int = 0) -> None:
        if "sums" in self.shared or "total" in self.shared:
            size = _elements(value).abs()
            self.report(slot, size.to(formats.sum_dtype(size.device)).square().sum())

    def check(self, value: Tensor) -> None:
        if (found := self.shared.get("found_inf")) is not None:
            flagged = torch.where(_elements(value).isfinite().all(), found, 1)
            found.copy_(self.unless_skipped(flagged, found))

    def inverse_scale(self) -> Tensor | float:
        return self.shared["scale"].reshape(()).reciprocal() if "scale" in self.shared else 1.0

    def norm(self) -> Tensor:
        return self.shared["sum_sq"].reshape(()).sqrt()

    def clip_factor(self, max_norm: float) -> Tensor | float:
        if "sum_sq" not in self.shared or max_norm <= 0:
            return 1.0
        return (max_norm / (self.norm() + 1e-6)).clamp(max=1).float()

    def stats(self) -> Tensor:
        return self.shared["stats"].view(-1, 2)[self.index]

    def load_weight(self) -> Tensor:
        if not self.has(2):
            return self.load(1)
        param, companion = self.tensors[1:3]
        if companion.dtype == torch.int16:
            return formats.join_compact(param, companion)
        return torch.where(param.to(companion.dtype) == companion, self.load(1), self.load(2))

    def store_weight(self, value: Tensor) -> None:
        if not self.has(2):
            self.store(1, value, noise_slice=0)
            return
        compact = self.tensors[2].dtype == torch.int16
        param, companion = formats.split_compact(value.float()) if compact else (value, value)
        self.store(1, param)
        self.store(2, companion)


def _elements(value: Tensor) -> Tensor:
    return value.coalesce().values() if value.is_sparse else value


def _zero_if(condition: Tensor, sparse: Tensor) -> Tensor:
    sparse = sparse.clone().coalesce()
    sparse.values().masked_fill_(condition, 0)
    return sparse


def plus(a: Tensor, b: Tensor) -> Tensor:
    return b + a if a.is_sparse else a + b  # torch adds sparse to dense, not the reverse


def scale(row: Row, factor: float, max_norm: float) -> None:
    fresh = row.load(0) * (factor * row.inverse_scale() * row.clip_factor(max_norm))
    result = plus(fresh, row.load(2)) if row.has(2) else fresh
    # A carry that was not finite is old news. It may be `out` too, so look before the store.
    stale = ~row.load(2).to_dense().isfinite() if row.has(2) else None
    if row.has(1):
        result = row.store(1, result)
    row.check(result if stale is None else torch.where(stale, fresh.to_dense(), result.to_dense()))
    row.add_squares(result)
    if "sums" in row.shared:
        size = _elements(result).abs()
        size = size.masked_fill(size.isnan(), 0)
        row.report(1, size.max() if size.numel() else size.sum())


def axpby(row: Row, a: float, b: float, check_x: bool, check_y: bool) -> None:
    x, y = row.load(0), row.load(1)
    if check_x:
        row.check(x)
    if check_y:
        row.check(y)
    row.store(2, plus(x * a, y * b))


def histogram(row: Row) -> None:
    value = _elements(row.load(0))
    bins = formats.exponent_bins(value.abs()).reshape(-1)
    counts = row.shared["histogram"].view(-1, formats.HISTOGRAM_BINS)[row.index]
    more = counts.index_add(0, bins, torch.ones_like(bins))
    more[0] += row.tensors[0].numel() - value.numel()  # the zeros that a sparse tensor leaves out
    counts.copy_(row.unless_skipped(more, counts))


def read_weights(row: Row) -> None:
    row.store(0, row.load_weight())


def write_weights(row: Row) -> None:
    row.store_weight(row.load(0))
