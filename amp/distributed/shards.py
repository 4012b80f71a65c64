"""ZeRO 2 and 3 on `fully_shard`. Level 2 keeps the gathered weights from forward to backward."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.casting import Conversion
from amp.distributed.blocks import find_batch_norms, find_blocks
from amp.distributed.fsdp import HeldGradients, ShardPeers, protect_sums
from amp.distributed.tensors import part, whole
from amp.distributed.zero import (
    Layout,
    Stepping,
    ZeroModel,
    ZeroPeers,
    own_weights,
    start_model,
    start_state,
)
from amp.kernels.formats import HALF_DTYPES
from amp.optim.state import inner_state, is_elementwise
from amp.torch_internals.distributed import units_of, without_views
from amp.torch_internals.tensors import is_sharded, local

# On a parameter that sharding has replaced, for the optimizers that still hold it.
_SUCCESSOR = "amp_shard"


class SlicePeers(ZeroPeers, ShardPeers):
    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self.with_model_group(self._groups[0])

    def pieces(self, weight: Tensor) -> float:
        return super().pieces(weight) * self.across_model_ranks(weight)

    @property
    def has_local_sums(self) -> bool:
        return bool(self.held)

    def forget_gradients(self) -> None:
        for unit in self.held.units:
            unit.drop_held_gradients()

    def whole_value(self, weight: Tensor) -> Tensor:
        return whole(weight) if is_sharded(weight) else weight.detach().clone()

    def whole_states(self, optimizer: Any) -> dict[Tensor, dict[str, Any]]:
        states = inner_state(optimizer)
        return {
            weight: {name: _on_host(whole(value)) for name, value in sorted(states[weight].items())}
            for group in self.all_weights(optimizer)
            for weight in group
            if weight in states
        }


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
        self._shard()
        for name, old in before.items():
            if (new := module.get_parameter(name)) is not old:
                vars(new).update({k: v for k, v in vars(old).items() if not k.startswith("_")})
                setattr(old, _SUCCESSOR, new)
        self.held = HeldGradients(units_of([module]))
        protect_sums(self.held.units)
        self._adopted: WeakSet[Any] = WeakSet()
        _models.add(self)

    def _shard(self) -> None:
        from torch.distributed import fsdp
        from torch.distributed.device_mesh import DeviceMesh

        module, layout = self.module, self.layout
        # FSDP cannot slice a zero-dim parameter, so every rank keeps and updates those.
        scalars = {param for param in module.parameters() if param.dim() == 0}
        for scalar in scalars:
            scalar.data = scalar.data.to(layout.device)
            if scalar.requires_grad:
                scalar.register_hook(partial(_averaged, layout.group))

        offload = fsdp.OffloadPolicy()
        if layout.offload:
            offload = fsdp.CPUOffloadPolicy(pin_memory=layout.device.type != "cpu")
        shard = partial(
            fsdp.fully_shard,
            mesh=DeviceMesh.from_group(layout.group, layout.device.type),
            offload_policy=offload,
            ignored_params=scalars,
        )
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
        root: Any = self.module
        root.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            root.set_requires_gradient_sync(True)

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
        peers.join(optimizer, stepping, [self.module])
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


def _averaged(group: dist.ProcessGroup, grad: Tensor) -> Tensor:
    share = grad / group.size()
    dist.all_reduce(share, group=group)
    return share


def _own_memory(module: nn.Module, args: Any, output: Any) -> Any:
    """An in-place op on a view would drop the hook by which FSDP gathers weights for backward."""
    return without_views(output)
