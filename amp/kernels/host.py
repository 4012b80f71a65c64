"""Where the reference treats a CPU, whose values cost nothing to read, unlike other devices."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from amp.torch_internals.lists import add_each, norm_each

# Elements that are worked on at once. Powers of two, so no slice straddles a multiple of 2^32.
_PART_PER_THREAD = 2**18  # the temporaries stay in a CPU's caches
_LARGEST_PART = 2**22  # a GPU takes about as long over an op as the host takes to launch it


def is_host(device: torch.device) -> bool:
    """Every shortcut asks here first, so that tests can send a CPU down the path of a GPU."""
    return device.type == "cpu"


def can_read(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and is_host(tensor.device)


def part_size(device: torch.device) -> int:
    if not is_host(device):
        return _LARGEST_PART
    return min(_PART_PER_THREAD << (torch.get_num_threads() - 1).bit_length(), _LARGEST_PART)


def integers(values: Sequence[int], device: torch.device) -> Tensor:
    """An int64 vector, made with no copy from the host: that would wait, and break a capture."""
    if is_host(device):
        return torch.tensor(values, dtype=torch.int64, device=device)
    result = torch.zeros(len(values), dtype=torch.int64, device=device)
    add_each(result.unbind(), values)
    return result


def collapsed(values: Tensor) -> Tensor:
    """One number in place of a vector, if it is known to hold no other."""
    alike = len(values) == 1 or (can_read(values) and bool((values == values[0]).all()))
    return values[0] if alike else values


def unless_nan(probe: Tensor, usual: Tensor, otherwise: Tensor) -> Tensor:
    """`otherwise` where `probe` is NaN. On a CPU, a sum takes a twentieth of the time of that."""
    if can_read(probe) and not probe.sum().isnan():
        return usual
    return torch.where(probe.isnan(), otherwise, usual)


def sum_of_squares(vector: Tensor, dtype: torch.dtype) -> Tensor:
    if not is_host(vector.device):
        return norm_each([vector], 2, dtype=dtype)[0].square()
    wide = vector.to(dtype)
    return wide.dot(wide)  # unlike a norm, it uses every thread


def known_equal(a: Tensor, b: Tensor) -> bool:
    """True only if two half tensors hold the same bits. A CPU is slow at `==`."""
    if not (can_read(a) and a.element_size() == 2 and a.numel()):
        return False
    low, high = (a.view(torch.int16) ^ b.view(torch.int16)).aminmax()
    return not (low or high)
