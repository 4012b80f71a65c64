"""ZeRO 2 and 3 on `fully_shard`. Level 2 keeps the gathered weights from forward to backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any
from weakref import WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.casting import Conversion
from amp.distributed.blocks import find_batch_norms, find_blocks
from amp.distributed.fsdp import ShardPeers
from amp.distributed.groups import average_gradients, from_every_rank
from amp.distributed.held import HeldGradients
from amp.distributed.tensors import own_weights, part, whole
from amp.distributed.zero import (
    Layout,
    Stepping,
    ZeroModel,
    ZeroPeers,
    start_model,
    start_state,
)
from amp.kernels.formats import HALF_DTYPES
from amp.optim import coded
from amp.optim.state import inner_state, is_elementwise
from amp.torch_internals.apex import after_this_backward
from amp.torch_internals.distributed import units_of, without_views
from amp.torch_internals.tensors import is_sharded, local

# On a parameter that sharding has replaced, for the optimizers that still hold it.
_SUCCESSOR = "amp_shard"


class Scalars:
    """FSDP cannot slice a zero-dim parameter, so every rank keeps and updates those.

    Their true gradients are averaged after a backward. That leaves an earlier mean as it is.
    """

    def __init__(self, model: SlicedModel) -> None:
        self.params = [param for param in model.module.parameters() if param.dim() == 0]
        self.are_local = False
        self._model, self._group = ref(model), model.layout.group
        for param in self.params:
            param.data = param.data.to(model.layout.device)
            if param.is_floating_point():
                trains = param.requires_grad  # a frozen one takes no hook, but keeps it
                hook = partial(_note_gradient, ref(self))
                param.requires_grad_().register_post_accumulate_grad_hook(hook)
                param.requires_grad_(trains)

    def note_gradient(self) -> None:
        self.are_local = True
        if (model := self._model()) is not None and model.syncs and not model.held.in_pass:
            after_this_backward(self.catch_up)

    def catch_up(self) -> None:
        if self.are_local:
            self.average()

    def average(self) -> None:
        average_gradients([param for param in self.params if param.requires_grad], self._group)
        self.are_local = False


def _note_gradient(scalars: ref[Scalars], param: Tensor) -> None:
    if (living := scalars()) is not None:  # Python cannot collect a cycle through torch's hooks
        living.note_gradient()


class SlicePeers(ZeroPeers, ShardPeers):
    model: SlicedModel

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self.with_model_group(self._groups[0])

    def pieces(self, weight: Tensor) -> float:
        return super().pieces(weight) * self.across_model_ranks(weight)

    @property
    def has_local_sums(self) -> bool:
        scalars = self.model.scalars
        return bool(self.held) or (
            scalars.are_local and any(param.grad is not None for param in scalars.params)
        )

    @property
    def arrivals(self) -> int:
        return sum(supervisor.backwards for supervisor in self.held.supervisors)

    def admit(self, param: Any) -> Any:
        return super().admit(ShardPeers.admit(self, successor(param)))

    def after_pass(self, failed: bool) -> None:
        is_first = self.held.in_pass  # it is called again for the parameters in no optimizer
        super().after_pass(failed)
        if is_first and self.model.syncs and not failed:
            self.model.scalars.average()

    def forget(self, weights: list[Tensor]) -> None:
        super().forget(weights)
        scalars = self.model.scalars
        if scalars.are_local:  # zeros are the same on every rank
            own = set(map(id, weights))
            scalars.are_local = any(p.grad is not None for p in scalars.params if id(p) not in own)

    def whole_value(self, weight: Tensor) -> Tensor:
        return self.model.whole_value(weight)

    def whole_states(self, optimizer: Any) -> dict[Tensor, dict[str, Any]]:
        states = inner_state(optimizer)
        return {
            weight: {
                name: self._whole_on_host(value, weight)
                for name, value in sorted(coded.joined(states[weight], weight).items())
            }
            for group in self.all_weights(optimizer)
            for weight in group
            if weight in states
        }

    def _whole_on_host(self, value: Any, weight: Tensor) -> Any:
        value = _on_host(whole(value))
        if not (isinstance(value, coded.Coded) and is_sharded(weight)):
            return value
        shares = from_every_rank(value.pieces, self._groups[0], self.device)
        return coded.Coded(value.shape, value.signed, chain(*shares))


def _on_host(value: Any) -> Any:
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else value


class SlicedModel(ZeroModel):
    def __init__(self, module: nn.Module, layout: Layout, conversion: Conversion) -> None:
        self.module, self.layout = module, layout
        start_model(module, layout)
        # The hooks and buffers only: FSDP casts the weights as it gathers them.
        replace(conversion, dtypes={}).apply()
        before = dict(module.named_parameters())
        for param in before.values():
            dtype = torch.float32 if param.requires_grad else param.dtype
            param.data = param.data.to(dtype).contiguous()  # FSDP takes no other layout
        self.scalars = Scalars(self)
        self._shard()
        for name, old in before.items():
            if (new := module.get_parameter(name)) is not old:
                vars(new).update({k: v for k, v in vars(old).items() if not k.startswith("_")})
                setattr(old, _SUCCESSOR, new)
        self.weights = list(module.parameters())
        self.held = HeldGradients([module], units_of([module]))
        self._adopted: WeakSet[Any] = WeakSet()
        _models.add(self)

    def _shard(self) -> None:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import DeviceMesh

        module, layout = self.module, self.layout
        offload = fsdp.OffloadPolicy()
        if layout.offload:
            offload = fsdp.CPUOffloadPolicy(pin_memory=layout.device.type != "cpu")
        mesh, scalars = DeviceMesh.from_group(layout.group, layout.device.type), self.scalars.params

        def shard(unit: nn.Module, **options: Any) -> None:
            # FSDP moves the parameters that it replaces to the device, and an optimizer may hold
            # them for longer. So each goes back to the memory that it came with.
            homes = {p: p.data for p in unit.parameters() if p.dim() and not is_sharded(p)}
            fsdp.fully_shard(
                unit, mesh=mesh, offload_policy=offload, ignored_params={*scalars}, **options
            )
            for param, home in homes.items():
                param.data = home

        policy = fsdp.MixedPrecisionPolicy(
            layout.dtype, layout.reduce_dtype, cast_forward_inputs=False
        )
        norms = find_batch_norms(module) if layout.dtype in HALF_DTYPES else []
        blocks = find_blocks(module)
        for unit in (*norms, *blocks, module):
            unit.register_forward_hook(_own_memory)
        for norm in norms:
            shard(norm, reshard_after_forward=False)
        for block in blocks:
            shard(block, reshard_after_forward=layout.reshard_blocks, mp_policy=policy)
        shard(module, reshard_after_forward=layout.reshard_root, mp_policy=policy)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def reshard(self) -> None:
        for unit in self.held.units:
            unit.reshard()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before = self.syncs
        self._set_syncs(False)
        try:
            yield
        finally:
            self._set_syncs(before)
            self.held.mark()  # a plain backward has no other end that amp would see

    def _set_syncs(self, syncs: bool) -> None:
        root: Any = self.module
        self.syncs = syncs
        root.set_requires_gradient_sync(syncs)
        # Level 2 keeps its weights, so that a further pass needs no other rank.
        root.set_reshard_after_backward(syncs or self.layout.reshard_blocks)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self.reshard()
        for unit in self.held.units:
            unit.fix_parameters()
        places = [
            (owner, name, shard)
            for owner in self.module.modules()
            for name, shard in owner.named_parameters(recurse=False, remove_duplicate=False)
            if is_sharded(shard)
        ]
        shards = dict.fromkeys(shard for _, _, shard in places)
        wholes = {shard: nn.Parameter(whole(shard), shard.requires_grad) for shard in shards}
        for owner, name, shard in places:
            setattr(owner, name, wholes[shard])
        try:
            yield
        finally:
            self.reshard()
            for owner, name, shard in places:
                setattr(owner, name, shard)
            for shard, value in wholes.items():
                local(shard).detach().copy_(local(part(value, shard)))

    def check_sole_optimizer(self, optimizer: Any) -> None:
        """One may replace another. Two side by side would each have a scale of their own."""
        params = set(map(successor, own_weights(optimizer)))
        if any(not params.issuperset(own_weights(other)) for other in self._adopted):
            raise RuntimeError(
                "This model has a sharded optimizer already. Use one with several parameter "
                "groups, or pass both to amp.initialize with a model from fully_shard."
            )

    def adopt(self, optimizer: Any, stepping: Stepping) -> ZeroPeers:
        self.reshard()
        self._adopted.add(optimizer)
        start_state(optimizer, self.layout.group)
        states = inner_state(optimizer)
        for group in optimizer.param_groups:
            for place, old in enumerate(group["params"]):
                group["params"][place] = new = successor(old)
                if old in states and new is not old:
                    state = states.pop(old).items()
                    states[new] = {name: _carried(name, value, new) for name, value in state}
            # torch's multi-tensor ops take DTensors or plain tensors, but not both at once.
            if len(set(map(is_sharded, group["params"]))) > 1 and "foreach" in group:
                group["foreach"] = False
        peers = SlicePeers([self.layout.group], self.held)
        peers.join(optimizer, stepping, self)
        return peers

    def whole_value(self, weight: Tensor) -> Tensor:
        return whole(weight) if is_sharded(weight) else weight.detach().clone()


_models: WeakSet[SlicedModel] = WeakSet()


def model_of(params: Sequence[Tensor]) -> SlicedModel | None:
    """The sharded model that these parameters, or those that have replaced them, belong to."""
    shards = set(map(successor, params))
    for model in _models:
        if any(param in shards for unit in model.held.units for param in unit.params):
            model.reshard()
            return model
    return None


def successor(param: Tensor) -> Tensor:
    return getattr(param, _SUCCESSOR, param)


def _carried(name: str, value: Any, shard: Tensor) -> Any:
    return part(value.to(shard.dtype) if is_elementwise(name, value, shard) else value, shard)


def _own_memory(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place op on a view would drop the hook by which FSDP gathers weights for backward."""
    return without_views(output)
