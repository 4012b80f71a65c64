"""`apex.optimizers`: amp.optim's, plus `group["step"]`, masters and a GradScaler's tensors."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from amp import optim
from amp.compat.apex.step_counts import CountsInGroup
from amp.kernels.formats import HALF_DTYPES
from amp.optim import FusedAdagrad, FusedSGD, checkpoint, masters, rules
from amp.optim.fused import FusedOptimizer
from amp.optim.masters import ensure_master, needs_master
from amp.scaling.schedule import checked_count
from amp.torch_internals.apex import STEP_TAKES_GRAD_SCALER

__all__ = [
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
]


class _SavesCounts(FusedOptimizer):
    rule: ClassVar[Any]

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            if (count := group.get("step")) is not None:
                group["step"] = (
                    torch.tensor([int(count)]).int() if self.rule.always_tensor else int(count)
                )
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            self.rule.show(self.state, group)
            # Scripts restart a schedule by editing the checkpoint's count.
            if "step" in saved and int(saved["step"]) != int(group.get("step", -1)):
                group["step"] = int(saved["step"])
                self.rule.take_write(self.state, group)


class _Lamb(CountsInGroup, rules.Lamb):
    pass


class _NovoGrad(CountsInGroup, rules.NovoGrad):
    pass


class FusedLAMB(_SavesCounts, optim.FusedLAMB):
    rule = _Lamb()


class FusedNovoGrad(_SavesCounts, optim.FusedNovoGrad):
    rule = _NovoGrad()


class _Adam(CountsInGroup, rules.Adam):
    pass


class _OnMasters(CountsInGroup):
    """The groups keep the half weights, since a GradScaler looks for gradients there."""

    dtypes: Collection[torch.dtype | None] = HALF_DTYPES  # of the weights that get a master

    def __init__(self) -> None:
        self.masters: dict[Tensor, masters.Master] = {}

    def master(self, weight: Tensor) -> masters.Master | None:
        is_new = weight.dtype in self.dtypes and weight not in self.masters
        if is_new and needs_master(weight, weight.dtype):
            self.masters[weight] = masters.master_of(weight) or ensure_master(weight, "full")
        return self.masters.get(weight)

    def update(self, states: dict[Tensor, Any], group: Any, batch: rules.Batch) -> None:
        stored, companions, held = list(batch.stored), list(batch.companions), []
        for row, weight in enumerate(batch.params):
            if (master := self.master(weight)) is not None:
                master.follow_weight()
                stored[row], companions[row] = master.stored, master.companion
                held.append(master)
        masters.reconcile([master for master in held if master.may_be_written])
        super().update(states, group, batch._replace(stored=stored, companions=companions))
        for master in held:
            master.mark_set()


class _AdamOnMasters(_OnMasters, rules.Adam):
    pass


class _LambOnMasters(_OnMasters, rules.Lamb):
    always_tensor = True


class _Capturable(_SavesCounts):
    """With `capturable`, `lr` is a tensor, and a GradScaler's scale and verdict stay tensors."""

    capturable = True

    def __getstate__(self) -> dict[str, Any]:
        names = vars(self).keys() & {"capturable", "master_weights", "first_step", "rule"}
        return {**super().__getstate__(), **{name: vars(self)[name] for name in names}}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if self.capturable and param_group["params"]:
            device = param_group["params"][0].device
            param_group["lr"] = torch.as_tensor(param_group["lr"], device=device).float().clone()

    def _steering(self) -> dict[str, Tensor | None]:
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        return {"scale": scale, "skip": None if found_inf is None else (found_inf != 0).int()}

    def _own_masters(self) -> dict[int, masters.Master]:
        """By position in the state dict."""
        if not isinstance(self.rule, _OnMasters):
            return {}
        params = [param for group in self.param_groups for param in group["params"]]
        return {key: m for key, m in enumerate(map(self.rule.master, params)) if m is not None}

    def state_dict(self) -> dict[str, Any]:
        values = {key: master.value() for key, master in self._own_masters().items()}
        return checkpoint.add_masters(super().state_dict(), values)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._own_masters()
        rates = [group["lr"] for group in self.param_groups]
        checkpoint.load(self, state_dict, super().load_state_dict)
        for group, rate in zip(self.param_groups, rates, strict=True):
            if self.capturable and isinstance(rate, Tensor):
                group["lr"] = rate.fill_(float(group["lr"]))  # a captured graph reads this tensor


# Once amp.initialize has the optimizer, its step would not look at a GradScaler's tensors.
setattr(
    _Capturable,
    STEP_TAKES_GRAD_SCALER,
    property(lambda self: self.capturable and not hasattr(self, "_amp_stash")),
)


class FusedAdam(_Capturable, optim.FusedAdam):
    """AdamW, or with `adam_w_mode=False` Adam with L2 regularisation.

    `capturable` keeps `lr` in a tensor and takes a GradScaler's scale and verdict as tensors, so
    that a CUDA graph can replay the step. `master_weights` updates half weights through fp32 ones.
    """

    rule = _Adam()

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
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        if amsgrad:
            raise RuntimeError("Apex's FusedAdam has no AMSGrad variant; amp.optim.FusedAdam has.")
        self.capturable, self.master_weights = capturable, master_weights
        if master_weights:
            vars(self)["rule"] = _AdamOnMasters()
        super().__init__(
            params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, False, set_grad_none
        )


class FusedMixedPrecisionLamb(_Capturable, optim.FusedLAMB):
    """LAMB with `lr` and `step` as tensors, which a GradScaler steps without waiting.

    Weights of `reduced_precision_dtype` are updated through fp32 masters.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        vars(self)["rule"], self.first_step = _LambOnMasters(), checked_count("step", step, 0)
        self.reduced_precision_dtype = reduced_precision_dtype
        adam = lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode
        super().__init__(params, *adam, grad_averaging, True, max_grad_norm, use_nvlamb)

    @property
    def reduced_precision_dtype(self: Any) -> torch.dtype | None:
        return self.rule.dtypes[0]

    @reduced_precision_dtype.setter
    def reduced_precision_dtype(self: Any, dtype: torch.dtype | None) -> None:
        if dtype not in (None, *HALF_DTYPES):
            raise ValueError(
                "reduced_precision_dtype must be torch.float16, torch.bfloat16 or None, not "
                f"{dtype!r}."
            )
        self.rule.dtypes = [dtype]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        count = int(param_group.get("step", self.first_step))
        device = param_group["params"][0].device if param_group["params"] else None
        param_group["step"] = torch.full([1], count, dtype=torch.int32, device=device)
