"""fp32 tensors as the `.grad` of half weights, so that autograd itself adds up in fp32."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import compress, repeat
from operator import attrgetter, is_, is_not, not_

import torch
from torch import Tensor

from amp.torch_internals.tensors import is_view

_grad, _dtype = attrgetter("grad"), attrgetter("dtype")
# A bf16 sum of fewer terms is about as exact as each of them.
_OFTEN = 8


class WideGradients:
    def __init__(self) -> None:
        # By id, the weights whose `.grad` may have any dtype. That cannot be taken back.
        self.freed: dict[int, Tensor] = {}
        self.has_counted_uses = False
        self.needs_backward = True  # to hear of one inside a block too
        self.has_views = False  # a backward of this step has added to some
        self._reused: list[Tensor] = []
        self._has_warned = False

    def widen(self, weights: list[Tensor]) -> None:
        """One at a time, so that no more than one is held twice. Each keeps its identity."""
        reached = list(compress(weights, map(is_not, map(_grad, weights), repeat(None))))
        is_half = map(is_, map(_dtype, map(_grad, reached)), map(_dtype, reached))
        narrow = list(compress(reached, is_half))
        if any(views := list(map(is_view, map(_grad, narrow)))):
            self._warn_of_views()
            self.has_views = True
            narrow = list(compress(narrow, map(not_, views)))
        self.freed.update(zip(map(id, narrow), narrow, strict=True))
        self.needs_backward |= bool(narrow)
        _set(narrow, "grad_dtype", repeat(None))
        grads = list(map(_grad, narrow))
        if any(map(attrgetter("requires_grad"), grads)):  # a copy has to keep their graph
            _set(narrow, "grad", map(Tensor.float, grads))
        else:
            _set(grads, "data", map(Tensor.float, grads))

    def _warn_of_views(self) -> None:
        if self.has_views and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "These bf16 gradients are views of a buffer, so they add up in bf16, which stops "
                "growing after 256 terms. Let autograd make the gradients, or use O2.",
                stacklevel=2,
            )

    def count_uses(self, weights: list[Tensor], uses: Iterable[Tensor]) -> None:
        """`uses` has a weight once for each time that a forward has used it."""
        counts = Counter(map(id, uses))
        self.has_counted_uses = not (weights and counts.keys().isdisjoint(map(id, weights)))
        self._reused = [weight for weight in weights if counts[id(weight)] >= _OFTEN]
        self.freed.update(zip(map(id, self._reused), self._reused, strict=True))
        self.needs_backward = bool(self.freed) or not self.has_counted_uses

    @contextmanager
    def choosing_dtypes(self, may_be_wide: bool) -> Iterator[None]:
        """For a backward: a first gradient is half, unless that is itself a long sum."""
        freed = list(self.freed.values())
        bare = list(compress(freed, map(is_, map(_grad, freed), repeat(None))))
        reused = [w for w in self._reused if w.grad is None or w.grad.dtype is torch.float32]
        try:
            _set(bare, "grad_dtype", map(_dtype, bare))
            _set(reused if may_be_wide else [], "grad_dtype", repeat(torch.float32))
            yield
        finally:
            _set(freed, "grad_dtype", repeat(None))


def _set(tensors: list[Tensor], name: str, values: Iterable[object]) -> None:
    list(map(setattr, tensors, repeat(name), values))
