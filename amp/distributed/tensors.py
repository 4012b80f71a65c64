"""Moves values between whole tensors and this rank's part of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp import kernels
from amp.distributed.groups import summed
from amp.optim.coded import Coded
from amp.optim.masters import weight_of
from amp.torch_internals.tensors import is_sharded, local


def own_weights(optimizer: Any) -> list[Tensor]:
    return [weight_of(param) for group in optimizer.param_groups for param in group["params"]]


def whole_norms(tensors: Sequence[Any]) -> Tensor:
    """The L2 norm of each. That of a DTensor takes all its ranks, in one collective per group."""
    norms = kernels.l2norm(list(tensors)).per_tensor
    spread: dict[Any, list[bool]] = {}
    for index, tensor in enumerate(tensors):
        for dim, placement in enumerate(tensor.placements if is_sharded(tensor) else ()):
            if not placement.is_replicate():
                group = tensor.device_mesh.get_group(dim)
                spread.setdefault(group, [False] * len(tensors))[index] = True
    for group, members in spread.items():
        chosen = torch.tensor(members, device="cpu").to(norms.device, non_blocking=True)
        norms = torch.where(chosen, summed(norms.square(), group).sqrt(), norms)
    return norms


def whole(value: Any) -> Any:
    """A DTensor gathered from all its ranks; anything else as it is."""
    if not is_sharded(value):
        return value
    # An offloaded shard travels from the mesh's device.
    gathered = value.detach().to(value.device_mesh.device_type).full_tensor()
    return gathered.to(value.device, copy=True)  # with one rank it would be the shard itself


def part(value: Any, weight: Any) -> Any:
    """A copy of what this rank keeps of `value`, which belongs to `weight`. No rank is asked."""
    if not isinstance(value, Tensor) or is_sharded(value):
        return value
    if not is_sharded(weight) or value.dim() == 0:
        return value.clone()
    if isinstance(value, Coded):
        return value.values_for(weight, torch.bfloat16)
    from torch.distributed.tensor import distribute_tensor

    mesh = weight.device_mesh
    if value.shape != weight.shape:
        return distribute_tensor(value.clone(), mesh, src_data_rank=None)
    sliced = distribute_tensor(value.detach(), mesh, weight.placements, src_data_rank=None)
    kept = torch.empty_like(weight, dtype=value.dtype, requires_grad=False)
    local(kept).copy_(local(sliced))
    return kept
