"""Tells whether gradients are still those that were seen, without keeping them alive."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from itertools import repeat
from operator import is_
from typing import Any

from torch import Tensor

from amp.kernels.apply import present
from amp.torch_internals.tensors import ignoring_subclasses, version_of


class Stamp:
    @ignoring_subclasses
    def __init__(self, grads: Sequence[Tensor | None]) -> None:
        seen = present(grads)
        self._grads, self._versions = list(map(weakref.ref, seen)), list(map(version_of, seen))

    def living(self) -> list[Tensor]:
        return present(list(map(weakref.ref.__call__, self._grads)))

    def has(self, grad: Tensor) -> bool:
        return any(map(is_, self.living(), repeat(grad)))

    @ignoring_subclasses
    def holds_for(self, grads: Sequence[Tensor | None]) -> bool:
        seen, known = present(grads), map(weakref.ref.__call__, self._grads)
        same = len(seen) == len(self._grads) and all(map(is_, seen, known))
        return same and list(map(version_of, seen)) == self._versions

    @ignoring_subclasses
    def sort_out(self, grads: Sequence[Tensor | None]) -> tuple[list[Any], list[Any], list[Any]]:
        """Those of `grads` that are as they were, those written to since, and the new ones."""
        pairs = zip(self._grads, self._versions, strict=True)
        known = {id(reference()): version for reference, version in pairs}
        kinds: tuple[list[Any], list[Any], list[Any]] = [], [], []
        for grad in present(grads):
            kinds[2 if id(grad) not in known else known[id(grad)] != version_of(grad)].append(grad)
        return kinds
