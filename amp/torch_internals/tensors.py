"""Private facts about tensors and their memory."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import filterfalse
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

_P = ParamSpec("_P")
_R = TypeVar("_R")

version_of: Callable[[Tensor], int] = attrgetter("_version")
is_view: Callable[[Tensor], bool] = Tensor._is_view
copy_each = torch._foreach_copy_
zero_each = torch._foreach_zero_

# A context in which no subclass's `__torch_function__` runs.
UNWATCHED: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass

# How many tensors share a storage, asked by the handle of a storage that the caller keeps alive.
storage_handle: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
storage_users: Callable[[int], int] = torch._C._storage_Use_Count
# The same for all Python objects of one tensor.
tensor_handle: Callable[[Tensor], int] = attrgetter("_cdata")


def tensors_sharing(tensor: Tensor) -> int:
    """How many have its memory, itself among them."""
    storage = tensor.untyped_storage()
    return storage_users(storage_handle(storage)) - 1


def within(context: Any, function: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """On one line, so that no interrupt falls between the work and the end of the context."""
    with context: return function(*args, **kwargs)  # noqa: E701  # fmt: skip


def ignoring_subclasses(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For amp's own work on its tensor classes, which notice everyone else's."""

    @functools.wraps(function)
    def run(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        with UNWATCHED(): return function(*args, **kwargs)  # noqa: E701  # fmt: skip

    return run


@contextmanager
def uncounted_writes(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Afterwards their version counters are as they were."""
    counted = tuple(filterfalse(Tensor.is_inference, tensors))
    versions = tuple(map(version_of, counted))
    try:
        yield
    finally:
        torch._C._autograd._unsafe_set_version_counter(counted, versions)


def have_aliases(tensors: Sequence[Tensor]) -> bool:
    """Whether any is sparse, or shares its memory with another tensor."""
    if any(map(attrgetter("is_sparse"), tensors)):
        return True
    storages = list(map(Tensor.untyped_storage, tensors))  # each is one more user
    return max(map(storage_users, map(storage_handle, storages)), default=0) > 2


def is_sharded(tensor: object) -> bool:
    """Whether this is a DTensor, without paying for the import where nothing made one."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_traced(tensor: Tensor) -> bool:
    """Whether it only stands for a tensor, while torch traces or plans memory."""
    return isinstance(tensor, (FakeTensor, FunctionalTensor))


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor as it is."""
    return tensor._local_tensor if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def instances_in(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """Among the arguments that a `__torch_function__` is given."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, list | tuple):
            yield from instances_in(kind, value, {})
        elif isinstance(value, kind):
            yield value


def saved_by(node: Any) -> Iterator[Tensor]:
    """What a node of a graph keeps for its backward, without recomputing or unpacking any of it."""
    kind: Any = type(node)
    for name in _saved_names(kind):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # an earlier backward has freed it
            continue
        for each in saved if isinstance(saved, tuple) else [saved]:
            if isinstance(kept := getattr(each, "data", None), Tensor):
                yield kept


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


@ignoring_subclasses
def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that it is a view of."""
    return tensor._base
