"""Private parts of DDP and FSDP2. Importing this imports neither FSDP nor DTensor."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import compress, repeat
from operator import is_not, methodcaller
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_any_only, tree_map_only

from amp.torch_internals.tensors import is_view


def syncs_at_start(ddp: DistributedDataParallel) -> bool:
    """The `init_sync` of a DDP that is being built, which keeps it nowhere."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_locals.get("self") is ddp and "init_sync" in frame.f_locals:
            return bool(frame.f_locals["init_sync"])
        frame = frame.f_back
    return True


def lets_ranks_leave(ddp: DistributedDataParallel) -> bool:
    """Whether `join` lets some ranks go on after others have run out of batches."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination


def may_move_gradients(ddp: DistributedDataParallel) -> bool:
    """Whether its next forward may put new bucket views in the place of `.grad`."""
    rebuilds = ddp.static_graph or not ddp.find_unused_parameters
    return ddp.gradient_as_bucket_view and rebuilds and not ddp._has_rebuilt_buckets


def compiled_module(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` has wrapped; any other as it is."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def without_views(output: Any) -> Any:
    """`output` with copies in the place of the views that gradients flow through."""

    def needs_copy(tensor: Tensor) -> bool:
        return tensor.requires_grad and is_view(tensor)

    if not tree_any_only(Tensor, needs_copy, output):
        return output
    return tree_map_only(Tensor, lambda t: t.clone() if needs_copy(t) else t, output)


class Unit:
    """The parameters that one call of `fully_shard` gathers and reduces together."""

    def __init__(self, state: Any, group: Any) -> None:
        self._state, self._group = state, group

    @property
    def params(self) -> list[nn.Parameter]:
        return [entry.sharded_param for entry in self._group.fsdp_params]

    @property
    def has_run(self) -> bool:
        """From then on its dtypes are fixed."""
        return self._group._reset_sharded_params

    @property
    def param_dtype(self) -> torch.dtype | None:
        return self._policy_holders[0].mp_policy.param_dtype

    @param_dtype.setter
    def param_dtype(self, dtype: torch.dtype) -> None:
        for holder in self._policy_holders:
            holder.mp_policy = replace(holder.mp_policy, param_dtype=dtype)
        self._state._mp_policy = replace(self._state._mp_policy, param_dtype=dtype)

    @property
    def reduce_dtype(self) -> torch.dtype:
        chosen = self._policy_holders[0].mp_policy.reduce_dtype
        return chosen or self.param_dtype or self.params[0].dtype

    @property
    def _policy_holders(self) -> list[Any]:
        """torch 2.13 keeps one policy for the group, and 2.16 one for each parameter."""
        return [self._group] if hasattr(self._group, "mp_policy") else self._group.fsdp_params

    def fix_parameters(self) -> None:
        """Until this, or its first forward, it takes whatever its modules hold for its shards."""
        self._group.lazy_init()

    def shards_by_gathered(self) -> dict[Tensor, nn.Parameter]:
        entries = (e for e in self._group.fsdp_params if hasattr(e, "_unsharded_param"))
        return {entry._unsharded_param: entry.sharded_param for entry in entries}

    def reshard(self) -> None:
        self._group.reshard()

    def held_gradients(self) -> list[Tensor]:
        """What `set_requires_gradient_sync(False)` has kept out of the shards' `.grad`."""
        fields = list(map(vars, self._group.fsdp_params))
        # In torch 2.16 the first is a property, and only another name for the second.
        accumulated = map(methodcaller("get", "unsharded_accumulated_grad"), fields)
        wholes = map(methodcaller("get", "_unsharded_param"), fields)
        grads = map(getattr, wholes, repeat("grad"), repeat(None))
        held: list[Any] = [*accumulated, *grads, self._group._partial_reduce_output]
        return list(compress(held, map(is_not, held, repeat(None))))

    def drop_held_gradients(self) -> None:
        for entry in self._group.fsdp_params if self.held_gradients() else ():
            if "unsharded_accumulated_grad" in vars(entry):
                entry.unsharded_accumulated_grad = None
            if hasattr(entry, "_unsharded_param"):
                entry._unsharded_param.grad = None
        self._group._partial_reduce_output = None
        getattr(self._group, "_partial_reduce_output_layout", {}).clear()

    def divide_before_adding(self) -> None:
        """Divide by all N ranks before the sum. FSDP divides fp16 by about sqrt(N) only."""
        group, ranks = self._group, self._group.mesh_info
        shards = getattr(ranks, "shard_mesh_size", 1)
        if group.gradient_divide_factor is None and shards > 1:
            count = shards * getattr(ranks, "replicate_mesh_size", 1)
            group.gradient_divide_factor = _DIVIDED_FIRST
            group._reduce_scatter_comm = _DividingFirst(group, count)


class _One(float):
    """A divide factor that can be told from one that the user sets later."""


_DIVIDED_FIRST = _One(1)


class _DividingFirst:
    def __init__(self, group: Any, count: int) -> None:
        self._group, self._count = group, count
        self._reduce_scatter = group._reduce_scatter_comm
        self.allocate: Callable[..., Tensor] = self._reduce_scatter.allocate
        self._is_torchs_own = type(self._reduce_scatter).__name__ == "DefaultReduceScatter"

    def __call__(self, *, input_tensor: Tensor, **rest: Any) -> Any:
        divides = self._group.gradient_divide_factor is _DIVIDED_FIRST
        if divides:
            input_tensor.mul_(1 / self._count)
        # From torch 2.15 the sum may be in fp32, where a user's factor is part of the reduce op.
        plain_sum = divides or input_tensor.dtype == torch.float16
        if self._is_torchs_own and input_tensor.is_cpu and plain_sum:
            return _exchange_and_add(rest["output_tensor"], input_tensor, rest["group"])
        return self._reduce_scatter(input_tensor=input_tensor, **rest)


def _exchange_and_add(output: Tensor, whole: Tensor, group: Any) -> None:
    """A reduce-scatter for the CPU. gloo's own sends twice as much, and adds fp16 slowly."""
    received = torch.empty_like(whole)
    torch.distributed.all_to_all_single(received, whole, group=group)
    first, *others = received.chunk(group.size())
    output.copy_(first)
    for other in others:
        output.add_(other)


def units_of(models: Iterable[nn.Module]) -> list[Unit]:
    """Every unit in `models`, once."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None:
        return []
    found: dict[int, Unit] = {}
    for module in (module for model in models for module in model.modules()):
        if isinstance(module, fsdp.FSDPModule):
            state = module._get_fsdp_state()
            # torch 2.11 has one group, or None.
            groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            found.update({id(group): Unit(state, group) for group in groups if group is not None})
    return list(found.values())


def lasting_parameters(model: nn.Module) -> list[nn.Parameter]:
    """`model.parameters()`, with each that FSDP has gathered for a forward back as its shard."""
    shards = {k: v for unit in units_of([model]) for k, v in unit.shards_by_gathered().items()}
    return [shards.get(param, param) for param in model.parameters()]
