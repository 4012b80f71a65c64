"""One captured call: CUDA graphs, and between them the interludes that stay in Python.

The optimizer's update is an interlude. It is one launch for each group, which the host makes while
the graph before it runs, and so it always has the current hyperparameters and state.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import compress
from operator import ne
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from amp.kernels.apply import rows_without
from amp.kernels.arena import as_tensor
from amp.optim.engine import Engine
from amp.optim.masters import master_of
from amp.scaling import LossScaler, interludes
from amp.scaling.ledger import Contents, StepRecord
from amp.state import _amp_state
from amp.stepping import nests, randomness, schedulers
from amp.stepping.cuda import Graphs
from amp.stepping.surroundings import Surroundings
from amp.stepping.witness import Witness
from amp.torch_internals.diagnostics import unseen_by_modes
from amp.torch_internals.stepping import borrowed, next_node_number
from amp.torch_internals.tensors import ignoring_subclasses, version_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Recording:
    """Making one runs nothing on the device. If that raises, the step can still be made eagerly."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        engines: Sequence[Engine],
        surroundings: Surroundings,
        graphs: Graphs,
    ) -> None:
        self._engines, self._surroundings, self._graphs = engines, surroundings, graphs
        self._acts: list[Callable[[], Any]] = []
        given = nests.distinct_tensors(nests.leaves_of(arguments))
        self._inputs = [tensor.clone() for tensor in given]
        # Aliases, since the function may have one require a gradient.
        own = dict(zip(map(id, given), map(Tensor.detach, self._inputs), strict=True))
        args, kwargs = nests.mapped(lambda tensor: own[id(tensor)], arguments)

        self._start_afresh()
        self._weights = [t for t in surroundings.tensors if isinstance(t, nn.Parameter)]
        _outdate_casts(self._weights)
        undo = [surroundings.put_back, randomness.mark(surroundings.generators, graphs.device)]
        try:
            older = self._capture(partial(function, *args, **kwargs))
        except BaseException:
            for action in undo:
                action()
            raise
        # The first replay makes this very call, so it gets even what the call has since let go.
        self._kept, self._older = older, list(map(weakref.ref, older))

    def _capture(self, call: Callable[[], Any]) -> list[Any]:
        graphs, engines = self._graphs, self._engines
        trained = {id(t) for e in engines for t in (*e.table.weights, *e.table.params)}
        watched, versions = self._surroundings.tensors, self._surroundings.versions()
        with ExitStack() as stack:
            stack.enter_context(randomness.under_another_seed())
            witness = Witness(graphs.device, graphs.owns, trained, self._inputs)
            for scaler in _amp_state.loss_scalers:
                stack.callback(scaler.mark().put_back)
            stack.callback(self._forget_capture)
            stack.enter_context(graphs.capturing())
            for engine in engines:
                stack.callback(vars(engine).update, last=engine.last, referee=engine.referee)
                engine.referee = self._put_verdict_aside
            stack.callback(setattr, interludes.this_thread, "put_aside", None)
            interludes.this_thread.put_aside = partial(self._put_aside, witness)
            optimizers = [engine.optimizer for engine in engines]
            stack.enter_context(schedulers.kept_outside(optimizers, witness.refuse))

            graphs.begin()
            with witness:
                result = call()
            if witness.refusal is not None:
                raise witness.refusal
            witness.check_seed()
            if any(map(nests.is_opaque, nests.leaves_of(result))):
                witness.refuse("it returns the learning rate, or an object that cannot be copied")
            self._acts.append(graphs.end())
            self._outputs = nests.mapped(self._borrowed, result)
            written = compress(watched, map(ne, versions, self._surroundings.versions()))
            self._written = [t for t in written if id(t) not in trained]  # the update counts those
        return list(witness.older.values())

    def _put_aside(self, witness: Witness, action: Callable[..., Any], *args: Any) -> None:
        with unseen_by_modes():
            self._acts.append(self._graphs.end())
            self._acts.append(partial(action, *map(self._as_at_replay, args)))
            self._graphs.begin()
        witness.first_node = next_node_number()

    def _put_verdict_aside(self, engine: Engine) -> None:
        record, scalers = engine.last, list(engine.gradients.ledger.accounts)
        announce = partial(_announce, engine, scalers, record.contents, record.names)
        interludes.interlude(announce, record.memory)
        _outdate_casts(engine.table.weights)  # as the update will

    def _as_at_replay(self, value: Any) -> Any:
        values = list(map(as_tensor, value)) if type(value) is list else value
        return nests.mapped(self._borrowed, values)

    @ignoring_subclasses
    def _borrowed(self, tensor: Tensor) -> Tensor:
        """Or each signature would hold gradients of its own, where all can share the pool."""
        return borrowed(tensor) if self._graphs.owns(tensor) else tensor.detach()

    def _start_afresh(self) -> None:
        for engine in self._engines:
            engine.zero_grad()
            engine.expose()  # takes over writes to the weights
        self._surroundings.adopt_writes()

    def _forget_capture(self) -> None:
        """Its gradients are the pool's memory, and no backward has filled them."""
        _outdate_casts(self._weights)
        for engine in self._engines:
            engine.discard()
            engine.zero_grad()

    @property
    def has_its_tensors(self) -> bool:
        return not rows_without(list(map(weakref.ref.__call__, self._older)))

    def replay(self, tensors: Sequence[Tensor]) -> Any:
        self._start_afresh()
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given, non_blocking=True)
        try:
            for act in self._acts:
                act()
        except BaseException:
            for engine in self._engines:  # the graph that clears its flags may not have run
                engine.discard()
            raise
        finally:
            self._kept = []
            increment_version(self._written)
        return nests.mapped(torch.clone, self._outputs)


@ignoring_subclasses
def _outdate_casts(weights: Sequence[Tensor]) -> None:
    """A cast weight that is cached by version must neither get into a graph, nor out of it."""
    masters = [m for m in map(master_of, weights) if m and not m.weight_was_written]
    increment_version([w for w in weights if (m := master_of(w)) is None or m.weight is w])
    for master in masters:
        master.weight_seen = version_of(master.weight)


def _announce(
    engine: Engine, scalers: list[LossScaler], contents: Contents, names: Any, memory: Tensor
) -> None:
    """What `Engine.judge` does on the host."""
    engine.last = StepRecord(memory.clone(), contents, names)
    for scaler in scalers:
        scaler.generation += scaler.dynamic
    if engine.referee is not None:
        engine.referee(engine)
