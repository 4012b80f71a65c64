"""ZeRO 1. DDP averages the half gradients, and each half weight has one rank that updates it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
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
from amp.distributed.zero import (
    Layout,
    Stepping,
    ZeroModel,
    ZeroPeers,
    start_model,
    start_state,
)
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.rows import rows_of
from amp.optim.engine import Pass
from amp.optim.masters import ensure_master, master_of, weight_of
from amp.optim.model_hooks import keeping_masters
from amp.optim.state import inner_state
from amp.scaling.ledger import StepRecord


class _Share(torch.optim.Optimizer):
    """Takes note of this rank's share from ZeroRedundancyOptimizer, and updates nothing.

    That class builds its own optimizer, but the user's has to go on: a scheduler holds it.
    """

    def __init__(self, groups: Any) -> None:
        super().__init__(groups, {})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass


class OwnerPeers(ZeroPeers):
    """fp32 parameters, such as batch norm's, are few: every rank updates those itself."""

    def __init__(self, group: dist.ProcessGroup, replicas: Replicas | None) -> None:
        """Without `replicas` there is no DDP, and gradients are averaged after each backward."""
        super().__init__()
        self.group, self.replicas = group, replicas
        self.owner: dict[Tensor, int] = {}
        self.elsewhere: list[Tensor] = []

    def deal(self, optimizer: Any) -> None:
        """Leave in the optimizer only what this rank updates."""
        with warnings.catch_warnings():  # its package is written in TorchScript
            warnings.filterwarnings("ignore", message=".*(torch.jit|TorchScript)")
            from torch.distributed.optim import ZeroRedundancyOptimizer

        start_state(optimizer, self.group)
        self._listed = super().all_weights(optimizer)
        weights = [weight for group in self._listed for weight in group]
        self._frozen = [weight for weight in weights if not weight.requires_grad]
        dealt = dealt_weights(optimizer)
        self._senders = []
        for dtype in dict.fromkeys(weight.dtype for weight in dealt):
            alike = [weight for weight in dealt if weight.dtype == dtype]
            self._senders.append(ZeroRedundancyOptimizer(alike, _Share, self.group))
        own = {p for sender in self._senders for p in sender.optim.param_groups[0]["params"]}
        places = [index for index, weight in enumerate(dealt) if weight in own]
        for rank, theirs in enumerate(from_every_rank(places, self.group)):
            self.owner.update({dealt[index]: rank for index in theirs})
        self.elsewhere = [weight for weight in dealt if weight not in own]
        self._others = rows_of(self.elsewhere, self.elsewhere)

        gone, states = set(self.elsewhere), inner_state(optimizer)
        for group in optimizer.param_groups:
            kept = [param not in gone for param in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = [item for item, keep in zip(group[key], kept, strict=True) if keep]
        for weight in self.elsewhere:
            states.pop(weight, None)

    def after_step(self, record: StepRecord) -> None:
        super().after_step(record)
        # Also after a skip, since asking whether it was one would wait for the device.
        for sender in self._senders:
            sender.step()

    @property
    def groups(self) -> Sequence[dist.ProcessGroup]:
        return self.with_model_group(self.group)

    def pieces(self, weight: Tensor) -> float:
        return (self.group.size() if weight in self.owner else 1) * self.across_model_ranks(weight)

    @property
    def takes_plain_backward(self) -> bool:
        return self.replicas is not None and super().takes_plain_backward

    @property
    def leaves_scaled(self) -> bool:
        """Local sums stay in `.grad`: only there can a rank keep those that it does not own."""
        return self.replicas is not None and not self.replicas.will_average

    @property
    def has_local_sums(self) -> bool:
        return self.replicas is not None and self.replicas.has_local_sums

    def next_backward(self, current: Pass, continues: bool) -> tuple[bool, bool]:
        if any(weight.requires_grad for weight in self._frozen):
            raise RuntimeError(
                "A parameter was unfrozen after the conversion, and level 1 would not average its "
                "gradient. Convert the model with it trainable, or use level 2."
            )
        # Their owner has just set the earlier sum aside, so it must not be averaged in again.
        if not continues:
            self._others.clear(len(self.elsewhere))
        return False, False

    def after_backward(self) -> None:
        if self.replicas is None:
            average_gradients([w for g in self._listed for w in g if w.requires_grad], self.group)
        else:
            self.replicas.after_backward()

    def forget_gradients(self) -> None:
        self._others.clear(len(self.elsewhere))
        if self.replicas is not None:
            self.replicas.has_local_sums = False

    def all_weights(self, optimizer: Any) -> list[list[Tensor]]:
        return self._listed + super().all_weights(optimizer)[len(self._listed) :]

    def whole_value(self, weight: Tensor) -> Tensor:
        master = master_of(weight)
        value = weight.detach() if master is None else master.value()
        if weight in self.owner:
            return from_rank(value.float(), self.group, self.owner[weight])
        return value.float().clone() if value.is_floating_point() else value.clone()

    def whole_states(self, optimizer: Any) -> dict[Tensor, dict[str, Any]]:
        weights = [weight for group in self.all_weights(optimizer) for weight in group]
        places = {weight: place for place, weight in enumerate(weights)}
        own = {
            places[weight_of(param)]: {
                name: value.cpu() if isinstance(value, Tensor) else value
                for name, value in state.items()
            }
            for param, state in inner_state(optimizer).items()
        }
        shares = from_every_rank(own, self.group)
        return {weights[place]: state for share in shares for place, state in share.items()}


def dealt_weights(optimizer: Any) -> list[Tensor]:
    params = dict.fromkeys(param for group in optimizer.param_groups for param in group["params"])
    return [param for param in params if param.requires_grad and param.dtype in HALF_DTYPES]


def deal_alone(optimizer: Any, group: dist.ProcessGroup, stepping: Stepping) -> OwnerPeers:
    """Level 1 for the optimizer of a half-precision model that amp does not get to see."""
    for param in (param for members in optimizer.param_groups for param in members["params"]):
        if (master := master_of(param)) is None:
            take_from_rank_zero([param], group)
        else:
            master.assign(from_rank(master.value(), group))
    peers = OwnerPeers(group, None)
    peers.deal(optimizer)
    peers.join(optimizer, stepping, [])
    return peers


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
        self._peers = OwnerPeers(layout.group, Replicas.of(self._ddp, list(module.parameters())))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._ddp(*args, **kwargs)

    def no_sync(self) -> AbstractContextManager[Any]:
        return self._ddp.no_sync()

    def adopt(self, optimizer: Any, stepping: Stepping) -> ZeroPeers:
        self._peers.deal(optimizer)
        exact, self._exact = self._exact, {}
        own = dealt_weights(optimizer)
        with keeping_masters([self.module], {}, "full"):  # which hands them to the model
            self._masters = [ensure_master(w, "full", exact[w].float()) for w in own]
        self._peers.join(optimizer, stepping, [self.module])
        return self._peers

    def whole_value(self, weight: Tensor) -> Tensor:
        return self._peers.whole_value(weight)


# torch 2.13 has renamed the argument.
_RENAMED = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
_WITHOUT_BUFFERS: dict[str, Any] = {
    "forward_sync_buffers" if _RENAMED else "broadcast_buffers": False
}
