"""Every kernel in plain torch ops.

It serves what the native kernels do not take (sparse, strided, float64, complex, other devices)
and machines without a compiler. It reads a value on the host only if that is where it lives.

A formula is a function of a `Row` and the op's numbers, called once per row. One that is marked
`@bundled` takes a `Batch` of rows instead, and loops over its parts.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from amp.kernels import formats, host
from amp.kernels.groups import Group
from amp.kernels.op import Op
from amp.kernels.reference_batch import Batch, by_size
from amp.torch_internals.tensors import within

Formula = Callable[..., None]

_BUNDLED: set[Formula] = set()


def bundled(formula: Formula) -> Formula:
    _BUNDLED.add(formula)
    return formula


def run(
    op: Op,
    groups: Sequence[Group],
    numbers: Sequence[float],
    keys: Sequence[int] | None,
    shared: Mapping[str, Tensor],
) -> None:
    """Run `op` on what `validation.check_rows` returned. `shared` is on the rows' device."""
    if "norms" in shared:
        _run_each_by_its_norm(op, groups, numbers, keys, dict(shared))
    elif groups:
        uncast = _without_autocast(groups[0].columns[0][0].device)
        within(uncast, _run, op, groups, numbers, keys, shared)


def _run_each_by_its_norm(
    op: Op, groups: Sequence[Group], numbers: Any, keys: Any, shared: dict[str, Tensor]
) -> None:
    norms = shared.pop("norms")
    skips = ~norms.isfinite() | shared.get("skip", False)
    for alone in (each for group in groups for each in group.split([group.rows])):
        key = alone.rows[0] if keys is None else keys[alone.rows[0]]
        run(op, [alone], numbers, keys, shared | {"sum_sq": norms[key], "skip": skips[key]})


@torch.no_grad()
def _run(op: Op, groups: Sequence[Group], numbers: Any, keys: Any, shared: Any) -> None:
    skipped = shared["skip"].reshape(()) != 0 if "skip" in shared else None
    if skipped is not None and host.can_read(skipped):
        if skipped:
            return
        skipped = None
    numbers = [_number(number) for number in numbers]
    for group in groups:
        for rows in by_size(group) if op.reference in _BUNDLED else [group]:
            batch = Batch(rows, op, keys, shared, skipped)
            for subject in [batch] if op.reference in _BUNDLED else batch.whole_rows():
                op.reference(subject, *numbers)
            batch.report()


def _number(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return float(value) if host.can_read(value) else value.reshape(())


def _without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()


def plus(a: Tensor, b: Tensor) -> Tensor:
    return b + a if a.is_sparse else a + b  # torch adds sparse to dense, not the reverse


def times(value: Tensor, factor: Tensor | float, out: Tensor | None) -> Tensor:
    return value * factor if out is None else torch.mul(value, factor, out=out)


def is_one(factor: Tensor | float) -> bool:
    return not isinstance(factor, Tensor) and factor == 1


@bundled
def scale(batch: Batch, factor: float, max_norm: float) -> None:
    by = factor * batch.inverse_scale() * batch.clip_factor(max_norm)
    if batch.has(2):
        _accumulate(batch, by)
        return
    as_it_is, check_sums = batch.regular and is_one(by), batch.sums_show_overflow()
    for part in batch.parts():
        result = part.load(0)
        if not as_it_is:
            result = times(result, by, part.room(1) if part.has(1) else None)
        if part.has(1):
            result = part.store(1, result)
        if not check_sums:
            part.check(result)
        part.add_squares(result)
        part.track_largest(result)
    if check_sums:
        batch.check(batch.sums(0))


def _accumulate(batch: Batch, by: Tensor | float) -> None:
    for part in batch.parts():
        fresh, carry = part.load(0) * by, part.load(2)
        result = plus(fresh, carry)
        # A carry that was not finite is old news. It may be `out` too, so look before the store.
        stale = carry.to_dense() * 0 if "found_inf" in part.shared else None
        if part.has(1):
            result = part.store(1, result)
        if stale is not None:
            part.check(host.unless_nan(stale, result.to_dense(), fresh.to_dense()))
        part.add_squares(result)
        part.track_largest(result)


@bundled
def axpby(batch: Batch, a: float, b: float, check_x: bool, check_y: bool) -> None:
    for part in batch.parts():
        x, y = part.load(0), part.load(1)
        if check_x:
            part.check(x)
        if check_y:
            part.check(y)
        part.write(2, plus(x * a, y * b))


@bundled
def histogram(batch: Batch) -> None:
    before = batch.own_rows("histogram")
    counts = before.flatten().clone()
    starts = torch.arange(0, len(counts), formats.HISTOGRAM_BINS, device=batch.device)
    for part in batch.parts():
        value = part.load(0)
        bins = formats.exponent_bins(formats.elements(value).abs()).reshape(-1)
        counts.index_add_(0, bins.add_(part.spread(starts)), torch.ones_like(bins))
        if value.is_sparse:  # alone in its batch
            counts[0] += value.numel() - len(bins)
    batch.set_own_rows("histogram", counts.view_as(before))


@bundled
def read_weights(batch: Batch) -> None:
    for part in batch.parts():
        part.write(0, part.load_weight())


@bundled
def write_weights(batch: Batch) -> None:
    for part in batch.parts():
        part.store_weight(part.load(0))


@bundled
def average(batch: Batch, share: float) -> None:
    for part in batch.parts():
        before, weight = part.load(0), part.load_weight()
        part.write(0, torch.where(before.isfinite(), before + (weight - before) * share, weight))
