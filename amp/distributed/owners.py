"""ZeRO 1. DDP averages the half gradients, and each half weight has one rank that updates it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, repeat
from operator import attrgetter, is_not, ne
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from amp.casting import Conversion
from amp.distributed.ddp import Replicas
from amp.distributed.groups import (
    average_gradients,
    from_every_rank,
    from_rank,
    take_from_rank_zero,
)
from amp.distributed.tensors import own_weights
from amp.distributed.zero import (
    Layout,
    Stepping,
    ZeroModel,
    ZeroPeers,
    start_model,
    start_state,
)
from amp.kernels.apply import present
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.rows import rows_of
from amp.optim import coded
from amp.optim.engine import Pass
from amp.optim.masters import ensure_master, master_of, needs_master, weight_of
from amp.optim.model_hooks import keeping_masters
from amp.optim.state import inner_state
from amp.scaling.ledger import Ledger, StepRecord
from amp.torch_internals.distributed import broadcast_in_buckets
from amp.torch_internals.tensors import ignoring_subclasses, version_of


class OwnerPeers(ZeroPeers):
    """Every rank updates the fp32 parameters itself, which are few, and those of later groups."""

    def __init__(self, group: dist.ProcessGroup, replicas: Replicas | None) -> None:
        """Without `replicas` there is no DDP, and gradients are averaged after each backward."""
        super().__init__()
        self.group, self.replicas = group, replicas
        self.owner: dict[Tensor, int] = {}
        self.elsewhere: list[Tensor] = []
        self._generation: int | None = None  # the scaler's, at the latest backward
        self._unedited: list[int] = []  # the versions of the masters' gradients
        self._has_warned_of_share = self._clips_with_amp = False

    def deal(self, optimizer: Any) -> None:
        """Leave in the optimizer only what this rank updates."""
        start_state(optimizer, self.group)
        self._listed = super().all_weights(optimizer)
        self._shares_of: list[list[Tensor]] = [[] for _ in range(self.group.size())]
        sizes = [0] * self.group.size()
        for weight in sorted(dealt_weights(optimizer), key=Tensor.numel, reverse=True):
            self.owner[weight] = rank = sizes.index(min(sizes))
            self._shares_of[rank].append(weight)
            sizes[rank] += weight.numel()
        self.elsewhere = [w for w, rank in self.owner.items() if rank != self.group.rank()]
        self._others = rows_of(self.elsewhere, self.elsewhere)
        self.foreign = frozenset(map(id, self.elsewhere))

        gone, states = set(self.elsewhere), inner_state(optimizer)
        for group in optimizer.param_groups:
            kept = [param not in gone for param in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
        for weight in self.elsewhere:
            states.pop(weight, None)

    def join(self, optimizer: Any, stepping: Stepping, model: ZeroModel | None) -> None:
        super().join(optimizer, stepping, model)
        masters = filter(None, map(master_of, self._shares_of[self.group.rank()]))
        self._masters = [master.param for master in masters]
        self._versions: list[int] = []
        self.note_masters()
        _dealers.add(self)

    def admit(self, param: Any) -> Any:
        if not isinstance(param, Tensor):
            return param
        if weight_of(param) in self.owner:
            raise ValueError("some parameters appear in more than one parameter group")
        self.catch_up()
        if self.has_local_sums or (self.replicas is None and param.grad is not None):
            raise RuntimeError(
                "The model has gradients that are scaled and not averaged, so no group can be "
                "added now. Add it after a backward outside no_sync(), or call model.zero_grad()."
            )
        if self.replicas is None:
            _start_from_rank_zero(param, self.group)
        return super().admit(param)

    # ---- what other ranks cannot see of this one's masters ----

    def after_step(self, record: StepRecord) -> None:
        super().after_step(record)
        self.after_load()  # also after a skip: asking whether it was one would wait for the device

    def after_load(self) -> None:
        for rank, weights in enumerate(self._shares_of):
            if weights:  # through .data, or the engine would take it for a write of the user's
                broadcast_in_buckets(list(map(attrgetter("data"), weights)), self.group, rank)
        self.note_masters()

    @ignoring_subclasses
    def note_masters(self) -> bool:
        """Whether they have been written since the last call."""
        before, self._versions = self._versions, list(map(version_of, self._masters))
        return self._versions != before

    def warn_of_share(self) -> None:
        if self.owner and self.group.size() > 1 and not self._has_warned_of_share:
            self._has_warned_of_share = True
            warnings.warn(
                "At ZeRO level 1 an optimizer's parameters are only this rank's share, so a norm "
                "of their gradients is not the model's. Clip and measure with "
                "amp.clip_grad_norm_(optimizer, max_norm).",
                stacklevel=3,
            )

    @ignoring_subclasses
    def _gradient_versions(self) -> list[int]:
        """Looks past the masters' own `grad`, which would make the tensors."""
        grads = map(Tensor.grad.__get__, self._masters)  # type: ignore[union-attr]
        return list(map(version_of, present(list(grads))))

    def after_pass(self, failed: bool) -> None:
        self.after_exposure()

    def after_exposure(self) -> None:
        self._unedited = self._gradient_versions()

    def check_norm(self, weights: list[Tensor]) -> None:
        super().check_norm(weights)
        self._clips_with_amp = True

    def agree(self, ledger: Ledger) -> None:
        # Clipping writes every gradient, also through a list of parameters that was made earlier.
        edited = list(map(ne, self._gradient_versions(), self._unedited))
        if edited and all(edited) and not self._clips_with_amp:
            self.warn_of_share()
        if self.stepping.optimizer_state is not None and ledger.weights is not self._table:
            # What every rank updates must be rounded alike, though each holds other parameters.
            optimizer: Any = self._optimizer()
            optimizer._amp_stash.gradients.table.renumber(chain(*self.all_weights(optimizer)))
        super().agree(ledger)

    # ---- backward ----

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self.with_model_group(self.group)

    def pieces(self, weight: Tensor) -> float:
        return (self.group.size() if weight in self.owner else 1) * self.across_model_ranks(weight)

    def is_averaged(self, weight: Tensor) -> bool:
        return weight not in self.owner and self.stepping.model_group is None

    @property
    def arrivals(self) -> int:
        return 0 if self.replicas is None else len(self.replicas.reached)

    @property
    def takes_plain_backward(self) -> bool:
        return self.replicas is not None and super().takes_plain_backward

    @property
    def leaves_scaled(self) -> bool:
        """Local sums stay in `.grad`: only there can a rank keep those that it does not own."""
        return self.replicas is not None and not self.replicas.will_average

    @property
    def has_local_sums(self) -> bool:
        if self.replicas is None or not self.replicas.has_local_sums:
            return False
        return any(map(is_not, map(attrgetter("grad"), self.replicas.params), repeat(None)))

    @property
    def keeps_pile(self) -> bool:  # type: ignore[override]
        return self.has_local_sums

    def catch_up(self) -> None:
        if self.replicas is not None:
            self.replicas.catch_up()

    def check_backward(self) -> None:
        super().check_backward()
        if self.replicas is None:
            return
        if any(map(attrgetter("requires_grad"), self.replicas.frozen)):
            raise RuntimeError(
                "A parameter was unfrozen after the conversion, and level 1 would not average its "
                "gradient. Convert the model with it trainable, or use level 2."
            )

    def backward(self, *args: Any) -> None:
        self.catch_up()
        generation = self.stepping.scaler.generation
        is_plain = self.replicas is not None and self.replicas.has_plain_sums
        if self.has_local_sums and (is_plain or generation != self._generation):
            raise RuntimeError(
                "The sums from under no_sync() came from loss.backward(), or the loss scale was "
                "loaded since. Call optimizer.zero_grad(), and optimizer.backward for every pass."
            )
        self._generation = generation
        super().backward(*args)

    def next_backward(self, current: Pass, continues: bool) -> bool:
        # Their owner has just set the earlier sum aside, so it must not be averaged in again.
        if current.named and not continues:
            self._others.clear(len(self.elsewhere))
        return False

    def after_backward(self) -> None:
        if self.replicas is None:
            weights = [w for group in self.all_weights(self._optimizer()) for w in group]
            average_gradients([weight for weight in weights if weight.requires_grad], self.group)
        else:
            self.replicas.after_backward()

    def forget(self, weights: list[Tensor]) -> None:
        self._others.clear(len(self.elsewhere))
        self.catch_up()
        if self.replicas is not None and self.replicas.has_local_sums:
            own = set(map(id, weights))
            strays = (param for param in self.replicas.params if id(param) not in own)
            self.replicas.has_local_sums = any(param.grad is not None for param in strays)

    # ---- whole values ----

    def all_weights(self, optimizer: Any) -> list[list[Tensor]]:
        return self._listed + super().all_weights(optimizer)[len(self._listed) :]

    def from_owner(self, weight: Tensor, value: Tensor) -> Tensor:
        """A copy of the `value` that the rank with the weight's master has."""
        return from_rank(value, self.group, self.owner[weight])

    def whole_value(self, weight: Tensor) -> Tensor:
        master = master_of(weight)
        value = weight.detach() if master is None else master.value()
        if weight in self.owner:
            return self.from_owner(weight, value.float())
        return value.float().clone() if value.is_floating_point() else value.clone()

    def whole_states(self, optimizer: Any) -> dict[Tensor, dict[str, Any]]:
        weights = [weight for group in self.all_weights(optimizer) for weight in group]
        places = {weight: place for place, weight in enumerate(weights)}
        own = {
            places[weight_of(param)]: {
                name: value.cpu() if isinstance(value, Tensor) else value
                for name, value in coded.joined(state, param).items()
            }
            for param, state in inner_state(optimizer).items()
        }
        shares = from_every_rank(own, self.group, self.device)
        return {weights[place]: state for share in shares for place, state in share.items()}


