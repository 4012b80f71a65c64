"""Follows torch's DistributedDataParallel: equal masters, and no gradient left unaveraged."""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from amp.distributed.agreement import GroupPeers
from amp.distributed.groups import (
    average_gradients,
    check_alike,
    from_rank,
    home_of,
    require_group,
)
from amp.distributed.tensors import own_weights
from amp.optim.engine import Engine, Pass, engine_of, is_as_read, known, mark_read
from amp.optim.masters import Master, master_of
from amp.torch_internals import distributed as internals
from amp.torch_internals.distributed import in_process_group
from amp.torch_internals.optimizers import never_compiled

_requires_grad = attrgetter("requires_grad")


class Replicas:
    """Knows whether one DDP has averaged its gradients.

    DDP averages in the first backward after a forward outside `no_sync`, and in no other. A second
    loss from the same forward is therefore averaged here, and so is a parameter that was frozen
    when the DDP was built, unless a subclass of DDP says that it `averages_every_backward`.
    """

    def __init__(self, ddp: DistributedDataParallel, params: Sequence[Tensor]) -> None:
        self.ddp, self.ids = weakref.ref(ddp), frozenset(map(id, params))
        self.params = list(filter(_requires_grad, params))
        self.frozen = [param for param in params if not param.requires_grad]
        self.has_local_sums = False
        self.has_plain_sums = False  # local ones, from a backward that amp did not run
        self.is_followed = False
        self._armed = False  # DDP will average the next backward
        self._wanted = False  # the latest forward was outside no_sync
        self._was_read: list[Master] = []
        self.reached: list[Tensor] = []  # one entry for each gradient that has arrived
        self._groups_seen: list[int] = []

        handles = [p.register_post_accumulate_grad_hook(self.reached.append) for p in self.params]
        weakref.finalize(ddp, _remove_all, handles)
        # Plain functions, so that the DDP can still be copied and pickled.
        ddp.register_forward_pre_hook(_before_forward)
        ddp.register_forward_hook(_after_forward)

    @classmethod
    def of(cls, ddp: DistributedDataParallel, params: Sequence[Tensor]) -> Replicas:
        if ddp not in _replicas:
            _replicas[ddp] = cls(ddp, params)
        return _replicas[ddp]

    def before_forward(self, ddp: DistributedDataParallel) -> None:
        engines = [engine for engine in known.engines.values() if engine.optimizer is not None]
        if (groups := [len(e.optimizer.param_groups) for e in engines]) != self._groups_seen:
            self._groups_seen = groups  # a new one may be an optimizer's first in this DDP
            self.introduce(engines)
        if self.is_followed and internals.lets_ranks_leave(ddp):
            raise RuntimeError(
                "Under join(), a rank that has run out of batches stops stepping, so its masters "
                "and loss scale would fall behind. Give every rank as many batches (as "
                "DistributedSampler does), or use join(throw_on_early_termination=True)."
            )
        self.catch_up()
        self._wanted = ddp.require_backward_grad_sync
        self._armed |= self._wanted
        if internals.may_move_gradients(ddp):
            self._was_read = list(filter(is_as_read, filter(None, map(master_of, self.params))))

    def introduce(self, engines: Iterable[Engine]) -> None:
        """To those of the `engines` that train its parameters."""
        for engine in engines:
            if self.ids.isdisjoint(map(id, own_weights(engine.optimizer))):
                continue
            if engine.peers is None:
                engine.peers = ReplicaPeers()
            if isinstance(engine.peers, ReplicaPeers):
                engine.peers.follow(self)

    def catch_up(self) -> None:
        """With any backward that amp did not run."""
        if self.reached:
            self.has_local_sums = self.has_plain_sums = not (self._armed or self._wanted)
            self._armed = False
            self.reached.clear()

    def after_forward(self) -> None:
        # A gradient that DDP has moved to a new bucket is not one that the user has edited.
        while self._was_read:
            master = self._was_read.pop()
            mark_read(master, master.grad_scaled)

    @property
    def will_average(self) -> bool:
        """If the next backward reaches it."""
        ddp = self.ddp()
        return ddp is None or (ddp.require_backward_grad_sync and (self._armed or self._wanted))

    @property
    def may_average(self) -> bool:
        """Also by DDP's own flags: a direct call of `forward` runs no hook."""
        ddp = self.ddp()
        return ddp is not None and (
            self._armed or ddp.require_backward_grad_sync or ddp.require_forward_param_sync
        )

    def after_backward(self) -> None:
        ddp = self.ddp()
        if ddp is None or not self.reached:
            return
        self.has_local_sums, self.has_plain_sums = not self.will_average, False
        by_ddp = self._armed and len(set(map(id, self.reached))) == len(self.reached)
        if not (self.has_local_sums or getattr(ddp, "averages_every_backward", False)):
            thawed = compress(self.frozen, map(_requires_grad, self.frozen))
            average_gradients([*(() if by_ddp else self.params), *thawed], ddp.process_group)
        self._armed = False
        self.reached.clear()


_replicas: weakref.WeakKeyDictionary[nn.Module, Replicas] = weakref.WeakKeyDictionary()


@never_compiled
def _before_forward(ddp: Any, args: Any) -> None:
    if torch.is_grad_enabled() and ddp in _replicas:
        _replicas[ddp].before_forward(ddp)


@never_compiled
def _after_forward(ddp: nn.Module, args: Any, output: Any) -> None:
    if ddp in _replicas:
        _replicas[ddp].after_forward()


def _remove_all(handles: Iterable[RemovableHandle]) -> None:
    for handle in handles:
        handle.remove()


