"""Accelerate's wrapper of an optimizer, which here learns of a skip from amp."""

from __future__ import annotations

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer

from amp.distributed.fsdp import ShardPeers
from amp.integrations._run import Run
from amp.optim.engine import engine_of


class AmpOptimizer(AcceleratedOptimizer):
    amp_run: Run

    def step(self, closure: Any = None) -> None:
        engine = engine_of(self) if self.gradient_state.sync_gradients else None
        if engine is not None:
            self.amp_run.notice_readers()
        super().step(closure)
        if engine is not None:
            self.amp_run.count_step(engine)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """A due skip goes with the gradients, except for shards, where one rank may know of it."""
        engine = engine_of(self)
        drops_gradients = self.gradient_state.sync_gradients and engine and engine.awaits_step
        if engine is not None and drops_gradients and not isinstance(engine.peers, ShardPeers):
            engine.discard()
        super().zero_grad(set_to_none)

    @property
    def step_was_skipped(self) -> bool:
        engine = engine_of(self)
        return engine is not None and engine.last is not None and engine.last.skipped
