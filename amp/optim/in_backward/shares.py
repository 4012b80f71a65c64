"""Each tensor's part of `max_grad_norm`, since the global norm is known too late."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from amp.kernels.formats import sum_dtype


class Shares:
    """One for each parameter of an optimizer, squared, so that they add up to 1."""

    def __init__(self) -> None:
        self.load(())

    def load(self, saved: Sequence[float]) -> None:
        self.squares = torch.tensor(saved, dtype=torch.float64, device="cpu")
        self._has_one = [share > 0 for share in saved]

    def deal(self, sizes: Sequence[int], device: torch.device) -> None:
        """A parameter that is new goes by its size, and one that is frozen, of size 0, has none."""
        wanted = list(map(bool, sizes))
        if wanted != self._has_one:
            before = (self.squares.tolist() if self._has_one else []) + [0.0] * len(sizes)
            kept = [share * wants for share, wants in zip(before, wanted, strict=False)]
            room = sum(size for size, share in zip(sizes, kept, strict=True) if share)
            factor = room / (math.fsum(kept) or 1)
            parts = [share * factor or size for size, share in zip(sizes, kept, strict=True)]
            total = sum(sizes) or 1
            self.squares = torch.tensor(parts, dtype=torch.float64, device="cpu") / total
            self._has_one = wanted
        self.squares = self.squares.to(sum_dtype(device)).to(device, non_blocking=True)

    def follow(self, squared_norms: Tensor, skip: Tensor) -> None:
        """Those with a usable gradient divide what they have among them, by their norms."""
        usable = squared_norms.isfinite() & (squared_norms > 0) & (skip == 0)
        norms = squared_norms.where(usable, 0)
        fresh = norms / norms.sum() * self.squares.where(usable, 0).sum()
        self.squares.copy_(fresh.where(fresh > 0, self.squares))
