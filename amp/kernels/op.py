"""What there is to know of one kernel. `table` lists them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable[..., None]
    columns: tuple[str, ...]
    written: tuple[int, ...]
    optional: frozenset[int]
    dense: int  # columns from here on hold one number per row, or scales
    numbers: tuple[str, ...]
    needs: tuple[str, ...]  # shared tensors that it cannot do without
    coded: int  # so many last dense columns are 8-bit codes, and as many after them their scales

    def holds_codes(self, column: int) -> bool:
        return self.dense - self.coded <= column < self.dense

    def holds_scales(self, column: int) -> bool:
        return self.holds_codes(column - self.coded)


def describe(function: Callable[..., None], columns: str, numbers: str = "", needs: str = "") -> Op:
    """In `columns`, * marks a list that is written, ? an optional one, | the per-row numbers."""
    names = columns.replace("|", " ").split()
    return Op(
        function.__name__,
        function,
        columns=tuple(name.rstrip("*?") for name in names),
        written=tuple(i for i, name in enumerate(names) if "*" in name),
        optional=frozenset(i for i, name in enumerate(names) if "?" in name),
        dense=len(columns.partition("|")[0].split()),
        numbers=tuple(numbers.split()),
        needs=tuple(needs.split()),
        coded=columns.count("_codes"),
    )
