"""The torch reference of csrc/ops/loss_scale.h, statistics.h and writes.h."""

from __future__ import annotations

import torch
from torch import Tensor

from amp.kernels.formats import blend, sum_dtype
from amp.kernels.reference import bundled
from amp.kernels.reference_batch import Batch
from amp.kernels.reference_parts import Row


def _count(row: Row, overflow: Tensor, bad_loss: Tensor, numbers: tuple[float, ...]) -> None:
    growth, backoff, interval, hysteresis, floor, ceiling, forgive = numbers
    scale, clean, strikes = (t.reshape(()) for t in row.tensors[:3])
    scale = scale.to(sum_dtype(scale.device))

    lowered = (scale * backoff).clamp(min=floor)
    lowered = torch.where(bad_loss, lowered.clamp(min=1), lowered)
    grown = (scale * growth).clamp(max=ceiling)
    strikes = torch.where(overflow, strikes + 1, 0 if forgive else strikes)
    clean = torch.where(overflow, 0, clean.clamp(max=2**31 - 2) + 1)
    due = ~overflow & (clean.to(scale.dtype) >= interval)

    scale = torch.where(overflow & (strikes >= hysteresis), scale.minimum(lowered), scale)
    row.store(0, torch.where(due & grown.float().isfinite(), grown, scale))
    row.store(1, torch.where(due, 0, clean))
    row.store(2, torch.where(due, 0, strikes))


def _is_set(row: Row, column: int) -> Tensor:
    return row.tensors[column].reshape(()) != 0


def update_scale(row: Row, *numbers: float) -> None:
    overflow = _is_set(row, 3)
    if row.has(4):
        row.store(4, torch.where(overflow, row.tensors[4] + 1, 0))
    bad_loss = ~row.tensors[5].isfinite().all() if row.has(5) else torch.zeros_like(overflow)
    _count(row, overflow, bad_loss, numbers)


def note_pass(row: Row) -> None:
    overflow = _is_set(row, 0) | _is_set(row, 1)
    row.store(0, torch.zeros_like(overflow))
    row.store(1, overflow)
    if row.has(3):
        row.store(2, torch.where(row.tensors[3].isfinite().all(), row.tensors[2], 1))
    if row.has(4):
        row.store(4, torch.where(overflow, 1, row.tensors[4]))
    if row.has(5):
        row.store(5, overflow)


def count_passes(row: Row, *numbers: float) -> None:
    dynamic, passes = numbers[-2:]
    overflow, bad_loss = _is_set(row, 3), _is_set(row, 4)
    clear = torch.zeros_like(overflow)
    for left in range(int(passes), 0, -1):
        _count(row, overflow if left == 1 and dynamic else clear, bad_loss, numbers[:-2])
    row.store(5, row.tensors[5] | (overflow + 2 * bad_loss))
    row.store(6, row.tensors[0].reshape(()))
    row.store(3, clear)
    row.store(4, clear)


@bundled
def keep_finite(batch: Batch) -> None:
    keeps = batch.own_rows("stats")[:, 0].isfinite()
    counts = batch.load(4), batch.load(5)
    for column, loaded in enumerate(counts, 4):
        batch.store(column, torch.where(keeps, *counts), loaded)
    for part in batch.parts():
        for own, spare in ((0, 2), (1, 3)):
            kept = torch.where(part.spread(keeps), part.load(own), part.load(spare))
            part.write(own, kept)
            part.write(spare, kept)


@bundled
def fingerprint(batch: Batch) -> None:
    for part in batch.parts():
        value = part.load(0)
        part.add_squares(value)
        signs = (value.real if value.is_complex() else value).signbit()
        part.add_squares(value * blend(part.indices(0), signs), slot=1)


@bundled
def copy_where(batch: Batch) -> None:
    wanted = batch.own_rows("stats")[:, 0] != 0
    for part in batch.parts():
        part.write(1, torch.where(part.spread(wanted), part.load(0), part.load(1)))
