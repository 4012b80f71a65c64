"""Wraps the private function through which torch's norms and clips sort their gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

_SORTER = "_group_tensors_by_device_and_dtype"


class BeforeClips:
    """Shows `look` the gradients. Unlike a patch of the public names, it sees `from` imports."""

    def __init__(self, look: Callable[[Sequence[Tensor]], None]) -> None:
        self._look = look
        self._bare: Any = None

    def start(self) -> None:
        if self._bare is None:
            self._bare = getattr(clip_grad, _SORTER)
            setattr(clip_grad, _SORTER, self._sort)

    def stop(self) -> None:
        if self._bare is not None:
            setattr(clip_grad, _SORTER, self._bare)
            self._bare = None

    def _sort(self, lists: Sequence[Sequence[Tensor]], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._look(lists[0])
        return self._bare(lists, *args, **kwargs)
