"""Decides for each call whether to run it eagerly, rehearse it, capture it or replay it."""

from __future__ import annotations

import inspect
import traceback
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.diagnostics.recorder import recorders_of
from amp.optim.engine import Engine, known
from amp.stepping import cuda, nests, randomness
from amp.stepping.reach import Reach, is_library
from amp.stepping.recording import Arguments, Recording
from amp.stepping.rehearsal import Rehearsal, has_gradients
from amp.stepping.surroundings import Surroundings
from amp.stepping.witness import Uncapturable
from amp.torch_internals.distributed import in_process_group
from amp.torch_internals.stepping import compiler_has_graphs, has_users_step_hooks

MAX_SIGNATURES = 8
# A signature is given up after this many changes in a row that left no time for enough replays.
PATIENCE, ENOUGH = 6, 10
_REMEMBERED = 1024  # signatures that have come once
_NEW_IN_A_ROW = 64


@dataclass
class _Plan:
    """What is known of one signature."""

    objects: list[Any]  # the signature has their ids
    refusal: tuple[str, str | None] | None = None  # why, and where
    strikes: int = 0
    # After a rehearsal that changed nothing:
    surroundings: Surroundings | None = None
    stepped: Sequence[Engine] = ()
    recording: Recording | None = None
    replays: int = 0
    # The engines whose old gradients such a call has been seen to drop.
    drops: set[Engine] = field(default_factory=set)

    def is_rehearsed(self) -> bool:
        """For a call that starts with the gradients that are there now."""
        unknown = (engine for engine in self.stepped if engine not in self.drops)
        return self.surroundings is not None and not any(map(has_gradients, unknown))

    def change(self) -> str | None:
        change = None if self.surroundings is None else self.surroundings.change()
        if change is None and self.recording is not None and not self.recording.has_its_tensors:
            return "a tensor that it reads"
        return change


