"""The process group, and private parts of DDP and FSDP2. This imports neither FSDP nor DTensor."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, itemgetter, methodcaller, ne, not_, or_
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_any_only, tree_map_only

from amp.torch_internals.tensors import is_sharded, is_view, version_of


def in_process_group() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def is_rank_zero() -> bool:
    """Or the only process."""
    return not in_process_group() or torch.distributed.get_rank() == 0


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


def running_ddp() -> DistributedDataParallel | None:
    """The one whose forward this is."""
    return DistributedDataParallel._get_active_ddp_module()


def broadcast_in_buckets(tensors: list[Tensor], group: Any, rank: int) -> None:
    """In place, from that rank of the group, as DDP sends weights: in any layout and dtype."""
    torch.distributed._broadcast_coalesced(group, tensors, 2**23, rank)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def weightless_zeros(like: Any) -> Tensor:
    """Negative zeros that take no memory, and can be the gradient of `like`."""
    zero = torch.full([], -0.0, dtype=like.dtype, device=like.device)
    if not is_sharded(like):
        return zero.expand(like.shape)
    zeros = torch.empty_like(like, requires_grad=False)
    zeros._local_tensor = zero.expand(like._local_tensor.shape)  # type: ignore[attr-defined]
    return zeros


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
        return list(map(attrgetter("sharded_param"), self._group.fsdp_params))

    @property
    def modules(self) -> tuple[nn.Module, ...]:
        return self._group.modules

    @property
    def is_gathered(self) -> bool:
        """Whether its modules show other parameters than the shards."""
        return not self._group.is_sharded

    @property
    def has_run(self) -> bool:
        """From then on its dtypes are fixed."""
        return self._group._reset_sharded_params

    @property
    def param_dtype(self) -> torch.dtype | None:
        return self._policy_holders[0].mp_policy.param_dtype

    def compute_in(self, dtype: torch.dtype, casts_inputs: bool) -> None:
        for holder in self._policy_holders:
            holder.mp_policy = replace(holder.mp_policy, param_dtype=dtype)
        policy = self._state._mp_policy
        casts_inputs &= policy.cast_forward_inputs
        self._state._mp_policy = replace(
            policy, param_dtype=dtype, cast_forward_inputs=casts_inputs
        )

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

    def gathered(self) -> list[Any]:
        """For each shard, what its modules compute with. None until the first forward."""
        return self._column("_unsharded_param")

    def _column(self, field: str) -> list[Any]:
        """Past any property: in torch 2.16 the accumulated gradient is only the gathered one's."""
        return list(map(methodcaller("get", field), map(vars, self._group.fsdp_params)))

    def _held_columns(self) -> tuple[list[Any], list[Any]]:
        grads = map(getattr, self.gathered(), repeat("grad"), repeat(None))
        return self._column("unsharded_accumulated_grad"), list(grads)

    def held_gradients(self) -> list[Tensor]:
        """What `set_requires_gradient_sync(False)` has kept out of the shards' `.grad`."""
        accumulated, grads = self._held_columns()
        held: list[Any] = [*accumulated, *grads, self._group._partial_reduce_output]
        return list(compress(held, map(is_not, held, repeat(None))))

    def holds(self) -> list[bool]:
        """For each shard, whether there is such a sum."""
        if self._group._partial_reduce_output is not None:
            return list(map(attrgetter("requires_grad"), self.params))
        return list(map(or_, *(map(is_not, each, repeat(None)) for each in self._held_columns())))

    def drop_held_gradients(self, chosen: Iterable[bool]) -> None:
        """Those of the `chosen` shards. What waits for the other replicas is dropped as one."""
        for entry in compress(self._group.fsdp_params, chosen):
            if "unsharded_accumulated_grad" in vars(entry):
                entry.unsharded_accumulated_grad = None
            if hasattr(entry, "_unsharded_param"):
                entry._unsharded_param.grad = None
            self._group._partial_reduce_output = None
            getattr(self._group, "_partial_reduce_output_layout", {}).clear()

    def wait_for_reduction(self) -> None:
        """FSDP does so itself, unless it was told `set_is_last_backward(False)`."""
        if self._group._post_reduce_event is not None:
            self._group._wait_for_post_backward()
            for event in filter(None, self._column("grad_offload_event")):
                event.synchronize()

    @property
    def was_interrupted(self) -> bool:
        """Outside any backward: whether the last one has not come to its end."""
        return self._state._state_ctx.post_backward_final_callback_queued

    def rewind(self) -> None:
        """After that, or FSDP would take the next backward for a part of the last, and never end
        it. torch 2.13 has `reset_iter_state` for this.
        """
        shared, idle = self._state._state_ctx, type(self._state._training_state).IDLE
        shared.post_backward_final_callback_queued, shared.iter_forward_root = False, None
        self._state._training_state = self._group._training_state = idle
        self._state._modules_to_run_forward.clear()
        if self.has_run and hasattr(self._group.comm_ctx, "post_forward_order"):
            self._group.comm_ctx.post_forward_order.clear()
            self._group.finalize_backward()
        self.reshard()

    @property
    def supervisor(self) -> Supervisor | None:
        return vars(self._group).get("amp_supervisor")


