"""The true gradients of full masters."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from enum import Enum, auto
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from amp.kernels import table as ops
from amp.kernels.apply import present, rows_without
from amp.kernels.arena import Arena, as_tensor
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.reference import plus
from amp.optim.masters import Master, laid_out_like, real_gradients, set_real_gradients
from amp.optim.table import ParamTable
from amp.scaling.ledger import Ledger
from amp.torch_internals.tensors import ignoring_subclasses


class Place(Enum):
    """Where the true gradients are."""

    NOWHERE = auto()
    HALF = auto()  # each is its half gradient over `scale`, which takes no memory
    HIDDEN = auto()  # in fp32 memory that only amp can reach, so they are as it measured them
    EXPOSED = auto()  # in the masters' `.grad`


class MasterGradients:
    def __init__(self, table: ParamTable, lean: bool) -> None:
        """If it is `lean`, the first gradients of a step stay where they are."""
        self.table, self._lean = table, lean
        self._params = table.params[: table.mastered]
        self.place = Place.EXPOSED if present(real_gradients(self._params)) else Place.NOWHERE
        self.scale: Tensor | None = None
        self._hidden: list[Any] = []
        self._arena = Arena([None] * table.mastered)

    def column(self, halves: list[Any]) -> list[Any]:
        """A tensor, a slice or None for each master. `halves` are its weights' gradients."""
        if self.place is Place.EXPOSED:
            return real_gradients(self._params)
        if self.place is Place.NOWHERE:
            return [None] * len(self._params)
        return self._hidden if self.place is Place.HIDDEN else halves[: len(self._params)]

    def add(
        self, grads: list[Any], odd: list[int], scale: Tensor | None, ledger: Ledger | None = None
    ) -> bool:
        """Add `grads / scale`. Says whether the `ledger` now has the squares of all the sums."""
        is_first = self.place is Place.NOWHERE and not odd
        if is_first and self._lean:  # they stay within reach, so the step measures them
            found = None if ledger is None else ledger.found
            self.table.launch(ops.SCALE, [grads, None, None], (1, 0), scale=scale, found_inf=found)
            self.place, self.scale = Place.HALF, scale
            return False
        shared = {} if ledger is None else ledger.start_sums()
        if is_first:
            self._hidden = sums = self._room_for(grads, None)
            self.table.launch(ops.SCALE, [grads, sums, None], (1, 0), scale=scale, **shared)
            self.place = Place.HIDDEN
            return True
        whole = self._add_odd(grads, odd, scale, ledger)
        earlier = self.column(grads)
        sums = self._room_for(grads, earlier)
        self.table.launch(ops.SCALE, [grads, sums, earlier], (1, 0), scale=scale, **shared)
        self._put(sums)
        return whole and rows_without(sums) == rows_without(grads)

    @ignoring_subclasses
    def _add_odd(
        self, grads: list[Any], odd: list[int], scale: Tensor | None, ledger: Ledger | None
    ) -> bool:
        """Take out of `grads` those that need torch's own ops, and say whether there were none."""
        sums, done = self.column(grads), []
        for row in range(len(sums)) if self.place is Place.EXPOSED else odd:
            grad, total = grads[row], sums[row]
            if grad is not None and not self._params[row].requires_grad:
                grads[row] = None  # frozen through param_groups
            elif grad is not None and (is_odd(grad) or is_odd(total)):
                self.expose(grads)
                done.append(true_sum(grad.float(), scale, self._params[row].grad))
                self._params[row].grad, grads[row] = done[-1], None
        if done and ledger is not None:
            self.table.launch(ops.SCALE, [done, None, None], (1, 0), found_inf=ledger.found)
        return not done

    def _room_for(self, grads: list[Any], earlier: list[Any] | None) -> list[Any]:
        """Memory for each row that has a gradient or a sum."""
        absent = rows_without(grads)
        if self.place is Place.NOWHERE and self._reserve(absent):
            sums: list[Any] = self._arena.slices.copy()
            deque(map(sums.__setitem__, absent, repeat(None)), maxlen=0)
            return sums
        sums = list(earlier or [None] * len(grads))
        for row in set(rows_without(sums)).difference(absent):
            sums[row] = torch.empty_like(self.table.masters[row].stored)
        return sums

    def _reserve(self, absent: list[int]) -> bool:
        """The arena has room for each row that has ever had a dense gradient."""
        if not set(absent).issuperset(lacking := rows_without(self._arena.slices)):
            if not self.table.launch.is_native:  # the reference takes only real tensors
                return False
            never = set(absent).intersection(lacking)
            masters = enumerate(self.table.masters)
            self._arena = Arena([None if row in never else m.stored for row, m in masters])
        self._arena.reserve()
        return True

    def _put(self, sums: list[Any]) -> None:
        if self.place is Place.EXPOSED:
            set_real_gradients(self._params, sums)
        else:
            self._hidden, self.place, self.scale = sums, Place.HIDDEN, None

    def widen(self, halves: list[Any]) -> None:
        """Move the gradients that are only in `halves` to fp32."""
        if self.place is Place.HALF:
            scale, self.place, self.scale = self.scale, Place.NOWHERE, None
            if present(grads := halves[: len(self._params)]):
                sums = self._room_for(grads, None)
                self.table.launch(ops.SCALE, [grads, sums, None], (1, 0), scale=scale)
                self._put(sums)

    @torch.inference_mode(False)
    def expose(self, halves: list[Any]) -> None:
        self.widen(halves)
        hidden, self.place = self.place is Place.HIDDEN, Place.EXPOSED
        if hidden:
            sums = list(map(as_tensor, self._hidden))
            self._hidden = []
            self._put(list(map(_fitted, sums, self.table.masters)))

    def drop(self, rows: Collection[int]) -> None:
        if self.place in (Place.HIDDEN, Place.EXPOSED):
            sums = self.column([])
            deque(map(sums.__setitem__, rows, repeat(None)), maxlen=0)
            self._put(sums)
            if self.place is Place.HIDDEN and not present(sums):
                self.clear()

    def clear(self) -> None:
        if self.place is Place.NOWHERE:
            return
        if self.place is Place.EXPOSED:
            self._put([None] * len(self._params))
        self._hidden, self.place, self.scale = [], Place.NOWHERE, None
        self._arena.release(keep=not self._lean)


def _fitted(total: Tensor | None, master: Master) -> Tensor | None:
    """The master may have moved, or been resized, since."""
    if total is None or total.shape != master.stored.shape:
        return None
    return laid_out_like(master.stored, total)


def is_odd(grad: object) -> bool:
    """Sparse gradients stay sparse, and those with a graph keep it: both need torch's own ops."""
    return isinstance(grad, Tensor) and (grad.is_sparse or grad.requires_grad)


@torch.enable_grad()
def true_sum(grad: Tensor, scale: Tensor | None, earlier: Tensor | None) -> Tensor:
    true = grad
    if scale is not None:
        wide = grad.float() if grad.dtype in HALF_DTYPES else grad
        true = wide * scale.reciprocal().to(grad.device)
    return (true if earlier is None else plus(true, earlier)).to(grad.dtype)
