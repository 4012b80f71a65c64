"""The set-ups in which the backward cannot make the update."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from amp.optim.fused import rule_for
from amp.torch_internals.optimizers import is_scheduler_wrapper

OMIT = "Omit update_in_backward=True"
ONE_PROCESS = (
    "update_in_backward=True does not work under DistributedDataParallel or FSDP: it would update "
    f"before the gradients are averaged. {OMIT}; optimizer_state='8bit' and ZeRO also save memory."
)


def check(optimizers: Sequence[Any], has_peers: bool) -> None:
    """Raise for what is known at set-up not to work."""
    if has_peers:
        raise RuntimeError(ONE_PROCESS)
    for optimizer in optimizers:
        check_optimizer(optimizer)


def check_optimizer(optimizer: Any) -> None:
    """Raise unless a kernel can update each of its tensors without the others."""
    engine, name = vars(optimizer).get("_amp_stash"), type(optimizer).__name__
    rule = engine.rule if engine else rule_for(optimizer)
    own_step = vars(optimizer).get("step")
    if rule is None or rule.needs_whole_tensors:
        problem = f"{name} has no kernel that does that, or needs a closure or the global norm"
    elif not (engine or own_step is None or is_scheduler_wrapper(own_step)):
        problem = f"the step of this {name} has been replaced"
    elif not all(map(rule.supports, optimizer.param_groups)):
        problem = "a parameter group is differentiable, or has a tensor for an option other than lr"
    elif engine and engine.table.has_duplicates:
        problem = "a parameter is in the optimizer twice"
    else:
        return
    raise ValueError(
        f"update_in_backward=True updates one tensor at a time, and {problem}. Use Adam, AdamW, "
        "SGD or amp.optim.FusedAdagrad as they are, or omit update_in_backward."
    )
