"""What the log means, and the arguments of `amp.initialize` that would help."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from amp.diagnostics.attribution import Cause, Fault
from amp.diagnostics.layers import Layer, outermost
from amp.diagnostics.recorder import Log, Tally
from amp.diagnostics.sample import Sample, Series, normal_exponents

MAX_FAULTS = 3
# A gradient is vanishing below this power of two, where fp16 has fewer bits than bf16.
VANISHING = -17
# The share of updates that must be lost for the report to speak of it.
STALLING = 0.5
# Powers of two to leave free above the largest gradient, when advising a scale.
MARGIN = 2

_BF16 = "half_dtype='bf16'"


@dataclass(frozen=True)
class Recipe:
    """How the run computes."""

    half_dtype: torch.dtype
    in_half: bool  # False at O0
    keeps_small_updates: bool  # by master weights or stochastic rounding

    @property
    def in_fp16(self) -> bool:
        return self.in_half and self.half_dtype == torch.float16


@dataclass(frozen=True)
class Finding:
    text: str
    layer: Layer | None = None
    arguments: str | None = None

    @property
    def line(self) -> str | None:
        return self.arguments and f"amp.initialize(..., {self.arguments})"


def findings(log: Log, recipe: Recipe) -> list[Finding]:
    """The earliest fault first, since the others may only follow from it."""
    faults = dict(log.faults)
    if any(fault.cause not in (Cause.UNWATCHED, Cause.HIDDEN) for fault in faults):
        faults.pop(Fault(Cause.UNWATCHED), None)
    found = []
    for fault, tally in list(faults.items())[:MAX_FAULTS]:
        text, arguments = _explain(fault, log, recipe)
        found.append(Finding(f"{_when(tally)}: {text}", fault.layer, arguments))
    if log.clean is not None:
        found += _vanishing(log, log.clean)
        found += _stalling(log.clean, recipe)
    return found


def summary(log: Log) -> list[str]:
    lines = [f"{_many(log.steps, 'step')}, {log.skips} skipped."]
    if log.back_offs:
        lines[0] += f" Routine back-offs of the scale: {log.back_offs}."
    if unwatched := log.faults.get(Fault(Cause.UNWATCHED)):
        lines[0] += f" Faults on unwatched steps: {unwatched.count}."
    if log.skips_in_a_row > 1:
        lines[0] += f" The last {log.skips_in_a_row} were all skipped."
    for loss_id, history in sorted(log.scales.items()):
        low, high = history.lowest, history.highest
        span = f" (between {low:g} and {high:g})" if low < high else ""
        scale = f"{'dynamic' if history.dynamic else 'static'} scale {history.scale:g}{span}"
        lines.append(f"Loss {loss_id}: {scale}, {history.skips} skipped.")
    return lines


def all_clear(log: Log) -> str:
    """What to say when there are no findings."""
    if not log.steps:
        return "Nothing to report before the first optimizer.step()."
    if log.skips_in_a_row > 1 or log.clean is None:
        return "No fault so far, but the scale has not settled. Run some more steps."
    return "No fault found."


def _explain(fault: Fault, log: Log, recipe: Recipe) -> tuple[str, str | None]:
    where = _called(fault.layer)
    bf16 = _BF16 if recipe.in_fp16 else None
    match fault.cause:
        case Cause.WEIGHT:
            text = f"a weight of {where} was non-finite before the step began."
            return f"{text} Go back to a checkpoint from before that.", None
        case Cause.DATA:
            text = f"the input data of {where} was already non-finite."
            return f"{text} No precision helps: check the batch and the code that makes it.", None
        case Cause.DATA_RANGE if recipe.in_fp16:
            return f"the input data of {where} is too large for fp16. Normalise it, or:", bf16
        case Cause.FORWARD | Cause.DATA_RANGE:
            return _cure(f"the forward of {where} is the first to go", fault, log, recipe)
        case Cause.HIDDEN:
            text = "no step was skipped for it, since the model clamps or replaces such values, but"
            return _cure(f"{text} the forward of {where} went", fault, log, recipe)
        case Cause.LOSS:
            text = "the model's outputs were finite, but the loss was not."
            return f"{text} Check the targets, and compute the loss in fp32.", None
        case Cause.BACKWARD:
            return _explain_backward(fault, log, recipe)
        case Cause.ELSEWHERE:
            text = "all that this monitor saw was finite, so the fault is on another rank,"
            return f"{text} in a model that it was not given, or in an edit of the gradients.", None
        case Cause.COMPILED:
            text = "gradients were non-finite, but no module's forward could be seen."
            return f"{text} Run without torch.compile to find the module.", None
        case Cause.CUT:
            text = "gradients were non-finite, but the step was too long to record whole."
            return f"{text} Accumulate fewer micro-batches to find the module.", None
        case Cause.UNWATCHED:
            text = "gradients were non-finite, and not for a scale that was too high. No watched"
            return f"{text} step showed it: use amp.monitor(..., every=1) to find the module.", None


def _explain_backward(fault: Fault, log: Log, recipe: Recipe) -> tuple[str, str | None]:
    text = f"the backward of {_called(fault.layer)} is the first to go"
    static = [history for history in log.scales.values() if not history.dynamic]
    if fault.narrow and recipe.in_fp16 and any(history.scale > 1 for history in static):
        return f"{text} non-finite, under a static scale.", "loss_scale='dynamic'"
    if fault.layer is None:
        return f"{text} non-finite. Look there for a root, log or division at 0.", None
    return _cure(text, fault, log, recipe)


def _cure(text: str, fault: Fault, log: Log, recipe: Recipe) -> tuple[str, str | None]:
    layer, text = fault.layer, f"{text} non-finite."
    assert layer is not None
    if layer.compiled:
        text += " It is compiled: run without torch.compile to look inside."
    backward = fault.cause is Cause.BACKWARD
    # In fp16, a backward op that was all fp32 is not short of range.
    wide = not recipe.in_half or (recipe.in_fp16 and not fault.narrow)
    if not wide and layer.path and not layer.kept_fp32:
        if fault.readers:
            text += f" {_called(fault.readers[0])} reads the result, so it needs fp32 too."
        return text, _keep_fp32([*log.kept_fp32, layer, *fault.readers])
    if not wide and recipe.in_fp16 and (backward or not layer.kept_fp32):
        return text, _BF16
    advice = "look for a root, log or division at 0, or lower the learning rate."
    return f"{text} More range will not help: {advice}", None


def _vanishing(log: Log, sample: Sample) -> Iterator[Finding]:
    """Names the starved layer that is nearest to the loss."""
    starved = _starved(sample)
    # A zero-initialised layer blocks the gradient of a first step, in any precision.
    before = _starved(log.clean_before) if log.clean_before else {}
    starved = {layer: e for layer, e in starved.items() if e is not None or layer in before}
    if not starved:
        return
    layer = next(reversed(starved))
    text = (
        f"Step {sample.step}: the gradient that reaches {_called(layer)} is too small for fp16, "
        f"at a loss scale of {sample.scale:g}."
    )
    if len(starved) > 1:
        text += f" The same holds for {_many(len(starved) - 1, 'earlier layer')}."
    yield Finding(text, layer, _higher_scale(sample, list(starved.values())) or _BF16)


def _starved(sample: Sample) -> dict[Layer, int | None]:
    """Layers whose fp16 gradient is vanishing, with its main exponent; None if it is all 0."""
    spreads = {layer: sample.spreads.get((layer, Series.GRADIENT)) for layer in sample.layers}
    return {
        layer: spread.main_exponent
        for layer, spread in spreads.items()
        if spread is not None
        and spread.dtype == torch.float16
        and (spread.main_exponent is None or spread.main_exponent < VANISHING)
    }


def _higher_scale(sample: Sample, exponents: Sequence[int | None]) -> str | None:
    """A scale that lifts every exponent into the normal range, if the largest gradient allows."""
    spreads = [s for (_, series), s in sample.spreads.items() if series is not Series.ACTIVATION]
    rooms = [room for s in spreads if (room := s.headroom(torch.float16)) is not None]
    known = [exponent for exponent in exponents if exponent is not None]
    if not rooms or len(known) < len(exponents):
        return None
    gain = min(rooms) - MARGIN
    if min(known) + gain < normal_exponents(torch.float16)[0]:
        return None
    scale = f"2.0**{math.floor(math.log2(sample.scale)) + gain}"
    return f"loss_scale=amp.DynamicScale(init_scale={scale}), max_loss_scale=None"


def _stalling(sample: Sample, recipe: Recipe) -> Iterator[Finding]:
    share = sample.stalled_share()
    if share is not None and share > STALLING and not recipe.keeps_small_updates:
        text = f"{share:.0%} of the updates were too small to move their half weight, and are lost."
        yield Finding(f"Step {sample.step}: {text}", arguments="master_weights=True")


def _keep_fp32(layers: Sequence[Layer]) -> str:
    return f"keep_fp32={list(dict.fromkeys(layer.pattern for layer in outermost(layers)))!r}"


def _called(layer: Layer | None) -> str:
    if layer is None:
        return "the loss function, or other code outside the model,"
    return f"{layer.name} ({layer.kind})" if layer.path or layer.model else "the model itself"


def _when(tally: Tally) -> str:
    if tally.count == 1:
        return f"Step {tally.first}"
    return f"{tally.count} steps from {tally.first} to {tally.last}"


def _many(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
