"""What only Fabric needs. It shows a plug-in no optimizer or checkpoint, but its strategy does."""

from __future__ import annotations

import sys
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from amp.integrations._lightning_packages import is_a
from amp.integrations._lightning_run import IN_GROUP, Run
from amp.integrations._lightning_schedulers import hold_on_skips
from amp.optim.engine import engine_of
from amp.scaling.readback import Readback


def caller_of(plugin: Any) -> Any:
    """The Fabric whose `setup` is running, or None. A plug-in has no other way to find it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in ("setup", "setup_module"):
            owner: Any = frame.f_locals.get("self")
            if is_a(owner, "Fabric") and owner.strategy.precision is plugin:
                return owner
        frame = frame.f_back
    return None


def extend(strategy: Any, run: Run) -> None:
    """Put the functions below around this one strategy's methods of the same names."""
    setups = setup_module, setup_optimizer, setup_module_and_optimizers
    for method in (*setups, clip_gradients_norm, get_optimizer_state):
        own = partial(getattr(type(strategy), method.__name__), strategy)
        setattr(strategy, method.__name__, partial(method, run, own))


def setup_module(run: Run, own: Any, module: nn.Module) -> Any:
    run.initialize(module)
    return own(module)


def setup_optimizer(run: Run, own: Any, optimizer: Any) -> Any:
    run.prepare(optimizer)
    return own(optimizer)


def setup_module_and_optimizers(run: Run, own: Any, *args: Any, **kwargs: Any) -> Any:
    module, optimizers, scheduler = own(*args, **kwargs)
    hold_on_skips(scheduler)
    return module, optimizers, scheduler


def clip_gradients_norm(
    run: Run,
    own: Any,
    module: nn.Module,
    optimizer: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = True,
) -> Tensor:
    """An overflow that is going to skip the step is no error."""
    engine = engine_of(optimizer)
    raises = error_if_nonfinite and not (engine is not None and engine.skips)
    if engine is None or raises or norm_type != 2:
        return own(module, optimizer, max_norm, norm_type, raises)
    return run.clip_by_norm(optimizer, max_norm)


def get_optimizer_state(run: Run, own: Any, optimizer: Any) -> Any:
    run.take_state()
    state = own(optimizer)
    if groups := state.get("param_groups"):
        state["param_groups"] = [{**groups[0], IN_GROUP: run.state_dict()}, *groups[1:]]
    return state


class Log:
    """Called after each step. Fabric has no logging interval, so it logs what has changed."""

    def __init__(self, run: Run, loggers: list[Any]) -> None:
        self._run, self._loggers, self._readback = run, loggers, Readback()
        self._logged: dict[str, float] = {}

    def __call__(self) -> None:
        if self._loggers:
            metrics = self._run.metrics()
            write = partial(self._write, self._run.steps - 1, list(metrics))
            self._readback.post(list(map(torch.as_tensor, metrics.values())), write)

    def _write(self, step: int, names: list[str], *values: Tensor) -> None:
        metrics = dict(zip(names, map(float, values), strict=True))
        if metrics != self._logged:
            self._logged = metrics
            for logger in self._loggers:
                logger.log_metrics(dict(metrics), step)
