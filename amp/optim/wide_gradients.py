"""fp32 tensors as the `.grad` of half weights, so that autograd itself adds up in fp32."""

from __future__ import annotations

from itertools import compress, repeat
from operator import attrgetter, is_, is_not

from torch import Tensor

_grad, _dtype = attrgetter("grad"), attrgetter("dtype")


class WideGradients:
    def __init__(self) -> None:
        self._weights: list[Tensor] = []  # those that take a gradient of any dtype

    def widen(self, weights: list[Tensor]) -> list[Tensor | None]:
        """One at a time, so that no more than one is held twice. Returns all the gradients."""
        reached = list(compress(weights, map(is_not, map(_grad, weights), repeat(None))))
        is_half = map(is_, map(_dtype, map(_grad, reached)), map(_dtype, reached))
        narrow = list(compress(reached, is_half))
        self._weights += narrow
        list(map(setattr, narrow, repeat("grad_dtype"), repeat(None)))
        list(map(setattr, narrow, repeat("grad"), map(Tensor.float, map(_grad, narrow))))
        return list(map(_grad, weights))

    def end(self) -> None:
        """Once the gradients are gone, have the next ones rounded to half again."""
        if self._weights:
            bare = list(compress(self._weights, map(is_, map(_grad, self._weights), repeat(None))))
            list(map(setattr, bare, repeat("grad_dtype"), map(_dtype, bare)))
            self._weights = []
