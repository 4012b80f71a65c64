"""Repeats a call whose step would be skipped."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from amp.diagnostics.recorder import recorders_of
from amp.optim.engine import Engine, known
from amp.scaling.ledger import LossOutcome, Outcome
from amp.scaling.scaler import Mark
from amp.state import _amp_state
from amp.stepping import nests, randomness
from amp.stepping.buffers import Buffers
from amp.stepping.cure import Cure
from amp.stepping.reach import Reach
from amp.stepping.recording import Arguments
from amp.stepping.rehearsal import has_gradients, versions

MAX_TRIES = 40
# To copy Python's and NumPy's generators is slow, so one call in this many looks if they are used.
_LOOK_EVERY = 64

_MIXED = (
    "one optimizer had already updated in this call when another step overflowed. Decorate the "
    "step of each optimizer on its own, such as the two sides of a GAN"
)
_PENDING = "the step includes gradients from before the call. Make the whole step in the function"
_WRITTEN = "the function has written to one of its arguments. Have it work on a copy"
_ITERATES = (
    "repeats a function that draws from `{}`, so it may get another batch. Pass the batch as an "
    "argument"
)


class _Again(BaseException):
    """Leaves the function from inside `optimizer.step()`, so that what follows that runs once."""


class Retrier:
    def __init__(
        self,
        function: Callable[..., Any],
        run: Callable[[Arguments, bool], Any],
        models: Sequence[nn.Module],
        engines: Sequence[Engine],
        cure: Cure | None,
    ) -> None:
        """`run` makes one try, and is told whether that must be eager."""
        self._function, self._run, self._models = function, run, models
        self._engines, self._cure, self._buffers = engines, cure, Buffers(models)
        self._found: tuple[list[Any], list[str]] | None = None
        self._said: set[str] = set()
        self._calls, self._draws_on_host = 0, False

    def __call__(self, arguments: Arguments) -> Any:
        leaves = nests.leaves_of(arguments) if any(arguments) else []
        generators = self._generators(leaves)
        self._inputs = nests.distinct_tensors(leaves)
        self._versions = versions(self._inputs)
        near = [e for e in known.engines.values() if e.thread == threading.get_ident()]
        everyone = [e for e in dict.fromkeys((*self._engines, *near)) if e.optimizer is not None]
        self._waiting = list(filter(self._may_need_gradients, everyone))
        self._buffers.save()
        contents = nests.Contents(arguments)
        self._calls += 1
        on_host = randomness.host_state() if self._calls % _LOOK_EVERY == 1 else None
        device, all_kinds = self._engines[0].gradients.table.device, self._draws_on_host
        random_state = randomness.mark(generators, device, all_kinds or on_host is not None)
        self._tries, self._updated = 0, set[Engine]()
        self._after_first_skip: list[Mark] = []
        self._is_probed = self._cure is not None and self._cure.begin_call()
        try:
            for engine in everyone:
                engine.referee = self._judge
            while True:
                try:
                    return self._try(arguments)
                except _Again:
                    self._is_probed = self._cure is not None
                for engine in everyone:
                    if engine not in self._waiting:
                        _forget_try(engine)
                for mark in self._marks if self._keeps_scale else ():
                    mark.put_back()
                self._buffers.put_back()
                contents.put_back()
                random_state()
        finally:
            for engine in everyone:
                engine.referee = None
            self._inputs = []
            self._draws_on_host |= on_host is not None and on_host != randomness.host_state()
            if self._cure is not None:
                self._cure.end_call(bool(self._updated), _amp_state.verbosity > 0)

    def _may_need_gradients(self, engine: Engine) -> bool:
        """Those from before the call. Another optimizer's may come from a plain backward."""
        return engine.awaits_step or (engine not in self._engines and has_gradients(engine))

    def _generators(self, leaves: list[Any]) -> list[Any]:
        if self._found is None:
            reach = Reach(self._function, [*self._models, *filter(nests.is_opaque, leaves)])
            self._found = reach.generators, reach.iterators
        return [*self._found[0], *filter(randomness.is_generator, leaves)]

    def _try(self, arguments: Arguments) -> Any:
        self._tries, self._is_settled = self._tries + 1, False
        self._marks = [scaler.mark() for scaler in _amp_state.loss_scalers]
        with ExitStack() as stack:
            if self._cure is not None and self._is_probed:
                stack.enter_context(self._cure.probing())
            return self._run(arguments, self._is_probed)

    def _judge(self, engine: Engine) -> None:
        """Between an optimizer's verdict, which all ranks share, and its update."""
        outcome = engine.last.outcome()
        if engine in self._engines:
            if not self._is_settled and self._wants_another_try(engine, outcome):
                raise _Again
            # An optimizer with a closure judges many times, and repeats an evaluation by itself.
            if outcome.skipped and (self._updated - {engine} or (self._updated and engine.fuses)):
                self._warn(f"cannot repeat the batch: {_MIXED}")
            self._is_settled = True
        if not outcome.skipped:
            self._is_settled = True
            self._updated.add(engine)

    def _wants_another_try(self, engine: Engine, outcome: Outcome) -> bool:
        if not (outcome.overflowed or self._is_probed):
            return False
        is_pending = any(each in self._waiting for each in self._engines)
        if is_pending or self._versions != versions(self._inputs):
            if outcome.overflowed:
                self._warn(f"cannot repeat the batch: {_PENDING if is_pending else _WRITTEN}")
            return False
        if self._tries < MAX_TRIES and self._has_remedy(engine, outcome):
            if self._found and self._found[1]:
                self._warn(_ITERATES.format(self._found[1][0]))
            return True
        if outcome.overflowed and self._after_first_skip:
            self._give_up(outcome)
        return False

    def _has_remedy(self, engine: Engine, outcome: Outcome) -> bool:
        self._keeps_scale = True  # unless it is what has to change
        if self._cure is not None and self._is_probed and self._cure.changes_model(engine, outcome):
            return True
        lowered = list(filter(self._lower_scale_may_help, outcome.blamed))
        if not lowered or len(lowered) < len(outcome.blamed):
            return self._cure is not None and not self._is_probed
        self._keeps_scale = False
        if not self._after_first_skip:
            self._after_first_skip = [scaler.mark() for scaler in _amp_state.loss_scalers]
        for loss in lowered if _amp_state.verbosity else ():
            print(
                f"Gradient overflow.  Repeating step, loss scaler {loss.loss_id} "
                f"reducing loss scale to {loss.scale}"
            )
        return True

    def _lower_scale_may_help(self, loss: LossOutcome) -> bool:
        if loss.floor is None or not loss.finite:
            return False
        return not loss.at_floor or float(self._marks[loss.loss_id].scale) > loss.scale

    def _give_up(self, outcome: Outcome) -> None:
        """One batch that no scale suits must not leave the next ones to underflow."""
        if all(loss.scale <= 1 or loss.at_floor for loss in outcome.blamed):
            for mark in self._after_first_skip:
                mark.put_back()
            self._warn(
                "skips a batch whose gradients were not finite at any loss scale, and puts the "
                "scale back to where one skip leaves it. amp.monitor can find the module"
            )

    def _warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            warnings.warn(f"amp.train_step {text}.", stacklevel=2)


def _forget_try(engine: Engine) -> None:
    engine.discard()
    engine.zero_grad()
    for recorder in recorders_of(engine):
        recorder.start_step_again()
