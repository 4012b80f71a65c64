"""The rule of csrc/python/overlap.h, for the rows that the reference takes."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import compress, repeat
from operator import add, attrgetter, contains, gt, lt, ne, not_
from typing import NamedTuple

from torch import Tensor

from amp.kernels.extensions import PLAIN_TYPES
from amp.kernels.groups import Group

_NBYTES = attrgetter("nbytes")


class _Spans(NamedTuple):
    """The addresses that some tensors of one column take up."""

    column: int
    rows: list[int]
    starts: list[int]
    ends: list[int]

    def only(self, chosen: list[bool]) -> _Spans:
        return _Spans(self.column, *(list(compress(values, chosen)) for values in self[1:]))


def find_overlap(groups: Sequence[Group], written: Sequence[int]) -> tuple[int, ...] | None:
    """The column and row of a written tensor, then those of one that it must not overlap."""
    if not written:
        return None
    writes: list[_Spans] = []
    reads: list[_Spans] = []
    for group in groups:
        spans = [_spans(group, index) for index, column in enumerate(group.columns) if column]
        own = [span for span in spans if span.column in written]
        writes += map(_without_empty, own)
        reads += [_without_empty(_without_twins(s, own)) for s in spans if s.column not in written]
    address = _contested(writes, reads)
    if address is None:
        return None
    first, second, *_ = (
        (spans.column, row)
        for spans in writes + reads
        for row, start, end in zip(*spans[1:], strict=True)
        if start <= address < end
    )
    return *first, *second


def _contested(writes: list[_Spans], reads: list[_Spans]) -> int | None:
    """An address that is written by one tensor and used by another."""
    starts: list[int] = []
    ends: list[int] = []
    for spans in writes:
        starts += spans.starts
        ends += spans.ends
    starts.sort()
    ends.sort()
    for address in compress(starts[1:], map(gt, ends, starts[1:])):
        return address
    for spans in reads:
        # Clear of every write, it has as many of them ending before it as starting before its end.
        ended = list(map(bisect_right, repeat(ends), spans.starts))
        started = map(bisect_left, repeat(starts), spans.ends)
        for start, rival in compress(
            zip(spans.starts, ended, strict=True), map(ne, ended, started)
        ):
            return max(start, starts[rival])
    return None


def _without_twins(read: _Spans, written: list[_Spans]) -> _Spans:
    """Leave out the inputs that their own row overwrites, element for element."""
    if not written:
        return read
    outputs = zip(*(zip(s.starts, s.ends, strict=True) for s in written), strict=True)
    twins = map(contains, outputs, zip(read.starts, read.ends, strict=True))
    return read.only(list(map(not_, twins)))


def _without_empty(spans: _Spans) -> _Spans:
    filled = list(map(lt, spans.starts, spans.ends))
    return spans if all(filled) else spans.only(filled)


def _spans(group: Group, column: int) -> _Spans:
    tensors = group.columns[column]
    # Tensors of one kind all have addresses, or none has.
    if group.regular and _extent(next(filter(Tensor.numel, tensors), tensors[0])) != (0, 0):
        starts = list(map(Tensor.data_ptr, tensors))
        return _Spans(column, group.rows, starts, list(map(add, starts, map(_NBYTES, tensors))))
    start, end = _extent(tensors[0])
    return _Spans(column, group.rows, [start] * len(tensors), [end] * len(tensors))


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses that a tensor surely owns: with gaps, those of its first element."""
    if type(tensor) not in PLAIN_TYPES or not tensor.numel():
        return 0, 0
    if tensor.is_sparse:
        return id(tensor), id(tensor) + 1  # it has no address, but may be listed twice
    try:
        start = tensor.data_ptr()
    except RuntimeError:  # a device that keeps its memory to itself
        return 0, 0
    size = tensor.nbytes if tensor.is_contiguous() else tensor.element_size()
    return (start, start + size) if start and not tensor.is_meta else (0, 0)
