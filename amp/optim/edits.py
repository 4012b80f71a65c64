"""Notices what the user does to gradients that are still scaled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import is_
from typing import Any
from weakref import WeakSet

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from amp import kernels
from amp.kernels import extensions, prints
from amp.kernels.arena import as_tensor
from amp.optim.master_gradients import MasterGradients, Place, is_odd
from amp.optim.masters import Master
from amp.optim.table import ParamTable
from amp.scaling import readback
from amp.scaling.stamps import Stamp
from amp.torch_internals.tensors import ignoring_subclasses, instances_in, version_of


class Gradient(Tensor):
    """A half gradient that its master has read, and that nobody has touched since.

    torch does not count every write. So the first touch of one takes the fingerprints of all of
    its optimizer's, by which a change shows, and makes them plain tensors again.
    """

    is_neg = ignoring_subclasses(Tensor.is_neg)  # the kernels ask, which is no touch

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for grad in instances_in(cls, args, kwargs or {}):
            _touch(grad)
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            return args[0].detach()  # which shares the version counter
        return func(*args, **(kwargs or {}))


extensions.PLAIN_TYPES.append(Gradient)
_tables: WeakSet[ParamTable] = WeakSet()
_when_touched = WeakTensorKeyDictionary()


def watch(table: ParamTable) -> None:
    _tables.add(table)


def is_in_a_table(weight: Tensor) -> bool:
    return any(id(weight) in table.ids for table in list(_tables))


@ignoring_subclasses
def _touch(grad: Tensor) -> None:
    columns = (table.rows.gradients()[0] for table in list(_tables))
    column = next((grads for grads in columns if any(map(is_, grads, repeat(grad)))), [grad])
    watched: list[Any] = [each for each in column if type(each) is Gradient]
    for each, before in zip(watched, prints.fingerprints(watched).unbind(), strict=True):
        each.__class__, _when_touched[each] = Tensor, before


@ignoring_subclasses
def mark_read(master: Master, scaled: bool) -> None:
    """If the half gradient is not `scaled`, what autograd adds to it later is a true gradient."""
    grad: Any = master.weight.grad
    master.grad_seen, master.grad_scaled = version_of(grad), scaled
    if type(grad) is Tensor:
        grad.__class__ = Gradient


@ignoring_subclasses
def is_as_read(master: Master) -> bool:
    """Whether the weight has the very gradient that was read, with no write that torch counts."""
    grad = master.weight.grad
    return grad is not None and _was_read(master, grad) and version_of(grad) == master.grad_seen


def _was_read(master: Master, grad: Tensor) -> bool:
    return master.grad_seen is not None and (type(grad) is not Tensor or grad in _when_touched)


class Edits:
    """Sorts out half gradients that may have changed. An edit gets one warning."""

    def __init__(self) -> None:
        self._warning, self._pile_warning = _Warning(), _Warning(_IN_PILE)
        self._readback = readback.Readback()

    @ignoring_subclasses
    def check_pile(self, stamp: Stamp, grads: list[Any]) -> None:
        """What a plain backward adds to it is not scaled, but would be divided with the rest."""
        if not (self._pile_warning.given or stamp.holds_for(grads)):
            _, written, new = stamp.sort_out(grads)
            if written or new:
                sizes = kernels.max_norm(written + new).total
                self._readback.post([sizes != 0], self._pile_warning)

    @ignoring_subclasses
    def sort_out(
        self, sums: MasterGradients, rows: Sequence[int], in_pile: bool, overflow: Tensor
    ) -> list[int]:
        """Clear the sums under zeroed gradients. Returns the rows of a plain backward."""
        halves, lean = sums.table.rows.gradients()[0], sums.place is Place.HALF
        totals, masters = sums.column(halves), sums.table.masters
        now = prints.fingerprints([halves[row] for row in rows])
        is_zero = now[:, 0] == 0
        known_zero = is_zero.tolist() if readback.is_free_to_read(now) else [False] * len(rows)
        # What each should be compared with: itself, where an edit does not matter.
        for_edits, for_sums, unlike = list(now.unbind()), list(now.unbind()), now.new_full([2], -1)
        cleared: list[Any] = [None] * len(rows)
        unread = []
        for place, row in enumerate(rows):
            master, grad = masters[row], halves[row]
            was_read, as_read = _was_read(master, grad), is_as_read(master)
            has_sum = totals[row] is not None and (master.grad_seen is not None or not lean)
            if has_sum or (was_read and master.grad_scaled):
                for_edits[place] = _when_touched.get(grad, for_edits[place]) if as_read else unlike
                if has_sum:
                    for_sums[place], cleared[place] = for_edits[place], totals[row]
                mark_read(master, scaled=master.grad_scaled and not known_zero[place])
            elif was_read and (as_read or known_zero[place]):
                mark_read(master, scaled=False)
            else:
                unread.append(row)
        differs = prints.differ(now, for_sums)
        if not lean:
            _zero_where(is_zero & differs, [halves[row] for row in rows], cleared)
        if in_pile:
            return []
        # An edit has no effect, but an inf or NaN must skip.
        overflow |= (differs & ~now[:, 0].isfinite()).any().to(overflow.device)
        self._warning.text = _EDITED.format("it is still scaled" if lean else "to no effect")
        self._readback.post([prints.differ(now, for_edits) & ~is_zero], self._warning)
        return unread


def _zero_where(flags: Tensor, zeros: list[Any], totals: list[Any]) -> None:
    """Where a flag is set, that row of `zeros` holds nothing else."""
    for row, total in enumerate(totals):
        if total is not None and (is_odd(total) or is_odd(zeros[row])):
            if flags[row]:
                as_tensor(total).detach().zero_()  # type: ignore[union-attr]
            totals[row] = None
    sources = [None if total is None else zero for zero, total in zip(zeros, totals, strict=True)]
    prints.copy_where(flags, sources, totals)


_EDITED = (
    "The half .grad of a weight with an fp32 master was changed outside amp.scale_loss ({}). Clip "
    "or edit the gradients of amp.master_params(optimizer) instead of model.parameters(), and run "
    "every backward inside amp.scale_loss."
)
_IN_PILE = (
    "A .grad was changed while delay_unscale=True had left it scaled, and will be divided by the "
    "loss scale. Run every backward inside amp.scale_loss, and edit the gradients of "
    "amp.master_params(optimizer)."
)


@dataclass
class _Warning:
    text: str = ""
    given: bool = False

    def __call__(self, edited: Tensor) -> None:
        if not self.given and edited.any():
            self.given = True
            warnings.warn(self.text, stacklevel=2)
