"""Measures one step. Everything stays on the device until the step is over."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from amp.casting.containers import FLOAT_DTYPES
from amp.diagnostics import fp8
from amp.diagnostics.layers import Layer, Site
from amp.diagnostics.sample import Event, Place, Sample, Series, Spread, Stage
from amp.diagnostics.weights import WeightWatch, weights_of
from amp.kernels.formats import sum_dtype
from amp.kernels.ops import exponent_histogram
from amp.optim.engine import Engine, Pass
from amp.scaling.readback import capturing
from amp.torch_internals import diagnostics as internals
from amp.torch_internals.tensors import local

# A trace stops growing here, should the step never come.
MAX_ENTRIES = 2**17

_FROM_OUTSIDE = Place(Stage.BACKWARD, None, None)


class Trace:
    """Listens to forward hooks, and hooks the autograd graph that each module builds."""

    def __init__(self, sites: Sequence[Site], engine: Engine) -> None:
        self._sites, self._engine = sites, weakref.ref(engine)
        self._places: list[tuple[Place, int]] = []  # with the number of tensors seen there
        self._extremes: list[Tensor] = []
        self._counts: dict[tuple[Layer, Series], tuple[Tensor, torch.dtype]] = {}
        self._handles: list[RemovableHandle] = []
        # By thread, the modules that are running; None for those of an evaluation.
        self._stacks: dict[int, list[Layer | None]] = defaultdict(list)
        self._scale: Tensor | None = None
        # Weak, since a CUDA graph's next replay may take the memory of its loss.
        self._pass: Callable[[], Pass | None] = lambda: None
        self._was_full = False

        self._fp8 = fp8.Fp8Watch(sites)
        self._handles += self._fp8.handles
        trained = engine.table.ids
        self._watch = WeightWatch(sites, trained)
        for layer, name, weight in weights_of(sites):
            self._note(Place(Stage.WEIGHT, layer, layer), [weight])
            if weight.requires_grad and id(weight) in trained:
                self._handles.append(weight.register_hook(partial(self._weight_gradient, layer)))
                if engine.options.update_in_backward:
                    note = partial(self._watch.note, layer, name)
                    self._handles.append(weight.register_hook(note))

    @property
    def _full(self) -> bool:
        return len(self._places) + len(self._handles) >= MAX_ENTRIES

    # ---- forward ----

    def enter(self, layer: Layer, training: bool, inputs: Any) -> None:
        stack = self._stacks[threading.get_ident()]
        caller = stack[-1] if stack else None
        wanted = caller is not None if stack else training or torch.is_grad_enabled()
        stack.append(layer if wanted else None)
        if wanted and not self._full:
            tensors = list(tensors_in(inputs))
            self._claim(tensors, caller)
            if not internals.in_backward():  # where a checkpoint repeats what was seen already
                self._note(Place(Stage.INPUT, layer, caller), tensors)

    def leave(self, layer: Layer, output: Any) -> None:
        stack = self._stacks[threading.get_ident()]
        if not stack or stack.pop() is None or self._full:
            return
        tensors = list(tensors_in(output))
        self._claim(tensors, layer)
        if not internals.in_backward():
            self._note(Place(Stage.OUTPUT, layer, layer), tensors)
            self._count(layer, Series.ACTIVATION, tensors)
        hook = partial(self._output_gradient, layer, not stack)
        for tensor in tensors:
            if tensor.grad_fn is not None:
                self._handles.append(internals.whole_of(tensor).register_hook(hook))

    def _claim(self, tensors: Sequence[Tensor], owner: Layer | None) -> None:
        """Give `owner` the ops behind `tensors` that nobody has yet: they ran in its forward."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is None or hasattr(node, "variable"):  # a weight's node outlives the step
                continue
            claims = node.metadata.setdefault("amp.monitor", weakref.WeakSet())
            if self not in claims:
                claims.add(self)
                if owner is not None:
                    hook = partial(self._op_gradient, owner, internals.is_custom_node(node))
                    self._handles.append(node.register_hook(hook))
                    nodes += (following for following, _ in node.next_functions)

    # ---- backward ----

    def _op_gradient(self, owner: Layer, custom: bool, results: Any, arguments: Any) -> None:
        if self._follows_this_backward():
            dtypes = {tensor.dtype for tensor in tensors_in((results, arguments))}
            place = Place(Stage.BACKWARD, owner, owner, narrow=custom or torch.float16 in dtypes)
            self._note(place, results)

    def _output_gradient(self, layer: Layer, outermost: bool, grad: Tensor | None) -> None:
        if self._follows_this_backward():
            self._count(layer, Series.GRADIENT, [grad])
            if outermost:
                self._note(_FROM_OUTSIDE, [grad])

    def _weight_gradient(self, layer: Layer, grad: Tensor | None) -> None:
        if self._follows_this_backward():
            self._count(layer, Series.WEIGHT_GRADIENT, [grad])
            self._note(Place(Stage.WEIGHT_GRADIENT, layer, layer), [grad])

    def _follows_this_backward(self) -> bool:
        """Not if it is for another optimizer. Takes note of the pass's loss and scale."""
        engine = self._engine()
        if engine is None or self._full:
            return False
        current = engine.current_pass
        if current is not None and current.named and current is not self._pass():
            self._pass, self._scale = weakref.ref(current), current.scale
            self._note(Place(Stage.LOSS, None, None), [current.loss])
        return current is None or current.named

    # ---- measuring ----

    def _note(self, place: Place, tensors: Sequence[Tensor | None]) -> None:
        if found := readable(tensors):
            with internals.unseen_by_modes():
                pairs = [torch.stack(torch.aminmax(tensor)) for tensor in found]
            self._extremes += pairs
            self._places.append((place, len(pairs)))

    def _count(self, layer: Layer, series: Series, tensors: Sequence[Tensor | None]) -> None:
        for tensor in readable(tensors):
            with internals.unseen_by_modes():
                counts, dtype = exponent_histogram([tensor])[0], tensor.dtype
                if earlier := self._counts.get((layer, series)):
                    counts = counts + earlier[0].to(counts.device)
                    dtype = min(dtype, earlier[1], key=lambda each: torch.finfo(each).max)
            self._counts[layer, series] = counts, dtype

    # ---- the end ----

    def remove_hooks(self) -> None:
        self._was_full = self._full
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def pack(self, device: torch.device) -> PendingSample | None:
        """Call after the update. None if the step had no forward or backward to see."""
        if all(place.stage is Stage.WEIGHT for place, _ in self._places):
            return None
        if self._was_full:
            self._places.append((Place(Stage.CUT, None, None), 0))
        stalled = self._watch.count()
        tensors = [
            _stacked(self._extremes, device, sum_dtype(device)),
            _stacked([counts for counts, _ in self._counts.values()], device, torch.int64),
            _stacked(list(stalled.values()), device, torch.int64),
            torch.ones([]) if self._scale is None else self._scale,
            _stacked(list(self._fp8.counts.values()), device, torch.int64),
        ]
        dtypes = {key: dtype for key, (_, dtype) in self._counts.items()}
        keys = list(stalled), list(self._fp8.counts)
        return PendingSample(tensors, self._places, dtypes, self._measured(), *keys)

    def _measured(self) -> list[Layer]:
        """In the order in which their forwards ended, then those whose forward was not seen."""
        ran = [layer for layer, series in self._counts if series is Series.ACTIVATION]
        counted = {layer for layer, _ in self._counts}
        return list(dict.fromkeys(ran + [s.layer for s in self._sites if s.layer in counted]))


