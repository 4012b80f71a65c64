"""Tells whether a weight that has just got its gradient will be needed again in this backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor, nn

from amp.kernels.apply import present
from amp.optim.bystanders import nodes_behind
from amp.torch_internals.tensors import (
    base_of,
    ignoring_subclasses,
    saved_by,
    tensor_handle,
    tensors_sharing,
)


class Graph(NamedTuple):
    """What can be seen of a backward before it runs."""

    nodes: list[Any]
    leaves: dict[int, Tensor]  # by id
    # Nodes of reentrant checkpoints. Each runs a backward of its own, over weights that it hides.
    blocks: int

    @classmethod
    def behind(cls, roots: Sequence[Any]) -> Graph:
        nodes = nodes_behind(roots)
        leaves = {id(node.variable): node.variable for node in nodes if hasattr(node, "variable")}
        kinds = Counter(map(type, nodes)).items()
        return cls(
            nodes, leaves, sum(n for kind, n in kinds if "checkpoint" in kind.__name__.lower())
        )


class LastUses:
    """Autograd adds up all the uses of a weight in one backward, and then hands over the sum.

    With hidden blocks it does so once for each. Only an earlier step shows how often that is.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = weights
        self.late: set[int] = set()  # needed after their first gradient, in some step
        self._seen: set[int] = set()
        self._hidden: set[int] = set()
        self._most_blocks = 0
        self._most_runs = Counter[tuple[int, str]]()  # of each method of a module

    def ready_at_once(self, graph: Graph) -> set[int]:
        """The weights, by id, whose first gradient in this backward is their last."""
        if graph.blocks > self._most_blocks:
            return set()
        known = self._seen if graph.blocks else self._seen | graph.leaves.keys()
        twice = self._hidden & graph.leaves.keys() if graph.blocks else set()
        twice |= self._in_several_blocks(graph) if graph.blocks > 1 else set()
        return known - twice - self.late - _aliased(self._weights, graph)

    def learn(self, graph: Graph, arrivals: Counter[int]) -> None:
        if graph.blocks > self._most_blocks:
            self._seen, self._most_blocks = set(), graph.blocks
        if graph.blocks:
            self._most_runs |= Counter((id(module), name) for module, name in _run_by(graph))
        if graph.blocks or not self._most_blocks:
            self._seen.update(arrivals)
        self._hidden.update(arrivals.keys() - graph.leaves.keys())
        if arrivals.total() > len(arrivals):
            self.late.update(weight for weight, count in arrivals.items() if count > 1)

    def _in_several_blocks(self, graph: Graph) -> set[int]:
        """A method may use any of its module's weights, until a step has shown which it does."""
        runs = Counter(_run_by(graph))
        unseen = {m for (m, name), count in runs.items() if count > self._most_runs[id(m), name]}
        modules = (m for m, name in runs.elements() if name in _WHOLE or m in unseen)
        uses = Counter(id(weight) for module in modules for weight in module.parameters())
        return {key for key, count in uses.items() if count > 1}


_WHOLE = ("forward", nn.Module.__call__.__name__)


def _run_by(graph: Graph) -> Iterator[tuple[nn.Module, str]]:
    """For the blocks that show what they run: the module, and the name of its method."""
    for node in graph.nodes:
        runs = getattr(node, "run_function", None)
        while isinstance(runs, partial):
            runs = runs.func
        if isinstance(module := getattr(runs, "__self__", runs), nn.Module):
            yield module, getattr(runs, "__name__", "forward")


@ignoring_subclasses
def _aliased(weights: list[Tensor], graph: Graph) -> set[int]:
    """Those whose memory the backward may read by another name. Autograd waits for no such use."""
    homes = dict(zip(map(id, weights), map(_memory, weights), strict=True))
    names: dict[int, set[int]] = {memory: set() for memory in homes.values() if memory}
    read = {_memory(leaf) for key, leaf in graph.leaves.items() if key not in homes}
    starts = Counter(map(Tensor.data_ptr, weights))
    read.update(homes[id(weight)] for weight in weights if starts[weight.data_ptr()] > 1)
    for node in graph.nodes:
        for kept in chain(saved_by(node), getattr(node, "__dict__", {}).values()):
            if isinstance(kept, Tensor) and (memory := _memory(kept)) in names:
                names[memory].update(map(tensor_handle, present([kept, base_of(kept)])))
                if not kept.requires_grad and memory not in _fed_by(node):
                    read.add(memory)
    in_memory = [(weight, homes[id(weight)]) for weight in weights if homes[id(weight)]]
    for weight, memory in in_memory:
        names[memory].add(tensor_handle(weight))
    # A closure or a hook may hide one from the graph, but torch still counts it.
    read.update(memory for w, memory in in_memory if tensors_sharing(w) > len(names[memory]))
    return {key for key, memory in homes.items() if memory in read}


def _fed_by(node: Any) -> set[int]:
    """The memory of the leaves that wait for it, which it may therefore hold in any form."""
    return {_memory(edge.variable) for edge, _ in node.next_functions if hasattr(edge, "variable")}


def _memory(tensor: Tensor) -> int:
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # it is sparse, or wraps others
        return 0
