"""The kernels, in the forms that several modifiers need."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from amp import kernels
from amp.kernels import table
from amp.kernels.arena import Arena, as_tensor


def grads_of(params: Iterable[Tensor]) -> list[Tensor]:
    return [param.grad for param in params if param.grad is not None]


def new_flag(device: torch.device | str) -> Tensor:
    return torch.zeros([1], dtype=torch.int32, device=device)


def any_not_finite(grads: Sequence[Tensor], device: torch.device | str) -> Tensor:
    """An int32 flag of shape [1]."""
    found = new_flag(device)
    kernels.multi_tensor_apply(table.SCALE, [grads, None, None], (1, 0), found_inf=found)
    return found


def squared_norm(grads: Sequence[Tensor], device: torch.device | str) -> Tensor:
    """Zero-dim fp32, as the libraries reduce it: a rank without the modifier still fits in."""
    return kernels.l2norm(grads).total.square().to(device, torch.float32)


def shrink(grads: Sequence[Tensor], norm: float, max_norm: float) -> None:
    """Clip by a norm that is on the host, where a factor of 1 can cost nothing."""
    if (factor := max_norm / (norm + 1e-6)) < 1:
        last_first = grads[::-1]  # those that the norm read last may still be in cache
        kernels.scale(last_first, last_first, factor)


class MasterGradients:
    """Memory for fp32 gradients, which a CPU keeps from step to step."""

    def __init__(self) -> None:
        self._layouts: list[Any] = []
        self._arena = Arena([])

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return MasterGradients, ()

    def give(self, masters: Sequence[Tensor]) -> list[Tensor]:
        """Replace the `.grad` of each by one with undefined values, and return those."""
        for master in masters:
            master.grad = None  # so that its memory can be taken again
        layouts = [(m.shape, m.stride(), m.dtype, m.device) for m in masters]
        if layouts != self._layouts:
            self._layouts, self._arena = layouts, Arena(masters)
        self._arena.reserve()
        grads: list[Any] = list(map(as_tensor, self._arena.slices))
        self._arena.release()
        for master, grad in zip(masters, grads, strict=True):
            master.grad = grad
        return grads
