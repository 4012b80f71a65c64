"""Embeddings of a half table on a CPU, with their gradients added up in fp32.

torch's CPU kernels add them in half, where the sum for a frequent token stops growing: in bf16
after 256 equal terms. Its GPU kernels add in fp32, but have no bf16 gradient for the
weights of a bag's samples.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from amp.casting import lists, operands
from amp.casting.operands import Args, Kwargs
from amp.torch_internals import casting as internals

_TABLE, _INDICES = (0, "weight"), (1, "indices")
_BY_FREQUENCY, _SAMPLE_WEIGHTS = (3, "scale_grad_by_freq"), (6, "per_sample_weights")

# Widening a table of up to this many rows costs less than finding those in use.
_MAX_WHOLE_ROWS = 1024

# Bound before any wrapper is installed.
_index_select = torch.index_select


def run(name: str, op: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    padding_slot, sparse_slot = lists.LOOKUPS[name]
    table, indices, padding, sparse = (
        operands.get(args, kwargs, slot) for slot in (_TABLE, _INDICES, padding_slot, sparse_slot)
    )
    # A bag also adds in forward, and a checkpoint has to recompute the very same values.
    trains = table.requires_grad and (torch.is_grad_enabled() or name == "embedding_bag")
    if sparse or not trains or not indices.numel():
        return op(*args, **kwargs)

    if _can_pick_rows(table, indices) and len(table) > _MAX_WHOLE_ROWS:
        # Only the rows in use are widened, however large the table.
        rows, indices = torch.unique(indices, return_inverse=True)
        args, kwargs = operands.put(args, kwargs, _TABLE, _index_select(table, 0, rows))
        args, kwargs = operands.put(args, kwargs, _INDICES, indices)
        if padding is not None and (padding >= 0 or name == "embedding_bag"):
            found = (rows == padding % len(table)).nonzero()
            absent = None if name == "embedding_bag" else -1
            padding = int(found) if len(found) else absent
            args, kwargs = operands.put(args, kwargs, padding_slot, padding)
    args, kwargs = operands.convert(args, kwargs, Tensor.float)
    result = op(*args, **kwargs)
    if isinstance(result, tuple):
        return result[0].to(table.dtype), *result[1:]
    return result.to(table.dtype)


def trains_sample_weights(args: Args, kwargs: Kwargs) -> bool:
    weights = operands.get(args, kwargs, _SAMPLE_WEIGHTS)
    return weights is not None and weights.requires_grad


def run_weighted_bag(op: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
    """An fp32 bag over a table with one row for each sample, which takes no wait to make."""
    padding_slot, sparse_slot = lists.LOOKUPS["embedding_bag"]
    slots = _TABLE, _INDICES, _BY_FREQUENCY, sparse_slot, padding_slot
    table, indices, by_frequency, sparse, padding = (operands.get(args, kwargs, s) for s in slots)
    padding = -1 if padding is None else padding % len(table)
    rows = torch.embedding(table, indices.flatten(), padding, bool(by_frequency), bool(sparse))
    rows = rows.masked_fill(indices.reshape(-1, 1) == padding, 0)
    positions = torch.arange(len(rows), dtype=indices.dtype, device=indices.device)
    for slot, value in zip(
        slots, (rows, positions.view_as(indices), False, False, None), strict=True
    ):
        if operands.get(args, kwargs, slot) is not None:
            args, kwargs = operands.put(args, kwargs, slot, value)
    args, kwargs = operands.convert(args, kwargs, Tensor.float)
    bags, *rest = op(*args, **kwargs)
    return bags.to(table.dtype), *rest


def _can_pick_rows(table: Tensor, indices: Tensor) -> bool:
    """How many there are depends on the data, which a tracer or a subclass cannot follow."""
    return (
        not internals.is_transforming()
        and type(table) in (Tensor, nn.Parameter)
        and type(indices) is Tensor
        and not indices.is_nested
    )