@dataclasses.dataclass
class PendingSample:
    """`tensors` go to the host, and `read` takes their copies."""

    tensors: list[Tensor]
    places: list[tuple[Place, int]]
    dtypes: dict[tuple[Layer, Series], torch.dtype]
    layers: list[Layer]
    weighted: list[Layer]
    in_fp8: list[tuple[Layer, str]]

    def read(self, step: int, *copies: Tensor) -> tuple[Sample, list[Event]]:
        values: list[Any] = [copy.tolist() for copy in copies]
        extremes, counts, stalled, scale, underflows = values
        pairs = iter(extremes)
        events = [Event(place, list(islice(pairs, count))) for place, count in self.places]
        rows = zip(self.dtypes.items(), counts, strict=True)
        spreads = {key: Spread(row, dtype) for (key, dtype), row in rows}
        stalls = dict(zip(self.weighted, stalled, strict=True))
        shares = fp8.shares(self.in_fp8, underflows)
        return Sample(step, scale, self.layers, spreads, stalls, shares), events


def _stacked(rows: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.stack([row.to(device, dtype) for row in rows]) if rows else torch.empty(0)


def tensors_in(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """The depth is limited because a container may hold itself."""
    if isinstance(value, Tensor):
        yield value
        return
    if isinstance(value, Mapping):
        value = list(value.values())
    elif isinstance(value, SimpleNamespace):
        value = list(vars(value).values())
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if depth and isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item, depth - 1)


def readable(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """The floating-point values that this process holds, as plain tensors with no graph."""
    found = []
    for given in tensors:
        if given is None or given.dtype not in FLOAT_DTYPES:
            continue
        tensor = local(given)
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_nested or tensor.is_meta:
            continue
        if capturing(tensor.device):
            continue
        with internals.unseen_by_modes():
            tensor = tensor.detach()
            if tensor.is_sparse:
                tensor = tensor.coalesce().values()
        if tensor.layout == torch.strided and tensor.numel():
            found.append(tensor)
    return found
