"""A scaled backward pass over any number of optimizers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter, methodcaller
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from amp.kernels import rows
from amp.optim.bystanders import others_within_reach
from amp.optim.gradients import Gradients, Pass, Phase
from amp.scaling import LossScaler
from amp.scaling.ledger import Debt
from amp.torch_internals.optimizers import never_compiled
from amp.torch_internals.tensors import local

if TYPE_CHECKING:
    from amp.optim.engine import Engine

_weights, _refreshed = attrgetter("table.weights"), methodcaller("refresh")


class _WatchedExit:
    """A `with` statement holds its bound `__exit__` for as long as it runs.

    An interrupt can strike where no `finally` sees it, and then this is how a block learns that it
    is over.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = function

    def __get__(self, block: ScaledBackward | None, owner: type | None = None) -> Any:
        if block is None:
            return self.function
        block.exit = weakref.ref(bound := partial(self.function, block))
        return bound


class ScaledBackward:
    """A context manager that yields the scaled loss, and leaves true gradients behind.

    The `engines` answer to the scaler. The loss may reach other parameters too, as a generator's
    reaches the critic. With `bystanders`, the gradients of those are unscaled as well.
    A front door may name such `others` itself.
    With no `loss` it yields None, for a backward from gradients that are scaled already.
    `once_per_step` has the scaler count all the passes of a step as one.
    """

    exit: Any = None
    borrowed: Sequence[tuple[Gradients, Pass]] = ()

    def __init__(
        self,
        loss: Tensor | None,
        scaler: LossScaler,
        engines: Sequence[Engine],
        *,
        bystanders: bool = False,
        others: Sequence[Gradients] = (),
        delay_unscale: bool = False,
        delay_overflow_check: bool = False,
        once_per_step: bool = False,
    ) -> None:
        self.loss, self.scaler, self.named = loss, scaler, list(map(_refreshed, engines))
        self.others = others_within_reach(engines, loss) if bystanders else list(others)
        if loss is not None and not (scaler.is_unit or engines[0].has_looked_around):
            engines[0].look_around(loss)
        self.delays_unscale, self.delays_check = delay_unscale, delay_overflow_check
        self.passes = 0 if delay_overflow_check or once_per_step else 1

    @never_compiled
    def __enter__(self) -> Tensor | None:
        scaler, loss, everyone = self.scaler, self.loss, self.named + self.others
        if Phase.IN_BACKWARD in map(_phase, self.named):
            self.borrowed = _borrow(self.named)
        self._watch = self.exit and self.exit() and weakref.ref(self.exit(), self._close)
        scaler.follow(everyone[0].table.device)
        scale = None if scaler.is_unit else scaler.scale.clone()
        if loss is not None and loss.dtype not in (torch.float32, torch.float64):
            loss = loss.float()
        self.seen = loss if loss is None else _as_one_number(loss)
        self.scaled = None if loss is None or scale is None else loss * scale.to(loss.device)
        taken = _divide_shared_weights(everyone) if everyone[1:] else [()]
        for gradients, taken_rows in zip(everyone, taken, strict=True):
            named = gradients in self.named
            gradients.begin(Pass(scaler, scale, scaler.generation, named, self.seen, taken_rows))
        return loss if self.scaled is None else self.scaled

    @_WatchedExit
    @never_compiled
    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._finish(self.named + self.others)
        finally:
            self._close()
        if self.scaled is not None and self.scaled.requires_grad:
            self.scaled.register_hook(_refuse_late_backward)

    def _close(self, *_: object) -> None:
        for gradients in self.named + self.others:
            if gradients.phase is Phase.IN_BACKWARD or gradients.peers is not None:
                gradients.close_pass()
        for gradients, outer in self.borrowed:
            gradients.begin(outer.again())
        self._watch = None

    def _finish(self, everyone: list[Gradients]) -> None:
        for peers in filter(None, map(_peers, everyone)):
            peers.after_backward()
        table = everyone[0].table
        if everyone[1:] or self.delays_unscale or table.mastered < len(table.weights):
            rows.separate_gradients(_once_each(everyone) if everyone[1:] else table.weights)
        if self.delays_unscale:
            self._leave_scaled()
            return
        for gradients in self.named:
            gradients.end()
        for gradients in self.others:
            gradients.end_alone()
        self._note_overflow()

    def _leave_scaled(self) -> None:
        for gradients in self.named:
            gradients.leave_scaled()
            if self.seen is not None:
                gradients.ledger.note(self.scaler, self.seen)
        for gradients in self.others:
            # Nothing will come back for a bystander's, unless it or its peers have a pile.
            if gradients.current.before is Phase.SCALED or gradients.peers:
                gradients.leave_scaled()
            else:
                gradients.end()

    def _note_overflow(self) -> None:
        scaler, named, checks = self.scaler, self.named, not self.delays_check
        if named[1:]:
            _share_overflow(named, scaler)
        # As in Apex, a scale of 1 with no masters counts nothing.
        counts = not scaler.is_unit or any(map(_has_masters, named))
        debt = Debt(scaler, self.passes, scaler.manual_updates, paid=not counts)
        for gradients in named:
            gradients.ledger.note(scaler, self.seen, debt, checks, gradients is named[0])
        for gradients in named:
            if not checks:
                gradients.put_off_check()
            elif not any(map(_peers, named)):
                gradients.ledger.pay(scaler)


