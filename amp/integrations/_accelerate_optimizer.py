"""Accelerate's wrapper of an optimizer, which here learns of a skip from amp."""

from __future__ import annotations

from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor

from amp.distributed.fsdp import ShardPeers
from amp.optim.engine import engine_of


class AmpOptimizer(AcceleratedOptimizer):
    skipped_steps: Tensor | int = 0  # counted on the device, so that `step` does not wait

    def step(self, closure: Any = None) -> None:
        super().step(closure)
        engine = engine_of(self)
        if self.gradient_state.sync_gradients and engine is not None and engine.skips:
            self.skipped_steps = self.skipped_steps + engine.last.overflow.ne(0)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        """Every backward names all optimizers, so a generator's overflow is its critic's too.

        That verdict goes with the gradients, except for shards, where only one rank may know of it.
        """
        engine = engine_of(self)
        drops_gradients = self.gradient_state.sync_gradients and engine and engine.awaits_step
        if engine is not None and drops_gradients and not isinstance(engine.peers, ShardPeers):
            engine.discard()
        super().zero_grad(set_to_none)

    @property
    def step_was_skipped(self) -> bool:
        engine = engine_of(self)
        return engine is not None and engine.last is not None and engine.last.skipped
