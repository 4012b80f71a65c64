"""Cast the floating-point tensors inside any nesting of containers."""

import copy
import dataclasses
from collections import UserDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

# Not the 8-bit floats: those are storage formats, and come with scales.
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)

# A container of nothing but these takes one short pass.
_FLAT = frozenset({Tensor, type(None), bool, int, float, str})
# A module's .to would convert it in place.
_LEFT_ALONE = (type(None), str, int, float, type, nn.Module)

_is_tensor = type.__instancecheck__.__get__(Tensor)

Items = dict[Any, Any]
Dtypes = tuple[torch.dtype, ...]


def cast_floats(value: Any, dtype: torch.dtype, *, only: torch.dtype | None = None) -> Any:
    """Return `value` with its floating tensors, or those of dtype `only`, cast to `dtype`.

    Containers keep their type and are never modified; one with nothing to cast is returned
    itself. Any other object is asked for `.to(dtype)` if it has that and `only` is None.
    """
    wanted = FLOAT_DTYPES if only is None else (only,)
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in wanted and value.dtype != dtype else value
    if torch.compiler.is_dynamo_compiling() or (items := _items(value)) is None:
        cast = _cast_tree(value, dtype, wanted)
        return value if cast is None else cast
    if not _FLAT.issuperset(map(type, items.values())):
        return _cast_graph(_Node(value, items), dtype, wanted)
    todo = {*wanted} - {dtype}
    changed = {k: v.to(dtype) for k, v in items.items() if type(v) is Tensor and v.dtype in todo}
    return _rebuild(value, items, changed) if changed else value


def cast_arguments(
    args: tuple[Any, ...], kwargs: dict[str, Any], dtype: torch.dtype, wanted: Dtypes = FLOAT_DTYPES
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The same for the arguments of a call, and quicker if they are plain tensors."""
    if torch.compiler.is_dynamo_compiling():
        return _cast_tree((args, kwargs), dtype, wanted) or (args, kwargs)
    values = (*args, *kwargs.values())
    if not _FLAT.issuperset(map(type, values)):
        return _cast_graph(_Node((args, kwargs), {0: args, 1: kwargs}), dtype, wanted)
    cast = [v.to(dtype) if type(v) is Tensor and v.dtype in wanted else v for v in values]
    return tuple(cast[: len(args)]), dict(zip(kwargs, cast[len(args) :], strict=True))


def tensors_in(values: Sequence[Any]) -> list[Tensor]:
    """The plain ones among the values, and inside them."""
    return list(filter(_is_tensor, values)) if set(map(type, values)) <= _FLAT else _inside(values)


def _inside(values: Sequence[Any]) -> list[Tensor]:
    found, seen = list(values), set()
    for value in found:
        if id(value) not in seen and (items := _items(value)):
            seen.add(id(value))
            found += items.values()
    return [value for value in found if type(value) is Tensor]


def _cast_leaf(value: Any, dtype: torch.dtype, wanted: Dtypes) -> Any:
    """The cast value, or None if it stays."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.dtype in wanted and value.dtype != dtype else None
    if wanted != FLOAT_DTYPES or isinstance(value, _LEFT_ALONE):
        return None
    return value.to(dtype) if callable(getattr(value, "to", None)) else None


def _cast_tree(value: Any, dtype: torch.dtype, wanted: Dtypes) -> Any:
    """The cast value, or None if it stays. torch.compile can follow this, but no cycle."""
    items = _items(value)
    if items is None:
        return _cast_leaf(value, dtype, wanted)
    cast = {key: _cast_tree(item, dtype, wanted) for key, item in items.items()}
    changed = {key: item for key, item in cast.items() if item is not None}
    return _rebuild(value, items, changed) if changed else None


@dataclasses.dataclass(eq=False)
class _Node:
    """A container among others, which may share it or be held by it."""

    value: Any
    items: Items
    # The items to replace: by a cast one, or by the copy of a node.
    changed: Items = dataclasses.field(default_factory=dict)
    copy: Any = None

    def new_items(self) -> Items:
        return {k: v.result() if type(v) is _Node else v for k, v in self.changed.items()}

    def result(self) -> Any:
        if self.copy is None:
            self.copy = self.value  # What a cycle of read-only mappings leads back to.
            self.copy = _rebuild(self.value, self.items, self.new_items())
        return self.copy


def _cast_graph(root: _Node, dtype: torch.dtype, wanted: Dtypes) -> Any:
    """Visits each container once. The copies refer to each other as the originals do."""
    known, nodes = {id(root.value): root}, [root]
    # Not in the nodes, where they would keep the tensors alive until a garbage collection.
    holders: dict[_Node, list[tuple[_Node, Any]]] = defaultdict(list)
    for node in nodes:
        for key, item in node.items.items():
            if id(item) not in known and (items := _items(item)) is not None:
                known[id(item)] = _Node(item, items)
                nodes.append(known[id(item)])
            if id(item) in known:
                holders[known[id(item)]].append((node, key))
            elif (cast := _cast_leaf(item, dtype, wanted)) is not None:
                node.changed[key] = cast

    to_copy = [node for node in nodes if node.changed]
    for node in to_copy:
        for holder, key in holders[node]:
            if not holder.changed:
                to_copy.append(holder)
            holder.changed[key] = node

    # These are filled last, so that a cycle finds their copies.
    writable = [node for node in to_copy if _is_writable(node.value)]
    for node in writable:
        node.copy = _shallow_copy(node.value)
    for node in writable:
        _write(node.copy, node.new_items())
    return root.result() if to_copy else root.value


def _items(value: Any) -> Items | None:
    """None for what is no container."""
    if isinstance(value, (Tensor, *_LEFT_ALONE)):
        return None
    if isinstance(value, (list, tuple, deque)):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, SimpleNamespace):
        return dict(vars(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuild(value: Any, items: Items, changed: Items) -> Any:
    kind, items = type(value), {**items, **changed}
    if kind in (list, tuple):
        return kind(items.values())
    if kind in (dict, MappingProxyType):
        return kind(items)
    if isinstance(value, tuple):
        return _rebuild_tuple(value, list(items.values()))
    is_record = isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)
    if is_record and torch.compiler.is_dynamo_compiling():
        return kind(**items)  # torch.compile follows constructors, but not the copy module.
    if _is_writable(value):
        return _write(_shallow_copy(value), changed)
    # A shallow copy of a mapping would share its storage, wherever that is. The memo swaps items.
    return copy.deepcopy(value, {id(value[key]): item for key, item in items.items()})


def _is_writable(value: Any) -> bool:
    return isinstance(value, (dict, UserDict)) or not isinstance(value, (tuple, Mapping))


def _shallow_copy(value: Any) -> Any:
    """It keeps the attributes, and asks nothing of a subclass's constructor."""
    result = copy.copy(value)
    if getattr(value, "__dict__", None) is value:
        result.__dict__ = result
    return result


def _write(container: Any, changed: Items) -> Any:
    is_indexed = isinstance(container, (list, deque, dict, UserDict))
    for key, item in changed.items():
        if is_indexed:
            container[key] = item
        else:
            object.__setattr__(container, key, item)  # Frozen dataclasses too.
    return container


def _rebuild_tuple(value: tuple[Any, ...], items: list[Any]) -> Any:
    kind: Any = type(value)
    if hasattr(kind, "n_sequence_fields"):  # torch.return_types
        return kind(items)
    if hasattr(kind, "_fields") and torch.compiler.is_dynamo_compiling():
        return kind(*items)
    result = tuple.__new__(kind, items)
    if hasattr(value, "__dict__"):
        vars(result).update(vars(value))
    return result
