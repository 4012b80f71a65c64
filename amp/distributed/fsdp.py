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
from amp.distributed.held import HeldGradients
from amp.distributed.zero import is_under_zero
from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import Pass, StepOptions
from amp.optim.masters import MasterKind
from amp.optim.state import wrapped_optimizers
from amp.scaling.ledger import Ledger
from amp.torch_internals.casting import BatchNorm
from amp.torch_internals.distributed import Unit, units_of
from amp.torch_internals.tensors import is_sharded


class ShardPeers(GroupPeers):
    """For an optimizer over DTensors. Any plain parameter beside them is taken for a replica."""

    def __init__(self, groups: Sequence[dist.ProcessGroup], held: HeldGradients) -> None:
        super().__init__()
        self._groups, self.held = groups, held

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self._groups

    def pieces(self, weight: Any) -> float:
        return _slices(weight)

    def admit(self, param: Any) -> Any:
        return _shards_by_gathered(self.held.units).get(id(param), param)

    def catch_up(self) -> None:
        self.held.catch_up()
        self.held.wait()

    def next_backward(self, current: Pass, continues: bool) -> bool:
        self.held.begin_pass(current)
        return False

    def after_backward(self) -> None:
        self.held.before_use()
        self.held.wait()

    def after_pass(self, failed: bool) -> None:
        self.held.end_pass(failed)

    def forget(self, weights: list[Tensor]) -> None:
        self.held.forget(weights)

    def agree(self, ledger: Ledger) -> None:
        self.held.warn_of_loss()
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
        if any(map(is_under_zero, models)):
            raise RuntimeError(
                "This model trains under ZeRO, which takes the place of amp.initialize. Use one of "
                "them, once."
            )
        self.models = models
        self.units = units_of(models)
        for unit in self.units:
            unit.reshard()  # until then, the modules show the gathered parameters
        self.params: set[Tensor] = {param for unit in self.units for param in unit.params}
        self._casts: list[tuple[Unit, torch.dtype]] = []

    def plan(
        self, conversion: Conversion, optimizers: Sequence[Any], options: StepOptions, auto: bool
    ) -> Conversion:
        """Raise unless the units can do their part of `conversion`, and return the rest."""
        self.check_optimizers(optimizers)
        if not self.units:
            return conversion
        if auto:  # the lean options were not the user's choice
            masters: MasterKind = "full" if options.masters else None
            options = replace(options, masters=masters, materialize_master_grads=True)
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
            shards = filter(is_sharded, _params_of(optimizer))
            if shapes := [(shard.shape, _slices(shard)) for shard in shards]:
                check_elementwise(optimizer, shapes)
        if not _shards_by_gathered(self.units).keys().isdisjoint(map(id, held)):
            raise ValueError(
                "The optimizer holds the gathered copies that a sharded model shows after a "
                "forward, and would not train their shards. Call model.reshard(), then build it."
            )
        if not any(param.requires_grad for param in self.params) or held & self.params:
            return
        if held - {param for model in self.models for param in model.parameters()}:
            raise ValueError(
                "The optimizer holds none of the sharded model's parameters, and would train "
                "nothing. fully_shard replaces them, so build the optimizer after it."
            )

    def apply(self, optimizers: Sequence[Any], casts_inputs: bool) -> None:
        """After the `optimizers` have been prepared."""
        for unit, dtype in self._casts:
            unit.compute_in(dtype, casts_inputs)
        self.join(optimizers)

    def join(self, optimizers: Sequence[Any]) -> None:
        """Optimizers over the same units have to agree on the scale of what those hold back."""
        owners = (unit.supervisor.owner for unit in self.units if unit.supervisor is not None)
        held = next(owners, None)
        held = HeldGradients(self.models, self.units) if held is None else held
        for optimizer in optimizers:
            params = _params_of(optimizer)
            if shards := list(filter(is_sharded, params)) or self._shards_beside(params):
                optimizer._amp_stash.peers = ShardPeers(_groups_of(shards), held)

    def _shards_beside(self, params: Sequence[Tensor]) -> list[Any]:
        """An optimizer of only the parameters that FSDP ignores has to skip with the others."""
        models = (set(model.parameters()) for model in self.models)
        return [p for own in models if not own.isdisjoint(params) for p in own & self.params]


def check_elementwise(optimizer: Any, shapes: Sequence[tuple[torch.Size, int]]) -> None:
    """For parameters of these shapes, each cut into so many slices."""
    for each in (optimizer, *wrapped_optimizers(optimizer)):
        if getattr(getattr(each, "rule", None), "needs_whole_tensors", False):
            reason = "needs the norm of each whole tensor"
        elif isinstance(each, torch.optim.Adafactor | torch.optim.Rprop | torch.optim.LBFGS):
            reason = "uses ops that torch has only for whole tensors"
        elif isinstance(each, torch.optim.Muon) and any(s[0] == 1 < n for s, n in shapes):
            reason = "needs a matrix of one row as a whole tensor"
        else:
            continue
        raise TypeError(
            f"{type(each).__name__} {reason}, and here a rank holds only a slice. Use DDP or ZeRO "
            "level 1, which keep tensors whole."
        )


def _slices(weight: Any) -> int:
    placements = enumerate(weight.placements if is_sharded(weight) else ())
    return math.prod(weight.device_mesh.size(d) for d, p in placements if not p.is_replicate())


def _shards_by_gathered(units: Sequence[Unit]) -> dict[int, Tensor]:
    return {id(k): shard for unit in units for k, shard in unit.shards_by_gathered().items()}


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
