"""Decides which steps are watched, and keeps what they showed."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor, nn

from amp.diagnostics.attribution import Cause, Fault, locate, locate_hidden
from amp.diagnostics.history import ScaleHistory
from amp.diagnostics.hooks import ForwardHooks
from amp.diagnostics.layers import Layer, Site, survey
from amp.diagnostics.sample import Event, Sample
from amp.diagnostics.trace import PendingSample, Trace
from amp.optim.engine import Engine
from amp.scaling.ledger import Contents, Outcome, StepRecord
from amp.scaling.readback import Readback, capturing
from amp.torch_internals.diagnostics import unseen_by_modes

# After a fault on an unwatched step, this many steps are watched for it to come back.
VIGIL = 100
# A vigil slows the run, so they start at least this far apart.
VIGIL_PERIOD = 1000


@dataclass
class Tally:
    first: int
    last: int
    count: int = 1


@dataclass
class Log:
    """All that is known of the run. Its size depends on the model, not on the number of steps."""

    steps: int = 0
    skips: int = 0
    skips_in_a_row: int = 0
    back_offs: int = 0  # skips that a scale that was too high explains
    scales: dict[int, ScaleHistory] = field(default_factory=dict)
    faults: dict[Fault, Tally] = field(default_factory=dict)  # in the order of their first step
    latest: Sample | None = None  # of a clean step or a fault; not of a back-off
    clean: Sample | None = None
    clean_before: Sample | None = None
    kept_fp32: Sequence[Layer] = ()
    look_again: bool = False  # one skip may be the first of many
    vigil_until: int = 0
    next_vigil: int = 0

    def add(self, step: int, outcome: Outcome, seen: tuple[Sample, list[Event]] | None) -> None:
        routine = self._scale_may_explain(outcome)
        self._count(step, outcome)
        if not outcome.overflowed:
            if seen is not None:
                self.latest, self.clean, self.clean_before = seen[0], seen[0], self.clean
                if hidden := locate_hidden(seen[1]):
                    self._tally(hidden, step)
            return
        if seen is None:
            fault = None if routine else Fault(Cause.UNWATCHED)
        elif fault := locate(seen[1], outcome.bad_loss, routine):
            self.vigil_until = 0
            # The start of a streak says the most: later the scale has collapsed.
            if fault not in self.faults or self.latest is self.clean:
                self.latest = replace(seen[0], stalled={})

        self.look_again = True
        if fault is None:
            self.back_offs += 1
        else:
            self._tally(fault, step)
        if fault is not None and seen is None and step >= self.next_vigil:
            self.vigil_until, self.next_vigil = step + VIGIL, step + VIGIL_PERIOD

    def _tally(self, fault: Fault, step: int) -> None:
        if tally := self.faults.get(fault):
            tally.last, tally.count = step, tally.count + 1
        else:
            self.faults[fault] = Tally(step, step)

    def _scale_may_explain(self, outcome: Outcome) -> bool:
        """Whether each loss that overflowed was finite, and scaled up by more than it must be."""
        for loss in outcome.blamed:
            if loss.floor is None or not loss.finite or loss.scale < 1:
                return False
            history = self.scales.get(loss.loss_id)
            if history is not None and history.scale <= max(loss.floor, 1):
                return False
        return bool(outcome.blamed)

    def _count(self, step: int, outcome: Outcome) -> None:
        self.steps = step
        self.skips += outcome.skipped
        self.skips_in_a_row = self.skips_in_a_row + 1 if outcome.skipped else 0
        for loss in outcome.losses:
            if loss.loss_id not in self.scales:
                self.scales[loss.loss_id] = ScaleHistory(dynamic=loss.floor is not None)
            self.scales[loss.loss_id].add(step, loss.scale, outcome.skipped and loss.overflowed)


class Recorder:
    """One of an optimizer's observers. It holds neither that nor the models alive."""

    def __init__(self, models: Sequence[nn.Module], engine: Engine, every: int) -> None:
        self._log = Log()
        self._models = [weakref.ref(model) for model in models]
        self._engine = weakref.ref(engine)
        self._every = every
        self._step = 0
        self._readback = Readback()
        self._hooks = ForwardHooks()
        self._trace: Trace | None = None
        self._roots: list[Site] = []
        self._watch(engine)
        engine.observers.append(self)
        # With the optimizer gone, no step would come to take the hooks off the model.
        self._orphaned = weakref.finalize(engine, self._stop_watching)

    def __call__(self, record: StepRecord) -> None:
        engine, device = self._engine(), record.memory.device
        trace = self._stop_watching()
        if engine is None or capturing(device):
            return
        self._step += 1
        sample = trace.pack(device) if trace else None
        tensors = [record.memory, *(sample.tensors if sample else ())]
        arrive = partial(_arrive, self._log, self._step, record.contents, sample)
        self._readback.post(tensors, arrive)
        self._watch_if_due()
        if self._trace is None and self._readback.is_waiting:
            # A GPU has yet to say whether this step was skipped. By the next forward it may have.
            self._hooks.call_once(self._roots, self._ask_again)

    def _ask_again(self) -> None:
        self._readback.deliver()
        self._watch_if_due()

    def _watch_if_due(self) -> None:
        log, step, engine = self._log, self._step, self._engine()
        is_due = log.look_again or step < log.vigil_until or (step + 1) % self._every == 0
        if is_due and engine is not None and not capturing(engine.table.device):
            log.look_again = False
            self._watch(engine)

    def watches(self, models: Sequence[nn.Module]) -> bool:
        """Whether it wants to see the next forward of any part of these."""
        self._hooks.ring()
        own = (ref() for ref in self._models)
        return self._trace is not None and not set(_parts(own)).isdisjoint(_parts(models))

    def start_step_again(self) -> None:
        """Forget what it has seen of a step that was called off."""
        if self._stop_watching() is not None and (engine := self._engine()) is not None:
            self._watch(engine)

    def log(self) -> Log:
        """Waits for what is on its way from the device."""
        self._readback.deliver(wait=True)
        return self._log

    def close(self) -> None:
        self._orphaned.detach()
        self._stop_watching()
        if (engine := self._engine()) is not None and self in engine.observers:
            engine.observers.remove(self)

    def _watch(self, engine: Engine) -> None:
        sites = survey([model for ref in self._models if (model := ref()) is not None])
        self._log.kept_fp32 = [site.layer for site in sites if site.layer.kept_fp32]
        self._roots = [site for site in sites if not site.layer.path]
        with torch.inference_mode(False), torch.no_grad(), unseen_by_modes():
            self._trace = Trace(sites, engine)
        self._hooks.attach(sites, self._trace)

    def _stop_watching(self) -> Trace | None:
        self._hooks.detach()
        if (trace := self._trace) is not None:
            trace.remove_hooks()
        self._trace = None  # last, so that the next step makes up for an interrupt
        return trace


def recorders_of(engine: Engine) -> list[Recorder]:
    return [observer for observer in engine.observers if isinstance(observer, Recorder)]


def _parts(models: Iterable[nn.Module | None]) -> Iterator[nn.Module]:
    return (part for model in models if model is not None for part in model.modules())


def _arrive(
    log: Log, step: int, contents: Contents, sample: PendingSample | None, *copies: Tensor
) -> None:
    seen = sample.read(step, *copies[1:]) if sample else None
    outcome = contents.outcome(copies[0])
    # An update in the backward leaves a bad tensor out, and sets no flag.
    if not StepRecord(copies[0], contents, lambda _: []).sum_sq.isfinite():
        outcome = replace(outcome, overflowed=True)
    log.add(step, outcome, seen)
