"""Sorts rows into groups that the reference can check, and run, as one.

Facts are read a column at a time with `map`, so no Python runs per row, except for odd rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, repeat
from operator import add, attrgetter, eq, floordiv, is_not, not_
from typing import Any

import torch
from torch import Tensor

from amp.kernels.codes import GROUP
from amp.kernels.extensions import PLAIN_TYPES
from amp.kernels.op import Op

_KIND = attrgetter("dtype", "device", "layout")
_SHAPE = attrgetter("shape")


@dataclass
class Group:
    """Rows whose tensors have, column by column, one class, dtype and device.

    In a regular row, the tensors are real and fill their memory in one and the same order.
    Any other row is odd, and alone in its group.
    """

    rows: list[int]
    columns: list[Any]  # each a list with a tensor for every row, or None
    regular: bool = True
    contiguous: bool = True

    def split(self, facts: Iterable[list[Any]]) -> list[Group]:
        """Each of `facts` has a value per row. Rows stay together if they agree in all."""
        varied = [fact for fact in facts if fact.count(fact[0]) != len(fact)]
        if not varied:
            return [self]
        keys = list(zip(*varied, strict=True))
        return [self._only(list(map(key.__eq__, keys))) for key in dict.fromkeys(keys)]

    def _only(self, chosen: list[bool]) -> Group:
        columns = [column and list(compress(column, chosen)) for column in self.columns]
        return replace(self, rows=list(compress(self.rows, chosen)), columns=columns)

    def read(self, fact: Callable[[Any], Any], which: slice = slice(None)) -> list[list[Any]]:
        return [list(map(fact, column)) for column in self.columns[which] if column]

    def odd_rows(self) -> Iterator[Group]:
        for place, row in enumerate(self.rows):
            yield Group([row], [column and [column[place]] for column in self.columns], False)


def group_rows(lists: Sequence[Any], rows: Sequence[int], op: Op) -> list[Group]:
    """In order of their first rows."""
    if not rows:
        return []
    whole = Group(list(rows), [column and list(map(column.__getitem__, rows)) for column in lists])
    groups: list[Group] = []
    for group in whole.split(whole.read(type)):
        group.columns = [None if c is None or c[0] is None else c for c in group.columns]
        plain = all(type(column[0]) in PLAIN_TYPES for column in group.columns if column)
        if plain and op.dense and group.columns[0]:
            for alike in group.split(group.read(_KIND)):
                groups += _by_layout(alike, op)
        else:
            groups += group.odd_rows()
    return sorted(groups, key=lambda group: group.rows[0])


def _by_layout(group: Group, op: Op) -> Iterator[Group]:
    dense, scales = op.dense, slice(op.dense, op.dense + op.coded)
    first = [column[0] for column in group.columns if column]
    if any(tensor.layout != torch.strided or tensor.is_complex() for tensor in first):
        yield from group.odd_rows()
        return
    shapes = group.read(_SHAPE, slice(dense))
    sound = [list(map(eq, shapes[0], others)) for others in shapes[1:]]
    numbers = group.read(Tensor.numel, slice(scales.stop, None))
    sound += [list(map(eq, sizes, repeat(1))) for sizes in numbers]
    if op.coded:
        filled = map(add, map(Tensor.numel, group.columns[0]), repeat(GROUP - 1))
        wanted = list(zip(map(floordiv, filled, repeat(GROUP))))
        sound += [list(map(eq, wanted, found)) for found in group.read(_SHAPE, scales)]
        sound += group.read(Tensor.is_contiguous, scales)
    sound += [list(map(not_, negated)) for negated in group.read(Tensor.is_neg)]
    contiguous = _all_of(group.read(Tensor.is_contiguous, slice(dense)))
    if not all(contiguous):
        strides = group.read(Tensor.stride, slice(dense))
        orders = [list(map(memory_order_of, *pair)) for pair in zip(shapes, strides, strict=True)]
        sound.append(list(map(is_not, orders[0], repeat(None))))
        sound += [list(map(eq, orders[0], others)) for others in orders[1:]]

    regular = _all_of(sound)
    for part in group.split([regular, contiguous]):
        place = group.rows.index(part.rows[0])
        if regular[place]:
            yield replace(part, contiguous=contiguous[place])
        else:
            yield from part.odd_rows()


def _all_of(facts: list[list[bool]]) -> list[bool]:
    return list(map(all, zip(*facts, strict=True)))


@functools.lru_cache(maxsize=4096)
def memory_order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """The dimensions that matter, innermost first. None if there are gaps or repeats."""
    if 0 in shape:
        return ()
    order = sorted((dim for dim, size in enumerate(shape) if size > 1), key=strides.__getitem__)
    expected = 1
    for dim in order:
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)
