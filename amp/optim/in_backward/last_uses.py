"""Tells whether a weight that has just got its gradient will be needed again in this backward."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.optim.bystanders import nodes_behind
from amp.torch_internals.tensors import saved_by


class Graph(NamedTuple):
    """What can be seen of a backward before it runs."""

    nodes: list[Any]
    leaves: set[int]
    # Nodes of reentrant checkpoints. Each runs a backward of its own, over weights that it hides.
    blocks: int

    @classmethod
    def behind(cls, roots: Sequence[Any]) -> Graph:
        nodes = nodes_behind(roots)
        leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        kinds = Counter(map(type, nodes)).items()
        return cls(
            nodes, leaves, sum(n for kind, n in kinds if "checkpoint" in kind.__name__.lower())
        )


class LastUses:
    """Autograd adds up all the uses of a weight in one backward, and then hands over the sum.

    With hidden blocks it does so once for each. Only an earlier step shows how often that is.
    """

    def __init__(self, weights: list[Tensor], first: Graph) -> None:
        saved = chain.from_iterable(map(saved_by, first.nodes))
        detached = {_memory(t) for t in saved if type(t) is Tensor and not t.requires_grad} - {0}
        # Needed after their first gradient, in some step. Autograd waits for no detached use.
        self.late = {id(weight) for weight in weights if _memory(weight) in detached}
        self._seen: set[int] = set()
        self._most_blocks = 0

    def ready_at_once(self, graph: Graph) -> set[int]:
        """The weights, by id, whose first gradient in this backward is their last."""
        if graph.blocks > self._most_blocks:
            return set()
        return (self._seen if graph.blocks else self._seen | graph.leaves) - self.late

    def learn(self, graph: Graph, arrivals: Counter[int]) -> None:
        if graph.blocks > self._most_blocks:
            self._seen, self._most_blocks = set(), graph.blocks
        if graph.blocks or not self._most_blocks:
            self._seen.update(arrivals)
        if arrivals.total() > len(arrivals):
            self.late.update(weight for weight, count in arrivals.items() if count > 1)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
