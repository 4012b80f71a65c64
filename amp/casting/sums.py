"""Sums over repeated indices, made in fp32, in forward and in the gradient of a read.

torch adds the terms to a half element one by one, on a GPU with atomics. Such a sum stops growing
after 256 equal terms in bf16, and 2048 in fp16.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.casting import concerns, lists, operands, widening
from amp.casting.operands import Args, Kwargs

Op = Callable[..., Any]

_INPUT, _DIM, _INDEX, _SOURCE = (0, "input"), (1, "dim"), (2, "index"), (3, "source")

# A sum of so few terms loses next to nothing. A router's choice of experts is one.
_FEW = 8

# Bound before any wrapper is installed.
_index_add_, _index_put_, _scatter_add_ = Tensor.index_add_, Tensor.index_put_, Tensor.scatter_add_
_index_select, _gather = torch.index_select, torch.gather


def add(name: str, op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    """`index_add`, in place or not. A mixture of experts calls it often, on a large tensor."""
    total, dim, index, source = (
        operands.get(args, kwargs, slot) for slot in (_INPUT, _DIM, _INDEX, _SOURCE)
    )
    if not isinstance(index, Tensor) or _is_few(index.numel()):
        return op(*args, **kwargs)
    in_place = name.endswith("_")
    refused = in_place and total.is_leaf and total.requires_grad
    if refused or not widening.can_use_function(*tensors) or not _fit(total, dim, index, source):
        return widening.run(name, op, args, kwargs, tensors)
    alpha = kwargs.get("alpha", 1)
    return _IndexAdd.apply(total if in_place else total.clone(), dim, index, source, alpha)


def read(name: str, op: Op, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
    if not concerns.needs_gradient(tensors[0]) or not _may_repeat(name, args, kwargs):
        return op(*args, **kwargs)
    if name in ("index_select", "gather") and widening.can_use_function(*tensors):
        x, dim, index = (operands.get(args, kwargs, slot) for slot in (_INPUT, _DIM, _INDEX))
        if x.dim() and not kwargs.get("sparse_grad"):
            return _Read.apply(x, dim, index, name == "gather")
    return widening.run(name, op, args, kwargs, tensors)


def _is_few(count: int) -> bool:
    return isinstance(count, int) and count <= _FEW  # A symbolic size may be any.


def _may_repeat(name: str, args: Args, kwargs: Kwargs) -> bool:
    """Whether one element of the input may be read many times."""
    given = operands.get(args, kwargs, lists.REPEATED_READS[name])
    if name == "pad":
        return not all(map(_is_few, given))
    if not isinstance(given, Tensor):
        return False  # repeat_interleave with one count is an expand, which sums in fp32.
    if name in ("gather", "take_along_dim"):
        dim = operands.get(args, kwargs, _DIM if name == "gather" else (2, "dim"))
        if isinstance(dim, int) and given.dim():
            return not _is_few(given.size(dim))
    return name not in ("index_select", "take") or not _is_few(given.numel())


def _fit(total: Tensor, dim: int, index: Tensor, source: Tensor) -> bool:
    """If not, torch is left to say what is wrong."""
    if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64) or not total.dim():
        return False
    shape = list(total.shape)
    shape[dim] = len(index)
    return list(source.shape) == shape and source.dtype is total.dtype


def _add_rows(total: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float = 1) -> Tensor:
    """`index_add_` at a cost that follows the smaller of the two tensors, and with no wait."""
    if total.numel() <= source.numel():
        return total.copy_(_index_add_(total.float(), dim, index, source.float(), alpha=alpha))
    # Of the rows with one index, any one gets their sum, and the others add zero.
    rows = torch.arange(len(index), dtype=index.dtype, device=index.device)
    chosen = _index_put_(index.new_empty(total.size(dim)), (index,), rows)[index]
    sums = source.new_zeros(source.shape, dtype=torch.float32)
    _index_add_(sums, dim, chosen, source.float(), alpha=alpha)
    return _index_add_(total, dim, index, sums.to(total.dtype))


class _IndexAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, total: Tensor, dim: int, index: Tensor, source: Tensor, alpha: float
    ) -> Tensor:
        ctx.mark_dirty(_add_rows(total, dim, index, source, alpha))
        ctx.save_for_backward(index)
        ctx.dim, ctx.alpha = dim, alpha
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows = None
        if ctx.needs_input_grad[3]:
            rows = grad.index_select(ctx.dim, *ctx.saved_tensors)
            rows = rows if ctx.alpha == 1 else rows * ctx.alpha
        return grad, None, None, rows, None


class _Read(torch.autograd.Function):
    """`index_select` or `gather`, with no fp32 copy of the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor, gathers: bool) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape, ctx.dim, ctx.gathers = x.shape, dim, gathers
        return (_gather if gathers else _index_select)(x, dim, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (index,) = ctx.saved_tensors
        if ctx.gathers:
            total = grad.new_zeros(ctx.shape, dtype=torch.float32)
            total = _scatter_add_(total, ctx.dim, index, grad.float()).to(grad.dtype)
        else:
            total = _add_rows(grad.new_zeros(ctx.shape), ctx.dim, index, grad)
        return total, None, None, None
