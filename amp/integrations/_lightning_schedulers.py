"""Keeps a per-step scheduler where it is after a skipped step."""

from __future__ import annotations

import gc
from collections import deque
from typing import Any
from weakref import WeakSet

from torch.optim.lr_scheduler import LRScheduler

from amp.optim.engine import Engine, engine_of

_searched: WeakSet[Engine] = WeakSet()


def hold_all_of(engine: Engine) -> None:
    """Fabric never sees most schedulers, and an optimizer has only the mark that they leave."""
    if engine in _searched or "initial_lr" not in engine.optimizer.param_groups[0]:
        return
    _searched.add(engine)
    for each in gc.get_objects():
        # Not isinstance, which would wake lazy modules and proxies.
        if issubclass(type(each), LRScheduler) and _engine_behind(each) is engine:
            hold_on_skips(each)


def _engine_behind(scheduler: Any) -> Engine | None:
    return engine_of(getattr(scheduler, "optimizer", None))


def hold_on_skips(scheduler: Any) -> None:
    """Drop a call of its `step` if, since the last, the optimizer made one step and skipped it.

    So one that steps once an epoch is never held, and never waits for the device.
    """
    kind, engine = type(scheduler), _engine_behind(scheduler)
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
