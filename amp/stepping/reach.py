"""What a function can get at beside its tensor arguments, as far as its code shows."""

from __future__ import annotations

import dis
import inspect
import io
import os
import sys
import sysconfig
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from amp.frontend.ema import EMA
from amp.optim.engine import engine_of
from amp.stepping import nests, randomness
from amp.torch_internals.stepping import UNSAVED_BUFFERS

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (
        *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")),
        os.path.dirname(torch.__file__),
        os.path.dirname(os.path.dirname(__file__)),
    )
)
_DEPTH = 6  # from a function or a module
_LARGEST = 4096  # entries of a container, each of which every replay looks at
_UNNAMED = ("forward", "__call__", "__getattr__", "__getitem__", "__enter__")
_ABSENT = object()


def is_library(file: str) -> bool:
    return file.startswith((*_LIBRARIES, "<frozen"))


class Slot(NamedTuple):
    """A place that holds one value."""

    name: str
    read: Callable[[], Any]
    write: Callable[[Any], None] | None = None


class Reach:
    """Of an object, the attributes that the user's code names.

    A model is taken `whole`, and so is an object on which a library's method is called.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self.tables: list[tuple[str, dict[Any, Any]]] = []
        self.slots: list[Slot] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.modules: list[nn.Module] = []
        self.generators: list[Any] = []
        self.iterators: list[str] = []
        self.too_large: list[str] = []
        self.scheduler_methods: list[str] = []  # bound already, so a capture cannot replace them
        self.names = set(_UNNAMED)
        self._seen: dict[Any, Any] = {}
        self._package = str(getattr(function, "__module__", "")).partition(".")[0]
        named = 0
        # A function that is found late may name attributes of an earlier object.
        while named < (named := len(self.names)):
            self._depths: dict[int, tuple[int, Any]] = {}
            self._functions: deque[FunctionType] = deque()
            self._visit("the step", function, _DEPTH, False)
            for value in arguments:
                self._visit(type(value).__name__, value, _DEPTH, False)
            while self._functions:
                self._function(self._functions.popleft())

    def _is_new(self, value: Any, key: Any = None) -> bool:
        is_new = (id(value), key) not in self._seen
        self._seen[id(value), key] = value
        return is_new

    def _visit(self, name: str, value: Any, depth: int, whole: bool) -> None:
        depth = _DEPTH if isinstance(value, nn.Module | FunctionType) else depth
        if isinstance(value, nests.PLAIN) or self._depths.get(id(value), (-1,))[0] >= depth:
            return
        self._depths[id(value)] = depth, value  # held, so that its id stays its own
        if isinstance(value, Tensor):
            self.tensors.setdefault(id(value), (name, value))
        elif isinstance(value, FunctionType):
            self._functions.append(value)
        elif randomness.is_generator(value):
            self.generators += [value] * self._is_new(value)
        elif isinstance(value, nn.Module):
            self.modules += [value] * self._is_new(value)
            self._table(name, vars(value), depth, True)
            self._visit(type(value).__name__, type(value), depth, False)
        elif isinstance(value, Iterator):
            self.iterators += [name] * (not (whole or isinstance(value, io.IOBase)))
        elif depth:
            self._look_into(name, value, depth - 1, whole)

    def _look_into(self, name: str, value: Any, depth: int, whole: bool) -> None:
        is_array = isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))
        if is_array or isinstance(value, dict | list | tuple | deque | set):
            if (value.size if is_array else len(value)) > _LARGEST:
                self.too_large += [name] * (not whole)
            elif is_array:
                self._slot(value, None, Slot(name, value.tobytes))
            else:
                (self._table if isinstance(value, dict) else self._items)(name, value, depth, whole)
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            self.scheduler_methods += [name] * isinstance(value.__self__, LRScheduler)
            self._visit(name, function := getattr(value, "__func__", None), depth + 1, whole)
            self._visit("self", value.__self__, depth + 1, whole or self._is_hidden(function))
        elif isinstance(value, partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                self._visit(type(part).__name__, part, depth + 1, whole)
        elif isinstance(value, ModuleType):
            if self._is_users(value.__name__, vars(value).get("__file__") or "<frozen"):
                self._attributes(name, value, depth)
        elif isinstance(value, EMA):
            if "decay" in self.names:
                self._entry(f"{name}.decay", vars(value), "_decay", depth)
        elif _home(value) != "amp" or isinstance(value, Optimizer):
            methods = self._members(type(value)).values()
            if (
                _own(value)
                and not _is_tool(value)
                and (whole or any(map(self._is_hidden, methods)))
            ):
                self._table(name, vars(value), depth, True)
                self._visit(type(value).__name__, type(value), _DEPTH, False)
            else:
                self._attributes(name, value, depth)

    def _is_users(self, module: str | None, file: str) -> bool:
        is_home = (module or "").partition(".")[0] == self._package not in ("amp", "torch")
        return is_home or not is_library(file)

    def _is_hidden(self, method: Any) -> bool:
        """Whether it is a library's, whose code is not read."""
        if isinstance(method, FunctionType):
            method = inspect.unwrap(method)
        return isinstance(method, FunctionType) and not self._is_users(
            method.__globals__.get("__name__"), method.__code__.co_filename
        )

    def _slot(self, owner: Any, key: Any, slot: Slot) -> None:
        self.slots += [slot] * self._is_new(owner, key)

    def _table(self, name: str, table: dict[Any, Any], depth: int, whole: bool) -> None:
        if self._is_new(table):
            self.tables.append((name, table))
        for key, item in list(table.items()):
            # A module keeps its children and weights in tables that are no part of their names.
            is_inner = whole and isinstance(item, dict) and str(key).startswith("_")
            self._visit(name if is_inner else f"{name}.{key}", item, depth, whole)

    def _items(self, name: str, items: Any, depth: int, whole: bool) -> None:
        # Each module has this set, which no forward reads, and a slot costs a replay some Python.
        if not (isinstance(items, tuple) or name.endswith(UNSAVED_BUFFERS)):
            write = partial(items.__setitem__, slice(None)) if isinstance(items, list) else None
            self._slot(items, None, Slot(name, partial(tuple, items), write))
        for index, item in enumerate(tuple(items)):
            self._visit(f"{name}[{index}]", item, depth, whole)

    def _members(self, kind: type) -> dict[str, Any]:
        """Those that are named."""
        tables = map(vars, reversed(kind.__mro__))
        return {key: _function_of(own[key]) for own in tables for key in self.names & own.keys()}

    def _attributes(self, name: str, owner: Any, depth: int) -> None:
        own, kind = ({}, owner) if isinstance(owner, type) else (_own(owner), type(owner))
        self._visit(name, own.get("__wrapped__"), depth, False)
        if type(owner).__dictoffset__ and not _is_tool(owner):  # it may get one that is asked for
            self._slot(owner, None, Slot(name, partial(_count_among, self.names, own)))
        for key in sorted(self.names & own.keys()):
            self._entry(f"{name}.{key}", own, key, depth)
        for key, found in sorted(self._members(kind).items()):
            is_value = type(found) is MemberDescriptorType or not hasattr(type(found), "__get__")
            if isinstance(found, FunctionType):
                self._visit(key, found, depth, False)
                if key == "forward" or not self._is_hidden(found):
                    read = partial(_method_of, kind, key)
                    self._slot(kind, key, Slot(f"{kind.__name__}.{key}", read))
            elif is_value and key not in own and not key.startswith("__"):
                read = partial(getattr, owner, key, _ABSENT)
                self._slot(owner, key, Slot(f"{name}.{key}", read))
                self._visit(f"{name}.{key}", read(), depth, False)

    def _entry(self, name: str, table: dict[str, Any], key: str, depth: int) -> None:
        read, write = partial(table.get, key, _ABSENT), partial(table.__setitem__, key)
        self._slot(table, key, Slot(name, read, write))
        self._visit(name, table[key], depth, False)

    def _function(self, function: FunctionType) -> None:
        self._visit(function.__name__, vars(function).get("__wrapped__"), _DEPTH, False)
        code = function.__code__
        if not self._is_users(function.__globals__.get("__name__"), code.co_filename):
            return
        attributes, variables, imports = _names_in(code)
        self.names |= attributes
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            read = partial(getattr, cell, "cell_contents")
            try:
                value = read()
            except ValueError:  # not assigned yet
                continue
            self._slot(cell, None, Slot(name, read, partial(setattr, cell, "cell_contents")))
            self._visit(name, value, _DEPTH, False)
        for name in sorted(variables & function.__globals__.keys()):
            self._entry(name, function.__globals__, name, _DEPTH)
        for name in sorted(imports):
            self._visit(name, sys.modules.get(name), _DEPTH, False)
        for defaults in (function.__defaults__, function.__kwdefaults__):
            self._visit("a default argument", defaults, _DEPTH, False)


