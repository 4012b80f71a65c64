"""Follows torch's DistributedDataParallel: equal masters, and no gradient left unaveraged."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable, Mapping, Sequence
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
    in_process_group,
    require_group,
)
from amp.optim.engine import Engine, Pass, engine_of, is_as_read, known, mark_read
from amp.optim.masters import Master, master_of
from amp.torch_internals import distributed as internals
from amp.torch_internals.optimizers import never_compiled


class Replicas:
    """Knows whether one DDP has averaged its gradients.

    DDP averages in the first backward after a forward outside `no_sync`, and in no other. A second
    loss from the same forward is therefore averaged here, unless a subclass of DDP says that it
    `averages_every_backward`.
    """

    def __init__(self, ddp: DistributedDataParallel, params: Sequence[Tensor]) -> None:
        self.ddp = weakref.ref(ddp)
        self.params = [param for param in params if param.requires_grad]
        self.has_local_sums = False
        self._armed = False  # DDP will average the next backward
        self._wanted = False  # the latest forward was outside no_sync
        self._was_read: list[Master] = []
        self._reached: list[Tensor] = []  # one entry for each gradient that has arrived

        handles = [p.register_post_accumulate_grad_hook(self._reached.append) for p in self.params]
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
        if internals.lets_ranks_leave(ddp):
            raise RuntimeError(
                "Under join(), a rank that has run out of batches stops stepping, so its masters "
                "and loss scale would fall behind. Give every rank as many batches (as "
                "DistributedSampler does), or use join(throw_on_early_termination=True)."
            )
        self._wanted = ddp.require_backward_grad_sync
        self._armed = self._wanted or (self._armed and not self._reached)
        self._reached.clear()
        if internals.may_move_gradients(ddp):
            self._was_read = list(filter(is_as_read, filter(None, map(master_of, self.params))))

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
        if ddp is None or not self._reached:
            return
        self.has_local_sums = not self.will_average
        by_ddp = self._armed and len(set(map(id, self._reached))) == len(self._reached)
        if not (self.has_local_sums or by_ddp or getattr(ddp, "averages_every_backward", False)):
            average_gradients(self.params, ddp.process_group)
        self._armed = False
        self._reached.clear()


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

    def __init__(self) -> None:
        super().__init__()
        self.followed: list[Replicas] = []

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        living = (replicas.ddp() for replicas in self.followed)
        groups = list({ddp.process_group for ddp in living if ddp is not None})
        if not in_process_group():
            return []
        return groups if len(groups) < 2 else [require_group("DDP")]

    def next_backward(self, current: Pass, continues: bool) -> tuple[bool, bool]:
        # A backward may not reach a DDP at all, so sums count as local until it is seen to have.
        return (
            any(replicas.may_average for replicas in self.followed),
            any(r.has_local_sums or not r.will_average for r in self.followed),
        )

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
        check_alike("The model", shapes, ddp.process_group)
        for _, master in masters:
            master.assign(from_rank(master.value(), ddp.process_group))

    params = [param for _, param in named]
    for engine in engines:
        if engine.optimizer is None or engine.table.ids.isdisjoint(map(id, params)):
            continue
        if engine.peers is None:
            engine.peers = ReplicaPeers()
        if isinstance(engine.peers, ReplicaPeers):
            replicas = Replicas.of(ddp, params)
            living = [r for r in engine.peers.followed if r.ddp() and r is not replicas]
            engine.peers.followed = [*living, replicas]


def wrappers_around(models: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    """The DDPs that hold parameters of `models` already. A module knows nothing of its parents."""
    if not in_process_group():
        return []
    place = {p: index for index, p in enumerate(p for m in models for p in m.parameters())}

    def search() -> list[DistributedDataParallel]:
        wrappers = (o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel))
        built = (ddp for ddp in wrappers if "reducer" in vars(ddp))
        return [ddp for ddp in built if any(p in place for p in ddp.parameters())]

    if not search():
        return []
    gc.collect()  # ranks would disagree about one that is garbage
    return sorted(search(), key=lambda ddp: min(place.get(p, len(place)) for p in ddp.parameters()))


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
