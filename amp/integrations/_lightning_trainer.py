"""What only Lightning's Trainer needs: its hooks, callbacks, schedulers and loggers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import amp
from amp.integrations import _lightning_limits as limits
from amp.integrations._lightning_packages import overrides
from amp.integrations._lightning_run import Run
from amp.integrations._lightning_schedulers import hold_on_skips
from amp.integrations._run import numbered
from amp.integrations._turns import Turn
from amp.optim.masters import weight_of
from amp.optim.model_hooks import AdoptWrites
from amp.torch_internals.optimizers import find_hook

_TOGGLES = "toggle_optimizer", "untoggle_optimizer"


class Stage:
    """One call of `fit`, `validate`, `test` or `predict`."""

    def __init__(self, run: Run, module: Any) -> None:
        self.run, self.module, self.trainer = run, module, module.trainer
        self.is_unwatched = False  # the step comes next, and no code of the user's before it
        self._is_fit = self.trainer.state.fn == "fit"
        self._optimizers: list[Any] = []
        if self._is_fit:
            limits.check_fit(module, run.options)
        self.trainer.strategy.model_to_device()  # "auto" chooses by the device
        self._turn, run.takes_turns = Turn(), True
        run.initialize(module)

    def prepare(self, optimizers: list[Any]) -> None:
        if not self._is_fit:
            return  # these are an earlier fit's
        self.run.retire_optimizers()
        self._optimizers = list(optimizers)
        for optimizer in optimizers:
            self.run.prepare(optimizer)
        if any(engine.has_full_masters for engine in self.run.engines):
            limits.check_full_masters(self.trainer)
        if not self.module.automatic_optimization:
            for name in _TOGGLES:
                setattr(self.module, name, partial(_toggle_weights, self.module, name))
            if (wrapper := self.trainer.strategy.model) is not self.module:
                wrapper.averages_every_backward = True  # `manual_backward` arms DDP each time

    def end(self) -> None:
        for name in _TOGGLES:
            vars(self.module).pop(name, None)
        self.run.pause()
        self._turn.end()

    def catch_up(self) -> None:
        """With whatever callbacks and hooks have done since the last batch."""
        if self.trainer.optimizers != self._optimizers:
            self.prepare(self.trainer.optimizers)
        # As a call of the module would. A step may call only its parts.
        if (hook := find_hook(self.module, AdoptWrites)) is not None:
            hook.now()

    @contextmanager
    def true_gradients_for(self, *hooks: str) -> Iterator[None]:
        """If the user has one of these `hooks`, the module's parameters are the masters in it."""
        owners = self.module, *self.trainer.callbacks
        with ExitStack() as undo:
            if any(overrides(owner, hook) for hook in hooks for owner in owners):
                self._show_masters(undo)
            else:
                _set_for_now(undo, self, "is_unwatched", True)
            yield

    def _show_masters(self, undo: ExitStack) -> None:
        owners = (engine.optimizer for engine in self.run.engines if engine.has_full_masters)
        params = (p for each in owners for group in each.param_groups for p in group["params"])
        masters = {weight: param for param in params if (weight := weight_of(param)) is not param}
        for module in self.module.modules() if masters else ():
            for name, weight in list(module.named_parameters("", False, remove_duplicate=False)):
                if weight in masters:
                    _set_for_now(undo, module, name, masters[weight])

    def before_backward(self) -> None:
        """An update that is made inside it must know the bound by now."""
        if self.run.options.get("update_in_backward") and (self.trainer.gradient_clip_val or 0) > 0:
            for engine in self.run.engines:
                engine.clip(self.trainer.gradient_clip_val)

    def before_step(self) -> None:
        self.catch_up()
        for config in self.trainer.lr_scheduler_configs:
            # Under manual optimization the interval says nothing: the module makes the calls.
            if config.interval == "step" or not self.module.automatic_optimization:
                hold_on_skips(config.scheduler)

    def log(self, optimizer: Any) -> None:
        trainer, connector = self.trainer, self.trainer._logger_connector
        if trainer.loggers and connector.should_update_logs:
            norms = numbered("amp/grad_norm", trainer.optimizers)
            own = {k: amp.last_step(optimizer).grad_norm for k in norms if norms[k] is optimizer}
            connector.log_metrics({k: float(v) for k, v in (self.run.metrics() | own).items()})


def _set_for_now(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _toggle_weights(module: Any, name: str, optimizer: Any) -> None:
    """Lightning would freeze only the masters, and autograd still run through their weights."""
    with ExitStack() as undo:
        for group in (group for each in module.trainer.optimizers for group in each.param_groups):
            undo.callback(group.update, params=group["params"])
            group["params"] = list(map(weight_of, group["params"]))
        getattr(type(module), name)(module, optimizer)
