"""Wraps the private function through which every backward pass starts."""

from __future__ import annotations

import functools
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from amp.torch_internals.optimizers import never_compiled

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Runner:
    """Has all of amp's decorators, so that they can come off in any order."""

    def __init__(self) -> None:
        self._decorators: list[Decorator] = []  # the innermost first
        # Earlier wrappers too: another library may put one back, and it must still come off.
        self._bare_of: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def add(self, decorator: Decorator) -> None:
        self._decorators.append(decorator)
        self._install()

    def remove(self, decorator: Decorator) -> None:
        self._decorators.remove(decorator)
        self._install()

    def _install(self) -> None:
        # If another library has wrapped ours since, both stay. So running twice must be harmless.
        present = torch.autograd._engine_run_backward
        run = bare = next((b for ours, b in self._bare_of.items() if ours is present), present)
        for decorate in self._decorators:
            run = decorate(run)
        if run is not bare:
            self._bare_of[run] = bare
        torch.autograd._engine_run_backward = run


runner = _Runner()


class AroundBackward:
    """Runs each outermost backward that writes to `.grad` inside a context."""

    def __init__(self, context: Callable[[Any], AbstractContextManager[Any]]) -> None:
        """`context` is given the tensors that the backward starts from."""
        self._context = context
        self._wrapper: Any = None  # the latest, which is around any earlier one

    def start(self) -> None:
        if self._wrapper is None:
            runner.add(self._decorate)

    def stop(self) -> None:
        if self._wrapper is not None:
            runner.remove(self._decorate)
        self._wrapper = None

    def _decorate(self, run: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(run)
        @never_compiled
        def wrapper(roots: Any, *args: Any, **kwargs: Any) -> Any:
            writes = kwargs.get("accumulate_grad") and torch._C._current_graph_task_id() == -1
            is_due = writes and (self._wrapper is wrapper or self._is_left_alone())
            with self._context(roots) if is_due else nullcontext():
                return run(roots, *args, **kwargs)

        self._wrapper = wrapper
        return wrapper

    def _is_left_alone(self) -> bool:
        """For an earlier wrapper. Another library may have put it back in the latest's place."""
        own = sys._getframe(1)
        frames = (frame for frame, _ in traceback.walk_stack(own.f_back))
        is_inside = any(f.f_code is own.f_code and f.f_locals["self"] is self for f in frames)
        return self._wrapper is not None and not is_inside
