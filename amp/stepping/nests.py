"""Takes nested arguments and results apart, and puts other tensors in their places."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from enum import Enum
from numbers import Number
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# Values that cannot change, so that equal ones mean the same.
PLAIN = (type(None), bool, int, float, Number, str, bytes, Enum, torch.dtype, torch.device)
_DEEPEST = 16  # a container may hold itself


def items_of(value: Any) -> dict[Any, Any] | None:
    """None for a leaf."""
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict | UserDict):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def flatten(value: Any, leaves: list[Any], depth: int = _DEEPEST) -> object:
    """Add the leaves to the list, and return what is equal for all values of this structure."""
    if not depth or isinstance(value, Tensor) or (items := items_of(value)) is None:
        leaves.append(value)
        return None
    return type(value), *items, *[flatten(item, leaves, depth - 1) for item in items.values()]


def leaves_of(value: Any) -> list[Any]:
    flatten(value, leaves := list[Any]())
    return leaves


def mapped(change: Callable[[Any], Any], value: Any, depth: int = _DEEPEST) -> Any:
    """New containers of the same types, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if not depth or (items := items_of(value)) is None:
        return value
    new = {key: mapped(change, item, depth - 1) for key, item in items.items()}
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    result = copy.copy(value)
    if isinstance(value, UserDict):  # a subclass's copy may share it
        result.data = {}
    for key, item in new.items():
        if isinstance(value, list | dict | UserDict):
            result[key] = item
        else:
            object.__setattr__(result, key, item)
    return result


class Contents:
    """What the containers in a value hold now."""

    def __init__(self, value: Any) -> None:
        self._saved: list[tuple[Any, dict[Any, Any]]] = []
        self._save(value, _DEEPEST)

    def _save(self, value: Any, depth: int) -> None:
        if depth and not isinstance(value, Tensor) and (items := items_of(value)) is not None:
            self._saved.append((value, dict(items)))
            for item in items.values():
                self._save(item, depth - 1)

    def changed(self) -> list[tuple[Any, dict[Any, Any]]]:
        def ids(items: Any) -> list[Any]:
            return [*items, *map(id, items.values())]

        return [(each, old) for each, old in self._saved if ids(items_of(each)) != ids(old)]

    def put_back(self) -> None:
        for container, items in self.changed():
            if isinstance(container, list):
                container[:] = items.values()
            elif isinstance(container, dict | UserDict | SimpleNamespace):
                table = vars(container) if isinstance(container, SimpleNamespace) else container
                table.clear()
                table.update(items)
            else:
                for key, item in items.items():
                    object.__setattr__(container, key, item)


def is_opaque(leaf: Any) -> bool:
    return not isinstance(leaf, (Tensor, *PLAIN))


def distinct_tensors(leaves: list[Any]) -> list[Tensor]:
    return list({id(leaf): leaf for leaf in leaves if isinstance(leaf, Tensor)}.values())


def signature(structure: object, leaves: list[Any]) -> object:
    """Equal for calls that differ only in the values of their tensors."""
    places: dict[int, int] = {}  # code may ask whether two arguments are one tensor

    def describe(leaf: Any) -> object:
        if not isinstance(leaf, Tensor):
            return type(leaf), id(leaf) if is_opaque(leaf) else leaf
        layout = (leaf.shape, leaf.stride()) if is_dense(leaf) else None
        place = places.setdefault(id(leaf), len(places))
        return type(leaf), leaf.dtype, leaf.device, leaf.requires_grad, layout, place

    return structure, *map(describe, leaves)


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested
