"""Lets `loss.backward()` with no scale_loss add gradients up in fp32, where the options ask."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from amp.optim.backward import ScaledBackward
from amp.optim.bystanders import known
from amp.scaling import LossScaler
from amp.torch_internals.optimizers import AroundBackward

if TYPE_CHECKING:
    from amp.optim.engine import Engine

_unscaled = LossScaler(1.0)


def _as_a_pass() -> AbstractContextManager[Any]:
    """A step's first backward needs nothing. In a later one, the engines are bystanders."""
    engines = filter(_is_concerned, list(known.engines.values()))
    adding = [engine.gradients for engine in engines if engine.refresh().is_about_to_add()]
    return ScaledBackward(None, _unscaled, [], others=adding) if adding else nullcontext()


def _is_concerned(engine: Engine) -> bool:
    is_here = engine.thread == threading.get_ident() or not engine.was_named
    return is_here and engine.options.sums_in_fp32 and engine.optimizer is not None


watch = AroundBackward(_as_a_pass)
