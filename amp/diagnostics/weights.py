"""Counts the updates that are too small to move a half weight."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from amp.diagnostics.layers import Layer, Site
from amp.kernels.formats import HALF_DTYPES
from amp.torch_internals.tensors import local

# Elements followed in each weight. A full copy could be what runs a GPU out of memory.
FOLLOWED = 4096
_PRIME = 2654435761


def weights_of(sites: Sequence[Site]) -> Iterator[tuple[Layer, str, Tensor]]:
    """Each parameter once, with its first owner and its name there."""
    seen: set[int] = set()
    for site in sites:
        module = site.module()
        for name, weight in () if module is None else module.named_parameters(recurse=False):
            if id(weight) not in seen:
                seen.add(id(weight))
                yield site.layer, name, weight


class WeightWatch:
    def __init__(self, sites: Sequence[Site], trained: frozenset[int]) -> None:
        self._sites = sites
        self._before = {
            (layer, name): _followed(weight)
            for layer, name, weight in weights_of(sites)
            if id(weight) in trained and weight.dtype in HALF_DTYPES
        }
        self._pushed: dict[tuple[Layer, str], Tensor] = {}

    def note(self, layer: Layer, name: str, grad: Tensor | None) -> None:
        """Which elements it pushes. An update in the backward frees it before the step."""
        if (layer, name) in self._before and grad is not None and not grad.is_sparse:
            self._pushed[layer, name] = _followed(grad) != 0

    def count(self) -> dict[Layer, Tensor]:
        """For each layer, the elements that had a gradient and stayed, and all that had one."""
        counts: dict[Layer, Tensor] = {}
        for layer, name, weight in weights_of(self._sites):
            self.note(layer, name, weight.grad)
            if (pushed := self._pushed.get((layer, name))) is None:
                continue
            before, after = self._before[layer, name], _followed(weight)
            if after.shape == before.shape:
                still = pushed & (after == before.to(after.device))
                pair = torch.stack([still.count_nonzero(), pushed.count_nonzero()])
                counts[layer] = pair + counts[layer].to(pair.device) if layer in counts else pair
        return counts


def _followed(tensor: Tensor) -> Tensor:
    values = local(tensor.detach())
    size = values.numel()
    # A prime stride cannot keep landing in the same row or column.
    spots = torch.arange(min(size, FOLLOWED), device=values.device) * _PRIME % max(size, 1)
    return values.take(spots)
