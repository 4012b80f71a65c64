"""Notices what the user does to gradients that are still scaled."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from amp import kernels
from amp.kernels import extensions
from amp.kernels.arena import as_tensor
from amp.optim.master_gradients import MasterGradients, Place
from amp.optim.masters import Master, instances_in
from amp.scaling import readback
from amp.scaling.stamps import Stamp
from amp.torch_internals.diagnostics import unseen_by_modes
from amp.torch_internals.tensors import ignoring_subclasses, version_of


class Gradient(Tensor):
    """A half gradient that its master has read, and that nobody has touched since.

    torch does not count every write. So the first touch notes the gradient's size, by which a
    change shows, and makes it a plain tensor again.
    """

    @ignoring_subclasses
    def is_neg(self) -> bool:
        """The kernels ask this of a tensor with one element, and that is no touch."""
        return super().is_neg()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for grad in instances_in(cls, args, kwargs or {}):
            grad.__class__ = Tensor
            _size_when_touched[grad] = size_of(grad)
        if getattr(func, "__self__", None) is Tensor.data and func.__name__ == "__get__":
            return args[0].detach()  # which shares the version counter
        return func(*args, **(kwargs or {}))


extensions.PLAIN_TYPES.append(Gradient)
_size_when_touched = WeakTensorKeyDictionary()


def size_of(grad: Tensor) -> Tensor:
    """Zero only for zeros."""
    with unseen_by_modes():
        values = grad.detach().coalesce().values() if grad.is_sparse else grad.detach()
        dtype = torch.promote_types(values.dtype, torch.float32)
        return torch.linalg.vector_norm(values, 1, dtype=dtype)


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
    return master.grad_seen is not None and (type(grad) is not Tensor or grad in _size_when_touched)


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
        halves = sums.table.rows.gradients()[0]
        totals, lean, unread, edits = sums.column(halves), sums.place is Place.HALF, [], []
        for row in rows:
            master, grad = sums.table.masters[row], halves[row]
            was_read, as_read = _was_read(master, grad), is_as_read(master)
            has_sum = totals[row] is not None and (master.grad_seen is not None or not lean)
            if has_sum or (was_read and master.grad_scaled):
                size = size_of(grad)
                differs = not as_read or differ(size, _size_when_touched.get(grad, size))
                if has_sum and not lean:
                    _zero_if((size == 0) & differs, as_tensor(totals[row]))
                edits.append((size != 0) & differs)
                if has_sum and not in_pile:  # an edit has no effect, but an inf or NaN must skip
                    overflow |= (differs & ~size.isfinite()).to(overflow.device)
                mark_read(master, scaled=master.grad_scaled and not _is_known_zero(size))
            elif was_read and (as_read or _is_known_zero(size_of(grad))):
                mark_read(master, scaled=False)
            else:
                unread.append(row)
        if edits and not in_pile:
            self._warning.text = _EDITED.format("it is still scaled" if lean else "to no effect")
            edited = torch.stack([flag.to(edits[0].device) for flag in edits])
            self._readback.post([edited], self._warning)
        return [] if in_pile else unread


def differ(size: Tensor, before: Tensor) -> Tensor:
    return ~torch.isclose(size, before, 0, 0, equal_nan=True)


def _is_known_zero(size: Tensor) -> bool:
    return readback.is_free_to_read(size) and not size


def _zero_if(condition: Tensor, total: Any) -> None:
    if not (readback.is_free_to_read(condition) or total.is_sparse):
        total.detach().masked_fill_(condition, 0)
    elif condition:
        total.detach().zero_()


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
