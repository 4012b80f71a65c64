"""What Lightning's Trainer and Fabric both need: models, optimizers, a backward and a step."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

import amp
from amp.casting.hooks import CastOutputs
from amp.integrations import _run
from amp.integrations._lightning_packages import is_a
from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import engine_of

# Fabric saves no plug-in. torch's loader keeps a key of an optimizer's group, even before set-up.
IN_GROUP = "amp_precision"


class Run(_run.Run):
    state_name = "AmpPrecision's state"
    to_choose_optimizer = "Freeze the weights of the others first, as toggle_optimizer does"
    other_true_gradients = (
        ", or under the Trainer those of self.parameters() in on_before_optimizer_step"
    )
    device_type = "cpu"

    # ---- set-up ----

    def initialize(self, model: nn.Module) -> None:
        has_steps = is_a(model, "LightningModule")
        # Under DDP the whole batch is a LightningModule's input, and targets must not be rounded.
        self.add_models([model], cast_model_inputs=False if has_steps else None)
        policy: Any = self.policy
        self.device_type = next(model.parameters(), torch.empty(0)).device.type
        if has_steps and policy.enabled and policy.output_dtype and not policy.is_auto:
            # Its steps call them directly, and compute the loss from what they return.
            for part in _parts_in_half(model):
                CastOutputs(policy.output_dtype).attach(part)

    def prepare(self, optimizer: Any) -> None:
        if not self._leaves_alone(optimizer):
            self.add_optimizer(optimizer)

    def _leaves_alone(self, optimizer: Any) -> bool:
        is_off = self.policy is not None and not self.policy.enabled
        return is_off or is_a(optimizer, "_MockOptimizer")

    def pause(self) -> None:
        """Leave the process to whatever runs next, which may be another fit of the same model."""
        self._waiting_state, self._is_live = self.state_dict(), False
        self.retire_optimizers()
        self.keep_only(())

    def take_state(self) -> None:
        """Go on from the state that a checkpoint of Fabric's has left in an optimizer."""
        for engine in self.engines:
            if IN_GROUP in (group := engine.optimizer.param_groups[0]):
                self.load_state_dict(group[IN_GROUP])
                del group[IN_GROUP]

    # ---- a step ----

    def scale_loss(self, *args: Any, **kwargs: Any) -> AbstractContextManager[Tensor]:
        self.take_state()
        return super().scale_loss(*args, **kwargs)

    def clip_by_norm(self, optimizer: Any, max_norm: float) -> Tensor:
        self.notice_readers()
        return amp.clip_grad_norm_(optimizer, max_norm)

    def step(
        self, optimizer: Any, closure: Any, may_be_second: bool, kwargs: Mapping[str, Any]
    ) -> Any:
        """Only an optimizer that needs the closure gets it, since amp then copies its state."""
        engine = engine_of(optimizer)
        if engine is None and not self._leaves_alone(optimizer):
            raise RuntimeError(
                f"AmpPrecision has not seen this {type(optimizer).__name__}. Call fabric.setup("
                "model, optimizer), or setup_module before setup_optimizers."
            )
        if engine is None:
            return optimizer.step(**({"closure": closure} if closure else {}), **kwargs)
        needs_closure = _demands_closure(optimizer._amp_original)
        if closure and (needs_closure or (may_be_second and not _run.is_empty(engine))):
            result = _step_with(optimizer, closure, kwargs)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            self.notice_readers()
            result = optimizer.step(**kwargs)
            result = result if loss is None else loss
        self.count_step(engine)
        if engine.has_full_masters and engine.can_shrink and not engine.awaits_step:
            engine.drop_gradients()  # or later hooks would take them for true ones
        return result


def _parts_in_half(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts_in_half(child)
        elif not isinstance(child, torch.jit.ScriptModule) and any(
            weight.dtype in HALF_DTYPES for weight in child.parameters()
        ):
            yield child


@functools.cache
def _demands_closure(kind: Any) -> bool:
    closure = inspect.signature(kind.step).parameters.get("closure")
    is_required = closure is not None and closure.default is closure.empty
    return is_required or issubclass(kind, torch.optim.LBFGS)


def _step_with(optimizer: Any, closure: Callable[[], Any], kwargs: Mapping[str, Any]) -> Any:
    losses = []

    def evaluate() -> Any:
        losses.append(closure())
        return losses[-1]

    result = optimizer.step(closure=evaluate, **kwargs)
    if not losses and amp.last_step(optimizer).skipped:  # Lightning still wants the batch's result
        result = closure()
        optimizer.zero_grad()
    return result
