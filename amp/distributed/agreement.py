"""The one collective of a step: overflow flags, the norm, and checks that the ranks are alike."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from amp.distributed.groups import summed
from amp.optim.engine import Peers
from amp.scaling.ledger import Ledger
from amp.scaling.readback import Readback


class GroupPeers(Peers):
    """Agrees over one process group, or over several that span a grid of ranks."""

    # For one table's rows and one set of groups: the share of each row's squares that this rank
    # stands for, and whether every rank has the same gradient. One number if the rows are alike.
    _shares: tuple[Any, Any, Any] = (None, 1.0, 0.0)
    _warned: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._readback = Readback()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_shares"}

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        raise NotImplementedError

    def pieces(self, weight: Tensor) -> float:
        """How many ranks it takes to hold its gradient once: 1 for a replica."""
        return 1

    def is_averaged(self, weight: Tensor) -> bool:
        """Whether every rank of the `groups` should end up with the same gradient."""
        return False

    @property
    def has_local_sums(self) -> bool:
        """Whether the latest backward ran under `no_sync`."""
        return False

    @property
    def adds_up_norm(self) -> bool:
        return True

    def agree(self, ledger: Ledger) -> None:
        if not (groups := self.groups):
            return
        ranks = math.prod(group.size() for group in groups)
        squares, common = self._own_squares(ledger, groups, ranks)
        scales = [scaler.scale.reshape(1).to(squares.device) for scaler in ledger.accounts]
        passes = sum(debt.passes for debt in ledger.debts.values() if debt.scaler.dynamic)
        checked = [common.reshape(1), common.new_full([1], passes), *scales]
        flags = ledger.flags.flatten()
        # Flags travel as 0 or 1 and are summed: some back ends drop NaN from a maximum.
        own = torch.cat([squares.reshape(1), ledger.overflow, flags, *checked])
        totals = reduce(summed, groups, own.clone())
        total, found, sums = totals.split([1, 1 + len(flags), len(checked)])
        found = found > 0
        ledger.overflow.copy_(found[:1])
        ledger.flags.copy_(found[1:].view_as(ledger.flags))
        if self.adds_up_norm:
            ledger.total.copy_(total[0])
        compare = partial(self._compare, self.has_local_sums)
        self._readback.post([own[-len(sums) :], sums / ranks], compare)

    def _own_squares(self, ledger: Ledger, groups: Sequence[Any], ranks: int) -> list[Tensor]:
        """This rank's part of the squared norm, in which a replicated gradient counts once in all,
        and the squares of the gradients that all ranks have in common.
        """
        key = list(map(id, ledger.weights)), list(map(id, groups))
        if self._shares[0] != key:
            shares = [self.pieces(weight) / ranks for weight in ledger.weights]
            common = [float(self.is_averaged(weight)) for weight in ledger.weights]
            self._shares = key, _factors(shares, ledger.total), _factors(common, ledger.total)
        return [
            (ledger.sums[:, 0] * factors.to(ledger.total.device)).sum()
            if isinstance(factors, Tensor)
            else ledger.total * factors
            for factors in self._shares[1:]
        ]

    def _compare(self, has_local_sums: bool, own: Tensor, mean: Tensor) -> None:
        squares, passes, *scales = own.tolist()
        mean_squares, mean_passes, *mean_scales = mean.tolist()
        _check_scales(scales, mean_scales)
        if abs(squares - mean_squares) > 1e-5 * mean_squares and not has_local_sums:
            self._warn_once(
                "Gradients that should be averaged differ between the ranks, so the replicas will "
                "drift apart. Have all ranks edit them alike, run the forward through the wrapper, "
                "and put a step's no_sync() passes before its others."
            )
        if not math.isclose(passes, mean_passes, rel_tol=1e-5):
            self._warn_once(
                "The ranks have run different numbers of amp.scale_loss blocks in this step, so "
                "their loss scales will grow at different times, which is an error. Pass "
                "delay_unscale=True to the blocks under no_sync(), and they are not counted."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned = (*self._warned, text)
            warnings.warn(text, stacklevel=3)


def _factors(values: list[float], like: Tensor) -> Tensor | float:
    if len(set(values)) < 2:
        return max(values, default=1.0)
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)


def _check_scales(own: list[float], mean: list[float]) -> None:
    if not all(map(partial(math.isclose, rel_tol=1e-5), own, mean)):
        raise RuntimeError(
            f"This rank's loss scale is {own}, but the mean over the ranks is "
            f"{mean}, so their gradients cannot be averaged. Call amp.load_state_dict on "
            "every rank, use the same loss_id on all of them, and give a model that each rank "
            "trains on its own a loss_id of its own."
        )
