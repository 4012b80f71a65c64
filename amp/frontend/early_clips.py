"""Notices torch's clips behind a front door whose gradients stay scaled until the step."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakSet

from torch import Tensor

from amp.torch_internals.clipping import BeforeClips

_unwarned: WeakSet[Any] = WeakSet()


def look_after(optimizer: Any) -> None:
    """It must have a method `_has_scaled(grads)`."""
    _unwarned.add(optimizer)
    watch.start()


def _look(grads: Sequence[Tensor]) -> None:
    for optimizer in [each for each in _unwarned if each._has_scaled(grads)]:
        _unwarned.discard(optimizer)
        warnings.warn(
            "torch is clipping or measuring gradients that stay multiplied by the loss scale until "
            "step(), so its bound and its norm are off by that factor. Use "
            "amp.clip_grad_norm_(optimizer, max_norm), or pass amp.master_params(optimizer).",
            stacklevel=2,
        )


watch = BeforeClips(_look)
