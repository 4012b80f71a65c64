"""What dtypes do not show about a call: its shapes, an option, or a gradient to come.

csrc/casting/concern.h hands Python every call for which one of these functions could say yes.
"""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from amp.casting import lists, operands
from amp.casting.operands import Args, Kwargs, Slot
from amp.torch_internals import casting as internals


class Concern(NamedTuple):
    kind: Literal["NOTHING", "NARROWING", "COLUMN", "UNIT_SIZE", "OPTION", "GRADIENT"]
    slot: Slot = (0, "input")
    harmless: tuple[Any, ...] = ()


def concern_of(name: str) -> Concern:
    if name in lists.LEFT_FACTORS:
        return Concern("COLUMN", lists.LEFT_FACTORS[name])
    if name in ("einsum", "chain_matmul", "linalg.multi_dot"):
        return Concern("UNIT_SIZE")
    if name == "tensordot":
        return Concern("NARROWING")
    if name in lists.HARMLESS_OPTIONS:
        return Concern("OPTION", *lists.HARMLESS_OPTIONS[name])
    if name in lists.REPEATED_READS:
        return Concern("GRADIENT", lists.REPEATED_READS[name])
    return Concern("NOTHING")


def is_harmless(concern: Concern, args: Args, kwargs: Kwargs) -> bool:
    """Whether an option says that this call needs no repair."""
    if concern.kind != "OPTION":
        return False
    value = operands.get(args, kwargs, concern.slot)
    return value is None or (isinstance(value, (int, float, str)) and value in concern.harmless)


def needs_gradient(tensor: Tensor) -> bool:
    # What vmap has wrapped does not show that it needs one.
    return torch.is_grad_enabled() and (tensor.requires_grad or internals.is_mapping())


def is_outer_product(name: str, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> bool:
    """Whether a product adds nothing up. Half would round its operands, and gain no speed."""
    if any(tensor.is_nested for tensor in tensors):
        return False
    weight = operands.get(args, kwargs, (1, "weight"))
    if name == "linear" and isinstance(weight, Tensor) and weight.requires_grad:
        return False  # A layer with one input is still a layer.
    if name in lists.LEFT_FACTORS:
        return _has_unit_size(operands.get(args, kwargs, lists.LEFT_FACTORS[name]), -1)
    if name in ("chain_matmul", "linalg.multi_dot"):
        return len(tensors) > 1 and all(_has_unit_size(left, -1) for left in tensors[:-1])
    if name == "tensordot":
        dims = operands.get(args, kwargs, (2, "dims_self"))
        return isinstance(dims, (list, tuple)) and all(_has_unit_size(args[0], d) for d in dims)
    if name == "einsum":
        factors = args[1]
        summed = _summed_dims(args[0])
        return all(i < len(factors) and _has_unit_size(factors[i], dim) for i, dim in summed)
    return False  # `addr` is one, but Apex lists it by name.


def _has_unit_size(value: Any, dim: int) -> bool:
    if not isinstance(value, Tensor) or not -value.dim() <= dim < value.dim():
        return False
    # Compilers make no symbol of a size of 1, and comparing one would tie the graph to it.
    return isinstance(size := value.size(dim), int) and size == 1


@functools.lru_cache(256)
def _summed_dims(equation: str) -> list[tuple[int, int]]:
    """The (factor, dimension) pairs that an einsum contracts."""
    inputs, _, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    return [
        (i, position - len(term) if "." in term[:position] else position)
        for i, term in enumerate(terms)
        for position, label in enumerate(term)
        if label.isalpha() and label not in output and sum(label in t for t in terms) > 1
    ]


@functools.lru_cache(256)
def contracts(equation: str) -> bool:
    """Whether an einsum can be a matrix product. Positions times frequencies must stay fp32."""
    return bool(_summed_dims(equation))
