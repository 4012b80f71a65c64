"""Lets whole pickles from earlier releases load. They name classes by modules that have gone."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any

from amp.optim.engine import Engine, StepOptions
from amp.scaling.statistics import StatisticsGuard


class _Dropped:
    """For what today's classes work out again."""

    def __init__(self, *_: object) -> None:
        pass


class _Stash(Engine):
    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved["is_listed"] = saved.pop("announce_copy") is not None
        saved["_held"] = dict.fromkeys(saved["_held"])
        del saved["names"]
        self.__class__ = Engine  # type: ignore[assignment]
        Engine.__setstate__(self, saved)


_GONE: dict[str, dict[str, Any]] = {
    "amp.optim.names": {"Names": _Dropped},
    "amp.optim.options": {"StepOptions": StepOptions},
    "amp.optim.stash": {"Stash": _Stash},
    "amp.optim.statistics": {"StatisticsGuard": StatisticsGuard, "_Snapshot": _Dropped},
}


def register() -> None:
    for name, contents in _GONE.items():
        sys.modules[name] = module = ModuleType(name)
        vars(module).update(contents)
    vars(sys.modules["amp.state"])["remember"] = _Dropped