_phase, _peers, _has_masters = map(attrgetter, ("phase", "peers", "table.master_at"))


def _borrow(named: Sequence[Gradients]) -> list[tuple[Gradients, Pass]]:
    """End the passes of an enclosing block, in which these are bystanders."""
    borrowed = [(g, g.current) for g in named if g.phase is Phase.IN_BACKWARD]
    if any(outer.named for _, outer in borrowed):
        raise RuntimeError(
            "This optimizer is already inside amp.scale_loss. End that block first, or add "
            "the losses up and scale the sum."
        )
    for gradients, _ in borrowed:
        gradients.end()
    return borrowed


def _refuse_late_backward(_: Tensor) -> None:
    raise RuntimeError(
        "backward() was called on the scaled loss after `with amp.scale_loss(...)` had ended, so "
        "nothing would unscale its gradients. Call it inside the block."
    )


def _as_one_number(loss: Tensor) -> Tensor:
    """Only whether it is finite matters."""
    if type(loss) is Tensor and loss.numel() == 1 and loss.dtype is torch.float32:
        return loss
    return (local(loss.detach()) * 0).sum().float()


def _once_each(everyone: Sequence[Gradients]) -> list[Tensor]:
    weights = list(chain.from_iterable(map(_weights, everyone)))
    return list(dict(zip(map(id, weights), weights, strict=True)).values())


def _share_overflow(named: Sequence[Gradients], scaler: LossScaler) -> None:
    """The optimizers of one block skip together."""
    joint = torch.zeros_like(named[0].ledger.found)
    for ledger in (gradients.ledger for gradients in named):
        joint |= ledger.found.to(joint.device)
        if scaler in ledger.debts and ledger.debts[scaler].open:
            joint |= ledger.accounts[scaler].overflow.to(joint.device)
    for gradients in named:
        gradients.ledger.found.copy_(joint)


def _divide_shared_weights(everyone: Sequence[Gradients]) -> list[Any]:
    """Introduce optimizers that share weights, and give each the rows that it leaves to others."""
    taken: list[set[int]] = [set() for _ in everyone]
    for index, later in enumerate(everyone):
        for earlier in everyone[:index]:
            if shared := later.table.ids & earlier.table.ids:
                taken[index] |= {r for r, w in enumerate(later.table.weights) if id(w) in shared}
                later.sharers.add(earlier)
                earlier.sharers.add(later)
    for gradients, rows_of_others in zip(everyone, taken, strict=True):
        if gradients.sharers:
            gradients.settle()
            gradients.expose_masters(even_if_none=True)
        if rows_of_others:
            gradients.put_off_check()
    return taken
