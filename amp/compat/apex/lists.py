"""`amp.lists`: the O1 lists as Apex lays them out. An edit registers the function."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from amp import casting
from amp.casting import lists
from amp.casting.decorators import ListName

# Written in Python by torch, and in fp32 through the listed ops that they call.
_FP32_BY_THEIR_OPS = (
    "cross_entropy",
    "grid_sample",
    "interpolate",
    "softmin",
)

_DEFAULTS: dict[str, ListName] = {
    **dict.fromkeys(lists.PROMOTE, "promote"),
    **dict.fromkeys((*lists.FP32, *lists.ALWAYS_FP32, *_FP32_BY_THEIR_OPS), "float"),
    **dict.fromkeys(lists.HALF, "half"),
}


def _members(owner: Any, path: str, list_name: ListName) -> list[str]:
    defaults = {name.removeprefix(f"{path}."): on for name, on in _DEFAULTS.items()}
    current = defaults | casting.registered_functions(owner)
    return [name for name, on in current.items() if on == list_name and hasattr(owner, name)]


def _registering(edit: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: CastList, *args: Any) -> Any:
        before = set(self)
        result = edit(self, *args)
        for name in set(self) - before:
            casting.register_function(self.owner, name, self.list_name)
        for name in before - set(self):
            self.take_off(name)
        return result

    return method


class CastList(list[str]):
    """The names of one namespace that are on one list."""

    def __init__(self, owner: Any, path: str, list_name: ListName) -> None:
        super().__init__(_members(owner, path, list_name))
        self.owner, self.path, self.list_name = owner, path, list_name

    append, extend = _registering(list.append), _registering(list.extend)
    insert = _registering(list.insert)
    pop, clear = _registering(list.pop), _registering(list.clear)
    __setitem__, __delitem__ = _registering(list.__setitem__), _registering(list.__delitem__)
    __iadd__ = _registering(list.__iadd__)

    def remove(self, name: str) -> None:
        """A function that is not on the list is no error: Apex's had a few more, such as gelu."""
        if not hasattr(self.owner, name):
            raise ValueError(f"{self.owner.__name__} has no function named {name!r}.")
        if name in self:
            del self[self.index(name)]

    def take_off(self, name: str) -> None:
        if name in _members(self.owner, self.path, self.list_name):  # else it has moved already
            casting.register_function(self.owner, name, "none")


def _cast_list(list_name: ListName) -> property:
    def read(self: Overrides) -> CastList:
        return CastList(self.MODULE, self.path, list_name)

    def write(self: Overrides, names: Iterable[str]) -> None:
        read(self)[:] = names

    return property(read, write)


class Overrides(ModuleType):
    """Its lists are read afresh each time, so they follow `register_*` and `amp.reset`."""

    FP16_FUNCS = _cast_list("half")
    FP32_FUNCS = _cast_list("float")
    CASTS = SEQUENCE_CASTS = _cast_list("promote")

    def __init__(self, name: str, owner: Any, path: str) -> None:
        super().__init__(f"apex.amp.lists.{name}")
        self.MODULE, self.path = owner, path


functional_overrides = Overrides("functional_overrides", torch.nn.functional, "nn.functional")
tensor_overrides = Overrides("tensor_overrides", torch.Tensor, "Tensor")
torch_overrides = Overrides("torch_overrides", torch, "")
OVERRIDES = (functional_overrides, tensor_overrides, torch_overrides)

# Only amp.init() bans anything, and not if a script has emptied this list.
vars(functional_overrides)["BANNED_FUNCS"] = [("binary_cross_entropy", "unsafe on half tensors")]
