"""The loops over an optimizer's parameters, which run in every step.

csrc/python/rows.h has the same ones in C++, for tensors on any device. These serve where that was
not built. Each loop only looks, and names the rows that need more than the usual.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from amp.kernels import extensions
from amp.torch_internals.optimizers import trainable_ids
from amp.torch_internals.tensors import UNWATCHED, ignoring_subclasses, local, version_of


class Rows:
    """A row is a model's weight, and the `param` that an optimizer holds for it.

    The first `mastered` rows have the first so many `masters`, which are full ones. Any further
    `masters` are compact. A master keeps the version counters that were last seen.
    """

    def __init__(
        self, weights: list[Tensor], params: list[Tensor], masters: list[Any], mastered: int
    ) -> None:
        self._weights, self._params = weights, params
        self._masters, self._full = masters, masters[:mastered]
        self._places = self._current_places()

    def _current_places(self) -> list[Any]:
        return [(w.data_ptr(), w.dtype, w.shape, w.stride()) for w in map(local, self._weights)]

    def expect(self, groups: list[list[Tensor]], frozen: list[Tensor]) -> None:
        """Tell `is_current` the members of each group, and the weights that are not trained."""
        self._groups, self._frozen = [list(params) for params in groups], frozen

    def is_current(self, param_groups: Sequence[Mapping[str, Any]]) -> bool:
        """False after a new group or parameter, an unfrozen one, or a move of the model."""
        groups = [group["params"] for group in param_groups]
        return (
            list(map(len, groups)) == list(map(len, self._groups))
            and all(map(is_, chain(*groups), chain(*self._groups)))
            and not any(weight.requires_grad for weight in self._frozen)
            and not self.moved()
        )

    def moved(self) -> bool:
        """Whether a weight has other memory, or another dtype or layout, than at first."""
        return self._current_places() != self._places

    @ignoring_subclasses
    def gradients(self) -> tuple[list[Any], list[int], list[int]]:
        """Each weight's `.grad`, the rows that have none, and those that may need torch's ops."""
        grads = [weight.grad for weight in self._weights]
        absent = [row for row, grad in enumerate(grads) if grad is None]
        frozen = {row for row, master in enumerate(self._full) if not master.param.requires_grad}
        odd = [
            row
            for row, grad in enumerate(grads)
            if grad is not None and (grad.is_sparse or grad.requires_grad or row in frozen)
        ]
        return grads, absent, odd

    @ignoring_subclasses
    def clear(self, stop: int) -> None:
        """Drop the gradients of the rows before `stop`."""
        for weight in self._weights[:stop]:
            weight.grad = None

    @ignoring_subclasses
    def mark_read(self, plain: type, watched: type[Tensor], scaled: bool) -> None:
        """Note the gradient behind each full master as it is, and give it the class `watched`."""
        for master in self._full:
            grad = master.weight.grad
            master.grad_seen = None if grad is None else version_of(grad)
            master.grad_scaled = scaled
            if type(grad) is plain:
                grad.__class__ = watched

    @ignoring_subclasses
    def touched(self, watched: type[Tensor]) -> tuple[list[int], list[int]]:
        """The rows whose gradient has gone since `mark_read`, and those where it may differ."""
        cleared, changed = [], []
        for row, master in enumerate(self._full):
            grad: Any = master.weight.grad
            if grad is None:
                if master.grad_seen is not None:
                    cleared.append(row)
            elif type(grad) is not watched or version_of(grad) != master.grad_seen:
                changed.append(row)
        return cleared, changed

    def written(self) -> list[Any]:
        """The full masters that have been written, or lent to someone who may have."""
        return [master for master in self._full if master.may_be_written]

    def outdated(self) -> list[Any]:
        """The full masters whose weights have been written since amp last set them."""
        return [master for master in self._full if master.weight_was_written]

    def mark_updated(self) -> None:
        """Note that the weights are as an update has left them."""
        for master in self._masters:
            master.weight_seen = version_of(master.weight)

    def states(self, by_param: Mapping[Tensor, Any]) -> list[Any]:
        """Each row's entry in an optimizer's `state`, or None."""
        return list(map(by_param.get, self._params))


def _overlapping(tensors: Sequence[Tensor | None]) -> list[int]:
    parts = ((index, local(tensor)) for index, tensor in enumerate(tensors) if tensor is not None)
    spans = [(t.data_ptr(), t.nbytes, index) for index, t in parts if not t.is_sparse]
    found, end = [], 0
    for start, size, index in sorted(span for span in spans if all(span[:2])):
        if start < end:
            found.append(index)
        else:
            end = start + size
    return found


@functools.cache
def _native() -> Any:
    """These loops do no arithmetic, so they serve whichever back end runs the kernels."""
    found = extensions.load("cpu")
    return None if isinstance(found, str) else found


def rows_of(
    weights: list[Tensor], params: list[Tensor], masters: Sequence[Any] = (), mastered: int = 0
) -> Rows:
    if (native := _native()) is None:
        return Rows(weights, params, list(masters), mastered)
    return native.module.Rows(native.reader, UNWATCHED, weights, params, list(masters), mastered)


@ignoring_subclasses
def overlapping(tensors: list[Any]) -> list[int]:
    """Which of these tensors share memory with one that is not in the answer. None is allowed."""
    native = _native()
    return native.module.overlapping(native.reader, tensors) if native else _overlapping(tensors)


def separate_gradients(params: Sequence[Any]) -> None:
    """Copy the gradients that overlap others.

    Autograd hands two parameters the same memory when both reach the loss through views that are
    added up. Scaling that in place would scale it twice.
    """
    for index in overlapping(list(map(attrgetter("grad"), params))):
        params[index].grad = params[index].grad.clone()


def trainable(models: list[nn.Module]) -> object:
    """A value that changes when the trainable parameters of `models` do."""
    native = _native()
    return native.module.trainable(models) if native else trainable_ids(models)
