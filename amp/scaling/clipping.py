"""A clip that was asked for before `step`, which the update applies as it reads the gradients."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any

from torch import Tensor

from amp.kernels import extensions
from amp.scaling.stamps import Stamp
from amp.torch_internals.tensors import have_aliases, ignoring_subclasses, instances_in


class Unclipped(Tensor):
    """A gradient whose clip is pending. Whoever touches it has that applied first."""

    is_neg = ignoring_subclasses(Tensor.is_neg)  # the kernels ask, which is no touch

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        for grad in instances_in(cls, args, kwargs or {}):
            for clip in [clip for clip in pending_clips if clip.stamp.has(grad)]:
                clip.apply()
            grad.__class__ = Tensor
        return func(*args, **(kwargs or {}))


extensions.PLAIN_TYPES.append(Unclipped)
pending_clips: weakref.WeakSet[PendingClip] = weakref.WeakSet()


def apply_to(grads: list[Any], but: PendingClip | None) -> None:
    """For gradients that the user may have handed on from another optimizer."""
    ids = set(map(id, grads))
    for clip in list(pending_clips):
        if clip is not but and not ids.isdisjoint(map(id, clip.stamp.living())):
            clip.apply()


class PendingClip:
    """The gradients are to be divided by `divisor`, unless they are replaced first."""

    def __init__(self, divisor: Tensor, reachable: list[Any], apply: Callable[[], None]) -> None:
        """`reachable` are those that the user can get at without amp hearing of it."""
        self.can_watch = {Tensor}.issuperset(map(type, reachable)) and not have_aliases(reachable)
        self.divisor, self.stamp, self._apply = divisor, Stamp(reachable), weakref.WeakMethod(apply)
        pending_clips.add(self)
        self.watch(True)

    def apply(self) -> None:
        if (apply := self._apply()) is not None:
            apply()

    @ignoring_subclasses
    def watch(self, on: bool) -> None:
        kind = Unclipped if on else Tensor
        watched = self.stamp.living() if self.can_watch else []
        list(map(setattr, watched, repeat("__class__"), repeat(kind)))

    def end(self, reachable: Sequence[Tensor | None]) -> list[Tensor]:
        """Returns those of the gradients that it was made for."""
        pending_clips.discard(self)
        if not self.stamp.living():
            return []
        self.watch(False)
        same, written, _ = self.stamp.sort_out(reachable)
        if written:
            warnings.warn(
                "A plain backward added to gradients after amp.clip_grad_norm_, so what it added "
                "is clipped too. Call zero_grad first, or run it inside amp.scale_loss.",
                stacklevel=2,
            )
        return same + written

    def folded_into(self, scales: Sequence[Tensor | None]) -> list[Tensor]:
        return [self.divisor if scale is None else scale * self.divisor for scale in scales]

    def after(self, sum_sq: Tensor) -> Tensor:
        """The squared norm that it will leave."""
        return sum_sq / self.divisor.to(sum_sq).square()
