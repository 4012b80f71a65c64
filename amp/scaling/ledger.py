"""What an optimizer's backward passes have found, in one block of device memory.

The kernels write and read it, so nobody waits. A step leaves a copy behind: its `StepRecord`.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import table as ops
from amp.kernels.apply import Launcher
from amp.kernels.formats import sum_dtype
from amp.scaling import readback
from amp.scaling.scaler import LossScaler

# The block, in 32-bit words: the sum of all squares; the flag of the pass in hand; the step's
# flag; an Account for each scaler; and then two sums for each row.
_FOUND, _OVERFLOW, _ACCOUNTS = 2, 3, 4


class Account(NamedTuple):
    """Of one scaler in one step: the last columns of the op COUNT_PASSES."""

    overflow: Tensor  # in a pass that the scaler has not been told of
    bad_loss: Tensor
    history: Tensor
    after: Tensor


@dataclass(eq=False)
class Debt:
    """Backward passes that a scaler has yet to count. The optimizers of one block share it."""

    scaler: LossScaler
    passes: int  # not counting those whose check the user put off
    manual_updates: int
    paid: bool = False

    @property
    def open(self) -> bool:
        return not self.paid and self.manual_updates == self.scaler.manual_updates


class Ledger:
    """It has sums for each of `weights`, of which the first `mastered` are measured apart."""

    def __init__(self, launch: Launcher, weights: list[Tensor], mastered: int) -> None:
        self.accounts: dict[LossScaler, Account] = {}  # of this step, in the block's order
        self.debts: dict[LossScaler, Debt] = {}
        self.dynamic = False  # as the latest scaler was
        self._head = torch.zeros(0, dtype=torch.int32, device="cpu")
        self.lay_out(launch, weights, mastered)

    def lay_out(self, launch: Launcher, weights: list[Tensor], mastered: int) -> None:
        """Make room for these rows and for one more account. The flags are kept."""
        self.launch, self.weights, self._mastered = launch, weights, mastered
        self._end = end = max(len(self._head), _ACCOUNTS + 4 * (len(self.accounts) + 1))
        wide = sum_dtype(launch.device)
        words = end + 2 * len(weights) * wide.itemsize // 4
        with torch.inference_mode(False):
            self._memory = memory = torch.zeros(words, dtype=torch.int32, device=launch.device)
            if len(self._head):
                memory[_FOUND : len(self._head)].copy_(self._head[_FOUND:])
            self._head, self._is_blank = memory[:end], True
            self.total = memory[:_FOUND].view(wide)[0]
            self.found, self.overflow = memory[_FOUND:_ACCOUNTS].split(1)
            self.sums = memory[end:].view(wide).view(-1, 2)
            self.master_sums, self.other_sums = self.sums.tensor_split([mastered])
            rows = memory[_ACCOUNTS:end].view(-1, 4)
            self._flags = rows[:, :2]
            self._room = [Account(r[0], r[1], r[2], r[3].view(torch.float32)) for r in rows]
        self.accounts = dict(zip(self.accounts, self._room, strict=False))

    @property
    def flags(self) -> Tensor:
        """The first two fields of each account."""
        return self._flags[: len(self.accounts)]

    def _open(self, scaler: LossScaler) -> Account:
        if len(self.accounts) == len(self._room):
            total, sums, is_blank = self.total, self.sums, self._is_blank
            self.lay_out(self.launch, self.weights, self._mastered)
            self.total.copy_(total)
            self.sums.copy_(sums)
            self._is_blank = is_blank
        return self.accounts.setdefault(scaler, self._room[len(self.accounts)])

    def start_sums(self) -> dict[str, Any]:
        """Drop the sums so far. Returns where a pass over the masters' gradients puts its own."""
        if not self._is_blank:
            self.total.zero_()
            self.sums.zero_()
        self._is_blank = False
        return {"sums": self.master_sums, "total": self.total, "found_inf": self.found}

    def note(
        self,
        scaler: LossScaler,
        loss: Tensor | None,
        debt: Debt | None = None,
        skips: bool = False,
        shows: bool = False,
    ) -> None:
        """Move `found` to the scaler's account, and with `skips` from there to the step's flag.

        If it `shows`, the scaler's own flag gets it too, for the scripts that read that.
        """
        flags = (self.accounts.get(scaler) or self._open(scaler))[:2]
        if (earlier := self.debts.get(scaler)) is not None:
            if not earlier.open:
                self.pay(scaler)
            elif debt is not None:
                debt.passes, earlier.paid = debt.passes + earlier.passes, True
        if debt is not None:
            self.debts[scaler], self.dynamic = debt, scaler.schedule is not None
        seen, skip = loss if loss is None else loss.to(self.launch.device), self.overflow
        row = self.found, *flags, seen, skip if skips else None, scaler.flag() if shows else None
        self.launch(ops.NOTE_PASS, list(zip(row)))

    def pay(self, scaler: LossScaler) -> None:
        """Tell the scaler of its passes, unless another optimizer or a script has."""
        debt = self.debts.pop(scaler)
        passes, debt.paid = max(debt.passes, 1) if debt.open else 0, True
        scaler.count(self.launch, self.accounts[scaler], passes)

    def pay_all(self) -> None:
        for scaler in list(self.debts):
            self.pay(scaler)

    def close(self, skips: bool, names: Callable[[Sequence[int]], list[str]]) -> StepRecord:
        """Pay what is owed, and return a copy."""
        if self.debts:
            self.pay_all()
        contents = Contents(skips, list(map(_described, self.accounts)), self._end)
        return StepRecord(self._memory.clone(), contents, names)

    def clear(self) -> None:
        self._memory.zero_()
        self.accounts, self.debts, self._is_blank = {}, {}, True


