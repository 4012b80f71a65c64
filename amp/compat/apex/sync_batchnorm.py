"""Apex's SyncBatchNorm, on torch's. Like both, it needs a GPU to synchronise."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

__all__ = ["SyncBatchNorm", "convert_syncbn_model", "create_syncbn_process_group"]


class SyncBatchNorm(nn.SyncBatchNorm):
    """With `channel_last`, the channels are the last dimension of the input's shape."""

    channel_last = fuse_relu = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, process_group)
        self.channel_last, self.fuse_relu = channel_last, fuse_relu

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """`z` is added after the norm and before the ReLU."""
        if self.channel_last:
            output = super().forward(input.movedim(-1, 1)).movedim(1, -1)
        else:
            output = super().forward(input)
        if z is not None:
            output = output + z
        return output.relu() if self.fuse_relu else output


def convert_syncbn_model(
    module: nn.Module, process_group: Any = None, channel_last: bool = False
) -> nn.Module:
    """Replace each batch norm by a SyncBatchNorm with the same parameters and statistics."""
    fused = {name for name, layer in module.named_modules() if getattr(layer, "fuse_relu", False)}
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(module, process_group)
    for name, layer in converted.named_modules():
        if isinstance(layer, nn.SyncBatchNorm):
            layer.__class__ = SyncBatchNorm
            vars(layer).update(channel_last=channel_last, fuse_relu=name in fused)
    return converted


def create_syncbn_process_group(group_size: int) -> Any:
    """This rank's group of `group_size` neighbours. 0 gives None, which stands for all ranks."""
    return dist.new_subgroups(group_size)[0] if group_size else None
