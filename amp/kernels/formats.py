"""Number formats in torch ops, bit for bit as in csrc/ops/formats.h and weights.h."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from amp.kernels.host import unless_nan

HALF_DTYPES = (torch.float16, torch.bfloat16)
HISTOGRAM_BINS = 257

GOLDEN = 0x9E3779B9 - 2**32  # as an int32


def sum_dtype(device: torch.device) -> torch.dtype:
    """The dtype of sums of squares: float64 wherever it exists."""
    return torch.float32 if device.type == "mps" else torch.float64


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def elements(value: Tensor) -> Tensor:
    return value.coalesce().values() if value.is_sparse else value


def root(value: Tensor) -> Tensor:
    """The correctly rounded square root. torch's fp32 one on a CPU can be a last place off."""
    inexact = value.is_cpu and value.dtype == torch.float32
    return value.double().sqrt_().float() if inexact else value.sqrt()


def _bits(value: Tensor) -> Tensor:
    return value.view(torch.int32)


def _floats(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def split_compact(value: Tensor) -> tuple[Tensor, Tensor]:
    """An fp32 tensor as a bf16 weight and the int16 that its bits differ by."""
    weight = _floats((_bits(value) + 0x8000).bitwise_and_(~0xFFFF))
    return unless_nan(value, weight, value).bfloat16(), _bits(value).to(torch.int16)


def join_compact(weight: Tensor, remainder: Tensor) -> Tensor:
    weight = weight.float()
    joined = _floats(remainder.int().add_(_bits(weight)))
    return unless_nan(joined, joined, weight)


# The noise is uint32 arithmetic. torch has little of that, so it is done in int32, which wraps
# alike but needs a mask after a shift to the right.


def _signed(word: int) -> int:
    return word - 2**32 if word >> 31 else word


def _fold(x: Tensor, places: int) -> Tensor:
    return x.bitwise_xor_((x >> places).bitwise_and_(0xFFFFFFFF >> places))


def _scramble(x: Tensor) -> Tensor:
    """In place."""
    _fold(x, 16).mul_(_signed(0x85EBCA6B))
    _fold(x, 13).mul_(_signed(0xC2B2AE35))
    return _fold(x, 16)


def blend(index: Tensor, signs: Tensor) -> Tensor:
    """A number in [0.5, 1) that depends on an element's place and sign."""
    mixed = _scramble(index.int() ^ (signs.int() << 31))
    return _floats(mixed.bitwise_and_(0x7FFFFF).bitwise_or_(0x3F000000))


class Stream(NamedTuple):
    """What the noise of a row is made from."""

    offset: Tensor
    mask: Tensor

    @staticmethod
    def of(rounding: Tensor, keys: Tensor) -> Stream:
        """It has yet to absorb the high word of the elements' numbers."""
        seed, step = rounding.view(2)
        zero = torch.zeros_like(seed, dtype=torch.int32)
        return Stream(zero, zero).absorb(seed).absorb(seed >> 32).absorb(step).absorb(keys)

    def absorb(self, word: Tensor) -> Stream:
        offset = _scramble(self.offset + word.int() + GOLDEN)
        return Stream(offset, _scramble(self.mask ^ offset))


class Noise:
    """Four independent 16-bit slices for each element, given its number within its row."""

    def __init__(self, index: Tensor, stream: Stream) -> None:
        counter = (index.int() * GOLDEN).add_(stream.offset)
        self._mask = stream.mask
        self._words = [_scramble(counter.bitwise_xor_(stream.mask))]

    @property
    def word(self) -> Tensor:
        return self._words[0]

    def slice(self, which: int) -> Tensor:
        if which >= 2 and len(self._words) == 1:
            self._words.append(_scramble(self._words[0] + self._mask))
        word = self._words[which // 2]
        return (word >> 16).bitwise_and_(0xFFFF) if which % 2 else word & 0xFFFF


def memory_order(like: Tensor, begin: int) -> Tensor:
    """Numbers the elements from `begin` on, in the order in which they are stored."""
    index = torch.empty_like(like, dtype=torch.int64)
    flat = index.as_strided([index.numel()], [1])
    torch.arange(begin, begin + index.numel(), out=flat, device=flat.device)
    return index


def stochastic(value: Tensor, dtype: torch.dtype, bits: Tensor) -> Tensor:
    """Round to a value of `dtype`, up or down with the odds that leave no bias. Uses up `bits`."""
    if dtype == torch.bfloat16:
        rounded = _floats(bits.add_(_bits(value)).bitwise_and_(~0xFFFF))
    else:
        size = value.abs()
        lift = (size < 2.0**-14).float().mul_(2.0**-14)
        cut = bits.bitwise_and_(0x1FFF).add_(_bits(size.add_(lift))).bitwise_and_(~0x1FFF)
        rounded = _floats(cut).sub_(lift).copysign_(value)
    return unless_nan(value, rounded, value)


def exponent_bins(value: Tensor) -> Tensor:
    size = _bits(value.float()) & 0x7FFFFFFF
    return torch.where(size == 0, 0, (size >> 23) + 1).long()
