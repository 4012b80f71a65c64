"""Fused optimizers, with or without `amp.initialize`.

Positional arguments and defaults are Apex's, and the state is laid out as torch.optim's.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version
from torch.optim.optimizer import ParamsT

from amp import kernels
from amp.kernels.apply import Launcher
from amp.optim import checkpoint, rules
from amp.optim.state import NAMED, NARROWABLE
from amp.torch_internals.optimizers import never_compiled


class FusedOptimizer(torch.optim.Optimizer):
    rule: ClassVar[rules.Rule]

    def __init__(self, params: ParamsT, defaults: dict[str, Any], set_grad_none: bool) -> None:
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "set_grad_none": self.set_grad_none}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    @never_compiled
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        shared = self._steering()
        batches = [self._batch(group["params"], shared) for group in self.param_groups]
        grads, scale = list(chain.from_iterable(b.grads for b in batches)), shared.get("scale")
        if self.rule.needs_norm and grads:
            norm = kernels.l2norm(grads).total
            shared["sum_sq"] = (norm if scale is None else norm / scale.to(norm)).square()
        for group, batch in zip(self.param_groups, batches, strict=True):
            if batch.params:
                increment_version(batch.params)
                self.rule.apply(self.state, group, batch)
        if scale is not None and grads:  # last, since half would lose the small ones
            kernels.unscale(grads, grads, scale)
        return loss

    def _steering(self) -> dict[str, Tensor | None]:
        """Tensors for every launch of this step, such as a scale or a skip flag."""
        return {}

    def _batch(self, params: list[Tensor], shared: dict[str, Tensor | None]) -> rules.Batch:
        grads, states = [param.grad for param in params], list(map(self.state.get, params))
        columns = params, params, [None] * len(params), [*range(len(params))]
        launcher = Launcher(params[0].device if params else torch.device("cpu"))
        steering = launcher, self.rule.state_format, 0.0, shared
        return rules.Batch(grads, states, *columns, *steering).with_gradients()  # type: ignore[arg-type]

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoint.check_kind(self, state_dict)
        saved, rule = self._in_own_layout(state_dict), self.rule
        load = super().load_state_dict
        checkpoint.load_state(self, load, rule.state_format, rule.per_tensor, saved)

    def _in_own_layout(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Fill in options that torch or Apex do not save, and move Apex's per-group state."""
        state = {key: dict(values) for key, values in saved["state"].items()}
        groups = [dict(group) for group in saved["param_groups"]]
        for own, group in zip(self.param_groups, groups, strict=False):
            step, norms = group.pop("step", 0), group.pop("exp_avg_sq", None)
            started = [key for key in group["params"] if state.get(key)]
            # Apex's NovoGrad keeps the norms of a group in two tensors: fp16 weights, then fp32.
            if norms is not None:
                if sum(t is not None and len(t) > 0 for t in norms) > 1:
                    raise ValueError(
                        "This Apex NovoGrad checkpoint mixes fp16 and fp32 parameters in a group, "
                        "and does not say which is which. Load the model's weights alone."
                    )
                values = [value for t in norms if t is not None for value in t]
                for key, norm in zip(started, values, strict=True):
                    state[key]["exp_avg_sq"] = norm
            for key in started if not isinstance(self.rule, rules.Sgd) else ():
                count = float(state[key].get("step", step))
                state[key]["step"] = torch.tensor(count, dtype=torch.float32)
            for name in self.defaults.keys() & own.keys():
                group.setdefault(name, own[name])
        return {**saved, "state": state, "param_groups": groups}


def rule_for(optimizer: Any) -> rules.Rule | None:
    """None unless its `step` is one that a kernel does the work of."""
    kind = type(optimizer)
    if isinstance(optimizer, FusedOptimizer):
        inherits_step = inspect.unwrap(kind.step) is inspect.unwrap(FusedOptimizer.step)
        return optimizer.rule if inherits_step else None
    return rules.STOCK_RULES.get(kind)


