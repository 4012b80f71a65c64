"""Process groups, in the place of ColossalAI's global context."""

from __future__ import annotations

from enum import Enum
from typing import Any

import torch.distributed as dist

from amp.torch_internals.distributed import in_process_group


class ParallelMode(Enum):
    """The groups of a plain data-parallel job. For any other layout, pass the group itself."""

    DATA = "data"  # every rank
    MODEL = "model"  # this rank alone


def check_group(name: str, group: Any) -> None:
    if group is None or isinstance(group, ParallelMode):
        return
    if not (in_process_group() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"{name} must be a torch.distributed process group that this rank belongs to, a "
            f"ParallelMode or None, not {group!r}."
        )


def resolve_group(group: Any) -> dist.ProcessGroup | None:
    """The process group that is meant right now, or None if it has no other rank."""
    if group is None or group is ParallelMode.MODEL or not in_process_group():
        return None
    if group is ParallelMode.DATA:
        group = dist.group.WORLD
    return group if dist.get_world_size(group) > 1 else None
