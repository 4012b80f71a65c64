"""A pickle may bring a model to a process in which nothing has called `initialize`."""

from __future__ import annotations

from amp import casting
from amp.distributed import ddp
from amp.frontend import late_optimizers
from amp.optim.engine import known
from amp.optim.masters import exact_value
from amp.policy import Policy


def _welcome(policy: Policy | None) -> None:
    """O1's casts stay off, since they would change all other code. Its model then runs in fp32."""
    ddp.watch.start()
    late_optimizers.watch.start()
    if policy is None:  # of another front door, or of the first release
        casting.ensure_wrappers()
    elif policy.computes_in_half and not policy.patch_torch_functions:
        casting.ensure_wrappers(policy.half_dtype, policy.is_auto, policy.widen_half_compute)


casting.auto.exact_value = exact_value
known.welcome = _welcome
