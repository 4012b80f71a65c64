"""What Lightning's Trainer and Fabric both need: models, optimizers, a backward and a step."""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

import amp
from amp import casting
from amp.casting.hooks import CastOutputs
from amp.integrations._lightning_packages import is_a
from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import Engine, engine_of
from amp.optim.masters import weight_of
from amp.policy import Policy

STATE_VERSION = 1
# Fabric saves no plug-in. torch's loader keeps a key of an optimizer's group, even before set-up.
IN_GROUP = "amp_precision"


class Run:
    """It keeps no model or optimizer alive, and a copy has only the options and the state."""

    def __init__(self, options: Mapping[str, Any], state: Mapping[str, Any] | None = None) -> None:
        self.options = options
        self.policy: Policy | None = None
        self.device_type = "cpu"
        self.steps = 0
        self.skips: Any = 0  # on the device, once there has been a step
        self._waiting_state = dict(state or {})  # for as long as amp's scalers are not ours
        self._is_live = False
        self._models: WeakValueDictionary[int, nn.Module] = WeakValueDictionary()
        self._optimizers: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._passes = 0  # since the last step
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self.options, self.state_dict())

    @property
    def engines(self) -> list[Engine]:
        return list(filter(None, map(engine_of, self._optimizers.values())))

    # ---- set-up ----

    def initialize(self, model: nn.Module, optimizer: Any = None) -> None:
        """For a model that is on its device. The loss scale goes on from where it was."""
        state, has_steps = self.state_dict(), is_a(model, "LightningModule")
        # Under DDP the whole batch is a LightningModule's input, and targets must not be rounded.
        defaults = {"cast_model_inputs": False} if has_steps else {}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "max_grad_norm has no effect here: no optimizer")
            if self._is_live:
                warnings.filterwarnings("ignore", "Earlier .* call starts their loss scale afresh")
            amp.initialize(model, optimizer, **{**defaults, **self.options})
        policy: Any = amp._amp_state.opt_properties
        self.policy, self._is_live, self._models[id(model)] = policy, True, model
        self.device_type = next(model.parameters(), torch.empty(0)).device.type
        if state and state != self.state_dict():
            self.load_state_dict(state)
        if has_steps and policy.enabled and policy.output_dtype and not policy.is_auto:
            # Its steps call them directly, and compute the loss from what they return.
            for part in _parts_in_half(model):
                CastOutputs(policy.output_dtype).attach(part)

    def prepare(self, optimizer: Any) -> None:
        if self._leaves_alone(optimizer):
            return
        held = {weight_of(param) for group in optimizer.param_groups for param in group["params"]}
        models = list(self._models.values())
        if (engine := engine_of(optimizer)) is not None:
            engine.enlist()
        elif trained := [model for model in models if not held.isdisjoint(model.parameters())]:
            amp.prepare_optimizer(optimizer, nn.ModuleList(trained))
        else:  # of a lone tensor, such as a temperature
            self.initialize(models[-1], optimizer)
        self._optimizers[id(optimizer)] = optimizer

    def _leaves_alone(self, optimizer: Any) -> bool:
        is_off = self.policy is not None and not self.policy.enabled
        return is_off or is_a(optimizer, "_MockOptimizer")

    def retire_optimizers(self) -> None:
        """Or they would share the gradients with their successors for as long as they live."""
        for engine in self.engines:
            engine.retire()
        self._optimizers.clear()

    def pause(self) -> None:
        """Leave the process to whatever runs next, which may be another fit of the same model."""
        self._waiting_state, self._is_live = self.state_dict(), False
        self.retire_optimizers()
        self._models.clear()
        if self.policy is not None and self.policy.patch_torch_functions:
            casting.stop_lists()

    def state_dict(self) -> dict[str, Any]:
        if not self._is_live:
            return self._waiting_state
        counts = {"steps": self.steps, "skipped_steps": int(self.skips)}
        return {"version": STATE_VERSION, "amp": amp.state_dict(), **counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state and state.get("version") != STATE_VERSION:
            raise ValueError(
                f"AmpPrecision's state has format version {state.get('version')!r}, and this amp "
                f"reads version {STATE_VERSION}. Upgrade amp-torch; nothing was loaded."
            )
        if not self._is_live:
            self._waiting_state = dict(state)
        elif state:
            amp.load_state_dict(state["amp"])
            self.steps, self.skips = state["steps"], state["skipped_steps"]

    def take_state(self, optimizer: Any) -> None:
        """Go on from the state that a checkpoint of Fabric's has left in the optimizer."""
        if IN_GROUP in (group := optimizer.param_groups[0]):
            self.load_state_dict(group[IN_GROUP])
            del group[IN_GROUP]

    def metrics(self) -> dict[str, Any]:
        """Reading them waits for the device."""
        scales = [scaler.scale for scaler in amp._amp_state.loss_scalers]
        return {**numbered("amp/loss_scale", scales), "amp/skipped_steps": self.skips}

    # ---- a step ----

    def scale_loss(self, loss: Tensor, loss_id: int) -> AbstractContextManager[Tensor]:
        self.notice_readers()
        self._passes += 1
        for engine in (engines := self.engines):
            self.take_state(engine.optimizer)
        optimizers = [e.optimizer for e in (self._owners(engines) if engines[1:] else engines)]
        return amp.scale_loss(loss, optimizers, loss_id) if optimizers else nullcontext(loss)

    def _owners(self, engines: list[Engine]) -> list[Engine]:
        """Lightning does not say whose a loss is, so it counts for all that it may belong to."""
        owners = [engine for engine in engines if not engine.is_frozen] or engines
        if owners[1:] and owners[0].options.update_in_backward:
            raise RuntimeError(
                "update_in_backward=True cannot know which of several optimizers this loss should "
                "update. Freeze the weights of the others first, as toggle_optimizer does, or use "
                "one optimizer, or omit update_in_backward."
            )
        if self.policy is not None and not self.policy.dynamic:
            # With no scale, the inf of a skipped step would be found again in what it left behind.
            owners = [e for e in owners if e.awaits_step or not e.has_gradients] or owners
        for engine in filter(_is_empty, owners):  # it starts afresh, whatever has overflowed
            if engine.peers is not None:
                engine.measure()  # so that every rank's scaler hears the same
            engine.discard()
        return owners

    def notice_readers(self) -> None:
        if self._has_warned or not (self.policy and (self.policy.scales_loss or self._passes > 1)):
            return
        if any(engine.awaits_step and engine.halves_were_used for engine in self.engines):
            self._has_warned = True
            warnings.warn(
                "The .grad of a half weight was used, but it is still scaled, or holds only the "
                "last batch. Use the gradients of amp.master_params(optimizer), or under the "
                "Trainer those of self.parameters() in on_before_optimizer_step.",
                stacklevel=2,
            )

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
        if closure and (needs_closure or (may_be_second and not _is_empty(engine))):
            result = _step_with(optimizer, closure, kwargs)
        else:
            with torch.enable_grad():
                loss = closure() if closure else None
            self.notice_readers()
            result = optimizer.step(**kwargs)
            result = result if loss is None else loss
        self.steps, self._passes = self.steps + 1, 0
        if engine.last.contents.skips:
            self.skips = self.skips + engine.last.overflow.bool()
        if engine.has_full_masters and engine.can_shrink and not engine.awaits_step:
            engine.drop_gradients()  # or later hooks would take them for true ones
        return result


def numbered(name: str, values: list[Any]) -> dict[str, Any]:
    return {f"{name}_{i}" if values[1:] else name: value for i, value in enumerate(values)}


def _parts_in_half(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts_in_half(child)
        elif not isinstance(child, torch.jit.ScriptModule) and any(
            weight.dtype in HALF_DTYPES for weight in child.parameters()
        ):
            yield child


def _is_empty(engine: Engine) -> bool:
    return not (engine.awaits_step and engine.has_gradients)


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
