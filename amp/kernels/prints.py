"""Fingerprints of tensors, which show the writes that torch does not count. Nothing here waits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from amp.kernels import table
from amp.kernels.apply import Launcher
from amp.kernels.formats import elements, sum_dtype
from amp.torch_internals.diagnostics import unseen_by_modes
from amp.torch_internals.tensors import ignoring_subclasses


@ignoring_subclasses
def fingerprints(tensors: Sequence[Tensor]) -> Tensor:
    """Two numbers for each, of which the first is its sum of squares."""
    device = tensors[0].device
    with unseen_by_modes():
        prints = torch.zeros(len(tensors), 2, dtype=sum_dtype(device), device=device)
        Launcher(device)(table.FINGERPRINT, [list(map(elements, tensors))], sums=prints)
    return prints


def differ(now: Tensor, before: Sequence[Tensor]) -> Tensor:
    """A flag for each row. NaN equals itself."""
    earlier = torch.stack([row.to(now.device) for row in before])
    return ~torch.isclose(now, earlier, 0, 0, equal_nan=True).all(1)


def copy_where(flags: Tensor, sources: list[Any], targets: list[Any]) -> None:
    """A row with None for a source is left out."""
    stats = flags.to(sum_dtype(flags.device)).repeat_interleave(2, output_size=2 * len(flags))
    Launcher(flags.device)(table.COPY_WHERE, [sources, targets], stats=stats.view(-1, 2))
