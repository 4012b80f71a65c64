"""Hears of each backward, and decides which optimizers it updates."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeGuard

from amp.optim.bystanders import known
from amp.optim.engine import Engine
from amp.optim.in_backward.last_uses import Graph
from amp.optim.in_backward.limits import OMIT
from amp.torch_internals.backward import AroundBackward

if TYPE_CHECKING:
    from amp.optim.in_backward.engine import InBackwardEngine


def _updates(engine: Engine) -> TypeGuard[InBackwardEngine]:
    return engine.options.update_in_backward


def _around(roots: Sequence[Any]) -> AbstractContextManager[Any]:
    engines = [engine for engine in known.engines.values() if engine.optimizer is not None]
    own = [engine for engine in engines if _updates(engine)]
    return _updating(own, engines, roots) if own else nullcontext()


@contextmanager
def _updating(
    own: list[InBackwardEngine], engines: list[Engine], roots: Sequence[Any]
) -> Iterator[None]:
    graph = Graph.behind(roots)
    chosen = _chosen([engine for engine in engines if _may_reach(graph, engine)])
    for engine in chosen:
        engine.claim(threading.get_ident())
    with ExitStack() as stack:
        for engine in own:
            if engine.thread == threading.get_ident():
                stack.enter_context(engine.gradients.unguarded())
        for engine in chosen:
            stack.enter_context(engine.updating(roots, graph))
        yield


def _may_reach(graph: Graph, engine: Engine) -> bool:
    is_near = engine.thread == threading.get_ident()
    table = engine.table if is_near else engine.gradients.table
    return not table.ids.isdisjoint(graph.leaves) or (is_near and graph.blocks > 0)


def _chosen(reached: list[Engine]) -> list[InBackwardEngine]:
    """Those that this backward is meant for. It raises before any of them has changed."""
    own = [engine for engine in reached if _updates(engine)]
    passes = [engine.current_pass for engine in reached]
    if own and reached[1:] and not any(passes):
        raise RuntimeError(
            "This backward reaches the weights of several optimizers, or may through a checkpoint "
            "with use_reentrant=True. So update_in_backward=True cannot know which it should "
            "update. Name them: "
            "`with amp.scale_loss(loss, [optimizer, ...]) as scaled: scaled.backward()`."
        )
    named = [e for e, each in zip(reached, passes, strict=True) if each is None or each.named]
    for engine in own:
        if engine in named or engine.has_updated:
            engine.check_backward()
        ids = engine.gradients.table.ids
        if engine in named and sum(not ids.isdisjoint(e.gradients.table.ids) for e in named) > 1:
            raise RuntimeError(
                f"A weight is in two optimizers, and both need its gradient. {OMIT}."
            )
    return [engine for engine in own if engine in named]


watch = AroundBackward(_around)
