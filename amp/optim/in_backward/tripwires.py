"""Notices code which expects the update to come after the backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from amp.kernels.apply import present
from amp.optim.gradients import Gradients, Phase
from amp.optim.master_gradients import Place
from amp.optim.table import ParamTable
from amp.torch_internals.tensors import UNWATCHED, ignoring_subclasses, instances_in, within

GRADIENTS_ARE_GONE = (
    "With update_in_backward=True, the backward has used the gradients and freed them, so they "
    "cannot be clipped, changed or read now. Clip with amp.initialize(..., max_grad_norm=...), and "
    "read amp.last_step(optimizer).grad_norm after the step."
)


class Freed(Tensor):
    """Stands in a weight's `.grad` until the step. Else torch's clip would find nothing to do."""

    @classmethod
    def like(cls, weight: Tensor) -> Tensor:
        return weight.new_zeros([]).expand(weight.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(GRADIENTS_ARE_GONE)


def _unguarded(method: Callable[..., None]) -> Callable[..., None]:
    def run(self: GuardedGradients, *args: Any) -> None:
        with self.unguarded():
            method(self, *args)

    return run


class GuardedGradients(Gradients):
    """They keep a `Freed` in each used `.grad` until the step, out of amp's own way."""

    def __init__(self, table: ParamTable, lean: bool = False, widens: bool = False) -> None:
        self.spent: list[Tensor] = []  # the weights that have been updated
        self._freed: dict[int, Tensor] = {}
        super().__init__(table, lean, widens)

    @ignoring_subclasses
    def disarm(self) -> list[Tensor]:
        spent, self.spent = self.spent, []
        for weight in spent:
            if type(weight.grad) is Freed:
                weight.grad = None
        return spent

    @ignoring_subclasses
    def _arm(self, spent: list[Tensor]) -> None:
        self.spent = spent
        for weight in spent:
            if id(weight) not in self._freed:
                self._freed[id(weight)] = Freed.like(weight)
            if weight.grad is None:
                weight.grad = self._freed[id(weight)]

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        spent = self.disarm()
        try:
            yield
        finally:
            self._arm(self.spent or spent)

    begin = _unguarded(Gradients.begin)
    end = _unguarded(Gradients.end)
    leave_scaled = _unguarded(Gradients.leave_scaled)
    close_pass = _unguarded(Gradients.close_pass)
    flush = _unguarded(Gradients.flush)
    settle = _unguarded(Gradients.settle)

    def replace_table(self, build: Callable[[], ParamTable]) -> None:
        with self.unguarded():
            self._freed.clear()
            super().replace_table(build)

    @property
    def lean(self) -> bool:
        """Not once they are used: a step would then try to show them to its hooks."""
        return self._lean and not self.spent

    @lean.setter
    def lean(self, lean: bool) -> None:
        self._lean = lean

    def expose_masters(self, even_if_none: bool = False) -> None:
        if self.spent:
            raise RuntimeError(GRADIENTS_ARE_GONE)
        super().expose_masters(even_if_none)

    @property
    def are_held(self) -> bool:
        """Whether there is any that no update has used."""
        set_aside = self.phase is Phase.IN_BACKWARD and present(self.current.earlier or [])
        sums = self.sums.place in (Place.HIDDEN, Place.EXPOSED) and present(self.sums.column([]))
        return bool(set_aside or sums or present(self.table.rows.gradients()[0]))


class Updated(nn.Parameter):
    """A weight from its update to the end of the backward, when a recomputation may read it."""

    read: ClassVar[set[int]] = set()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = within(UNWATCHED(), func, *args, **(kwargs or {}))
        is_value = isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size)
        if is_value and func not in _WITHOUT_VALUES:
            cls.read.update(map(id, instances_in(cls, args, kwargs or {})))
        return result


_WITHOUT_VALUES = (
    *(Tensor.stride, Tensor.new_zeros, Tensor.new_ones, Tensor.new_empty, Tensor.new_full),
    *(Tensor.new_tensor, Tensor.type_as, torch.zeros_like, torch.ones_like, torch.empty_like),
)
