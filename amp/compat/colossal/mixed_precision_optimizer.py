"""The optimizer that drives a mixin. docs/colossal.md gives its checkpoint format."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from amp.compat.colossal.config import checked_max_norm
from amp.compat.colossal.layout import Layout
from amp.compat.colossal.mixins import (
    BF16MixedPrecisionMixin,
    FP16MixedPrecisionMixin,
    MixedPrecisionMixin,
    require_scaled,
)
from amp.compat.colossal.parallel import ParallelMode
from amp.compat.colossal.scalers import BaseGradScaler, check_version
from amp.compat.colossal.wrapper import (
    ScaledOptimizer,
    check_wrappable,
    parameters_of,
    refuse_closure,
)
from amp.optim.checkpoint import check_kind
from amp.optim.masters import master_of
from amp.scaling import LossScaler

VERSION = 1

# These divide by the scale of the mixin's `grad_scaler`, or by 1 if it has none.
_USUAL_DIVISORS = (
    FP16MixedPrecisionMixin.get_grad_div_scale,
    BF16MixedPrecisionMixin.get_grad_div_scale,
)


class _MeasuringMixin(FP16MixedPrecisionMixin):
    """Learns of an overflow from the pass that also measures the norm."""

    def __init__(self, optim: Any, **schedule: Any) -> None:
        super().__init__(**schedule)
        self._optim = optim

    def check_local_overflow(self) -> bool:
        return bool(self._optim._amp_stash.measure(alone=True)[1])


class MixedPrecisionOptimizer(ScaledOptimizer):
    """Gives the half parameters of `optim` fp32 masters. The caller has cast the model.

    All ranks skip together. The norm for `max_norm` is this rank's own, unless the process groups,
    which `Layout` explains, say that others hold more of the model.
    """

    _early_divisor: float | None = None  # by which gradients were unscaled ahead of this step

    def __init__(
        self,
        optim: Any,
        precision: str = "fp16",
        initial_scale: float = 2**16,
        min_scale: float = 1,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 2,
        max_scale: float = 2**32,
        max_norm: float = 0.0,
        *,
        mp_process_group: Any = None,
        tp_process_group: Any = None,
        models: Sequence[nn.Module] = (),
    ) -> None:
        if precision not in ("fp16", "bf16"):
            raise ValueError(f"precision must be 'fp16' or 'bf16', not {precision!r}.")
        schedule = {
            "initial_scale": initial_scale,
            "min_scale": min_scale,
            "growth_factor": growth_factor,
            "backoff_factor": backoff_factor,
            "growth_interval": growth_interval,
            "hysteresis": hysteresis,
            "max_scale": max_scale,
        }
        mixin: MixedPrecisionMixin = _MeasuringMixin(optim, **schedule)
        norm = checked_max_norm("max_norm", max_norm)
        layout = Layout(ParallelMode.DATA, mp_process_group, None, tp_process_group)
        check_wrappable(optim)
        if norm:
            layout.check_norm_is_defined(parameters_of(optim))
        if precision == "bf16":
            mixin = BF16MixedPrecisionMixin()
            _warn_of_missing_scale(optim, schedule)

        super().__init__(optim, layout, norm, models=models)
        self.mixed_precision = mixin
        self._no_scale = LossScaler(1.0)  # or, for a mixin with its own, what that last told
        if self._scaler is not None:
            self._scaler.place(self._engine.table.device)

    def backward(
        self, loss: Tensor, inputs: Any = None, retain_graph: bool = False, **kwargs: Any
    ) -> None:
        scaled = self.mixed_precision.pre_backward(loss)
        if scaled is not loss:
            self._claim().look_around(loss)
        with self._scaling():
            scaled.backward(inputs=inputs, retain_graph=retain_graph, **kwargs)

    def backward_by_grad(
        self, tensor: Tensor, grad: Tensor, inputs: Any = None, retain_graph: bool = False
    ) -> None:
        """Go on from the gradient that the next pipeline stage sent, which is scaled already."""
        grad = self.mixed_precision.pre_backward_by_grad(tensor, grad)
        with self._scaling():
            torch.autograd.backward(tensor, grad, inputs=inputs, retain_graph=retain_graph)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.mixed_precision.pre_zero_grad()
        self._early_divisor = None
        super().zero_grad(set_to_none)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Unscale, clip and update, or skip. Either way the gradients are gone afterwards."""
        refuse_closure(closure)
        mixin = self.mixed_precision
        if isinstance(mixin, FP16MixedPrecisionMixin):
            require_scaled(mixin)
        engine = self._claim()
        skips = mixin.should_skip_step()
        early, self._early_divisor = self._early_divisor, None
        if not skips:
            divisor = float(mixin.get_grad_div_scale())
            if early not in (None, divisor):
                warnings.warn(
                    f"The gradients were divided by {early:g} when they were read or clipped "
                    f"before step(), but the mixin's get_grad_div_scale now gives {divisor:g}. "
                    "Have it return the scale that the backward used, or clip with max_norm=.",
                    stacklevel=2,
                )
            engine.adopt_scaled(self._loss_scaler, divisor)
        engine.overrule(skips)
        if isinstance(mixin, _MeasuringMixin) and not self._layout.splits_model:
            engine.peers = None  # it has agreed with the other ranks too
        self._step()

    def _before_use(self) -> None:
        engine = self._claim()
        if engine.is_scaled and self._has_own_divisor:
            # Of a copy, since a mixin expects to be asked once in each step.
            self._early_divisor = float(copy.copy(self.mixed_precision).get_grad_div_scale())
            self._no_scale._loss_scale = self._early_divisor  # for a later backward to add at
            engine.adopt_scaled(self._no_scale, self._early_divisor)

    @property
    def _has_own_divisor(self) -> bool:
        method = self.mixed_precision.get_grad_div_scale
        return getattr(method, "__func__", None) not in _USUAL_DIVISORS

    @property
    def _scales(self) -> bool:
        return self._has_own_divisor or super()._scales

    @property
    def _loss_scaler(self) -> LossScaler:
        scaler = None if self._has_own_divisor else self._scaler
        return self._no_scale if scaler is None else scaler.loss_scaler

    @property
    def _scaler(self) -> BaseGradScaler | None:
        return getattr(self.mixed_precision, "grad_scaler", None)

    def get_grad_norm(self) -> float | None:
        """The true L2 norm that the last step saw, before clipping. None if it was skipped."""
        record = self._engine.last
        return None if record is None or record.skipped else record.grad_norm

    def update_master_params(self, model: nn.Module) -> None:
        """Set the masters to the model's half weights, dropping the bits that those lack."""
        for weight in model.parameters():
            if (master := master_of(weight)) is not None:
                master.assign(weight.detach().float())

    def get_working_to_master_map(self) -> dict[int, Tensor]:
        return {id(master.weight): master.param for master in self._engine.table.masters}

    def get_master_to_working_map(self) -> dict[int, Tensor]:
        return {id(master.param): master.weight for master in self._engine.table.masters}

    def unwrap(self) -> Any:
        return self.optim

    def state_dict(self) -> dict[str, Any]:
        state = {**self.optim.state_dict(), "version": VERSION}
        if (scaler := self._scaler) is not None:
            state["grad_scaler"] = scaler.state_dict()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A plain optimizer's state loads too, and leaves scale and masters as they are."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}.")
        check_version(state_dict, VERSION, "MixedPrecisionOptimizer")
        inner = {k: v for k, v in state_dict.items() if k not in ("version", "grad_scaler")}
        check_kind(self.optim, inner)
        scaler = self._scaler if "grad_scaler" in state_dict else None
        if scaler is not None:
            scaler.check_state_dict(state_dict["grad_scaler"])
        self.optim.load_state_dict(inner)
        if scaler is not None:
            scaler.load_state_dict(state_dict["grad_scaler"])


def _warn_of_missing_scale(optim: Any, schedule: Mapping[str, Any]) -> None:
    defaults = inspect.signature(FP16MixedPrecisionMixin).parameters
    if unused := [name for name, value in schedule.items() if value != defaults[name].default]:
        warnings.warn(
            f"precision='bf16' scales no loss, so these have no effect: {', '.join(unused)}.",
            stacklevel=3,
        )
    if any(p.requires_grad and p.dtype == torch.float16 for p in parameters_of(optim)):
        warnings.warn(
            "precision='bf16' scales no loss, but some parameters are fp16, whose small "
            "gradients will round to 0. Use precision='fp16', or cast the model to bf16.",
            stacklevel=3,
        )
