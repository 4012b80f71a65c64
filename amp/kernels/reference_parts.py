"""The elements that a formula sees at once: a row, a slice of one, or many rows end to end.

What `load` gives may be the user's own tensor, so a formula works in place only on its own results
and in a column's `room`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from amp.kernels import codes, formats, host
from amp.kernels.formats import HALF_DTYPES
from amp.torch_internals import lists
from amp.torch_internals.tensors import copy_each

if TYPE_CHECKING:
    from amp.kernels.reference_batch import Batch

_FIRST_MOMENT = 3  # its column


def gather(tensors: list[Tensor]) -> Tensor:
    """Contiguous tensors, none of them empty, as one vector. For a single one it is a view."""
    if len(tensors) == 1:
        return tensors[0].reshape(-1)
    dims = set(map(Tensor.dim, tensors))
    join = torch.stack if dims == {0} else torch.cat if dims == {1} else lists.flatten
    return join(tensors)


def pieces(vector: Tensor, like: list[Tensor]) -> Any:
    """The reverse of `gather`, as views. Keeping the dimension is three times as fast."""
    dims = set(map(Tensor.dim, like))
    if dims == {1}:
        return vector.split_with_sizes(list(map(Tensor.numel, like)))
    return vector.unbind() if dims == {0} else lists.unflatten(vector, like)


class Row:
    """The i-th tensor of every list, or their elements from `begin` on."""

    def __init__(self, batch: Batch, place: Any, tensors: Sequence[Any], begin: int = 0) -> None:
        self.batch, self.shared, self.tensors = batch, batch.shared, tensors
        self._place, self._begin = place, begin  # `place` counts within the batch
        self._noise: formats.Noise | None = None

    @property
    def index(self) -> int:
        return self.batch.rows[self._place]

    def stats(self) -> Tensor:
        return self.shared["stats"].view(-1, 2)[self.index]

    def unless_skipped(self, new: Tensor, old: Tensor) -> Tensor:
        return self.batch.unless_skipped(new, old)

    def spread(self, values: Any) -> Any:
        """A number for each row of the batch, as one for each element here. Others pass."""
        return self._spread(values) if isinstance(values, Tensor) and values.dim() else values

    def _spread(self, values: Tensor) -> Tensor:
        return values[self._place]

    # ---- loads and stores ----

    def has(self, column: int) -> bool:
        return self.tensors[column] is not None

    def load(self, column: int) -> Tensor:
        if self.batch.op.holds_codes(column):
            return self._widened(column, self._decoded(column))
        return self._widened(column, self._stored(column))

    def room(self, column: int) -> Tensor | None:
        """An `out=` for a value that is going to be stored: its place, if that saves a copy."""
        target, batch = self.tensors[column], self.batch
        direct = batch.regular and batch.skipped is None and target.dtype == batch.dtype
        return target if direct else None

    def store(self, column: int, value: Tensor, noise_slice: int | None = None) -> Tensor:
        """Write unless the launch is skipped, and return what a load will give.

        Of codes it returns `value` itself: the kernels round those only after the update.
        """
        if self.batch.op.holds_codes(column):
            self._encode(column, value)
            return value
        value = self._prepared(column, value, noise_slice).to(self._dtype(column))
        self._assign(column, value)
        return self._widened(column, value)

    def write(self, column: int, value: Tensor, noise_slice: int | None = None) -> None:
        """As `store`, with two passes fewer over a half column."""
        if self.batch.op.holds_codes(column):
            self._encode(column, value)
        else:
            self._assign(column, self._prepared(column, value, noise_slice))

    def _decoded(self, column: int) -> Tensor:
        stored, scales = self._stored(column), self._stored(column + self.batch.op.coded)
        flat = codes.in_memory_order(stored, stored)
        values = codes.decode(flat, self._by_element(scales, len(flat)), column == _FIRST_MOMENT)
        return values.as_strided(stored.shape, stored.stride())

    def _encode(self, column: int, value: Tensor) -> None:
        stored, signed = self._stored(column), column == _FIRST_MOMENT
        value, word = (codes.in_memory_order(t, stored) for t in (value.float(), self._word))
        sizes = codes.sizes_of(value, signed)
        scales = codes.scales_for(self._largest_by_group(sizes), signed)
        flat = codes.encode(value, sizes, self._by_element(scales, len(value)), signed, word)
        self._assign(column, flat.as_strided(stored.shape, stored.stride()))
        self._assign(column + self.batch.op.coded, scales)

    def _by_element(self, scales: Tensor, size: int) -> Tensor:
        return codes.by_element(scales, size)

    def _largest_by_group(self, sizes: Tensor) -> Tensor:
        return codes.largest_by_group(sizes)

    def _prepared(self, column: int, value: Tensor, noise_slice: int | None) -> Tensor:
        dtype = self._dtype(column)
        if value.is_sparse and not self.tensors[column].is_sparse:
            value = value.to_dense()
        if noise_slice is not None and self.batch.has_noise(noise_slice) and dtype in HALF_DTYPES:
            value = formats.stochastic(value.float(), dtype, self._slice(column, noise_slice))
        return value

    def _stored(self, column: int) -> Tensor:
        return self.tensors[column]

    def _dtype(self, column: int) -> torch.dtype:
        return self.tensors[column].dtype

    def _widened(self, column: int, value: Tensor) -> Tensor:
        if column < self.batch.dense and value.is_floating_point():
            return value.to(self.batch.dtype)
        return formats.widened(value)

    def _assign(self, column: int, value: Tensor) -> None:
        target, skipped = self.tensors[column], self.batch.skipped
        if skipped is None:
            if value is not target:
                target.copy_(value)
        elif self.batch.regular and value.shape == target.shape:
            torch.where(skipped, target, value.to(target.dtype), out=target)
        else:
            target.copy_(self.unless_skipped(value.to(target.dtype), target))

    def indices(self, column: int) -> Tensor:
        """Each element's number within its row."""
        return formats.memory_order(self.tensors[column], self._begin)

    def _source_of_noise(self, column: int) -> tuple[Tensor, formats.Stream]:
        index = self.indices(column)
        if self._begin + index.numel() <= 2**32:
            return index, formats.Stream(*map(self._spread, self.batch.streams))
        stream = formats.Stream(*map(self._spread, self.batch.open_streams))
        return index, stream.absorb(index >> 32)

    def _slice(self, column: int, which: int) -> Tensor:
        if self.batch.op.coded:
            return self._word & 0xFFFF
        self._noise = self._noise or formats.Noise(*self._source_of_noise(column))
        return self._noise.slice(which)

    @cached_property
    def _word(self) -> Tensor:
        """All the noise of a row with 8-bit state."""
        return codes.noise(*self._source_of_noise(_FIRST_MOMENT))

    def load_weight(self) -> Tensor:
        if not self.has(2):
            return self.load(1)
        param, companion = self._stored(1), self._stored(2)
        if companion.dtype == torch.int16:
            return self._widened(1, formats.join_compact(param, companion))
        rounded = param.to(companion.dtype)
        if self.batch.regular and host.known_equal(rounded, companion):
            return self.load(1)
        return torch.where(rounded == companion, self.load(1), self.load(2))

    def store_weight(self, value: Tensor) -> None:
        if not self.has(2):
            self.write(1, value, noise_slice=0)
            return
        compact = self._dtype(2) == torch.int16
        param, companion = formats.split_compact(value.float()) if compact else (value, value)
        self.write(1, param)
        self.write(2, companion)

    # ---- measures ----

    def check(self, value: Tensor) -> None:
        self.batch.check(value)

    def add_squares(self, value: Tensor, slot: int = 0) -> None:
        if self.batch.wants_squares():
            self._add_squares(value, self.batch.sums(slot)[self._place])

    def _add_squares(self, value: Tensor, sums: Tensor) -> None:
        if self.batch.regular:
            sums.add_(host.sum_of_squares(value.reshape(-1), sums.dtype))
        else:
            sums.add_(formats.elements(value).abs().to(sums.dtype).square().sum())

    def track_largest(self, value: Tensor) -> None:
        """Keep the largest magnitude that is no NaN in the second of the sums."""
        if "sums" in self.shared and (value := formats.elements(value)).numel():
            largest = self.batch.sums(1)[self._place]
            largest.copy_(largest.maximum(self._largest(value)))

    def _largest(self, value: Tensor) -> Tensor:
        if host.can_read(value) and not value.is_complex():
            largest = torch.stack(value.aminmax()).abs().amax()  # one pass instead of three
            if not largest.isnan():
                return largest
        return _magnitudes(value).amax()


