"""Tells the user about skipped steps: a line for each, and one warning when no scale can help."""

from __future__ import annotations

import sys
import warnings
from dataclasses import dataclass, replace
from functools import partial
from types import FrameType

from torch import Tensor

from amp.kernels.formats import sum_dtype
from amp.scaling import readback
from amp.scaling.ledger import LossOutcome, Outcome, StepRecord

# Skips in a row that no lower scale can follow, after which a run counts as stuck.
PATIENCE = 5

_WHAT_TO_TRY = (
    "To find the first module that goes non-finite, call monitor = amp.monitor(model, optimizer) "
    "before training and print(monitor.report()) after. Then try, in this order: check the batch "
    "for inf and NaN; keep that module in fp32 with amp.initialize(..., keep_fp32=[...]); "
    "half_dtype='bf16', if the run is in fp16; a lower learning rate."
)


@dataclass
class _Streak:
    skips: int = 0
    hopeless: int = 0  # the latest of those, for which no lower scale was left
    warned: bool = False

    def end(self) -> None:
        self.skips = self.hopeless = 0


class OverflowReporter:
    """Observes an optimizer's steps. On a GPU its messages come a step or so late."""

    def __init__(self, verbose: bool) -> None:
        self._verbose = verbose
        self._streak = _Streak()
        self._readback = readback.Readback()

    def __call__(self, record: StepRecord) -> None:
        readback.deliver_all()
        if not record.is_known_clean:
            # Not a bound method: waiting in the readback, that would be a reference cycle.
            report = partial(_report, self._streak, self._verbose, record)
            self._readback.post([record.memory], report)
        elif self._streak.skips:
            self._streak.end()


def _report(streak: _Streak, verbose: bool, record: StepRecord, copy: Tensor) -> None:
    outcome = record.contents.outcome(copy)
    if not outcome.overflowed:
        streak.end()
        return
    if outcome.skipped:
        no_lower_scale = all(loss.floor is None or loss.at_floor for loss in outcome.blamed)
        streak.skips += 1
        streak.hopeless = streak.hopeless + 1 if no_lower_scale else 0
        if verbose:
            print("\n".join(map(_skip_line, outcome.blamed)) or _skip_line(None))
    due = not outcome.skipped or outcome.bad_loss or streak.hopeless >= PATIENCE
    if due and not streak.warned:
        streak.warned = True
        culprits = _culprits(record, copy)
        warnings.warn(_warning(outcome, streak.skips, culprits), stacklevel=_user_level())


def _skip_line(loss: LossOutcome | None) -> str:
    if loss is None:
        return "Non-finite gradient.  Skipping step."
    if loss.floor is None:
        return f"Non-finite gradient from loss {loss.loss_id}.  Skipping step."
    return (
        f"Gradient overflow.  Skipping step, loss scaler {loss.loss_id} "
        f"reducing loss scale to {loss.scale}"
    )


def _warning(outcome: Outcome, skips: int, culprits: str) -> str:
    if not outcome.skipped:
        return (
            f"Gradients are not finite in {culprits}, and a static loss scale never skips a "
            "step, so they have reached the weights. Use loss_scale='dynamic'."
        )
    if outcome.bad_loss:
        cause = "The loss was already non-finite before scaling, so no loss scale can help"
    elif lowest := [loss.scale for loss in outcome.blamed if loss.at_floor]:
        cause = f"Gradients are non-finite even at the lowest loss scale, {lowest[0]:g}"
    else:
        cause = "Gradients keep coming out non-finite"
    return (
        f"{cause}. Steps skipped in a row: {skips}. Non-finite gradients: {culprits}. "
        f"{_WHAT_TO_TRY}"
    )


def _culprits(record: StepRecord, copy: Tensor) -> str:
    if sum_dtype(copy.device) == sum_dtype(record.memory.device):
        record = replace(record, memory=copy)  # reading the device's would wait
    names = record.overflowed
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(names[:5]) + more if names else "an earlier backward pass or another rank"


def _user_level() -> int:
    """The `stacklevel`, for the caller, of the line that called `step`."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in ("amp", "torch"):
        frame, level = frame.f_back, level + 1
    return level