class ReplicaPeers(GroupPeers):
    """For an optimizer whose parameters are in one DDP or several. It ends when they do."""

    followed: Sequence[Replicas] = ()
    _seen: Any = None

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return {name: state[name] for name in state.keys() - {"followed", "_seen"}}

    def follow(self, replicas: Replicas) -> None:
        if replicas not in self.followed:
            self.followed = [*(other for other in self.followed if other.ddp()), replicas]
            self._shares, replicas.is_followed = GroupPeers._shares, True

    def look_for_wrappers(self, ids: frozenset[int]) -> None:
        """For an optimizer that `known` does not list, and whose weights have these `ids`."""
        if (seen := (ids, list(_replicas.keyrefs()))) != self._seen:
            self._seen = seen
            for replicas in list(_replicas.values()):
                if not replicas.ids.isdisjoint(ids):
                    self.follow(replicas)

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        living = (replicas.ddp() for replicas in self.followed)
        groups = list({ddp.process_group for ddp in living if ddp is not None})
        if not in_process_group():
            return []
        return groups if len(groups) < 2 else [require_group("DDP")]

    def is_averaged(self, weight: Tensor) -> bool:
        ranks = math.prod(group.size() for group in self.groups)
        around = (replicas.ddp() for replicas in self.followed if id(weight) in replicas.ids)
        return any(ddp is not None and ddp.process_group.size() == ranks for ddp in around)

    @property
    def has_local_sums(self) -> bool:
        return any(replicas.has_local_sums for replicas in self.followed)

    def catch_up(self) -> None:
        for replicas in self.followed:
            replicas.catch_up()

    def next_backward(self, current: Pass, continues: bool) -> bool:
        return any(replicas.has_local_sums and replicas.may_average for replicas in self.followed)

    def average(self, params: list[Tensor]) -> None:
        for group in self.groups if params else ():
            average_gradients(params, group)

    def after_backward(self) -> None:
        for replicas in self.followed:
            replicas.after_backward()


def follow(ddp: DistributedDataParallel, optimizers: Iterable[Any]) -> None:
    """Keep those of the prepared `optimizers` that train `ddp` in step across its ranks.

    Every rank must call this. `amp.initialize` does so itself, for a DDP (or a subclass) that is
    built before or after it.
    """
    _follow(ddp, ddp.module, filter(None, map(engine_of, optimizers)), sync=True)


def join(ddp: DistributedDataParallel, optimizer: Any) -> None:
    """For an optimizer that comes when the ranks' masters are equal already."""
    _follow(ddp, ddp.module, [optimizer._amp_stash], sync=False)


def _follow(
    ddp: DistributedDataParallel, module: nn.Module, engines: Iterable[Engine], sync: bool
) -> None:
    named = [(n, p) for n, p in module.named_parameters() if n not in ddp.parameters_to_ignore]
    masters = [(name, master) for name, p in named if (master := master_of(p)) is not None]
    if masters and sync:
        # DDP sends only the half weights, which would leave each rank its own low bits.
        shapes = [(name, tuple(master.weight.shape)) for name, master in masters]
        check_alike("The model", shapes, ddp.process_group, home_of(module.parameters()))
        for _, master in masters:
            master.assign(from_rank(master.value(), ddp.process_group))

    params = [param for _, param in named]
    ids, engines = set(map(id, params)), [e for e in engines if e.optimizer is not None]
    owners = [*(model.parameters() for model in known.models.values())]
    owners += (iter(own_weights(engine.optimizer)) for engine in engines)
    if masters or any(not ids.isdisjoint(map(id, weights)) for weights in owners):
        Replicas.of(ddp, params).introduce(engines)


def wrappers_around(models: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """The DDPs that hold parameters of `models` already. A module knows nothing of its parents."""
    if not in_process_group():
        return []
    place = {p: index for index, p in enumerate(p for m in models for p in m.parameters())}

    def search() -> list[DistributedDataParallel]:
        found = gc.get_referrers(*_with_subclasses(DistributedDataParallel))  # as instances are
        wrappers = (o for o in found if issubclass(type(o), DistributedDataParallel))
        built = (ddp for ddp in wrappers if "reducer" in vars(ddp))
        return [ddp for ddp in built if any(p in place for p in ddp.parameters())]

    if not search():
        return []
    gc.collect()  # ranks would disagree about one that is garbage
    return sorted(search(), key=lambda ddp: min(place.get(p, len(place)) for p in ddp.parameters()))


def _with_subclasses(kind: type) -> list[type]:
    return [kind, *chain.from_iterable(map(_with_subclasses, kind.__subclasses__()))]


def check_dtypes_stay(
    wrappers: Iterable[DistributedDataParallel], dtypes: Mapping[nn.Parameter, torch.dtype]
) -> None:
    if any(dtypes.get(p, p.dtype) != p.dtype for ddp in wrappers for p in ddp.parameters()):
        raise RuntimeError(
            "The model is inside a DistributedDataParallel, which stops averaging a parameter "
            "whose dtype changes. Call amp.initialize first, and wrap what it returns."
        )


class Watch:
    """While it is on, every DDP that is built gets followed."""

    def __init__(self) -> None:
        self._handle: RemovableHandle | None = None

    def start(self) -> None:
        if self._handle is None:
            self._handle = register_module_module_registration_hook(self._on_registration)

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None

    def _on_registration(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        # DDP takes its module after choosing its group, and before it sends any weight.
        if name == "module" and isinstance(parent, DistributedDataParallel) and child is not None:
            is_new = "reducer" not in vars(parent)
            if is_new and "process_group" in vars(parent):
                engines = list(known.engines.values())
                _follow(parent, child, engines, internals.syncs_at_start(parent))


watch = Watch()
