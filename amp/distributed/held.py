"""The sums that FSDP holds back between reductions. They are in no shard's `.grad`."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from amp.optim.engine import Pass
from amp.torch_internals.distributed import (
    Supervisor,
    Unit,
    in_backward,
    lasting_parameters,
    weightless_zeros,
)
from amp.torch_internals.optimizers import never_compiled
from amp.torch_internals.tensors import local, version_of

_grad = attrgetter("grad")
_PLAIN = None, None  # in the place of a scaler and its generation


class _Placeholders(dict[Tensor, Tensor]):
    def __missing__(self, weight: Tensor) -> Tensor:
        return self.setdefault(weight, weightless_zeros(weight))


class HeldGradients:
    """Keeps them at the scale of the next backward, and lets the user clear them like any other.

    Between passes, a weight with such a sum has a gradient, if only a placeholder. When that has
    been dropped or zeroed, the sum goes too.
    """

    def __init__(self, models: Sequence[nn.Module], units: Sequence[Unit]) -> None:
        self.units = units
        self.supervisors = [Supervisor(unit, self) for unit in units]
        self.mixes_losses = self.in_pass = False
        self._scale: Tensor | None = None
        self._stamp: tuple[Any, Any] = _PLAIN
        self._placeholders = _Placeholders()
        self._marked: list[Tensor] = []
        self._marks: list[Any] = []
        self._versions: list[int] = []
        self._had_sums = self._has_lost_sums = False
        sharded = {module for unit in units for module in unit.modules}
        roots = [model for model in models if not sharded.isdisjoint(model.modules())]
        for module in {*roots, *sharded}:
            vars(module)["zero_grad"] = partial(self._zero_grad, module)

    def __bool__(self) -> bool:
        return any(map(Unit.held_gradients, self.units))

    def begin_pass(self, current: Pass) -> None:
        self.in_pass = True
        self._rescale((current.scaler, current.generation), current.scale)

    def end_pass(self, failed: bool) -> None:
        self.in_pass = False
        self.give_up() if failed else self.mark()

    def _rescale(self, stamp: tuple[Any, Any], scale: Tensor | None) -> None:
        """Equal stamps mean equal scales."""
        if stamp == self._stamp:
            return
        if self:
            self.mixes_losses = True
            old, new = (1.0 if each is None else each for each in (self._scale, scale))
            for unit in self.units:
                for grad in unit.held_gradients():
                    grad.copy_(grad.float() * (new / old))  # the ratio may be beyond fp16
        elif stamp[0] is self._stamp[0]:
            self.mixes_losses = False
        self._stamp, self._scale = stamp, scale

    def wait(self) -> None:
        """For the reductions that are still running on FSDP's own streams."""
        for unit in self.units:
            unit.wait_for_reduction()

    # ---- clearing ----

    def mark(self) -> None:
        """When the user gets control back."""
        self.catch_up()
        marked: list[Tensor] = []
        for unit in filter(Unit.held_gradients, self.units):
            holds = unit.holds()
            marked += compress(unit.params, holds)
            marked += compress(unit.gathered(), holds) if unit.is_gathered else ()
        bare = list(compress(marked, map(is_, map(_grad, marked), repeat(None))))
        _set_gradients(bare, map(self._placeholders.__getitem__, bare))
        self._marked, self._marks = marked, list(map(_grad, marked))
        self._versions, self._had_sums = list(map(version_of, self._marks)), bool(marked)

    def before_use(self) -> None:
        """Follow what the user has done since `mark`, and take the placeholders away."""
        if self._marked:
            self._drop(self._unmark())
        if not self.in_pass and in_backward():
            self._rescale(_PLAIN, None)

    def catch_up(self) -> None:
        self.before_use()
        if any(map(attrgetter("was_interrupted"), self.units)) and not in_backward():
            self.give_up()

    def _unmark(self) -> list[Tensor]:
        """Returns the weights whose gradients were cleared."""
        weights, marks, versions = self._marked, self._marks, self._versions
        grads, cleared = list(map(_grad, weights)), []
        if not all(map(is_, grads, marks)) or list(map(version_of, marks)) != versions:
            rows = zip(weights, grads, marks, versions, strict=True)
            cleared = [
                weight for weight, grad, mark, seen in rows if _was_cleared(grad, mark, seen)
            ]
        placeholders = map(self._placeholders.get, weights)
        _set_gradients(list(compress(weights, map(is_, grads, placeholders))), repeat(None))
        if cleared:
            self._placeholders.clear()  # they may be zeroed for good
        self._marked, self._marks = [], []
        return cleared

    def _drop(self, weights: Sequence[Tensor]) -> None:
        ids = set(map(id, weights))
        for unit in self.units if ids else ():
            pairs = list(zip(unit.params, unit.gathered(), strict=True))
            _set_gradients([shard for shard, whole in pairs if id(whole) in ids], repeat(None))
            unit.drop_held_gradients(not ids.isdisjoint(map(id, pair)) for pair in pairs)
        self._had_sums = self._had_sums and bool(self)

    def forget(self, shards: Sequence[Tensor]) -> None:
        """Their gradients have been cleared."""
        self.catch_up()
        self._has_lost_sums = False
        if self:
            self._drop(shards)
            self.mark()

    @never_compiled
    def _zero_grad(self, module: nn.Module, set_to_none: bool = True) -> None:
        """torch's goes by the parameters on show, which after a forward are not the shards."""
        type(module).zero_grad(module, set_to_none)
        self.catch_up()
        self._has_lost_sums = False
        if self or any(map(attrgetter("is_gathered"), self.units)):
            shards = lasting_parameters(module)
            nn.ParameterList(shards).zero_grad(set_to_none)
            self.forget(shards)

    # ---- after an error ----

    def give_up(self) -> None:
        """What a failed pass has added to the sums cannot be told from what was there."""
        self._has_lost_sums |= self._had_sums
        for unit in self.units:
            unit.rewind()
            unit.drop_held_gradients(repeat(True))
        self._had_sums = False

    def warn_of_loss(self) -> None:
        if self._has_lost_sums:
            self._has_lost_sums = False
            warnings.warn(
                "A forward or backward raised, and the sums that FSDP held back from earlier "
                "passes went with it. After an error, call optimizer.zero_grad() and start the "
                "step again.",
                stacklevel=2,
            )


def _was_cleared(grad: Tensor | None, mark: Tensor, version: int) -> bool:
    if grad is None or (grad is mark and version_of(grad) == version):
        return grad is None
    # A placeholder's zeros are negative until someone zeroes them.
    return not (local(grad).any() or local(grad).signbit().any())


def _set_gradients(weights: Sequence[Tensor], grads: Iterable[Tensor | None]) -> None:
    deque(map(setattr, weights, repeat("grad"), grads), maxlen=0)
