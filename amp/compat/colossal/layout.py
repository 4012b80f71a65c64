"""How a job's ranks divide a model, and so what they must agree on in a step."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import repeat
from typing import Any

import torch.distributed as dist
from torch import Tensor

from amp.compat.colossal.config import ConfigError
from amp.compat.colossal.parallel import ParallelMode, check_group, resolve_group
from amp.distributed.ddp import ReplicaPeers


@dataclass(frozen=True)
class Layout:
    """An overflow counts in all of these groups. The norm is summed over the last three."""

    dp_process_group: Any = None  # replicas; every rank, if no group at all is given
    mp_process_group: Any = None  # all parts of one replica; stands for the next two together
    pp_process_group: Any = None  # pipeline stages, in the order of their ranks
    tp_process_group: Any = None  # tensor-parallel ranks, which duplicate what they do not split

    def __post_init__(self) -> None:
        for field in fields(self):
            check_group(field.name, getattr(self, field.name))
        if (whole := resolve_group(self.mp_process_group)) is None:
            return
        ranks = set(dist.get_process_group_ranks(whole))
        for name in ("pp_process_group", "tp_process_group"):
            part = resolve_group(getattr(self, name))
            if part is not None and not ranks.issuperset(dist.get_process_group_ranks(part)):
                raise ConfigError(
                    f"{name} has ranks outside mp_process_group, which must hold every part of "
                    "one model. Pass that whole group, or leave it out."
                )

    @property
    def replicas(self) -> Any:
        named = any(getattr(self, field.name) is not None for field in fields(self))
        return self.dp_process_group if named else ParallelMode.DATA

    @property
    def is_last_stage(self) -> bool:
        stages = resolve_group(self.pp_process_group)
        return stages is None or dist.get_rank(stages) == dist.get_world_size(stages) - 1

    @property
    def splits_model(self) -> bool:
        return bool(self.model_groups())

    def check_norm_is_defined(self, params: Iterable[Tensor]) -> None:
        several = resolve_group(ParallelMode.DATA) is not None
        if several and self.tp_process_group is None and _any_is_split(list(params)):
            raise ConfigError(
                "Some parameters are marked as tensor-parallel, so clipping needs to know which "
                "ranks duplicate the others. Pass that group as tp_process_group."
            )

    def model_groups(self) -> list[dist.ProcessGroup]:
        """Together they span the ranks that hold one model."""
        if (whole := resolve_group(self.mp_process_group)) is not None:
            return [whole]
        parts = map(resolve_group, (self.tp_process_group, self.pp_process_group))
        return [group for group in parts if group is not None]


class LayoutPeers(ReplicaPeers):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    @property
    def groups(self) -> list[dist.ProcessGroup]:
        replicas = resolve_group(self._layout.replicas)
        return self._layout.model_groups() + ([] if replicas is None else [replicas])

    def pieces(self, weight: Tensor) -> float:
        ranks = math.prod(group.size() for group in self._layout.model_groups())
        copies = resolve_group(self._layout.tp_process_group)
        return ranks if copies is None or _any_is_split([weight]) else ranks / copies.size()

    def check_norm(self, weights: list[Tensor]) -> None:
        self._layout.check_norm_is_defined(weights)

    @property
    def adds_up_norm(self) -> bool:
        """Nothing here averages gradients, so a rank with a whole model has its own norm."""
        return self._layout.splits_model


def _any_is_split(params: list[Tensor]) -> bool:
    """By ColossalAI's mark or Megatron's."""
    marks = ("is_tensor_parallel", "tensor_model_parallel", "model_parallel")
    return any(any(map(getattr, params, repeat(mark), repeat(False))) for mark in marks)