_dealers: WeakSet[OwnerPeers] = WeakSet()


def owners_of(weights: Iterable[Tensor]) -> list[OwnerPeers]:
    """Those that have dealt out any of `weights`, in the same order on every rank."""
    dealers = list(_dealers)
    return list(dict.fromkeys(each for w in weights for each in dealers if w in each.owner))


def dealt_weights(optimizer: Any) -> list[Tensor]:
    params = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if param.requires_grad and param.dtype in HALF_DTYPES]


def deal_alone(optimizer: Any, group: dist.ProcessGroup, stepping: Stepping) -> OwnerPeers:
    """Level 1 for the optimizer of a half-precision model that amp does not get to see."""
    for weight in own_weights(optimizer):
        _start_from_rank_zero(weight, group)
    peers = OwnerPeers(group, None)
    peers.deal(optimizer)
    peers.join(optimizer, stepping, None)
    return peers


def _start_from_rank_zero(weight: Tensor, group: dist.ProcessGroup) -> None:
    if (master := master_of(weight)) is None:
        take_from_rank_zero([weight], group)
    else:
        master.assign(from_rank(master.value(), group))


class OwnedModel(ZeroModel):
    def __init__(self, module: nn.Module, layout: Layout, conversion: Conversion) -> None:
        self.module, self.layout = module, layout
        start_model(module, layout)
        # Until `adopt` knows which of them this rank needs.
        self._exact: dict[Tensor, Tensor] = {p: p.detach() for p in module.parameters()}
        conversion.apply()
        module.to(layout.device)
        self._ddp = DistributedDataParallel(
            module,
            process_group=layout.group,
            bucket_cap_mb=layout.bucket_bytes and layout.bucket_bytes / 2**20,
            find_unused_parameters=layout.find_unused_parameters,
            gradient_as_bucket_view=True,
            init_sync=False,
            **_WITHOUT_BUFFERS,
        )
        self.weights = list(module.parameters())
        self._peers = OwnerPeers(layout.group, Replicas.of(self._ddp, self.weights))
        self.module.register_load_state_dict_post_hook(_after_load)

    @property
    def syncs(self) -> bool:  # type: ignore[override]
        return self._ddp.require_backward_grad_sync

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._peers.note_masters() and self.layout.group.size() > 1:
            warnings.warn(
                "A master weight was written, but at ZeRO level 1 only its owner has it, and the "
                "other ranks compute with the old value until the next step. Write to the model's "
                "weights instead, alike on every rank.",
                stacklevel=2,
            )
        return self._ddp(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    def adopt(self, optimizer: Any, stepping: Stepping) -> ZeroPeers:
        self._peers.deal(optimizer)
        exact, self._exact = self._exact, {}
        # Also for those in no group yet, which would otherwise start from their rounded values.
        own = [w for w in exact if needs_master(w, w.dtype) and id(w) not in self._peers.foreign]
        with keeping_masters([self.module], {}, "full"):  # which hands them to the model
            self._masters = [ensure_master(w, "full", exact[w].float()) for w in own]
        self._peers.join(optimizer, stepping, self)
        return self._peers

    def whole_value(self, weight: Tensor) -> Tensor:
        return self._peers.whole_value(weight)


def _after_load(module: nn.Module, _: Any) -> None:
    """A load writes the masters and every rank's weights alike."""
    for peers in owners_of(module.parameters()):
        peers.note_masters()


# torch 2.13 has renamed the argument.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_WITHOUT_BUFFERS: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}
