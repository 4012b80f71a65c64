"""Sees each op of a capture before it runs, and refuses those that a replay would get wrong."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor

from amp.stepping import nests, randomness
from amp.torch_internals.stepping import (
    OpListener,
    accumulating_leaf,
    is_in_node_before,
    written_by,
)
from amp.torch_internals.tensors import UNWATCHED, instances_in

_aten, _Tag = torch.ops.aten, torch.Tag
WRITES_ARGUMENT = "it writes to one of its arguments. Have it work on a copy"


class Uncapturable(Exception):
    """Its text ends the sentence "The step runs eagerly, because ..."."""


class Witness(OpListener):
    """An op that waits would make CUDA break the capture off, which torch takes badly."""

    def __init__(
        self,
        device: torch.device,
        owns: Callable[[Tensor], bool],
        trained: Container[int],
        inputs: Sequence[Tensor] = (),
    ) -> None:
        """`trained` has the ids of the tensors whose gradients the step uses up."""
        super().__init__()
        self._device, self._owns, self._trained = device, owns, trained
        self._inputs = {tensor.untyped_storage() for tensor in inputs}
        self._made_on_host: WeakSet[Any] = WeakSet()
        self.older: dict[int, Any] = {}  # the storages from before the capture that it has used
        self.refusal: Uncapturable | None = None  # kept, since the step may catch it
        self.first_node = 0  # of autograd's, in the graph that is open
        self._seed = torch.initial_seed()

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Uncapturable(reason)
        raise self.refusal

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with UNWATCHED():
            given = [] if op is _aten.lift_fresh.default else instances_in(Tensor, args, kwargs)
            tensors = list(given)
            for tensor in tensors:
                self._check_operand(tensor)
            self._check_op(op, args, kwargs, tensors)
            result = op(*args, **kwargs)
            for tensor in instances_in(Tensor, [result], {}):
                if tensor.is_cpu and nests.is_dense(tensor):
                    self._made_on_host.add(tensor.untyped_storage())
            return result

    def _check_operand(self, tensor: Tensor) -> None:
        if not nests.is_dense(tensor):
            self.refuse("it uses a sparse or nested tensor")
        storage = tensor.untyped_storage()
        if tensor.device != self._device:
            if tensor.numel() and storage not in self._made_on_host:
                self.refuse(f"it reads a tensor on {tensor.device}, whose value would be fixed")
        elif tensor.numel() and not self._owns(tensor):
            self.older[id(storage)] = storage

    def _check_op(self, op: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> None:
        leaf, tags = accumulating_leaf(), getattr(op, "tags", ())
        if leaf is not None and id(leaf) not in self._trained and not self._owns(leaf):
            self.refuse(
                "its backward reaches a parameter that it does not update. Freeze that one with "
                "requires_grad_(False) for this step"
            )
        # Through `.data`, which the rehearsal does not see.
        for tensor in instances_in(Tensor, written_by(op, args, kwargs), {}):
            if tensor.untyped_storage() in self._inputs and _Tag.inplace_view not in tags:
                self.refuse(WRITES_ARGUMENT)
        places = {tensor.device.type for tensor in tensors}
        if (target := kwargs.get("device")) is not None:
            places.add(target.type)
        if _Tag.nondeterministic_seeded in tags and "backward" not in op.name():
            self._check_draw(places, kwargs.get("generator"))
        self.check_seed()
        if self._device.type not in places:
            return
        if _Tag.data_dependent_output in tags:
            self.refuse("it reads a value from the GPU, as .item() and `if tensor:` do")
        elif _Tag.dynamic_output_shape in tags and _shape_needs_values(op, args, kwargs):
            self.refuse(f"the shape of a result depends on values on the GPU ({op})")
        elif len(places) > 1 and op in (_aten._to_copy.default, _aten.copy_.default):
            self.refuse("it copies between the CPU and the GPU")

    def _check_draw(self, places: set[str], generator: Any) -> None:
        if self._device.type not in places:
            self.refuse("it draws random numbers on the CPU")
        if generator is not None:
            self.refuse("it draws from a torch.Generator of its own. Use the default one")
        # In a capture, the state that a checkpoint puts back counts from the start of the graph.
        if is_in_node_before(self.first_node):
            self.refuse(
                "a checkpoint draws random numbers again, after an update that has followed its "
                "forward. Make that forward after the update"
            )

    def check_seed(self) -> None:
        if torch.initial_seed() != self._seed:
            self.refuse(randomness.SEEDS)


def _shape_needs_values(op: Any, args: Any, kwargs: Any) -> bool:
    if op is _aten.index.Tensor:
        return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in args[1])
    return kwargs.get("output_size") is None
