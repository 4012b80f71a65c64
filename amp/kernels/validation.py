"""Says what is wrong with the tensors given to a kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from amp.kernels.codes import groups_in
from amp.kernels.formats import HALF_DTYPES, HISTOGRAM_BINS, sum_dtype
from amp.kernels.groups import Group, group_rows, memory_order_of
from amp.kernels.op import Op
from amp.kernels.overlap import find_overlap

_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64, torch.complex64, torch.complex128)

# The dtype (None for that of sums), and the size as a constant plus so many per row.
_SHARED: dict[str, tuple[torch.dtype | None, int, int]] = {
    "scale": (torch.float32, 1, 0),
    "lr": (torch.float32, 1, 0),
    "skip": (torch.int32, 1, 0),
    "found_inf": (torch.int32, 1, 0),
    "sum_sq": (None, 1, 0),
    "total": (None, 1, 0),
    "stats": (None, 0, 2),
    "sums": (None, 0, 2),
    "rounding": (torch.int64, 2, 0),
    "state_rounding": (torch.int64, 2, 0),
    "histogram": (torch.int64, 0, HISTOGRAM_BINS),
}


class OverlapError(ValueError):
    """A tensor that would be written shares memory with another. Nothing was changed."""


def check_lengths(op: Op, lists: Sequence[Any]) -> Sequence[Tensor]:
    """Check the outline of `lists`, and return the first list."""
    if len(lists) != len(op.columns):
        raise ValueError(
            f"{op.name} takes {len(op.columns)} tensor lists ({', '.join(op.columns)}), "
            f"not {len(lists)}"
        )
    for index, (name, column) in enumerate(zip(op.columns, lists, strict=True)):
        if column is None and index in op.optional:
            continue
        if not isinstance(column, list | tuple):
            raise TypeError(
                f"{op.name}: `{name}` must be a list of tensors, not {type(column).__name__}"
            )
        if len(column) != len(lists[0]):
            raise ValueError(
                f"{op.name}: `{name}` has {len(column)} tensors but `{op.columns[0]}` has "
                f"{len(lists[0])}; give every list one tensor per row"
            )
    if lists[0] and not isinstance(lists[0][0], Tensor):
        check_row(op, lists, 0)
    return lists[0]


def check_numbers(op: Op, numbers: Sequence[float], keys: Sequence[int] | None, rows: int) -> None:
    if len(numbers) != len(op.numbers):
        raise ValueError(
            f"{op.name} takes {len(op.numbers)} numbers ({', '.join(op.numbers)}), "
            f"not {len(numbers)}"
        )
    for name, number in zip(op.numbers, numbers, strict=True):
        if not isinstance(number, (float, int, Real, Tensor)):
            raise TypeError(f"{op.name}: `{name}` is {type(number).__name__}; pass a number")
    if keys is not None and len(keys) != rows:
        raise ValueError(f"{op.name}: {len(keys)} keys for {rows} rows; give one key per row")


def check_rows(op: Op, lists: Sequence[Any], rows: Sequence[int]) -> list[Group]:
    """Check some rows of one device, and return them as `reference.run` takes them."""
    groups = group_rows(lists, rows, op)
    for group in groups:
        check_row(op, lists, group.rows[0])  # the others differ in nothing that could be wrong
    if clash := find_overlap(groups, op.written):
        refuse_overlap(op, *clash)
    return groups


def check_row(op: Op, lists: Sequence[Any], row: int) -> None:
    """Find whatever would stop the torch reference half way through."""
    first, first_name = lists[0][row], f"{op.columns[0]}[{row}]"
    for index, column in enumerate(lists):
        tensor = None if column is None else column[row]
        if tensor is None and index in op.optional:
            continue
        name = f"{op.name}: {op.columns[index]}[{row}]"
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is {type(tensor).__name__}; pass a tensor")
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device} but {first_name} on {first.device}; "
                "move the tensors of one row to one device"
            )
        if op.holds_codes(index) or op.holds_scales(index):
            shape = first.shape if index < op.dense else (groups_in(first.numel()),)
            _check_bytes(name, tensor, tuple(shape), first)
            continue
        if index >= op.dense:
            if tensor.numel() != 1:
                raise ValueError(f"{name} has {tensor.numel()} elements; pass exactly one")
            continue
        if tensor.shape != first.shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} but {first_name} has "
                f"{tuple(first.shape)}; the tensors of one row must have one shape"
            )
        remainder = op.columns[index] == "companion" and tensor.dtype == torch.int16
        if remainder and lists[index - 1][row].dtype == torch.bfloat16:
            continue
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"{name} has dtype {tensor.dtype}; pass floating-point tensors")
        if tensor.is_complex() != first.is_complex():
            raise TypeError(
                f"{name} has dtype {tensor.dtype} but {first_name} has {first.dtype}; "
                "the tensors of one row must be all real or all complex"
            )
        if tensor.layout not in (torch.strided, torch.sparse_coo):
            raise TypeError(f"{name} has layout {tensor.layout}; use to_dense() or to_sparse_coo()")
        if index in op.written:
            _check_writable(op, name, tensor, [c[row] for c in lists if c is not None])


def _check_bytes(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor) -> None:
    if first.is_complex():
        raise TypeError(f"{name} holds real numbers, but its row is complex; use fp32 state")
    fits = (tensor.dtype, tensor.layout, tensor.shape) == (torch.uint8, torch.strided, shape)
    if not fits or memory_order_of(tensor.shape, tensor.stride()) is None:
        raise ValueError(f"{name} must be a uint8 tensor of shape {shape}, with no gaps")


def _check_writable(op: Op, name: str, tensor: Tensor, row: Sequence[Tensor | None]) -> None:
    if tensor.is_sparse:
        if not all(other is None or other.is_sparse for other in row):
            raise ValueError(f"{name} is sparse but its row is not; write to a dense tensor")
        if op.name not in ("scale", "axpby"):
            raise ValueError(f"{name} is sparse, which a weight cannot be; use to_dense()")
    elif tensor.is_conj():
        raise ValueError(f"{name} is a conjugate view; write to its resolve_conj()")
    elif tensor.numel() and any(
        size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(f"{name} is expanded, so its elements share memory; write to a clone()")


def refuse_overlap(op: Op, column: int, row: int, other_column: int, other_row: int) -> NoReturn:
    raise OverlapError(
        f"{op.name}: {op.columns[column]}[{row}] and {op.columns[other_column]}[{other_row}] "
        "share memory and one of them is written; list each tensor once, or clone one of them"
    )


def check_shared(op: Op, shared: Mapping[str, Tensor], rows: int) -> None:
    for name in op.needs:
        if name not in shared:
            raise TypeError(f"{op.name} needs the tensor `{name}`; pass it by keyword")
    for name, tensor in shared.items():
        if name not in _SHARED:
            raise TypeError(f"no kernel takes `{name}`; use one of {', '.join(_SHARED)}")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"`{name}` is {type(tensor).__name__}; pass a tensor")
        dtype, fixed, per_row = _SHARED[name]
        dtype, size = dtype or sum_dtype(tensor.device), fixed + per_row * rows
        if tensor.dtype != dtype or tensor.numel() != size or not tensor.is_contiguous():
            raise ValueError(f"`{name}` must be a contiguous {dtype} tensor of {size} element(s)")
