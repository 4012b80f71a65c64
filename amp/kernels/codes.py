"""8-bit optimizer state in torch ops, bit for bit as in csrc/ops/codes.h, which describes it.

Codes are shaped like their weight. A group is 32 neighbours in the memory of the codes.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from amp.kernels import formats, host

GROUP = 32

_DROPPED = 19
_DROPPED_BITS = 2**_DROPPED - 1
_LEAST_SCALE = 8


def groups_in(size: int) -> int:
    return -(-size // GROUP)


def noise(index: Tensor, stream: formats.Stream) -> Tensor:
    """A word for each element, given its number within its row."""
    of_group = formats.Noise(index & -GROUP, stream).word
    return of_group.add_((index % GROUP).int().mul_(formats.GOLDEN))


def sizes_of(value: Tensor, signed: bool) -> Tensor:
    largest = 2.0**63 if signed else 2.0**126
    return value.abs().nan_to_num_(largest).clamp_(max=largest)


def largest_by_group(sizes: Tensor) -> Tensor:
    if spare := -len(sizes) % GROUP:
        sizes = nn.functional.pad(sizes, (0, spare))
    return sizes.view(-1, GROUP).amax(1)


def by_element(scales: Tensor, size: int) -> Tensor:
    return scales[:, None].expand(-1, GROUP).reshape(-1)[:size]


def scales_for(largest: Tensor, signed: bool) -> Tensor:
    top = (largest.view(torch.int32) + _DROPPED_BITS).bitwise_right_shift_(23)
    return top.sub_(6 if signed else 14).clamp_(min=_LEAST_SCALE).to(torch.uint8)


def encode(
    value: Tensor, sizes: Tensor, scales: Tensor, signed: bool, word: Tensor | None
) -> Tensor:
    """All have an element for each code. Without a `word` of noise, it rounds to nearest."""
    unit = scales.int().bitwise_left_shift_(23)
    bits = sizes.maximum(unit.view(torch.float32)).add_(sizes).view(torch.int32).sub_(unit)
    if word is None:
        bits.add_(2 ** (_DROPPED - 1))
    else:
        bits.add_((word >> 32 - _DROPPED if signed else word) & _DROPPED_BITS)
    codes = bits.bitwise_right_shift_(_DROPPED).to(torch.uint8)
    if signed:
        return codes.add_((value < 0).to(torch.uint8), alpha=0x80)
    return codes.maximum((sizes.view(torch.int32) != 0).to(torch.uint8))


def decode(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    unit = scales.int().bitwise_left_shift_(23)
    bits = (codes & 0x7F if signed else codes).int().bitwise_left_shift_(_DROPPED).add_(unit)
    lifted = bits.view(torch.float32)
    size = (lifted - unit.view(torch.float32)).minimum(lifted.mul_(0.5))
    return size.copysign_(codes.view(torch.int8)) if signed else size


def in_memory_order(tensor: Tensor, codes: Tensor) -> Tensor:
    """The elements of `tensor` as a vector, in the order in which `codes` has its own."""
    if codes.is_contiguous():
        return tensor.reshape(-1)
    if tensor.stride() != codes.stride():
        tensor = torch.empty_like(codes, dtype=tensor.dtype).copy_(tensor)
    return tensor.as_strided([tensor.numel()], [1])


# ---- whole tensors, outside an update ----


def _parts(codes: Tensor) -> Iterator[tuple[slice, slice]]:
    """Of the elements and of their groups, so that temporaries stay small."""
    size = host.part_size(codes.device)
    for begin in range(0, codes.numel(), size):
        yield slice(begin, begin + size), slice(begin // GROUP, (begin + size) // GROUP)


def unpack(codes: Tensor, scales: Tensor, signed: bool, dtype: torch.dtype) -> Tensor:
    """The values, laid out like `codes`. bf16 holds them exactly."""
    values = torch.empty_like(codes, dtype=dtype)
    source, target = in_memory_order(codes, codes), in_memory_order(values, codes)
    for part, groups in _parts(codes):
        own = source[part]
        target[part] = decode(own, by_element(scales[groups], len(own)), signed)
    return values


def pack(
    values: Tensor,
    codes: Tensor,
    scales: Tensor,
    signed: bool,
    stream: formats.Stream | None = None,
) -> None:
    """Fill `codes` and `scales` from `values` of any device: with a `stream`, stochastically."""
    source, target = in_memory_order(values.detach(), codes), in_memory_order(codes, codes)
    for part, groups in _parts(codes):
        value, word = source[part].to(codes.device, torch.float32), None
        if stream is not None:
            high = torch.full_like(stream.mask, part.start >> 32)
            word = noise(formats.memory_order(value, part.start), stream.absorb(high))
        sizes = sizes_of(value, signed)
        scales[groups] = scales_for(largest_by_group(sizes), signed)
        target[part] = encode(value, sizes, by_element(scales[groups], len(value)), signed, word)