class Bundle(Row):
    """Small rows as if they were one: each column is copied into a vector, and back."""

    def __init__(self, batch: Batch, places: slice, columns: list[Any], sizes: list[int]) -> None:
        super().__init__(batch, places, columns)
        self._sizes, self._size = sizes, sum(sizes)
        self._gathered: dict[int, Tensor] = {}
        # Cutting a vector into views is most of the cost of a store, so stores share them.
        self._outboxes: dict[tuple[torch.dtype, bool], tuple[Tensor, Any]] = {}

    @cached_property
    def _lengths(self) -> Tensor:
        return host.integers(self._sizes, self.batch.device).int()

    @cached_property
    def _owners(self) -> Tensor:
        """For each element, which row of the bundle it is from."""
        return torch.repeat_interleave(self._lengths, output_size=self._size)

    def _spread(self, values: Tensor) -> Tensor:
        return values[self._place].index_select(0, self._owners)

    @cached_property
    def _groups(self) -> Tensor:
        """For each element, which group of codes it is in. Every row begins a new one."""
        return (self.indices(0) % codes.GROUP == 0).cumsum(0).sub_(1)

    def _by_element(self, scales: Tensor, size: int) -> Tensor:
        return scales.index_select(0, self._groups)

    def _largest_by_group(self, sizes: Tensor) -> Tensor:
        count = sum(map(Tensor.numel, self.tensors[self.batch.dense]))
        return sizes.new_zeros(count).scatter_reduce_(0, self._groups, sizes, "amax")

    def room(self, column: int) -> None:
        return None

    def _stored(self, column: int) -> Tensor:
        if column not in self._gathered:
            self._gathered[column] = gather(self.tensors[column])
        return self._gathered[column]

    def _dtype(self, column: int) -> torch.dtype:
        return self.tensors[column][0].dtype

    def _assign(self, column: int, value: Tensor) -> None:
        targets, dtype = self.tensors[column], self._dtype(column)
        if (kind := (dtype, column < self.batch.dense)) not in self._outboxes:
            vector = torch.empty_like(value, dtype=dtype)
            self._outboxes[kind] = vector, pieces(vector, targets)
        vector, views = self._outboxes[kind]
        if self.batch.skipped is None:
            vector.copy_(value)
        else:
            torch.where(self.batch.skipped, self._stored(column), value.to(dtype), out=vector)
        copy_each(targets, views)
        self._gathered.pop(column, None)

    def indices(self, column: int) -> Tensor:
        starts = self._lengths.cumsum(0, dtype=torch.int32) - self._lengths
        index = torch.arange(self._size, dtype=torch.int32, device=self.batch.device)
        return index.sub_(starts.index_select(0, self._owners))

    def _add_squares(self, value: Tensor, sums: Tensor) -> None:
        if "sums" not in self.shared:
            super()._add_squares(value, sums[0])
            return
        norms = lists.norm_each(value.split_with_sizes(self._sizes), 2, dtype=sums.dtype)
        sums.add_(torch.stack(norms).square())

    def _largest(self, value: Tensor) -> Tensor:
        return torch.stack(lists.max_each(_magnitudes(value).split_with_sizes(self._sizes)))


def _magnitudes(value: Tensor) -> Tensor:
    return value.abs().nan_to_num_(0, math.inf)