def check_state_format(optimizer: Any, name: str | None) -> None:
    """Raise unless an optimizer that is yet to be prepared can have `optimizer_state=name`."""
    if name is None or not NAMED[name].is_narrow:
        return
    if (rule := rule_for(optimizer)) is None or not rule.moments:
        raise TypeError(
            f"optimizer_state={name!r} is for torch's Adam, AdamW and SGD, FusedAdam and FusedSGD, "
            f"and this optimizer is a {type(optimizer).__module__}.{type(optimizer).__name__}. "
            "Use one of those, or omit optimizer_state."
        )
    NAMED[name].check(optimizer.param_groups)
    params = (p for group in optimizer.param_groups for p in group["params"] if p.requires_grad)
    if others := {str(param.dtype) for param in params if param.dtype not in NARROWABLE}:
        warnings.warn(
            f"optimizer_state={name!r} has no effect on parameters that stay in "
            f"{' or '.join(sorted(others))}: their state keeps that dtype.",
            stacklevel=4,
        )


def _check_group(group: dict[str, Any]) -> None:
    if group["lr"] is None:
        raise ValueError("A parameter group has no lr. Give it one, or pass lr= to the optimizer.")
    for name in ("lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value"):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}.")
    betas = group.get("betas", (0, 0))
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers in [0, 1), such as (0.9, 0.999), not {betas}.")
    if group.get("nesterov") and (group["momentum"] <= 0 or group["dampening"] != 0):
        raise ValueError("Nesterov momentum needs momentum above 0 and dampening=0.")
    if group.get("norm_type", 2) not in (0, 2, float("inf")):
        raise ValueError(f"norm_type must be 2, or 0 for the maximum, not {group['norm_type']}.")


def _refuse_amsgrad(amsgrad: bool, name: str) -> None:
    if amsgrad:
        raise RuntimeError(f"{name} has no AMSGrad variant; leave amsgrad=False.")


class FusedAdam(FusedOptimizer):
    """AdamW, or with `adam_w_mode=False` Adam with L2 regularisation."""

    rule = rules.Adam()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "decoupled_weight_decay": bool(adam_w_mode),
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
        }
        super().__init__(params, defaults, set_grad_none)


class FusedSGD(FusedOptimizer):
    """SGD with momentum. `wd_after_momentum` keeps weight decay out of the momentum.

    `lr` may be left out if each group has its own.
    """

    rule = rules.Sgd()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        self.materialize_master_grads = materialize_master_grads  # read by amp.initialize
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "wd_after_momentum": wd_after_momentum,
            "maximize": maximize,
        }
        super().__init__(params, defaults, set_grad_none)


class FusedAdagrad(FusedOptimizer):
    """Adagrad. `adagrad_w_mode` keeps weight decay out of the sum of squares."""

    rule = rules.Adagrad()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        maximize: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": bool(adagrad_w_mode),
            "lr_decay": lr_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "maximize": maximize,
        }
        super().__init__(params, defaults, set_grad_none)


class FusedLAMB(FusedOptimizer):
    """Adam whose step is scaled by |weight| / |update| for each tensor.

    Gradients are first clipped to the global norm `max_grad_norm`. Tensors without weight decay
    take the plain Adam step, unless `use_nvlamb`.
    """

    rule = rules.Lamb()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        _refuse_amsgrad(amsgrad, "FusedLAMB")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": bool(adam_w_mode),
            "grad_averaging": grad_averaging,
            "max_grad_norm": max_grad_norm,
            "use_nvlamb": use_nvlamb,
            "maximize": maximize,
        }
        super().__init__(params, defaults, set_grad_none)


class FusedNovoGrad(FusedOptimizer):
    """Momentum over gradients divided by a running norm of their tensor, kept in `exp_avg_sq`."""

    rule = rules.NovoGrad()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: float = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
        *,
        maximize: bool = False,
    ) -> None:
        _refuse_amsgrad(amsgrad, "FusedNovoGrad")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "reg_inside_moment": reg_inside_moment,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
            "maximize": maximize,
        }
        super().__init__(params, defaults, set_grad_none)
