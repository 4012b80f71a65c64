"""How much of each fp8 layer's operands lies below the normal range of its format."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from amp.casting.fp8.layers import forwards_of
from amp.casting.fp8.linear import FORMATS
from amp.diagnostics.layers import Layer, Site
from amp.scaling.readback import capturing
from amp.torch_internals import diagnostics as internals

HEADINGS = ("fp8 layer", *(f"{role} under" for role in FORMATS))
LEGEND = "under: share of the non-zero values that, once scaled, are below fp8's normal range."

# A layer, a key of FORMATS, and that share.
Shares = Sequence[tuple[Layer, str, float]]


class Fp8Watch:
    def __init__(self, sites: Sequence[Site]) -> None:
        # The values that underflow, and those that are not zero.
        self.counts: dict[tuple[Layer, str], Tensor] = {}
        self.handles: list[RemovableHandle] = []
        layers = {site.module(): site.layer for site in sites}
        for module, forward in forwards_of(layers).items():
            self.handles.append(handle := RemovableHandle(forward.listeners))
            forward.listeners[handle.id] = partial(self._count, layers[module])

    def _count(self, layer: Layer, role: str, operand: Tensor, inverse: Tensor) -> None:
        if capturing(operand.device):
            return
        with internals.unseen_by_modes():
            size = operand.detach().abs().float()
            normal = torch.count_nonzero(size >= inverse * torch.finfo(FORMATS[role]).tiny)
            present = torch.count_nonzero(size)
            counts = torch.stack([present - normal, present])
            self.counts[layer, role] = counts + self.counts.get((layer, role), 0)


def shares(keys: Sequence[tuple[Layer, str]], counts: Sequence[Sequence[int]]) -> Shares:
    return [(*key, under / (whole or 1)) for key, (under, whole) in zip(keys, counts, strict=True)]


def scalars(found: Shares) -> dict[str, float]:
    return {f"fp8_{role}_underflow/{layer.name}": share for layer, role, share in found}


def rows(found: Shares) -> list[list[str]]:
    """Under HEADINGS, the worst layer first."""
    layers: dict[Layer, dict[str, float]] = {}
    for layer, role, share in found:
        layers.setdefault(layer, {})[role] = share
    return [
        [layer.name, *(f"{own[role]:.1%}" if role in own else "-" for role in FORMATS)]
        for layer, own in sorted(layers.items(), key=lambda item: -max(item[1].values()))
    ]


def table(found: Shares, limit: int) -> str:
    every = rows(found)
    shown = [HEADINGS, *every[:limit]]
    width = max(len(row[0]) for row in shown)
    lines = [row[0].ljust(width) + "".join(cell.rjust(16) for cell in row[1:]) for row in shown]
    return "\n".join([f"{len(shown) - 1} of {len(every)} fp8 layers:", *lines, LEGEND])