_described = attrgetter("loss_id", "floor", "schedule")


@dataclass(frozen=True)
class LossOutcome:
    """All the backward passes of one loss in one step."""

    loss_id: int
    overflowed: bool
    finite: bool  # the loss itself, before scaling
    scale: float  # afterwards
    floor: float | None  # None: the scale is static

    @property
    def at_floor(self) -> bool:
        return self.floor is not None and self.scale <= self.floor * (1 + 1e-6)


@dataclass(frozen=True)
class Outcome:
    """A step, as the host learns of it."""

    overflowed: bool
    skipped: bool
    losses: Sequence[LossOutcome]

    @property
    def blamed(self) -> list[LossOutcome]:
        return [loss for loss in self.losses if loss.overflowed]

    @property
    def bad_loss(self) -> bool:
        return any(not loss.finite for loss in self.blamed)


class Contents(NamedTuple):
    """Reads a record's memory once that is on the host. It keeps no weight alive."""

    skips: bool  # an overflow skips the step
    losses: Sequence[tuple[int, float, object]]
    end: int  # of the accounts

    def overflowed(self, copy: Tensor) -> bool:
        return bool(ctypes.c_int32.from_address(copy.data_ptr() + 4 * _OVERFLOW))

    def outcome(self, copy: Tensor) -> Outcome:
        words = memoryview(ctypes.string_at(copy.data_ptr(), 4 * self.end))[4 * _ACCOUNTS :]
        rows = zip(self.losses, words.cast("i")[2::4], words.cast("f")[3::4], strict=False)
        losses = [
            LossOutcome(loss_id, bool(past & 1), not past & 2, scale, floor if schedule else None)
            for (loss_id, floor, schedule), past, scale in rows
            if scale  # or its passes were dropped before they were unscaled
        ]
        overflowed = self.overflowed(copy)
        return Outcome(overflowed, overflowed and self.skips, losses)


@dataclass(frozen=True, eq=False, repr=False)
class StepRecord:
    """What one step found. The values stay on the device until they are asked for."""

    memory: Tensor
    contents: Contents
    names: Callable[[Sequence[int]], list[str]]

    @property
    def overflow(self) -> Tensor:
        """Whether a non-finite gradient was met, on any rank."""
        return self.memory[_OVERFLOW : _OVERFLOW + 1]

    @property
    def sum_sq(self) -> Tensor:
        return self.memory[:_FOUND].view(sum_dtype(self.memory.device))[0]

    @property
    def is_known_clean(self) -> bool:
        """Never waits."""
        return readback.is_free_to_read(self.memory) and not self.contents.overflowed(self.memory)

    def outcome(self) -> Outcome:
        return self.contents.outcome(self.memory.cpu())

    @property
    def skipped(self) -> bool:
        return self.contents.skips and bool(self.overflow)

    @property
    def grad_norm(self) -> float:
        """The global L2 norm of the true gradients, before clipping."""
        return float(self.sum_sq.sqrt())

    @property
    def overflowed(self) -> list[str]:
        """The names of the parameters whose gradients were not finite, in this process."""
        sums = self.memory[self.contents.end :].view(sum_dtype(self.memory.device))[::2].tolist()
        bad = [row for row, value in enumerate(sums) if not math.isfinite(value)]
        return self.names(bad) if bad else []

    def __repr__(self) -> str:
        return (
            f"StepRecord(skipped={self.skipped}, grad_norm={self.grad_norm:.6g}, "
            f"overflowed={self.overflowed})"
        )
