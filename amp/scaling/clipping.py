"""A clip that was asked for before `step`, which the update applies as it reads the gradients."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from itertools import compress
from operator import is_
from typing import Any

from torch import Tensor

from amp.kernels.apply import present
from amp.torch_internals.tensors import version_of


class PendingClip:
    """The gradients are to be divided by `divisor`, unless they are replaced first."""

    def __init__(self, divisor: Tensor, reachable: Sequence[Tensor | None]) -> None:
        """`reachable` are the gradients that the user can change without amp hearing of it."""
        grads = present(reachable)
        self.divisor = divisor
        self._grads, self._versions = list(map(weakref.ref, grads)), list(map(version_of, grads))

    def covers(self, reachable: Sequence[Tensor | None]) -> bool:
        """Whether these are the gradients that it was made for, unchanged."""
        grads, known = present(reachable), map(weakref.ref.__call__, self._grads)
        same = len(grads) == len(self._grads) and all(map(is_, grads, known))
        return same and list(map(version_of, grads)) == self._versions

    def survivors(self, reachable: Sequence[Tensor | None]) -> list[Any]:
        """Those that it was made for, after some have changed."""
        known = [reference() for reference in self._grads]
        held = set(map(id, present(reachable)))
        kept = [grad is not None and id(grad) in held for grad in known]
        grads = list(compress(known, kept))
        if list(map(version_of, grads)) != list(compress(self._versions, kept)):  # type: ignore[arg-type]
            warnings.warn(
                "A .grad was changed in place after amp.clip_grad_norm_, which leaves the clipping "
                "to step(), so the change is clipped too. Edit first, or get the parameters from "
                "amp.master_params(optimizer), which clips at once.",
                stacklevel=2,
            )
        return grads

    def folded_into(self, scales: Sequence[Tensor | None]) -> list[Tensor]:
        return [self.divisor if scale is None else scale * self.divisor for scale in scales]

    def after(self, sum_sq: Tensor) -> Tensor:
        """The squared norm that it will leave."""
        return sum_sq / self.divisor.to(sum_sq).square()