def _home(value: Any) -> str:
    return str(type(value).__module__).partition(".")[0]


def _is_tool(value: Any) -> bool:
    """Never taken whole. The updates of amp's optimizers, and schedulers, run on every replay."""
    if isinstance(value, Optimizer):
        return engine_of(value) is not None
    return _home(value) == "torch" or isinstance(value, type | LRScheduler)


def _own(value: Any) -> Any:
    """Its `__dict__`, with no call of a `__getattr__`."""
    return vars(value) if type(value).__dictoffset__ else {}


def _count_among(names: set[str], table: dict[str, Any]) -> int:
    return len(names & table.keys())


def _method_of(kind: type, name: str) -> Any:
    found = getattr(kind, name, None)
    return getattr(found, "__func__", found)  # a class method is bound anew each time


def _function_of(member: Any) -> Any:
    inner = member.fget if isinstance(member, property) else member
    inner = inner.__func__ if isinstance(inner, staticmethod | classmethod) else inner
    return inner if isinstance(inner, FunctionType) else member


@lru_cache(1024)
def _names_in(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """Of attributes, of globals and of imported modules. `output.loss` is no global `loss`."""
    attributes, variables, imports = found = set[str](), set[str](), set[str]()
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasname:
            is_global = step.opname.endswith(("_GLOBAL", "LOAD_NAME"))
            kind = variables if is_global else attributes
            (imports if step.opname == "IMPORT_NAME" else kind).add(step.argval)
    if {"getattr", "hasattr", "setattr", "vars"} & variables:
        attributes.update(const for const in code.co_consts if isinstance(const, str))
    for inner in (const for const in code.co_consts if isinstance(const, CodeType)):
        list(map(set.update, found, _names_in(inner)))
    return found
