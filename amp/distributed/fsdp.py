"""Follows `fully_shard`. Its fp32 shards are the masters, and it makes the half weights itself."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.casting import Conversion
from amp.distributed.agreement import GroupPeers
from amp.distributed.groups import require_group
from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import Pass, StepOptions, known
from amp.optim.masters import MasterKind
from amp.scaling.ledger import Ledger
from amp.torch_internals.casting import BatchNorm
from amp.torch_internals.distributed import Unit, units_of
from amp.torch_internals.tensors import is_sharded


class HeldGradients:
    """Keeps what FSDP holds back between reductions at the scale of the next backward."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.units = units
        self.mixes_losses = False
        self._scale: Tensor | None = None
        self._stamp: tuple[Any, ...] = (None, None)

    def __bool__(self) -> bool:
        return any(map(Unit.held_gradients, self.units))

    def rescale(self, current: Pass) -> None:
        stamp = current.scaler, current.generation
        if stamp == self._stamp:
            return
        if self:
            self.mixes_losses = True
            old, new = (1.0 if scale is None else scale for scale in (self._scale, current.scale))
            for unit in self.units:
                for grad in unit.held_gradients():
                    grad.copy_(grad.float() * (new / old))  # the ratio may be beyond fp16
        elif current.scaler is self._stamp[0]:
            self.mixes_losses = False
        self._stamp, self._scale = stamp, current.scale


class ShardPeers(GroupPeers):
    """For an optimizer over DTensors. Any plain parameter beside them is taken for a replica."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], held: HeldGradients) -> None:
        super().__init__()
        self._groups, self.held = groups, held

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self._groups

    def pieces(self, weight: Any) -> float:
        placements = enumerate(weight.placements if is_sharded(weight) else ())
        return math.prod(weight.device_mesh.size(d) for d, p in placements if not p.is_replicate())

    def next_backward(self, current: Pass, continues: bool) -> tuple[bool, bool]:
        self.held.rescale(current)
        return False, False

    def agree(self, ledger: Ledger) -> None:
        # Weights that a forward without a backward has left gathered would miss this update.
        for unit in self.held.units:
            unit.reshard()
        # An overflow shows only in the reducing backward, whichever loss it came from.
        if self.held.mixes_losses:
            ledger.flags[: len(ledger.accounts), 0] |= ledger.overflow
        super().agree(ledger)


class Sharding:
    """What `amp.initialize` has to do for the parts of its models that are sharded already."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.models = models
        self.units = units_of(models)
        for unit in self.units:
            unit.reshard()  # until then, the modules show the gathered parameters
        self.params: set[Tensor] = {param for unit in self.units for param in unit.params}
        self._casts: list[tuple[Unit, torch.dtype]] = []

    def plan(
        self, conversion: Conversion, optimizers: Sequence[Any], options: StepOptions
    ) -> Conversion:
        """Raise unless the units can do their part of `conversion`, and return the rest."""
        self.check_optimizers(optimizers)
        if not self.units:
            return conversion
        self._plan_units(conversion.dtypes, options.masters)
        if not options.materialize_master_grads:
            warnings.warn(
                "materialize_master_grads=False has no effect on sharded parameters: FSDP leaves "
                "their gradients in fp32.",
                stacklevel=3,
            )
        rest = {p: dtype for p, dtype in conversion.dtypes.items() if p not in self.params}
        return replace(conversion, dtypes=rest)

    def _plan_units(self, dtypes: Mapping[nn.Parameter, torch.dtype], masters: MasterKind) -> None:
        owners = {
            param: (f"{prefix}.{name}".lstrip("."), module)
            for model in self.models
            for prefix, module in model.named_modules()
            for name, param in module.named_parameters(recurse=False)
        }
        for unit in self.units:
            params = [param for param in unit.params if param in dtypes]
            for param in params:
                _check_masters(owners[param][0], param, dtypes[param], masters)
            half = next((dtypes[p] for p in params if dtypes[p] in HALF_DTYPES), None)
            if half is None or unit.param_dtype == torch.float32:
                continue
            for name, module in (owners[p] for p in params if dtypes[p] == torch.float32):
                if not isinstance(module, BatchNorm):
                    raise ValueError(
                        f"{name} is to stay fp32, but FSDP casts a whole unit at once. Call "
                        "fully_shard on its module too, before the module that contains it."
                    )
            if unit.param_dtype is None and any(p.dtype != half for p in params):
                self._plan_cast(unit, half)
            elif unit.param_dtype not in (None, half):
                raise ValueError(
                    f"fully_shard was given param_dtype={unit.param_dtype}, but amp would compute "
                    f"in {half}. Pass half_dtype={unit.param_dtype} to amp.initialize."
                )

    def _plan_cast(self, unit: Unit, half: torch.dtype) -> None:
        if unit.has_run:
            raise RuntimeError(
                "This sharded model has run in fp32, and FSDP cannot change its dtype afterwards. "
                "Call amp.initialize before the first forward."
            )
        self._casts.append((unit, half))

    def check_optimizers(self, optimizers: Sequence[Any]) -> None:
        held = {param for optimizer in optimizers for param in _params_of(optimizer)}
        for optimizer in optimizers:
            if any(map(is_sharded, _params_of(optimizer))):
                check_elementwise(optimizer)
        if not any(param.requires_grad for param in self.params) or held & self.params:
            return
        if held - {param for model in self.models for param in model.parameters()}:
            raise ValueError(
                "The optimizer holds none of the sharded model's parameters, and would train "
                "nothing. fully_shard replaces them, so build the optimizer after it."
            )

    def apply(self, optimizers: Sequence[Any]) -> None:
        """After the `optimizers` have been prepared."""
        for unit, dtype in self._casts:
            unit.param_dtype = dtype
        protect_sums(self.units)
        self.join(optimizers)

    def join(self, optimizers: Sequence[Any]) -> None:
        """Optimizers over the same units have to agree on the scale of what those hold back."""
        peers = (engine.peers for engine in known.engines.values() if engine.optimizer is not None)
        helds = (each.held for each in peers if isinstance(each, ShardPeers))
        ours = (h for h in helds if any(p in self.params for u in h.units for p in u.params))
        held = next(ours, None)
        held = HeldGradients(self.units) if held is None else held
        for optimizer in optimizers:
            if shards := [param for param in _params_of(optimizer) if is_sharded(param)]:
                optimizer._amp_stash.peers = ShardPeers(_groups_of(shards), held)


