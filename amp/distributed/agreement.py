"""The one collective of a step: overflow flags, the norm, and a check that the scales are equal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from amp.distributed.groups import device_for
from amp.optim.engine import Peers
from amp.scaling.ledger import Ledger
from amp.scaling.readback import Readback


class GroupPeers(Peers):
    """Agrees over one process group, or over several that span a grid of ranks."""

    # For one table's rows and one set of groups: the share of each row's squares that this rank
    # stands for, as one number if they are all alike.
    _shares: tuple[Any, Tensor | float] = (None, 1.0)

    def __init__(self) -> None:
        self._readback = Readback()

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        raise NotImplementedError

    def pieces(self, weight: Tensor) -> float:
        """How many ranks it takes to hold its gradient once: 1 for a replica."""
        return 1

    def agree(self, ledger: Ledger) -> None:
        if not (groups := self.groups):
            return
        ranks = math.prod(group.size() for group in groups)
        squares, flags = self._own_squares(ledger, groups, ranks), ledger.flags.flatten()
        scales = [scaler.scale.reshape(1).to(squares.device) for scaler in ledger.accounts]
        # Flags travel as 0 or 1 and are summed: some back ends drop NaN from a maximum.
        totals = torch.cat([squares.reshape(1), ledger.overflow, flags, *scales])
        for group in groups:
            totals = totals.to(device_for(group, totals.device))
            dist.all_reduce(totals, group=group)
        total, found, sums = totals.to(squares.device).split([1, 1 + len(flags), len(scales)])
        found = found > 0
        ledger.overflow.copy_(found[:1])
        ledger.flags.copy_(found[1:].view_as(ledger.flags))
        if self.adds_up_norm:
            ledger.total.copy_(total[0])
        if scales:
            self._readback.post([torch.cat(scales).to(sums), sums / ranks], _check_scales)

    @property
    def adds_up_norm(self) -> bool:
        return True

    def _own_squares(self, ledger: Ledger, groups: Sequence[Any], ranks: int) -> Tensor:
        """This rank's part of the squared norm: a replicated gradient must count once in all."""
        key = list(map(id, ledger.weights)), list(map(id, groups))
        if self._shares[0] != key:
            shares = [self.pieces(weight) / ranks for weight in ledger.weights] or [1.0]
            alike = len(set(shares)) == 1
            self._shares = key, shares[0] if alike else ledger.total.new_tensor(shares)
        if isinstance(self._shares[1], Tensor):
            return (ledger.sums[:, 0] * self._shares[1].to(ledger.total.device)).sum()
        return ledger.total * self._shares[1]


def _check_scales(own: Tensor, mean: Tensor) -> None:
    if not torch.allclose(own, mean, rtol=1e-5, atol=0):
        raise RuntimeError(
            f"This rank's loss scale is {own.tolist()}, but the mean over the ranks is "
            f"{mean.tolist()}, so their gradients cannot be averaged. Call amp.load_state_dict on "
            "every rank, use the same loss_id on all of them, and give a model that each rank "
            "trains on its own a loss_id of its own."
        )
