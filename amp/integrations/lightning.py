"""A precision plug-in for Lightning's Trainer and Fabric. docs/integrations.md is its manual."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import amp
from amp.integrations import _lightning_fabric as fabric
from amp.integrations import _lightning_trainer as trainer
from amp.integrations._lightning_limits import check_strategy
from amp.integrations._lightning_packages import PRECISIONS, package_of
from amp.integrations._lightning_run import Run
from amp.integrations._lightning_schedulers import hold_all_of
from amp.optim.engine import engine_of

__all__ = ["AmpPrecision"]


class AmpPrecision(*PRECISIONS):  # type: ignore[misc]
    """Pass it as `plugins=` to a Trainer or a Fabric. It takes `amp.initialize`'s keywords.

    Its methods are Lightning's to call.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__()
        inspect.signature(amp.initialize).bind(None, None, **options)
        self._run = Run(options)
        self._stage: trainer.Stage | None = None  # while a Trainer runs
        self._log_to_fabric: Callable[[], None] | None = None

    def __repr__(self) -> str:
        """Lightning's own refusals quote it."""
        options = ", ".join(f"{name}={value!r}" for name, value in self._run.options.items())
        return f"{type(self).__name__}({options})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_stage": None, "_log_to_fabric": None}

    @property
    def precision(self) -> str:
        policy = self._run.policy
        if policy is None or not policy.computes_in_half:
            return "32-true"
        bits = "bf16" if policy.half_dtype == torch.bfloat16 else "16"
        return f"{bits}-{'mixed' if policy.patch_torch_functions else 'true'}"

    # ---- set-up ----

    def convert_module(self, module: nn.Module) -> nn.Module:
        owner = fabric.caller_of(self)
        strategy = module.trainer.strategy if owner is None else owner.strategy  # type: ignore[union-attr]
        check_strategy(strategy, self._run.options)
        if owner is None:
            self._stage = trainer.Stage(self._run, module)
        else:
            fabric.extend(strategy, self._run)
            self._log_to_fabric = self._log_to_fabric or fabric.Log(self._run, owner.loggers)
        return module

    def connect(self, model: nn.Module, optimizers: list[Any], lr_schedulers: list[Any]) -> Any:
        if self._stage is not None:
            self._stage.prepare(optimizers)
        return model, optimizers, lr_schedulers

    def teardown(self) -> None:
        stage, self._stage = self._stage, None
        if stage is not None:
            stage.end()

    def state_dict(self) -> dict[str, Any]:
        return self._run.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._run.load_state_dict(state_dict)

    # ---- forward and backward ----

    def forward_context(self) -> AbstractContextManager[Any]:
        """At "auto" a whole step counts as a call of the model, with or without DDP around it."""
        if self._stage is not None:
            self._stage.catch_up()
        elif not torch.compiler.is_compiling():
            self._run.take_state()  # its cures count for this forward
        policy = self._run.policy
        if policy is None or not (policy.enabled and policy.is_auto):
            return nullcontext()
        return torch.autocast(self._run.device_type, policy.half_dtype, cache_enabled=False)

    def pre_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if self._stage is None:
            return tensor
        self._stage.before_backward()
        return super().pre_backward(tensor, module)

    def backward(
        self, tensor: Tensor, model: Any, *args: Any, loss_id: int = 0, **kwargs: Any
    ) -> None:
        with self._run.scale_loss(tensor, loss_id) as scaled:
            if self._stage is None:
                scaled.backward(*args, **kwargs)
            else:
                super().backward(scaled, model, *args, **kwargs)

    def post_backward(self, tensor: Tensor, module: Any) -> Tensor:
        if self._stage is None:
            return tensor
        with self._stage.true_gradients_for("on_after_backward"):
            return super().post_backward(tensor, module)

    # ---- clipping ----

    def main_params(self, optimizer: Any) -> Iterator[Tensor]:
        self._run.notice_readers()
        return amp.master_params(optimizer)

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        engine = engine_of(optimizer)
        if engine is None:
            super().clip_grad_by_norm(optimizer, clip_val)
        elif self._stage is not None and self._stage.is_unwatched:
            engine.clip(clip_val)  # which, unlike the next line, measures nothing twice
        else:
            self._run.clip_by_norm(optimizer, clip_val)

    def _clip_gradients(self, model: Any, *args: Any, **kwargs: Any) -> None:
        """Each package's own does nothing for the modules of the other."""
        package_of(model).plugins.Precision._clip_gradients(self, model, *args, **kwargs)

    # ---- the step ----

    def _after_closure(self, model: Any, optimizer: Any) -> None:
        hooks = "on_before_optimizer_step", "configure_gradient_clipping"
        with self._stage.true_gradients_for(*hooks) if self._stage else nullcontext():
            super()._after_closure(model, optimizer)

    def optimizer_step(
        self, optimizer: Any, model: Any = None, closure: Any = None, **kwargs: Any
    ) -> Any:
        # In a loop of the user's own, a closure after a backward is for a second one, as in SAM.
        is_users = self._stage is None or not model.automatic_optimization
        is_users = is_users and getattr(closure, "__name__", "") != "do_nothing_closure"
        if self._stage is not None:
            self._stage.before_step()
            closure = partial(self._wrap_closure, model, optimizer, closure)
        elif (engine := engine_of(optimizer)) is not None:
            hold_all_of(engine)
        result = self._run.step(optimizer, closure, is_users, kwargs)
        if engine_of(optimizer) is not None:
            if self._stage is not None:
                self._stage.log(optimizer)
            elif self._log_to_fabric is not None:
                self._log_to_fabric()
        return result
