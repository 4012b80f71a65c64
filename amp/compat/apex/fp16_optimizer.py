"""`apex.fp16_utils.FP16_Optimizer`: masters and loss scaling for a model that is half already."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from amp.compat.apex.scaler import LossScaler
from amp.compat.apex.wrapper import ScalingWrapper
from amp.frontend import master_params
from amp.frontend.checkpoint import load_into
from amp.optim import checkpoint
from amp.optim.backward import ScaledBackward

__all__ = ["FP16_Optimizer"]


class FP16_Optimizer(ScalingWrapper):
    """Call `backward(loss)` on it in place of `loss.backward()`.

    `dynamic_loss_args` are those of `amp.scaler.LossScaler`. `verbose` prints skipped steps.
    """

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: Mapping[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self._overflow: Tensor | bool = False
        super().__init__(init_optimizer, self.loss_scaler, verbose)

    @property
    def dynamic_loss_scale(self) -> bool:
        return self.loss_scaler.dynamic

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        self.loss_scaler._loss_scale = value

    @property
    def overflow(self) -> bool:
        """Whether the latest gradients overflowed, so that their step is or was skipped."""
        engine = self._engine
        return engine.skips and bool(engine.overflow if engine.awaits_step else self._overflow)

    @property
    def fp16_groups(self) -> list[list[Tensor]]:
        return self._amp_stash.fp16_groups

    @property
    def fp32_from_fp16_groups(self) -> list[list[Tensor]]:
        return self._amp_stash.fp32_from_fp16_groups

    @property
    def fp32_from_fp32_groups(self) -> list[list[Tensor]]:
        return self._amp_stash.fp32_from_fp32_groups

    def zero_grad(self, set_grads_to_None: bool = False, set_to_none: bool = False) -> None:
        """Unlike after amp.initialize, an overflow goes with its gradients: loops retry a batch."""
        self.optimizer.zero_grad(set_to_none=set_grads_to_None or set_to_none)
        self._engine.discard()

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        with self._scaled(loss, self.loss_scaler, delay=not update_master_grads) as scaled_loss:
            assert scaled_loss is not None
            scaled_loss.backward(retain_graph=retain_graph)
        self._overflow = self._engine.overflow

    def update_master_grads(self) -> None:
        """Unscale what `backward(..., update_master_grads=False)`, or a backward by hand, left."""
        engine, scaler = self._engine, self.loss_scaler
        if engine.awaits_step and not engine.is_scaled:  # perhaps by another optimizer's backward
            _, self._overflow = engine.measure(alone=True)
            return
        # After a backward by hand, those of bystanders wait for their own call.
        bystanders = engine.is_scaled
        engine.adopt_scaled(scaler)
        with ScaledBackward(None, scaler, [engine], bystanders=bystanders):
            pass
        self._overflow = engine.overflow

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """Returns the norm before clipping, or -1 after an overflow."""
        if self._engine.is_scaled:
            self.update_master_grads()
        if self.overflow:
            return -1
        params = master_params(self.optimizer)
        return float(torch.nn.utils.clip_grad_norm_(params, max_norm, norm_type))

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The true gradients by group, or None after an overflow."""
        if self._engine.is_scaled:
            self.update_master_grads()
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        result = self.optimizer.step() if closure is None else self.optimizer.step(closure)
        self._overflow = self._amp_stash.last.overflow
        return result

    def state_dict(self) -> dict[str, Any]:
        """Apex's keys, with the scaler as plain numbers."""
        return {
            "loss_scaler": self.loss_scaler.state_dict(),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[p.detach() for p in group] for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if missing := {"loss_scaler", "optimizer_state_dict", "fp32_from_fp16"} - set(state_dict):
            raise ValueError(
                f"This is no FP16_Optimizer checkpoint: it lacks {sorted(missing)}. Load a plain "
                "optimizer's into the `.optimizer` attribute; nothing was loaded."
            )
        scaler = state_dict["loss_scaler"]
        if not isinstance(scaler, Mapping):  # Apex saved the object
            scaler = getattr(scaler, "scaler", scaler).state_dict()
        is_one = LossScaler.parse(scaler, "loss_scaler").loss_scale == 1
        scalers = OrderedDict(loss_scaler0=scaler)
        is_static = not state_dict.get("dynamic_loss_scale", False)
        vars(scalers)["_metadata"] = {"unscaled": [is_one and is_static]}
        keys = list(self._engine.table.master_at)
        values = [value for group in state_dict["fp32_from_fp16"] for value in group]
        if len(values) != len(keys):
            raise ValueError(
                f"The checkpoint has {len(values)} master weights, and the optimizer {len(keys)} "
                "half parameters. Convert the model as it was when saved; nothing was loaded."
            )
        own, masters = {**state_dict["optimizer_state_dict"]}, dict(zip(keys, values, strict=True))
        self.optimizer.load_state_dict(checkpoint.add_masters(own, masters))
        load_into([self.loss_scaler], scalers)
        self._overflow = state_dict.get("overflow", False)
