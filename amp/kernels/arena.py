"""Memory for many tensors in a few blocks. The kernels can use it with no tensor being made."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import methodcaller
from typing import NamedTuple

import torch
from torch import Tensor

from amp.kernels import host
from amp.kernels.extensions import PLAIN_TYPES
from amp.torch_internals.tensors import storage_handle, storage_users

_ALIGNMENT = 64
# Blocks of about an activation's size can take the memory that activations have left.
_BLOCK_BYTES = 2**26
_SMALL = 2**14  # elements


class Slice(NamedTuple):
    """Stands for a tensor with the dtype and layout of `like`. csrc/python/plan.h reads it."""

    blocks: list[Tensor]
    which: int
    offset: int
    like: Tensor

    @property
    def device(self) -> torch.device:
        return self.blocks[self.which].device

    def tensor(self) -> Tensor:
        """It has a storage of its own, so it can be saved alone."""
        block, like = self.blocks[self.which], self.like
        memory = block.untyped_storage()[self.offset : self.offset + like.nbytes]
        return block.new_empty(0, dtype=like.dtype).set_(memory, 0, like.shape, like.stride())


def as_tensor(value: Slice | Tensor | None) -> Tensor | None:
    return value.tensor() if isinstance(value, Slice) else value


class Arena:
    """A slice for each of `likes`, which are dense, and None for each None."""

    def __init__(self, likes: Sequence[Tensor | None], device: torch.device | None = None) -> None:
        """The slices are on `device`, or else on those of their `likes`. They keep their layout."""
        self._blocks: list[Tensor] = []
        self._handles: list[int] = []
        self._users: list[int] = []
        self.slices: list[Slice | None] = [None] * len(likes)
        sizes: list[int] = []
        devices: list[torch.device] = []
        for index, like in enumerate(likes):
            if like is None:
                continue
            home = device or like.device
            if devices[-1:] != [home] or sizes[-1] + like.nbytes > _BLOCK_BYTES:
                sizes.append(0)
                devices.append(home)
            self.slices[index] = Slice(self._blocks, len(sizes) - 1, sizes[-1], like.detach())
            sizes[-1] += like.nbytes + -like.nbytes % _ALIGNMENT
        self._makers = [
            partial(torch.empty, size, dtype=torch.uint8, device=home)
            for size, home in zip(sizes, devices, strict=True)
        ]
        # Fresh pages cost a CPU more than the pass that fills them. A GPU's allocator has a
        # cache, and the next forward needs the room.
        self._keeps = all(map(host.is_host, devices))

    def reserve(self) -> None:
        """Give the slices memory that no tensor refers to. Its contents are undefined."""
        if not self._blocks or list(map(storage_users, self._handles)) != self._users:
            self._blocks.clear()
            self._blocks += map(methodcaller("__call__"), self._makers)
            self._handles = list(map(storage_handle, map(Tensor.untyped_storage, self._blocks)))
            self._users = list(map(storage_users, self._handles))

    def release(self, keep: bool = True) -> None:
        """Tensors that were made of the slices stay valid."""
        if not (keep and self._keeps):
            self._blocks.clear()


def empty_like_each(models: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    """As torch.empty_like, with the small CPU tensors side by side.

    One by one, the allocator puts each tensor's header between the data of others, and a step over
    a thousand of them spends most of its time missing the cache on those headers.
    """
    pairs = list(zip(models, dtypes, strict=True))
    likes = [
        torch.empty_like(model, dtype=dtype, device="meta") if _is_small(model) else None
        for model, dtype in pairs
    ]
    arena = Arena(likes, torch.device("cpu"))
    arena.reserve()
    return [
        torch.empty_like(model, dtype=dtype) if part is None else part.tensor()
        for (model, dtype), part in zip(pairs, arena.slices, strict=True)
    ]


def _is_small(model: Tensor) -> bool:
    return type(model) in PLAIN_TYPES and model.is_cpu and 0 < model.numel() <= _SMALL
