"""All that a capture takes for constant, and whether it still is."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain, compress, filterfalse
from operator import attrgetter, is_, itemgetter, ne
from typing import Any

import torch
from torch import Tensor

from amp.casting.settings import settings
from amp.kernels import rows
from amp.optim.engine import Engine
from amp.optim.model_hooks import AdoptWrites
from amp.scaling.statistics import StatisticsGuard
from amp.state import _amp_state
from amp.stepping import nests
from amp.stepping.reach import Reach, Slot
from amp.torch_internals import stepping as internals
from amp.torch_internals.optimizers import find_hook
from amp.torch_internals.tensors import ignoring_subclasses, version_of

_trains = attrgetter("requires_grad")


class Surroundings:
    """Looking at them again runs no Python for each module or tensor, unless one has changed."""

    @ignoring_subclasses
    def __init__(self, reach: Reach, engines: Sequence[Engine], device: torch.device) -> None:
        self.generators = reach.generators
        self._adopters = _hooks(reach, AdoptWrites)
        self._names, self._tables = _columns([*reach.tables, *_shared_tables()])
        self._copy_tables()
        self._modules, self._kinds = reach.modules, list(map(type, reach.modules))

        named = [pair for pair in reach.tensors.values() if _has_address(pair[1])]
        self._tensor_names, self.tensors = _columns(named)
        self._rows = rows.rows_of(self.tensors, self.tensors)
        self._trained = list(map(_trains, self.tensors))
        self._hooks = self._gradient_hooks()

        self._slots = [*reach.slots, *_own_slots(engines, _hooks(reach, StatisticsGuard), device)]
        self._values = [slot.read() for slot in self._slots]

    def _copy_tables(self) -> None:
        self._copies, self._ids = list(map(dict, self._tables)), self._current_ids()

    def _current_ids(self) -> list[int]:
        filled = list(filter(None, self._tables))  # most of a module's are empty
        contents = chain(filled, *filled, *map(dict.values, filled))
        return list(map(id, contents))

    def _gradient_hooks(self) -> list[Any]:
        return internals.gradient_hooks(list(compress(self.tensors, self._trained)))

    @ignoring_subclasses
    def change(self) -> str | None:
        """The name of something that is not as it was."""
        if self._gradient_hooks() != self._hooks:
            return "a hook of a weight"
        return self.change_by_call()

    @ignoring_subclasses
    def change_by_call(self) -> str | None:
        """Without the hooks of weights, which a monitor may have set for the next step."""
        if self._current_ids() != self._ids:
            for name, table, copy in zip(self._names, self._tables, self._copies, strict=True):
                for key in {**copy, **table}:
                    is_same = key in table and key in copy and _same(table[key], copy[key])
                    if not (is_same or _is_monitors(key)):
                        return f"a hook of `{name}`" if type(key) is int else f"`{name}.{key}`"
                if not _same(_order(table), _order(copy)):
                    return f"the order of `{name}`"
            self._copy_tables()  # equal values in other objects
        for slot, value in zip(self._slots, self._values, strict=True):
            if not _same(slot.read(), value):
                return f"`{slot.name}`"
        if list(map(type, self._modules)) != self._kinds:
            return "the class of a module"
        if (trained := list(map(_trains, self.tensors))) != self._trained:
            name = next(compress(self._tensor_names, map(ne, trained, self._trained)))
            return f"`{name}.requires_grad`"
        return "the memory of a tensor" if self._rows.moved() else None

    @ignoring_subclasses
    def put_back(self) -> None:
        """After a call that was cut short."""
        for table, copy in zip(self._tables, self._copies, strict=True):
            if list(map(id, chain(*table.items()))) != list(map(id, chain(*copy.items()))):
                table.clear()
                table.update(copy)
        for slot, value in zip(self._slots, self._values, strict=True):
            if slot.write is not None and not _same(slot.read(), value):
                slot.write(value)
        for tensor, trains in zip(self.tensors, self._trained, strict=True):
            if tensor.requires_grad != trains and tensor.is_leaf:
                tensor.requires_grad = trains

    def adopt_writes(self) -> None:
        """What the models' forward does first: carry writes to masters over to the weights."""
        for hook in self._adopters:
            hook.now()

    @ignoring_subclasses
    def versions(self) -> list[int]:
        return [0 if tensor.is_inference() else version_of(tensor) for tensor in self.tensors]


def _columns(pairs: list[tuple[str, Any]]) -> tuple[list[str], list[Any]]:
    return list(map(itemgetter(0), pairs)), list(map(itemgetter(1), pairs))


def _hooks(reach: Reach, kind: type) -> list[Any]:
    modules = (m for m in reach.modules if not isinstance(m, torch.jit.ScriptModule))
    return [hook for module in modules if (hook := find_hook(module, kind)) is not None]


def _has_address(tensor: Tensor) -> bool:
    return nests.is_dense(tensor) and not torch.nn.parameter.is_lazy(tensor)


def _shared_tables() -> list[tuple[str, dict[Any, Any]]]:
    hooks = [("every module", table) for table in internals.GLOBAL_MODULE_HOOKS]
    return [*hooks, ("amp's casts", vars(settings))]


def _own_slots(engines: Sequence[Engine], guards: list[Any], device: torch.device) -> list[Slot]:
    """What amp's kernels were given, which no op shows."""

    def of_engine(engine: Engine) -> tuple[Any, ...]:
        return engine.table, engine.gradients.ledger.overflow, engine.options, engine.max_norm

    def of_scalers() -> tuple[Any, ...]:
        return tuple(scaler.constants for scaler in _amp_state.loss_scalers)

    def of_torch() -> tuple[Any, ...]:
        casts = torch.is_autocast_enabled(device.type), torch.get_autocast_dtype(device.type)
        return torch.is_grad_enabled(), casts, internals.kernel_choices()

    return [
        *(Slot("optimizer.param_groups", partial(of_engine, engine)) for engine in engines),
        *(Slot("running_mean", partial(getattr, guard, "constants")) for guard in guards),
        Slot("amp's loss scaler", of_scalers),
        Slot("torch.backends", of_torch),
    ]


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    if type(now) is tuple is type(before):
        is_alike = all(map(is_, now, before)) or all(map(_same, now, before))
        return len(now) == len(before) and is_alike
    return type(now) is type(before) and isinstance(now, nests.PLAIN) and now == before


def _order(table: dict[Any, Any]) -> tuple[Any, ...]:
    return tuple(filterfalse(_is_monitors, table))


def _is_monitors(key: Any) -> bool:
    """Its hooks come and go, and change nothing. torch's own keys count up from 0."""
    return type(key) is int and key < 0
