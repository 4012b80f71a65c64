"""Notices an optimizer that trains an initialized model without having been through amp."""

from __future__ import annotations

import warnings
from typing import Any
from weakref import WeakSet

import torch

from amp.optim.engine import engine_of, known
from amp.torch_internals.optimizers import QuietHook

_looked_at: WeakSet[Any] = WeakSet()


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if torch.compiler.is_compiling() or optimizer in _looked_at:
        return
    _looked_at.add(optimizer)
    if engine_of(optimizer) is not None or known.is_stepping():
        return
    params = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    if known.warn_if_left_scaled(params):
        return
    own = set(map(id, params))
    for model in list(known.models.values()):
        policy = known.policy_of(model)
        weights = [p for p in model.parameters() if id(p) in own]
        if policy is None or not weights:
            continue
        is_half = any(weight.element_size() == 2 for weight in weights)
        needs_masters = is_half and policy.computes_in_half and policy.master_weights is not False
        asked = policy.max_grad_norm, policy.optimizer_state, policy.update_in_backward
        if needs_masters or policy.scales_loss or any(asked):
            warnings.warn(
                f"This {type(optimizer).__name__} trains a model that went through amp.initialize, "
                "but was not passed to it. So it has no fp32 masters, loss scale, skipped steps, "
                "max_grad_norm or optimizer_state. Call amp.prepare_optimizer(optimizer, model) "
                "once it is built.",
                stacklevel=3,
            )
            return


watch = QuietHook(_before_step)
