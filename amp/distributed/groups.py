"""Process groups, and the few collectives that the rest of the package is written with.

They take a tensor from any device and in any layout, which NCCL does not.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from amp.optim.masters import laid_out_like
from amp.torch_internals.distributed import in_process_group
from amp.torch_internals.tensors import copy_each

T = TypeVar("T")


def require_group(what: str, group: dist.ProcessGroup | None = None) -> dist.ProcessGroup:
    """`group`, or by default that of all ranks."""
    if not in_process_group():
        raise RuntimeError(
            f"{what} needs a process group. Call torch.distributed.init_process_group() at the "
            "top of the script, and start it with\n\n"
            "    torchrun --standalone --nproc-per-node 2 train.py"
        )
    chosen = group or dist.group.WORLD
    assert chosen is not None
    return chosen


def device_for(group: dist.ProcessGroup, preferred: torch.device) -> torch.device:
    """`preferred`, unless the group's back end cannot send from there, as NCCL from the CPU."""
    served = [entry.split(":")[0] for entry in dist.get_backend_config(group).split(",")]
    kind = preferred.type if preferred.type in served else served[0]
    if kind == "cpu":
        return torch.device("cpu")
    if kind == preferred.type:
        return preferred
    return group.bound_device_id or torch.device(kind, torch.accelerator.current_device_index())


def home_of(tensors: Iterable[Tensor]) -> torch.device:
    """The accelerator that any of them is on, or else the CPU."""
    devices = (tensor.device for tensor in tensors)
    return next((d for d in devices if d.type not in ("cpu", "meta")), torch.device("cpu"))


def sending_from(home: torch.device, group: dist.ProcessGroup | None) -> AbstractContextManager:
    """torch sends objects through the current GPU, which is GPU 0 unless a script has set it."""
    return torch.accelerator.device_index(None if group is None else device_for(group, home).index)


def summed(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum over the ranks. It may overwrite `tensor`."""
    total = tensor if tensor.is_sparse else tensor.contiguous()
    total = total.to(device_for(group, tensor.device))
    dist.all_reduce(total, group=group)
    return total.to(tensor.device)


def from_rank(tensor: Tensor, group: dist.ProcessGroup, rank: int = 0) -> Tensor:
    """A copy of what `tensor` is on that rank of the group."""
    device = device_for(group, tensor.device)
    copy = tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    if copy.numel():  # as bytes, which every back end can send
        dist.broadcast(copy.view(-1).view(torch.uint8), group=group, group_src=rank)
    return copy.to(tensor.device)


def take_from_rank_zero(tensors: Iterable[Tensor], group: dist.ProcessGroup) -> None:
    for tensor in tensors:
        tensor.detach().copy_(from_rank(tensor, group))


def from_every_rank(value: T, group: dist.ProcessGroup | None, home: torch.device) -> list[T]:
    """Each rank's `value`, which must pickle. No group stands for this process alone."""
    if group is None:
        return [value]
    values: list[Any] = [None] * group.size()
    with sending_from(home, group):
        dist.all_gather_object(values, value, group=group)
    return values


def together(work: Callable[[], T], group: dist.ProcessGroup | None, home: torch.device) -> T:
    """Call `work` on every rank. If it raises on one, it does on all, and none is left waiting."""
    try:
        result = work()
    except Exception as error:
        is_plain = type(error).__module__ == "builtins"  # so that it is sure to unpickle
        from_every_rank(error if is_plain else RuntimeError(repr(error)), group, home)
        raise
    errors: list[Any] = from_every_rank(None, group, home)
    for theirs in filter(None, errors):
        raise theirs
    return result


def check_alike(
    what: str, entries: list[Any], group: dist.ProcessGroup, home: torch.device
) -> None:
    """Raise on every rank unless all have the same `entries`. A broadcast would abort instead."""
    if len(set(from_every_rank(_digest(entries), group, home))) == 1:
        return
    first, *others = from_every_rank([*entries, "nothing"], group, home)
    for rank, own in enumerate(others, 1):
        for ours, theirs in zip(first, own, strict=False):
            if ours != theirs:
                raise RuntimeError(
                    f"{what} differs between ranks: rank 0 has {ours} where rank {rank} has "
                    f"{theirs}. Build it, and load its checkpoint, alike on every rank."
                )


def average_gradients(params: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """Replace each `.grad` by its mean over the ranks, where a missing one counts as zeros."""
    if not params:
        return
    here = [param.grad is not None for param in params]
    counts = torch.tensor(here, dtype=torch.int32, device="cpu")
    counts = summed(counts.to(params[0].device, non_blocking=True), group)
    # If all are here the answer is known, and the host need not wait for it.
    for param in compress(params, here if all(here) else counts.tolist()):
        grad = torch.zeros_like(param) if param.grad is None else param.grad.detach()
        mean = summed(grad / group.size(), group)  # in that order, or an fp16 sum could overflow
        param.grad = mean if mean.is_sparse else laid_out_like(param, mean)


def average_values(tensors: Sequence[Tensor], group: dist.ProcessGroup) -> None:
    """In place. A value that all ranks have stays as it is, however large."""
    if not tensors:
        return
    sizes, ranks = [tensor.numel() for tensor in tensors], group.size()
    flat = torch.empty(sum(sizes), dtype=torch.float64, device=home_of(tensors))
    parts = [part.view(t.shape) for part, t in zip(flat.split(sizes), tensors, strict=True)]
    copy_each(parts, list(tensors))
    room = 2 ** (ranks - 1).bit_length()  # dividing by a power of two is exact
    torch.div(summed(flat.div_(room), group), ranks / room, out=flat)
    copy_each(list(tensors), parts)


def _digest(entries: list[Any]) -> bytes:
    return hashlib.sha256(repr(entries).encode()).digest()
