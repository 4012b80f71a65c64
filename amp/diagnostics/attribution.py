"""Finds where a step first went non-finite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto

import torch

from amp.diagnostics.layers import Layer
from amp.diagnostics.sample import Event, Stage

_FP16_MAX = torch.finfo(torch.float16).max


class Cause(Enum):
    WEIGHT = auto()  # it was non-finite before the step
    DATA = auto()
    DATA_RANGE = auto()  # finite, but not once it is cast
    FORWARD = auto()
    HIDDEN = auto()  # in the forward, but the model made it finite again
    LOSS = auto()
    BACKWARD = auto()
    ELSEWHERE = auto()  # everything seen here was finite
    COMPILED = auto()  # inside code that hooks do not reach
    CUT = auto()  # in the part of a very long step that was not recorded
    UNWATCHED = auto()


@dataclass(frozen=True)
class Fault:
    cause: Cause
    layer: Layer | None = None
    narrow: bool = field(default=True, compare=False)
    # Layers that would have to cast the culprit's output down again, were it kept in fp32.
    readers: Sequence[Layer] = field(default=(), compare=False)


def locate(events: Sequence[Event], bad_loss: bool, scale_may_explain: bool) -> Fault | None:
    """The fault of a step that overflowed, or None if the loss scale was merely too high."""
    broken = _at(events, Stage.BACKWARD, Stage.WEIGHT_GRADIENT)
    first = next((event.place for event in broken if not event.finite), None)
    if scale_may_explain and (first is None or first.narrow):
        return None
    for event in _at(events, Stage.WEIGHT):
        if event.poisoned:
            return Fault(Cause.WEIGHT, event.place.layer)

    forward = _at(events, Stage.INPUT, Stage.OUTPUT)
    bad_loss_here = not all(event.finite for event in _at(events, Stage.LOSS))
    if (origin := _origin(forward, bad_loss_here)) is not None:
        return _forward_fault(forward, origin)
    if not bad_loss_here and (bad_loss or first is None):
        return Fault(Cause.CUT if _at(events, Stage.CUT) else Cause.ELSEWHERE)
    if not forward:
        return Fault(Cause.COMPILED)
    if bad_loss_here or first is None:
        return Fault(Cause.LOSS)
    return Fault(Cause.BACKWARD, first.author, first.narrow)


def locate_hidden(events: Sequence[Event]) -> Fault | None:
    """The fault of a step that did not overflow: an inf that the model clamped or replaced."""
    forward = _at(events, Stage.INPUT, Stage.OUTPUT)
    # A model that ends in an inf, and is not trained here, has spoilt another optimizer's step.
    spoilt = {_model(event) for event in forward if event.poisoned and _ends_model(event)}
    spoilt -= set(map(_model, _at(events, Stage.WEIGHT_GRADIENT)))
    fault = _first_overflow([event for event in forward if _model(event) not in spoilt])
    if fault is None or fault.cause is Cause.DATA:  # such as missing values, which it fills in
        return None
    return replace(fault, cause=Cause.HIDDEN) if fault.cause is Cause.FORWARD else fault


def locate_in_forward(forward: Sequence[Event], bad_loss: bool) -> Fault | None:
    """The first value that was not finite, whether or not it has reached the loss."""
    origin = _origin(forward, True) if bad_loss else None
    earlier = _first_overflow(forward[:origin])
    return earlier if earlier or origin is None else _forward_fault(forward, origin)


def _first_overflow(forward: Sequence[Event]) -> Fault | None:
    for index, event in enumerate(forward):
        place = event.place
        # One of torch's own layers masks nothing, so its -inf is an overflow too.
        is_own = place.stage is Stage.OUTPUT and place.layer is not None and place.layer.stock
        if event.poisoned or (is_own and not event.finite and index and forward[index - 1].finite):
            return _forward_fault(forward, index)
    return None


def _model(event: Event) -> str | None:
    return None if event.place.layer is None else event.place.layer.model


def _ends_model(event: Event) -> bool:
    layer = event.place.layer
    return event.place.stage is Stage.OUTPUT and layer is not None and not layer.path


def _at(events: Sequence[Event], *stages: Stage) -> list[Event]:
    return [event for event in events if event.place.stage in stages]


def _origin(forward: Sequence[Event], bad_loss: bool) -> int | None:
    """The first NaN or +inf, or the start of the unbroken trail of -inf that leads to it."""
    index = next((i for i, event in enumerate(forward) if event.poisoned), None)
    if index is None:
        if not (bad_loss and forward) or forward[-1].finite:
            return None
        index = len(forward) - 1
    while index and not forward[index - 1].finite:
        index -= 1
    return index


def _forward_fault(forward: Sequence[Event], origin: int) -> Fault:
    place = forward[origin].place
    if place.author is None:
        return Fault(Cause.DATA, place.layer)
    if origin:
        before = forward[origin - 1]
        if before.place.author is None and before.peak > _FP16_MAX:
            return Fault(Cause.DATA_RANGE, before.place.layer)
    return Fault(Cause.FORWARD, place.author, readers=_readers(place.author, forward[origin:]))


def _readers(culprit: Layer, later: Sequence[Event]) -> list[Layer]:
    """The next layer with weights that the value reaches. Those without follow their input."""
    for event in later:
        layer = event.place.layer
        reached = event.place.stage is Stage.INPUT and not event.finite
        if reached and layer is not None and layer.weighted and not culprit.holds(layer):
            return [layer]
    return []
