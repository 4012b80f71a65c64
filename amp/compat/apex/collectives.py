"""Collectives over many tensors through one flat buffer: `Reducer`, `flat_dist_call`, `apex_C`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.optim.engine import known
from amp.optim.masters import master_of

__all__ = ["Reducer", "flat_dist_call", "flatten", "unflatten"]


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes of `tensors`."""
    sizes = [tensor.numel() for tensor in tensors]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


@torch.no_grad()
def through_flat_buffers(tensors: Iterable[Tensor], change: Callable[[Tensor], Any]) -> None:
    """Let `change` work in place on one buffer for each dtype and device."""
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        if tensor.is_sparse:
            change(tensor)
        else:
            kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for group in kinds.values():
        flat = flatten(group)
        change(flat)
        for tensor, part in zip(group, unflatten(flat, group), strict=True):
            tensor.copy_(part)


def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run the collective `call` over all of `tensors`. An `all_reduce` averages."""
    tensors = list(tensors)
    if call is dist.broadcast:
        tensors += _masters_behind(tensors)

    def change(flat: Tensor) -> None:
        call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat.div_(dist.get_world_size())

    through_flat_buffers(tensors, change)


def _masters_behind(weights: Sequence[Tensor]) -> list[Tensor]:
    """Equal weights need equal masters. By address, since scripts pass `param.data`."""
    engines = [engine for engine in list(known.engines.values()) if engine.optimizer is not None]
    models = [*known.models.values(), *known.named_models.values()]
    params = [*weights, *(param for model in models for param in model.parameters())]
    params += (weight for engine in engines for weight in engine.table.weights)
    masters = list(filter(None, map(master_of, params)))
    by_address = {master.weight.data_ptr(): master for master in masters}
    found = [by_address.get(weight.data_ptr()) for weight in weights]
    # Not every back end takes int16, so a compact master's remainder travels as bits.
    return [
        master.companion.view(torch.bfloat16) if master.compact else master.value()
        for master in found
        if master is not None
    ]


class Reducer:
    """Averages gradients over the ranks when told to. A module first gets rank 0's weights."""

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Tensor]) -> None:
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))
        else:
            self.grads = _leaves(module_or_grads_list)

    def reduce(self) -> None:
        """Under amp, call it inside `scale_loss`, so that all ranks see an overflow."""
        grads = self.grads
        if self.module is not None:
            grads = [param.grad for param in self.module.parameters() if param.grad is not None]
        flat_dist_call(grads, dist.all_reduce)


def _leaves(nest: Any) -> list[Tensor]:
    return [nest] if isinstance(nest, Tensor) else [t for part in nest for t in _leaves(part)]