@dataclass
class Replayer:
    function: Callable[..., Any]
    models: Sequence[nn.Module]
    optimizers: Sequence[Any]
    engines: Sequence[Engine]
    insists: bool

    _graphs: Any = None
    _plans: dict[object, _Plan] = field(default_factory=dict)
    _seen: set[object] = field(default_factory=set)
    _new_in_a_row: int = 0
    _said: set[str] = field(default_factory=set)

    def __call__(self, arguments: Arguments, is_watched: bool = False) -> Any:
        call = partial(self.function, *arguments[0], **arguments[1])
        if not (self.insists or cuda.has_graphs(self.engines[0].gradients.table.device)):
            return call()  # with no look at whether the model has moved: this step will see that
        device = self.engines[0].table.device
        if not cuda.has_graphs(device):
            if self.insists:
                self._say(f"its weights are on {device}, which has no CUDA graphs")
            return call()
        if (obstacle := self._obstacle()) is not None:
            self._say(obstacle)
            return call()
        if self._graphs is None or self._graphs.device != device:
            self._graphs, self._plans = cuda.Graphs(device), {}
        eagerly = partial(self._eagerly, call)
        if self._is_monitored() or is_watched:
            return eagerly()

        structure = nests.flatten(arguments, leaves := list[Any]())
        if (plan := self._plan_for(nests.signature(structure, leaves), leaves)) is None:
            return eagerly()
        if plan.refusal is None and (change := plan.change()) is not None:
            self._strike(plan, f"{change} keeps changing. Make it an argument, as a tensor")
        if plan.refusal is None and plan.is_rehearsed() and plan.recording is None:
            if any(engine.awaits_step for engine in known.engines.values() if engine.optimizer):
                self._say("another optimizer has gradients that wait for its step")
                return eagerly()
            self._capture(plan, arguments)
        if plan.refusal is not None:
            self._say(*plan.refusal)
            return eagerly()
        if plan.recording is None or not plan.is_rehearsed():
            return self._rehearse(plan, eagerly, arguments)
        plan.replays += 1
        return plan.recording.replay(nests.distinct_tensors(leaves))

    def _eagerly(self, call: Callable[[], Any]) -> Any:
        with self._graphs.on_own_stream():
            return call()

    def _is_monitored(self) -> bool:
        recorders = chain.from_iterable(map(recorders_of, known.engines.values()))
        return True in [recorder.watches(self.models) for recorder in recorders]  # asks them all

    def _obstacle(self) -> str | None:
        """To any graph, for now."""
        if in_process_group() and dist.get_world_size() > 1:
            return "it runs on several ranks"
        if compiler_has_graphs():
            self._drop_recordings()
            return "torch.compile has CUDA graphs too, and frees memory that others use"
        for optimizer, engine in zip(self.optimizers, self.engines, strict=True):
            name, table = type(optimizer).__name__, engine.table
            fuses = engine.fuses and not table.has_duplicates
            if engine.peers is not None:
                return "its model is inside a distributed wrapper"
            if optimizer is not engine.optimizer:
                return f"{name} wraps the optimizer, and a replay would not run its Python"
            if not (fuses and all(map(engine.rule.supports, optimizer.param_groups))):
                return f"this {name} steps through its own code, and not through amp's kernels"
            if engine.options.update_in_backward:
                return "update_in_backward=True updates where a graph cannot be interrupted"
            if has_users_step_hooks(optimizer):
                return f"the {name} has step hooks, which a replay would not call"
            if engine.awaits_step or engine.gradients.ledger.accounts:
                return f"the {name} has gradients from before the call that wait for its step"
        return None

    def _plan_for(self, signature: object, leaves: list[Any]) -> _Plan | None:
        """None the first time, when libraries set themselves up, and when there is no room."""
        is_new = signature not in self._plans and signature not in self._seen
        self._new_in_a_row = self._new_in_a_row + 1 if is_new else 0
        if is_new:
            if len(self._seen) >= _REMEMBERED:
                self._seen.clear()
            self._seen.add(signature)
            if self._new_in_a_row >= _NEW_IN_A_ROW:
                self._say(
                    "no two calls have the same arguments. Pad the batches to a few shapes, and "
                    "pass a number that changes as a tensor"
                )
            return None
        if signature not in self._plans:
            if len(self._plans) >= MAX_SIGNATURES:
                if any(plan.refusal is None for plan in self._plans.values()):
                    self._say(
                        f"it keeps graphs for {MAX_SIGNATURES} input signatures, and this is "
                        "one more. Pad the batches to fewer shapes"
                    )
                return None
            plan = _Plan(list(filter(nests.is_opaque, leaves)))
            if (unfit := _unfit_argument(leaves, self._graphs.device)) is not None:
                plan.refusal = unfit, None
            self._plans[signature] = plan
        return self._plans[signature]

    def _rehearse(self, plan: _Plan, eagerly: Callable[[], Any], arguments: Arguments) -> Any:
        reach = Reach(self.function, [*self.models, *plan.objects])
        surroundings = Surroundings(reach, self.engines, self._graphs.device)
        random_state = randomness.host_state(reach.generators)
        had_gradients = set(filter(has_gradients, self.engines))
        rehearsal = Rehearsal(self.engines, arguments)
        result = rehearsal.run(eagerly)
        if reach.iterators:
            name = reach.iterators[0]
            plan.refusal = f"it draws from `{name}`. Pass the batch as an argument", None
        elif reach.scheduler_methods:
            name = reach.scheduler_methods[0]
            plan.refusal = f"`{name}` is a scheduler's method. Write `scheduler.step()`", None
        elif reach.too_large:
            name = reach.too_large[0]
            plan.refusal = f"`{name}` is too large to watch for changes. Make it a tensor", None
        elif reach.names & randomness.SETTERS:  # the capture would not see it on a GPU alone
            plan.refusal = randomness.SEEDS, None
        elif rehearsal.obstacle is not None:
            plan.refusal = rehearsal.obstacle, None
        elif (change := surroundings.change_by_call()) is not None:
            self._strike(plan, f"it changes {change} in Python, which a replay would not do")
        elif random_state != randomness.host_state(reach.generators):
            self._strike(plan, "it draws random numbers from Python or NumPy")
        else:
            plan.drops |= had_gradients
            if plan.recording is None:
                plan.surroundings, plan.stepped = surroundings, rehearsal.stepped
        return result

    def _capture(self, plan: _Plan, arguments: Arguments) -> None:
        assert plan.surroundings is not None
        parts = plan.stepped, plan.surroundings, self._graphs
        try:
            plan.recording = Recording(self.function, arguments, *parts)
        except Exception as error:
            plan.refusal = _reason(error), _users_line(error)
        finally:
            if all(each.recording is None for each in self._plans.values()):
                self._graphs.clear()

    def _strike(self, plan: _Plan, reason: str) -> None:
        """Have it start over, unless that has happened too often."""
        if plan.recording is not None:
            self._drop_recordings()
        plan.strikes = 1 if plan.replays >= ENOUGH else plan.strikes + 1
        plan.surroundings, plan.replays, plan.drops = None, 0, set()
        if plan.strikes >= PATIENCE:
            plan.refusal = reason, None

    def _drop_recordings(self) -> None:
        for plan in self._plans.values():
            plan.recording = None
        if self._graphs is not None:
            self._graphs.clear()

    def _say(self, reason: str, line: str | None = None) -> None:
        """Before the step, since a warning may be an error."""
        if reason in self._said:
            return
        name, first_line = _definition(self.function)
        where = f"{name} ({line or first_line})"
        if self.insists:
            raise RuntimeError(
                f"amp.train_step cannot replay {where}, because {reason}. With graph='auto' it "
                "would run eagerly. No step was made."
            )
        self._said.add(reason)
        warnings.warn(
            f"amp.train_step runs {where} eagerly, because {reason}. graph=False chooses that "
            "without this warning.",
            stacklevel=2,
        )


def _unfit_argument(leaves: list[Any], device: torch.device) -> str | None:
    for tensor in nests.distinct_tensors(leaves):
        if tensor.device != device:
            return f"an argument is on {tensor.device}. Move it to {device} before the call"
        if tensor.requires_grad:
            return "an argument requires a gradient"
        if type(tensor) is not Tensor or not nests.is_dense(tensor):
            return "an argument is no plain, dense tensor"
    for leaf in filter(nests.is_opaque, leaves):
        if not (hasattr(leaf, "__dict__") or callable(leaf) or randomness.is_generator(leaf)):
            return f"an argument is a {type(leaf).__name__}, in which no change would show"
    return None


def _reason(error: Exception) -> str:
    if isinstance(error, Uncapturable):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"its capture failed ({type(error).__name__}: {first_line})"


def _users_line(error: Exception) -> str | None:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not is_library(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None


def _definition(function: Any) -> tuple[str, str]:
    """Its name and its first line."""
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    line = "no source" if code is None else f"{code.co_filename}:{code.co_firstlineno}"
    return getattr(function, "__name__", type(function).__name__), line
