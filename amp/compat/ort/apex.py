"""Optimizers that went through an `amp.initialize`: NVIDIA's, or ours."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from amp import kernels
from amp.compat.ort.gradients import MasterGradients, grads_of, new_flag
from amp.compat.ort.modifier import FP16OptimizerModifier
from amp.kernels import table
from amp.kernels.rows import separate_gradients
from amp.optim.engine import Engine, is_odd

# Apex's lists of parameters that are their own masters, and of their gradients from before.
_WITH_MASTERS = {"all_fp32_from_fp32_params": "all_fp32_from_fp32_grad_stash"}
_WITHOUT_MASTERS = {
    "all_fp16_params": "all_fp16_grad_stash",
    "all_fp32_params": "all_fp32_grad_stash",
}


class ApexAMPModifier(FP16OptimizerModifier):
    """One launch unscales, checks and accumulates every gradient. Ours does that already."""

    replaces: ClassVar[Mapping[str, Sequence[str]]] = {
        "_post_amp_backward": ["scaler"],
        "zero_grad": ["", "set_to_none=True", "set_to_none=False"],
    }

    def __init__(self, optimizer: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        self.take_no_options()
        self._memory = MasterGradients()

    def targets(self) -> Mapping[str, Sequence[str]]:
        return {} if isinstance(self.optimizer._amp_stash, Engine) else self.replaces

    def obstacle(self) -> str | None:
        if not self.targets():
            return None
        # Apex names its special versions after the optimizer; early releases had one for Adam.
        special = getattr(getattr(self.optimizer, "_post_amp_backward", None), "__name__", "")
        family = [kind.__name__ for kind in type(self.optimizer).__mro__]
        if "FusedSGD" in family or special.endswith("FusedAdam"):
            return "it unscales inside its own kernel, as Apex's FusedSGD does"
        return super().obstacle() or self.mismatch("_amp_lazy_init", [""])

    def _post_amp_backward(self, scaler: Any) -> None:
        masters, plain = self._lists()
        pairs = [(weight, master) for weight, master in masters if weight.grad is not None]
        fresh = [param for params, _ in plain for param in params if param.grad is not None]
        earlier = {
            param: grad
            for params, stashed in plain
            for param, grad in zip(params, stashed, strict=True)
            if grad is not None
        }
        grads = grads_of(weight for weight, _ in pairs)
        sums = [master.grad for _, master in pairs] + [earlier.get(param) for param in fresh]
        if any(is_odd(grad) for grad in (*grads, *grads_of(fresh), *sums) if grad is not None):
            self.originals["_post_amp_backward"](scaler)
            return

        separate_gradients(fresh)
        self._memory.give([master for _, master in pairs if master.grad is None])
        outputs = grads_of(master for _, master in pairs) + grads_of(fresh)
        self._unscale(scaler, grads + grads_of(fresh), outputs, sums)
        for param, grad in earlier.items():
            if param.grad is None:
                param.grad = grad
        for _, stashed in plain:
            stashed[:] = [None] * len(stashed)

    def zero_grad(self, set_to_none: bool = True) -> None:
        masters, plain = self._lists()
        for _, master in masters:
            master.grad = None
        for param in (*(weight for weight, _ in masters), *(p for ps, _ in plain for p in ps)):
            if set_to_none:
                param.grad = None
            elif param.grad is not None:
                param.grad = param.grad.detach().zero_()

    def _lists(self) -> tuple[list[tuple[Tensor, Tensor]], list[tuple[list[Tensor], list[Any]]]]:
        """Weights with their masters; and the other parameters, with their stashed gradients."""
        self.optimizer._amp_lazy_init()
        stash = self.optimizer._amp_stash
        masters, names = [], _WITHOUT_MASTERS
        if hasattr(stash, "all_fp32_from_fp16_params"):
            masters = list(zip(stash.all_fp16_params, stash.all_fp32_from_fp16_params, strict=True))
            names = _WITH_MASTERS
        return masters, [(getattr(stash, a), getattr(stash, b)) for a, b in names.items()]

    @staticmethod
    def _unscale(
        scaler: Any, grads: list[Tensor], outputs: list[Tensor], sums: list[Tensor | None]
    ) -> None:
        if not grads:
            return
        # Built without its extension, Apex neither reads nor clears its buffer.
        reads_buffer = getattr(scaler, "has_fused_kernel", True)
        found = scaler._overflow_buf if reads_buffer else new_flag(grads[0].device)
        numbers = (1 / scaler.loss_scale(), 0)
        kernels.multi_tensor_apply(table.SCALE, [grads, outputs, sums], numbers, found_inf=found)
        if not reads_buffer and scaler.dynamic and found:
            scaler._has_overflow = True
