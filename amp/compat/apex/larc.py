"""Layer-wise adaptive rate control (You et al., arXiv:1708.03888) around any optimizer."""

from __future__ import annotations

from typing import Any

import torch

from amp.compat.apex.wrapper import Wrapper
from amp.distributed.tensors import whole_norms
from amp.optim.engine import engine_of
from amp.torch_internals.tensors import local

__all__ = ["LARC"]


class LARC(Wrapper):
    """Gives each tensor the rate trust_coefficient * |w| / (|g| + weight_decay * |w| + eps).

    With `clip` the lower of that and the optimizer's learning rate is used, else their product.
    """

    def __init__(
        self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8
    ) -> None:
        self.optimizer = optimizer
        self.trust_coefficient, self.clip, self.eps = trust_coefficient, clip, eps

    def step(self) -> None:
        if (engine := engine_of(self.optimizer)) is not None:
            engine.expose()  # it was initialized first, then wrapped
        for group in self.param_groups:
            self._adapt_gradients(group)
        # The decay is in the gradients now.
        decays = [(g, g["weight_decay"]) for g in self.param_groups if "weight_decay" in g]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optimizer.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt_gradients(self, group: dict[str, Any]) -> None:
        params = [param for param in group["params"] if param.grad is not None]
        decay = group.get("weight_decay", 0)
        norms = whole_norms([*params, *(param.grad for param in params)])
        weights, grads = norms.view(2, len(params))
        rates = self.trust_coefficient * weights / (grads + decay * weights + self.eps)
        if self.clip:
            rates = (rates / group["lr"]).clamp(max=1)
        # A zero weight or gradient has no rate, and its gradient stays as it is.
        adapts = (weights != 0) & (grads != 0)
        rates, decays = rates.where(adapts, 1).float(), adapts * float(decay)
        for param, rate, own_decay in zip(params, rates, decays, strict=True):
            # Uncounted, or ZeRO 1 would take it for clipping by the norm of one rank's share.
            grad = param.grad if param.grad.is_sparse else local(param.grad).data
            if decay:
                grad.addcmul_(local(param), own_decay.to(param.device))
            grad.mul_(rate.to(param.device))
