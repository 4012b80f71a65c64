"""What a function can get at beside its tensor arguments, as far as its code shows."""

from __future__ import annotations

import inspect
import io
import os
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp.stepping import nests, randomness

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        os.path.dirname(torch.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_DEPTH = 5
_LARGEST = 256  # a container with more entries is data, and no setting
_ABSENT = object()


def is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen"))


class Slot(NamedTuple):
    """A place that holds one value."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


class Reach:
    """All the attributes of a model, and of any other object those that the code names."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.tables: list[tuple[str, dict[Any, Any]]] = []
        self.slots: list[Slot] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.iterators: list[str] = []
        self._seen: dict[Any, Any] = {}
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        self._names: set[str] = set()
        # Twice, since a function that is found late may name attributes of an earlier object.
        for _ in range(2):
            self._depths: dict[int, tuple[int, Any]] = {}
            self._visit("the step", function, _DEPTH, False)
            for value in arguments:
                self._visit(type(value).__name__, value, _DEPTH, False)

    def _is_new(self, value: Any, key: Any = None) -> bool:
        is_new = (id(value), key) not in self._seen
        self._seen[id(value), key] = value
        return is_new

    def _visit(self, name: str, value: Any, depth: int, in_model: bool) -> None:
        if isinstance(value, nests.PLAIN) or self._depths.get(id(value), (-1,))[0] >= depth:
            return
        self._depths[id(value)] = depth, value  # held, so that its id stays its own
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), (name, value))
        elif randomness.is_generator(value):
            self.generators += [value] * self._is_new(value)
        elif isinstance(value, nn.Module):
            if self._is_new(value):
                self.modules.append(value)
                self._table(name, vars(value), _DEPTH, True)
                self._visit(name, inspect.getattr_static(value, "forward"), 2, False)
        elif isinstance(value, Iterator):
            self.iterators += [name] * (not (in_model or isinstance(value, io.IOBase)))
        elif depth:
            self._look_into(name, value, depth - 1, in_model)

    def _look_into(self, name: str, value: Any, depth: int, in_model: bool) -> None:
        if isinstance(value, FunctionType):
            self._function(value, depth)
        elif isinstance(value, MethodType):
            self._visit(name, value.__func__, depth + 1, in_model)
            self._visit("self", value.__self__, depth + 1, in_model)
        elif isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._visit(type(part).__name__, part, depth + 1, in_model)
        elif isinstance(value, dict):
            if len(value) <= _LARGEST * (16 if in_model else 1):
                self._table(name, value, depth, in_model)
        elif isinstance(value, list | tuple):
            if len(value) <= _LARGEST:
                self._sequence(name, value, depth, in_model)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__, vars(value).get("__file__") or "<frozen"):
                self._attributes(name, value, depth)
        elif hasattr(value, "__dict__") and (home := type(value).__module__.split(".")[0]) != "amp":
            is_tool = home == "torch" or isinstance(value, type | Optimizer | LRScheduler)
            if in_model and not is_tool:
                self._table(name, vars(value), depth, True)
            else:
                self._attributes(name, value, depth)

    def _is_users(self, module: str | None, file: str) -> bool:
        is_home = (module or "").partition(".")[0] == self._package not in ("amp", "torch")
        return is_home or not is_library(file)

    def _table(self, name: str, table: dict[Any, Any], depth: int, in_model: bool) -> None:
        if self._is_new(table):
            self.tables.append((name, table))
        for key, item in list(table.items()):
            # A module keeps its children and weights in tables that are no part of their names.
            is_inner = in_model and isinstance(item, dict) and str(key).startswith("_")
            self._visit(name if is_inner else f"{name}.{key}", item, depth, in_model)

    def _sequence(self, name: str, items: Any, depth: int, in_model: bool) -> None:
        if isinstance(items, list) and self._is_new(items):
            read = partial(_entries, items, len(items))
            self.slots.append(Slot(name, read, partial(items.__setitem__, slice(None))))
        for index, item in enumerate(items):
            self._visit(f"{name}[{index}]", item, depth, in_model)

    def _attributes(self, name: str, owner: Any, depth: int) -> None:
        for key in sorted({*self._names, "__call__"}):
            found = inspect.getattr_static(owner, key, _ABSENT)
            if key in vars(owner) and not isinstance(owner, type):
                self._entry(f"{name}.{key}", vars(owner), key, depth)
            elif isinstance(found, FunctionType | property):
                self._visit(key, getattr(found, "fget", found), depth, False)
            elif isinstance(found, (Tensor, *nests.PLAIN)) and self._is_new(owner, key):
                self.slots.append(Slot(f"{name}.{key}", partial(getattr, owner, key, _ABSENT)))

    def _entry(self, name: str, table: dict[str, Any], key: str, depth: int) -> None:
        if self._is_new(table, key):
            read, write = partial(table.get, key, _ABSENT), partial(table.__setitem__, key)
            self.slots.append(Slot(name, read, write))
        self._visit(name, table[key], depth, False)

    def _function(self, function: FunctionType, depth: int) -> None:
        self._visit(function.__name__, vars(function).get("__wrapped__"), depth + 1, False)
        code = function.__code__
        if not self._is_users(function.__globals__.get("__name__"), code.co_filename):
            return
        self._names |= (names := _names_in(code))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = partial(getattr, cell, "cell_contents")
            try:
                value = read()
            except ValueError:  # not assigned yet
                continue
            if self._is_new(cell):
                self.slots.append(Slot(name, read, partial(setattr, cell, "cell_contents")))
            self._visit(name, value, depth, False)
        for name in sorted(names & function.__globals__.keys()):
            self._entry(name, function.__globals__, name, depth)
        self._visit("a default argument", function.__defaults__, depth, False)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*inner)


def _entries(items: list[Any], length: int) -> tuple[Any, ...]:
    """A list may grow, as a log does. But a tensor in it would be the graph's own memory."""
    has_new_tensor = len(items) > length and isinstance(items[-1], Tensor)
    return tuple(items if has_new_tensor else items[:length])
