"""Keeps a per-step scheduler where it is after a skipped step."""

from __future__ import annotations

from collections import deque
from typing import Any

from amp.optim.engine import engine_of


def hold_on_skips(scheduler: Any) -> None:
    """Drop a call of its `step` if, since the last, the optimizer made one step and skipped it.

    So one that steps once an epoch is never held, and never waits for the device.
    """
    kind, engine = type(scheduler), engine_of(getattr(scheduler, "optimizer", None))
    if engine is None or hasattr(kind, "_amp_holds"):
        return
    records: deque[Any] = deque(maxlen=2)
    engine.observers.append(records.append)

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_held = len(records) == 1 and records[0].skipped
        records.clear()
        return None if is_held else kind.step(self, *args, **kwargs)

    def as_plain_copy(self: Any, protocol: int) -> Any:
        return object.__new__, (kind,), vars(self)

    # In a subclass, because an attribute would end up in the scheduler's state_dict.
    members = {"step": step, "__reduce_ex__": as_plain_copy, "_amp_holds": True}
    scheduler.__class__ = type(kind.__name__, (kind,), members)
