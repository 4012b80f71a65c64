"""A clip that was asked for before `step`, which the update applies as it reads the gradients."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from torch import Tensor

from amp.scaling.stamps import Stamp


class PendingClip:
    """The gradients are to be divided by `divisor`, unless they are replaced first."""

    def __init__(self, divisor: Tensor, reachable: Sequence[Tensor | None]) -> None:
        """`reachable` are the gradients that the user can change without amp hearing of it."""
        self.divisor, self.stamp = divisor, Stamp(reachable)

    def survivors(self, reachable: Sequence[Tensor | None]) -> list[Tensor]:
        """Those that it was made for, after some have changed."""
        same, written, _ = self.stamp.sort_out(reachable)
        if written:
            warnings.warn(
                "A .grad was changed in place after amp.clip_grad_norm_, which leaves the clipping "
                "to step(), so the change is clipped too. Edit first, or get the parameters from "
                "amp.master_params(optimizer), which clips at once.",
                stacklevel=2,
            )
        return same + written

    def folded_into(self, scales: Sequence[Tensor | None]) -> list[Tensor]:
        return [self.divisor if scale is None else scale * self.divisor for scale in scales]

    def after(self, sum_sq: Tensor) -> Tensor:
        """The squared norm that it will leave."""
        return sum_sq / self.divisor.to(sum_sq).square()
