"""The rows that one call of a formula serves: their per-row numbers, and their parts."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import accumulate, repeat
from operator import and_

import torch
from torch import Tensor

from amp.kernels import formats, host
from amp.kernels.codes import GROUP
from amp.kernels.groups import Group
from amp.kernels.op import Op
from amp.kernels.reference_parts import Bundle, Row, gather, pieces
from amp.torch_internals.tensors import copy_each

_DOUBLES = (torch.float64, torch.complex128)


def by_size(group: Group) -> list[Group]:
    """Set apart the rows that are empty, those worth copying into bundles, and the large ones."""
    if not group.regular:
        return [group]
    first = group.columns[0]
    bounds = (1, host.part_size(first[0].device) // 2 + 1)
    return group.split([list(map(bisect_right, repeat(bounds), map(Tensor.numel, first)))])


class Batch:
    """What is worked out once per row is a vector here, with an element for each row."""

    def __init__(
        self,
        group: Group,
        op: Op,
        keys: Sequence[int] | None,
        shared: Mapping[str, Tensor],
        skipped: Tensor | None,
    ) -> None:
        self.rows, self.columns, self.regular = group.rows, group.columns, group.regular
        self.op, self.dense, self.shared, self.skipped = op, op.dense, shared, skipped
        self.device = self.columns[0][0].device
        self.wide = formats.sum_dtype(self.device)
        double = any(column[0].dtype in _DOUBLES for column in self.columns[: op.dense] if column)
        self.dtype = torch.float64 if double else torch.float32  # of the arithmetic on elements
        self._contiguous, self._keys = group.contiguous, keys
        self._sums: Tensor | None = None
        self._checked: Tensor | None = None

    # ---- the launch ----

    def unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        if self.skipped is None:
            return new
        if old.is_sparse:  # torch.where takes no sparse tensors
            return _zero_if(self.skipped, new) + _zero_if(~self.skipped, old)
        return torch.where(self.skipped, old, new)

    def inverse_scale(self) -> Tensor | float:
        return self.shared["scale"].reshape(()).reciprocal() if "scale" in self.shared else 1.0

    def norm(self) -> Tensor:
        return self.shared["sum_sq"].reshape(()).sqrt()

    def clip_factor(self, max_norm: float) -> Tensor | float:
        if "sum_sq" not in self.shared or max_norm <= 0:
            return 1.0
        return (max_norm / (self.norm() + 1e-6)).clamp(max=1).float()

    # ---- one number per row ----

    def has(self, column: int) -> bool:
        return self.columns[column] is not None

    def load(self, column: int) -> Tensor:
        return formats.widened(gather(self.columns[column]))

    def store(self, column: int, value: Tensor, loaded: Tensor) -> Tensor:
        """Replace what was `loaded` unless the launch is skipped. Returns what a load will give."""
        targets = self.columns[column]
        value = value.to(targets[0].dtype)
        kept = self.unless_skipped(value, loaded.to(value.dtype))
        if len(targets) == 1:
            targets[0].copy_(kept.reshape(targets[0].shape))
        else:
            copy_each(targets, pieces(kept, targets))
        return formats.widened(value)

    def own_rows(self, name: str) -> Tensor:
        """Our part of a shared tensor that has a line for every row of the launch."""
        return self._table(name)[self._lines]

    def set_own_rows(self, name: str, value: Tensor) -> None:
        if self.skipped is not None:
            value = self.unless_skipped(value, self.own_rows(name))
        self._table(name)[self._lines] = value

    def _table(self, name: str) -> Tensor:
        return self.shared[name].view(-1, formats.HISTOGRAM_BINS if name == "histogram" else 2)

    @cached_property
    def _lines(self) -> slice | Tensor:
        first, count = self.rows[0], len(self.rows)
        if self.rows == list(range(first, first + count)):
            return slice(first, first + count)
        return host.integers(self.rows, self.device)

    def has_noise(self, which: int) -> bool:
        """Whether that slice is in use. The first is the weight's."""
        return "rounding" in self.shared or (which != 0 and "state_rounding" in self.shared)

    @cached_property
    def open_streams(self) -> formats.Stream:
        keys = self.rows if self._keys is None else map(self._keys.__getitem__, self.rows)
        words = list(map(and_, map(int, keys), repeat(0xFFFFFFFF)))
        rounding = self.shared["rounding" if self.has_noise(0) else "state_rounding"]
        return formats.Stream.of(rounding, host.integers(words, self.device))

    @cached_property
    def streams(self) -> formats.Stream:
        """The noise of the first 2^32 elements of each row."""
        return self.open_streams.absorb(torch.zeros_like(self.open_streams.mask))

    # ---- what is measured ----

    def wants_squares(self) -> bool:
        return "sums" in self.shared or "total" in self.shared

    def sums_show_overflow(self) -> bool:
        """Squares of fp32 values cannot overflow in float64, so their sum makes a free check."""
        return self.wants_squares() and (self.dtype, self.wide) == (torch.float32, torch.float64)

    def sums(self, slot: int) -> Tensor:
        """What the parts have added up so far. If only the total is wanted, in any row."""
        if self._sums is None:
            self._sums = torch.zeros(len(self.rows), 2, dtype=self.wide, device=self.device)
        return self._sums[:, slot]

    def check(self, value: Tensor) -> None:
        if "found_inf" in self.shared:
            zero = (formats.elements(value) * 0).sum()  # or NaN
            self._checked = zero if self._checked is None else self._checked + zero

    def report(self) -> None:
        """Write what was measured to the shared tensors."""
        if "total" in self.shared and self._sums is not None:
            total = self.shared["total"]
            total.copy_(self.unless_skipped(total + self.sums(0).sum(), total))
        if "sums" in self.shared:
            self.set_own_rows("sums", torch.stack([self.sums(0), self.sums(1)], 1))
        if self._checked is not None:
            found = self.shared["found_inf"]
            found.copy_(self.unless_skipped(found.masked_fill(self._checked.isnan(), 1), found))

    # ---- the elements ----

    def whole_rows(self) -> Iterator[Row]:
        for place in range(len(self.rows)):
            yield Row(self, place, [column and column[place] for column in self.columns])

    def parts(self) -> Iterator[Row]:
        """Every element once: small rows in bundles, large ones in slices, an odd one whole."""
        if not self.regular:
            yield from self.whole_rows()
            return
        columns, limit = self.columns[: self.dense], host.part_size(self.device)
        sizes = list(map(Tensor.numel, columns[0]))
        ends = [0, *accumulate(sizes)]
        if not ends[-1]:
            return
        if not self._contiguous:
            columns = [c and list(map(_in_memory_order, c, zip(sizes))) for c in columns]
        first, scales = 0, self.columns[self.dense : self.dense + self.op.coded]
        while first < len(sizes):
            last = bisect_right(ends, ends[first] + limit) - 1
            if last > first + 1:
                places = slice(first, last)
                own = [c and c[places] for c in (*columns, *scales)]
                yield Bundle(self, places, own, sizes[places])
            else:
                last = first + 1
                flat = [c and c[first].view(-1) for c in columns]
                for begin in range(0, sizes[first], limit):
                    tensors = [None if t is None else t[begin : begin + limit] for t in flat]
                    tensors += [c[first][begin // GROUP : (begin + limit) // GROUP] for c in scales]
                    yield Row(self, first, tensors, begin)
            first = last


_in_memory_order = partial(Tensor.as_strided, stride=(1,))


def _zero_if(condition: Tensor, sparse: Tensor) -> Tensor:
    sparse = sparse.clone().coalesce()
    sparse.values().masked_fill_(condition, 0)
    return sparse
