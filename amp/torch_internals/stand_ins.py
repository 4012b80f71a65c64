"""What it takes to make a tensor that stands for values which are kept in another form."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from amp.torch_internals.tensors import is_sharded

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
CONVERT: Any = torch.ops.aten._to_copy.default
map_only: Callable[..., Any] = _pytree.tree_map_only


def without_memory(kind: Any, shape: Sequence[int], device: torch.device) -> Any:
    """An fp32 tensor of that class, whose `__torch_dispatch__` has to serve every op."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=torch.float32, device=device)


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for place, argument in enumerate(op._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from _pytree.tree_leaves(value)


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins in the whole. Zeros for any other tensor."""
    if not is_sharded(tensor):
        return (0,) * tensor.dim()
    return tuple(tensor.__create_chunk_list__()[0].offsets)
