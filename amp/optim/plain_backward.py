"""Lets `loss.backward()` with no scale_loss add gradients up in fp32, where the options ask."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import get_ident
from typing import TYPE_CHECKING, Any

from amp.optim.backward import ScaledBackward
from amp.optim.bystanders import known, uses_of_leaves
from amp.optim.gradients import BUSY, Gradients
from amp.scaling import LossScaler
from amp.torch_internals.backward import AroundBackward

if TYPE_CHECKING:
    from amp.optim.engine import Engine

_unscaled = LossScaler(1.0)


def _around(roots: Sequence[Any]) -> AbstractContextManager[Any]:
    found = [engine.refresh() for engine in known.engines.values() if _is_concerned(engine, roots)]
    return _adding_in_fp32(found, roots) if found else nullcontext()


def _is_concerned(engine: Engine, roots: Sequence[Any]) -> bool:
    if not engine.options.sums_in_fp32 or engine.optimizer is None:
        return False
    if engine.thread == get_ident():
        return (gradients := engine.gradients).phase not in BUSY or gradients.wide.needs_backward
    # It may be in the middle of a step on its own thread, so it needs a reason to be here.
    if is_reached := not engine.gradients.table.ids.isdisjoint(map(id, uses_of_leaves(roots))):
        engine.claim(get_ident())
    return is_reached


@contextmanager
def _adding_in_fp32(everyone: list[Gradients], roots: Sequence[Any]) -> Iterator[None]:
    with ExitStack() as stack:
        if others := [gradients for gradients in everyone if gradients.make_room_to_add()]:
            stack.enter_context(ScaledBackward(None, _unscaled, [], others=others))
        for gradients in everyone:
            table, wide = gradients.table, gradients.wide
            if not wide.has_counted_uses:
                wide.count_uses(table.weights[table.mastered : table.halves], uses_of_leaves(roots))
            if wide.freed:
                stack.enter_context(wide.choosing_dtypes(may_be_wide=gradients.peers is None))
        yield


watch = AroundBackward(_around)
