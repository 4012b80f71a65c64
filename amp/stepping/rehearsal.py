"""An eager call that is checked for what a capture could neither see nor undo."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from amp.kernels.apply import present
from amp.optim.engine import Engine
from amp.stepping import nests
from amp.stepping.witness import WRITES_ARGUMENT
from amp.torch_internals.tensors import version_of


def has_gradients(engine: Engine) -> bool:
    return bool(present(engine.gradients.table.rows.gradients()[0]))


def versions(tensors: Sequence[Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in tensors if not tensor.is_inference()]


class Rehearsal:
    def __init__(self, engines: Sequence[Engine], arguments: Any) -> None:
        self._engines, self._arguments = engines, arguments
        self._reached: set[Engine] = set()  # by a backward, since their last step
        self.stepped: list[Engine] = []
        self.obstacle: str | None = None

    def run(self, call: Callable[[], Any]) -> Any:
        inputs = nests.distinct_tensors(nests.leaves_of(self._arguments))
        before, contents = versions(inputs), nests.Contents(self._arguments)
        with ExitStack() as hooks:
            for engine in self._engines:
                engine.observers.append(observer := partial(self._after_step, engine))
                hooks.callback(engine.observers.remove, observer)
                for weight in engine.table.weights:
                    if weight.requires_grad:
                        hooks.enter_context(weight.register_hook(partial(self._arrive, engine)))
            result = call()
        if before != versions(inputs) or contents.changed():
            self.obstacle = WRITES_ARGUMENT
        elif not self.stepped or self._reached or any(e.awaits_step for e in self.stepped):
            self.obstacle = "it leaves gradients that none of its optimizer steps has used"
        elif any(engine.table.rows.written() for engine in self.stepped):
            self.obstacle = "it writes to a master weight after the update"
        elif opaque := list(filter(nests.is_opaque, nests.leaves_of(result))):
            self.obstacle = f"it returns a {type(opaque[0]).__name__}, which cannot be copied"
        return result

    def _arrive(self, engine: Engine, _: Tensor) -> None:
        """A replay starts with no gradients, so the call must not need earlier ones."""
        is_first = engine not in self._reached and engine not in self.stepped
        if is_first and (has_gradients(engine) or getattr(engine.current_pass, "earlier", None)):
            self.obstacle = (
                "its backward adds to gradients from before the call. Call optimizer.zero_grad() "
                "in the step, without set_to_none=False"
            )
        self._reached.add(engine)

    def _after_step(self, engine: Engine, _: object) -> None:
        self._reached.discard(engine)
        self.stepped += [engine] * (engine not in self.stepped)
