"""Interleaved timing: a machine's speed drifts, so only neighbours in time are compared."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

Contender = Callable[[], float]  # does the work once, and returns the seconds that count


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def timed(work: Callable[[], object], device: torch.device) -> Contender:
    def contender() -> float:
        start = now(device)
        work()
        return now(device) - start

    return contender


def race(
    contenders: Mapping[str, Contender], rounds: int, warm_up: int = 3
) -> dict[str, list[float]]:
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-warm_up, rounds):
        # Each follows a different neighbour, whose leftovers in the caches may help or hurt.
        for name in names[:: 1 if turn % 2 else -1]:
            seconds = contenders[name]()
            if turn >= 0:
                times[name].append(seconds)
    return times


def fastest(times: Mapping[str, Sequence[float]], names: Sequence[str]) -> str:
    return min(names, key=lambda name: statistics.median(times[name]))


@dataclass(frozen=True)
class Result:
    work: str
    measure: str
    values: Sequence[float]  # one ratio per round
    detail: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.values, n=4)
        return low, high


def ratio(
    work: str, measure: str, times: Mapping[str, Sequence[float]], top: str, bottom: str
) -> Result:
    values = [a / b for a, b in zip(times[top], times[bottom], strict=True)]
    detail = " / ".join(f"{n} {statistics.median(times[n]) * 1e3:.1f} ms" for n in (top, bottom))
    return Result(work, measure, values, detail)
