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


def without_memory(kind: Any, like: Tensor, device: torch.device) -> Any:
    """An fp32 tensor of that class, whose `__torch_dispatch__` has to serve every op."""
    layout = like.shape, like.stride(), like.storage_offset()
    with torch.inference_mode(False):  # a view shares the version counter of its base
        return Tensor._make_wrapper_subclass(kind, *layout, dtype=torch.float32, device=device)


def _receives(op: Any) -> bool:
    """A collective that fills its first argument. Only its name says so."""
    return op.namespace == "c10d" and op._opname.endswith("_")


def written_by(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    for place, argument in enumerate(op._schema.arguments):
        is_marked = argument.alias_info is not None and argument.alias_info.is_write
        if is_marked or (place == 0 and _receives(op)):
            value = args[place] if place < len(args) else kwargs.get(argument.name)
            yield from _pytree.tree_leaves(value)


def finished(op: Any, result: Any) -> Any:
    """The `result` of `op`, once all that it writes can be read."""
    if _receives(op) and (work := result[-1] if isinstance(result, tuple) else result) is not None:
        torch.distributed.Work.unbox(work).wait()
    return result


def offsets_of(tensor: Any) -> tuple[int, ...]:
    """Where this rank's part of a DTensor begins in the whole. Zeros for any other tensor."""
    if not is_sharded(tensor):
        return (0,) * tensor.dim()
    return tuple(tensor.__create_chunk_list__()[0].offsets)
