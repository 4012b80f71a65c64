"""Whatever else a backward may reach: other optimizers, and parameters that have none."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from amp.kernels import rows
from amp.optim.edits import is_in_a_table
from amp.optim.gradients import Gradients, Phase
from amp.optim.table import ParamTable
from amp.torch_internals.distributed import lasting_parameters
from amp.torch_internals.tensors import is_sharded

if TYPE_CHECKING:
    from amp.optim.engine import Engine


@dataclass
class Known:
    """What any scaled backward may reach, by id and in order. It keeps none of them alive."""

    engines: Any = field(default_factory=weakref.WeakValueDictionary)
    models: Any = field(default_factory=weakref.WeakValueDictionary)
    named_models: Any = field(default_factory=weakref.WeakValueDictionary)
    # Parameters that a scaled backward has reached, and that nothing unscales.
    unclaimed: Any = field(default_factory=weakref.WeakValueDictionary)
    # The front end's. It is given the policy of each model that is copied or unpickled.
    welcome: Callable[[Any], None] = lambda policy: None

    def forget(self) -> None:
        self.engines.clear()
        self.models.clear()
        self.unclaimed.clear()

    def look_for_unclaimed(self, loss: Tensor) -> None:
        reached = (leaf for leaf in uses_of_leaves([loss]) if type(leaf) is nn.Parameter)
        self.unclaimed.update({id(leaf): leaf for leaf in reached if not is_in_a_table(leaf)})

    def warn_if_left_scaled(self, params: Iterable[Tensor]) -> bool:
        found = any(id(p) in self.unclaimed and p.grad is not None for p in params)
        if found:
            warnings.warn(
                "These parameters were in none of amp's optimizers or models when a scaled "
                "backward reached them, so their gradients are still multiplied by the loss scale. "
                "Give them to amp's optimizer before the backward, or clear their gradients first.",
                stacklevel=4,
            )
        return found

    def add_model(self, model: nn.Module, policy: Any) -> Membership:
        """With no `policy` it only lends its names: its front door looks after no strays."""
        (self.named_models if policy is None else self.models)[id(model)] = model
        vars(model)[_MEMBERSHIP] = membership = Membership(model, policy)
        return membership

    def policy_of(self, model: nn.Module) -> Any:
        return getattr(vars(model).get(_MEMBERSHIP), "policy", None)

    def is_stepping(self) -> bool:
        engines = (engine for engine in self.engines.values() if engine.optimizer is not None)
        return any(engine.gradients.phase is Phase.UPDATING for engine in engines)


known = Known()
_MEMBERSHIP = "_amp_membership"


class Membership:
    """An attribute of a model, by which its copies and pickles become known too."""

    def __init__(self, model: nn.Module, policy: Any) -> None:
        self._model, self.policy = weakref.ref(model), policy

    def __reduce__(self) -> tuple[Any, ...]:
        return _rejoin, (self._model(), self.policy)


def _rejoin(model: nn.Module | None, policy: Any) -> Membership | None:
    if model is None:
        return None
    known.welcome(policy)
    return known.add_model(model, policy)


def others_within_reach(named: Sequence[Engine], loss: Tensor | None) -> list[Gradients]:
    lead, others, held = named[0], [], []
    for engine in dict.fromkeys((*named, *known.engines.values())):
        if engine in named:
            engine.claim(threading.get_ident())
        elif engine.optimizer is None:
            continue
        elif engine.thread == lead.thread or _is_near(engine, lead, loss):
            others.append(engine.refresh())
        held.append(engine.gradients.table.ids)
    others += lead.strays.find(lead, [*lead.models, *known.models.values()], held)
    # One that an enclosing block is using belongs to that block.
    return others and [other for other in others if other.phase is not Phase.IN_BACKWARD]


def _is_near(engine: Engine, lead: Engine, loss: Tensor | None) -> bool:
    """Of another thread, it may be in the middle of its step. So it needs a reason to be here."""
    if not engine.was_named and any(model in lead.models for model in engine.models):
        return True
    return not engine.gradients.table.ids.isdisjoint(map(id, uses_of_leaves([loss])))


def uses_of_leaves(roots: Sequence[Any]) -> Iterator[Tensor]:
    """Each tensor that a backward from `roots` gives a gradient, once for each use of it."""
    edges = chain.from_iterable(node.next_functions for node in nodes_behind(roots))
    return (node.variable for node, _ in edges if hasattr(node, "variable"))


def nodes_behind(roots: Sequence[Any]) -> list[Any]:
    """Each node of the graph that a backward from `roots` runs, once."""
    starts = (getattr(root, "grad_fn", None) or getattr(root, "node", None) for root in roots)
    nodes: list[Any] = list(seen := set(filter(None, starts)))
    for node in nodes:
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


class Strays:
    """Trainable parameters that no optimizer holds.

    Their gradients are unscaled too: they count in `clip_grad_norm_(model.parameters())`, and a
    later `add_param_group` inherits them.
    """

    def __init__(self) -> None:
        self._gradients: Gradients | None = None
        self._seen: object = None

    def find(self, lead: Engine, models: list[nn.Module], held: list[Any]) -> list[Gradients]:
        seen = rows.trainable(models), held
        if seen != self._seen or (self._gradients and self._gradients.table.rows.moved()):
            self._look(models, held)
            self._seen = seen
        if self._gradients is None:
            return []
        self._gradients.peers = lead.peers  # or their sums from under no_sync would stay local
        return [self._gradients]

    def _look(self, models: list[nn.Module], held: list[frozenset[int]]) -> None:
        params = dict.fromkeys(chain.from_iterable(map(lasting_parameters, models)))
        ids = frozenset[int]().union(*held)
        strays: list[Tensor] = [p for p in params if p.requires_grad and id(p) not in ids]
        if any(map(is_sharded, strays)) and held[0].isdisjoint(map(id, params)):
            raise RuntimeError(
                "The model was sharded after amp.initialize, which replaced the parameters "
                "that the optimizer holds. Call fully_shard first, then build the optimizer."
            )
        table = self._gradients and self._gradients.table
        if not table or table.ids != set(map(id, strays)) or table.rows.moved():
            self.flush()
            self._gradients = Gradients(ParamTable([strays])) if strays else None

    def flush(self) -> None:
        if self._gradients is not None:
            self._gradients.flush()