def protect_sums(units: Sequence[Unit]) -> None:
    for unit in units:
        if unit.reduce_dtype == torch.float16:
            unit.divide_before_adding()


def check_elementwise(optimizer: Any) -> None:
    if getattr(getattr(optimizer, "rule", None), "needs_whole_tensors", False):
        raise TypeError(
            f"{type(optimizer).__name__} needs the norm of each whole tensor, and here a rank "
            "holds only a slice. Use DDP or ZeRO level 1, which keep tensors whole."
        )


def _check_masters(name: str, shard: Tensor, dtype: torch.dtype, masters: MasterKind) -> None:
    if not shard.requires_grad:
        return
    if shard.dtype in HALF_DTYPES and (masters or dtype != shard.dtype):
        raise ValueError(
            f"{name} was sharded in {shard.dtype}, but here the shards are the masters. Shard the "
            "fp32 model, or use O3 with that half_dtype to train without masters."
        )
    if shard.dtype != dtype and (masters != "full" or dtype not in HALF_DTYPES):
        raise ValueError(
            f"{name} was sharded in {shard.dtype}, and amp cannot convert a shard. Use O2, where "
            f"the fp32 shards are the masters, or call model.to({dtype}) before fully_shard."
        )


def _params_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _groups_of(shards: Sequence[Any]) -> list[dist.ProcessGroup]:
    """One group where there is one that spans the largest mesh, else one for each dimension."""
    mesh = max((shard.device_mesh for shard in shards), key=lambda mesh: mesh.size())
    if mesh.ndim > 1 and mesh.size() == dist.get_world_size():
        return [require_group("A sharded model")]
    return list(mesh.get_all_groups())