class Supervisor:
    """Runs around a unit's gathering and reducing. It leaves the user's settings as they are."""

    def __init__(self, unit: Unit, owner: Any) -> None:
        """The `owner`'s `before_use` runs before each forward and backward of the unit."""
        self._unit, self._group, self.owner = unit, unit._group, owner
        self._group.amp_supervisor = self
        self.backwards = 0  # that have given it a gradient
        self._versions: list[int] | None = []
        self._unshard, self._post_backward = self._group.unshard, self._group.post_backward
        self._group.unshard, self._group.post_backward = self._gather, self._reduce

    def _gather(self, *args: Any, **kwargs: Any) -> None:
        self.owner.before_use()
        if not (self._unit.is_gathered or in_backward()):
            self._look_at_gathered()
        self._unshard(*args, **kwargs)

    def _look_at_gathered(self) -> None:
        """FSDP gathers into the same memory each time, whatever became of the weights in it."""
        entries, weights = self._group.fsdp_params, self._unit.gathered()
        plain = list(map(is_, map(type, weights), repeat(nn.Parameter)))  # no subclass, not None
        entries, weights = list(compress(entries, plain)), list(compress(weights, plain))
        homes = map(itemgetter(0), map(attrgetter("all_gather_outputs"), entries))
        moved = list(map(ne, map(Tensor.data_ptr, weights), map(Tensor.data_ptr, homes)))
        # One with other memory, as from cuDNN's flatten_parameters, would never change again.
        for entry in compress(entries, moved):
            if not hasattr(entry._sharded_local_tensor, "fsdp_post_all_gather"):
                entry.alloc_all_gather_outputs()
                layout = entry._orig_size, entry._contiguous_orig_stride
                entry._unsharded_param.data = entry.all_gather_outputs[0].as_strided(*layout)
        if self._versions is None or any(map(Tensor.is_inference, weights)):
            return
        before, self._versions = self._versions, list(map(version_of, weights))
        if any(compress(map(ne, self._versions, before or repeat(0)), map(not_, moved))):
            self._versions = None
            warnings.warn(
                "A sharded weight was written while the model showed its gathered copy, as it does "
                "in and after a forward, and that write is lost. Write after optimizer.step(), "
                "within model.gather_full_params() under ZeRO, or with load_state_dict.",
                stacklevel=2,
            )

    def _reduce(self, *args: Any) -> None:
        group = self._group
        self.backwards += bool(self._unit.held_gradients())
        if getattr(group, "_orig_dtype", True) is None:  # it was all frozen at its first forward
            group._init_mp_dtypes()
        settings = group._reduce_scatter_comm, group.gradient_divide_factor
        shards = getattr(group.mesh_info, "shard_mesh_size", 1)
        try:
            # FSDP divides fp16 by only about sqrt(N) before the sum, which may then overflow.
            if settings[1] is None and shards > 1 and self._unit.reduce_dtype == torch.float16:
                count = shards * getattr(group.mesh_info, "replicate_mesh_size", 1)
                group._reduce_scatter_comm = _DividingFirst(settings[0], count)
                group.gradient_divide_factor = 1.0
            self._post_backward(*args)
        finally:
            group._reduce_scatter_comm, group.gradient_divide_factor = settings


class _DividingFirst:
    def __init__(self, reduce_scatter: Any, count: int) -> None:
        self._reduce_scatter, self._count = reduce_scatter, count
        self.allocate: Callable[..., Tensor] = reduce_scatter.allocate

    def __call__(self, *, input_tensor: Tensor, **rest: Any) -> Any:
        input_tensor.mul_(1 / self._count)
        if input_tensor.is_cpu and type(self._reduce_scatter).__name__ == "DefaultReduceScatter":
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
