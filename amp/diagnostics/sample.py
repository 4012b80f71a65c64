"""What a watched step measured, as plain numbers."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate

import torch

from amp.diagnostics.layers import Layer

# Bin BIAS + e of a histogram counts [2^e, 2^(e+1)). The first counts zeros, the last inf and NaN.
BIAS = 128


class Stage(Enum):
    WEIGHT = auto()  # before the step
    INPUT = auto()
    OUTPUT = auto()
    LOSS = auto()
    BACKWARD = auto()  # what one op of the backward pass gave
    WEIGHT_GRADIENT = auto()
    CUT = auto()  # the trace was full, and saw no more


class Series(Enum):
    """What has a histogram. Gradients are as the backward pass held them: times the loss scale."""

    ACTIVATION = "activation"
    GRADIENT = "gradient"
    WEIGHT_GRADIENT = "weight_gradient"


@dataclass(frozen=True)
class Place:
    stage: Stage
    layer: Layer | None
    # Whose code made the values: for an input, the caller. None is code outside the models.
    author: Layer | None
    # False where fp16 surely had no part in it, so that no loss scale explains an overflow.
    narrow: bool = True


@dataclass(frozen=True)
class Event:
    """The least and greatest value of each tensor that was seen at a place."""

    place: Place
    extremes: Sequence[tuple[float, float]]

    @property
    def poisoned(self) -> bool:
        """It holds NaN or +inf. A -inf alone is often meant."""
        return any(not high < math.inf for _, high in self.extremes)

    @property
    def finite(self) -> bool:
        """In the forward pass, an attention mask of 0 and -inf passes."""
        forward = self.place.stage in (Stage.INPUT, Stage.OUTPUT)
        sunk = any(low == -math.inf and not (forward and high == 0) for low, high in self.extremes)
        return not (self.poisoned or sunk)

    @property
    def peak(self) -> float:
        magnitudes = (abs(value) for pair in self.extremes for value in pair)
        return max(filter(math.isfinite, magnitudes), default=0.0)


@dataclass(frozen=True)
class Spread:
    """A histogram of exponents."""

    counts: Sequence[int]
    dtype: torch.dtype  # the one with the least range, if the tensors differed

    @property
    def total(self) -> int:
        return sum(self.counts)

    @property
    def zeros(self) -> float:
        return self.counts[0] / self.total

    @property
    def non_finite(self) -> float:
        return self.counts[-1] / self.total

    @cached_property
    def exponents(self) -> dict[int, int]:
        """Counts of the finite values other than zero, from the smallest up."""
        return {index - BIAS: n for index, n in enumerate(self.counts[1:-1], 1) if n}

    @property
    def main_exponent(self) -> int | None:
        """Half of the squared norm lies at or below it. Many tiny values do not move it."""
        found = {exponent: count * 4.0**exponent for exponent, count in self.exponents.items()}
        half = sum(found.values()) / 2
        running = zip(found, accumulate(found.values()), strict=True)
        return next((exponent for exponent, below in running if below >= half), None)

    def underflow(self, dtype: torch.dtype) -> float:
        """The share of the finite values other than zero that is below the normal range."""
        found, (least, _) = self.exponents, normal_exponents(dtype)
        return sum(n for e, n in found.items() if e < least) / (sum(found.values()) or 1)

    def headroom(self, dtype: torch.dtype) -> int | None:
        """How often the largest value can double and still fit. None if there is no such value."""
        found = self.exponents
        return normal_exponents(dtype)[1] - max(found) if found and not self.counts[-1] else None


def normal_exponents(dtype: torch.dtype) -> tuple[int, int]:
    info = torch.finfo(dtype)
    return math.frexp(info.tiny)[1] - 1, math.frexp(info.max)[1] - 1


@dataclass(frozen=True)
class Sample:
    step: int
    scale: float  # of the last backward pass
    layers: Sequence[Layer]  # those with a histogram, in the order in which their forwards ended
    spreads: Mapping[tuple[Layer, Series], Spread]
    # Of the half weights that had a gradient: how many the step left as they were, and all.
    stalled: Mapping[Layer, tuple[int, int]]
    fp8: Sequence[tuple[Layer, str, float]] = ()  # by operand, the share that underflows

    def of(self, layer: Layer) -> tuple[Spread | None, Spread | None]:
        """Its output and that output's gradient; where that was not seen, its weights' gradient."""
        activation, gradient, weight_gradient = (self.spreads.get((layer, s)) for s in Series)
        return activation, gradient or weight_gradient

    def stalled_share(self, layer: Layer | None = None) -> float | None:
        """Of one layer, or of all."""
        rows = list(self.stalled.values()) if layer is None else [self.stalled.get(layer, (0, 0))]
        pushed = sum(pushed for _, pushed in rows)
        return sum(still for still, _ in rows) / pushed if pushed else None
