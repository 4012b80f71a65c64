"""Notices code which expects the update to come after the backward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from amp.kernels.apply import present
from amp.optim.gradients import Gradients, Pass, Phase
from amp.optim.master_gradients import Place
from amp.optim.table import ParamTable
from amp.torch_internals.tensors import UNWATCHED, instances_in, within

GRADIENTS_ARE_GONE = (
    "With update_in_backward=True, the backward has used the gradients and freed them, so they "
    "cannot be clipped, changed or read now. Clip with amp.initialize(..., max_grad_norm=...), and "
    "read amp.last_step(optimizer).grad_norm after the step."
)


class Freed(Tensor):
    """Stands in one weight's `.grad` until the step. Else torch's clip would find nothing to do."""

    @classmethod
    def like(cls, weight: Tensor) -> Tensor:
        return weight.new_zeros([]).expand(weight.shape).as_subclass(cls)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(GRADIENTS_ARE_GONE)


class GuardedGradients(Gradients):
    """They keep a `Freed` in place from the backward to the step, out of amp's own way."""

    spent: Tensor | None = None  # the weight that has it

    def lay_tripwire(self) -> None:
        if self.spent is not None and self.spent.grad is None and self.current is None:
            within(UNWATCHED(), setattr, self.spent, "grad", Freed.like(self.spent))

    def lift_tripwire(self) -> None:
        if self.spent is not None and type(self.spent.grad) is Freed:
            self.spent.grad = None

    def begin(self, current: Pass) -> None:
        self.lift_tripwire()
        super().begin(current)

    def end(self) -> None:
        super().end()
        self.lay_tripwire()

    def replace_table(self, build: Callable[[], ParamTable]) -> None:
        self.lift_tripwire()
        super().replace_table(build)

    def expose_masters(self, even_if_none: bool = False) -> None:
        if self.spent is not None and type(self.spent.grad) is Freed:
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
