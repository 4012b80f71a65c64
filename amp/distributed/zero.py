"""What the ZeRO levels share: the start from rank 0, the backward pass, and whole checkpoints."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp import casting, kernels
from amp.distributed.agreement import GroupPeers
from amp.distributed.groups import check_alike, take_from_rank_zero
from amp.distributed.tensors import part
from amp.kernels.formats import HALF_DTYPES
from amp.optim import checkpoint
from amp.optim.backward import ScaledBackward
from amp.optim.engine import StepOptions
from amp.optim.masters import master_of, weight_of
from amp.optim.prepared import prepare
from amp.optim.state import inner_state
from amp.scaling import LossScaler
from amp.scaling.ledger import Ledger, StepRecord
from amp.torch_internals.distributed import units_of
from amp.torch_internals.tensors import is_sharded, local


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a model lives, and what it computes in."""

    group: dist.ProcessGroup
    device: torch.device
    dtype: torch.dtype
    output_dtype: torch.dtype | None
    # Level 1.
    bucket_bytes: float | None = None
    find_unused_parameters: bool = True
    # Levels 2 and 3.
    reduce_dtype: torch.dtype | None = None
    reshard_blocks: bool = False
    reshard_root: bool = False
    offload: bool = False


@dataclass(frozen=True, kw_only=True)
class Stepping:
    """What the optimizer adds."""

    scaler: LossScaler
    max_norm: float | None
    # The ranks that hold the other slices of a tensor-parallel model.
    model_group: dist.ProcessGroup | None = None


class ZeroPeers(GroupPeers):
    """One optimizer under ZeRO. Its scaler counts steps, however many backward passes each has."""

    def join(self, optimizer: Any, stepping: Stepping, models: Sequence[nn.Module]) -> None:
        self.stepping, self._saw_backward = stepping, False
        options = StepOptions(materialize_master_grads=False, max_grad_norm=stepping.max_norm)
        engine = prepare(optimizer, options, models, casting.disable_casts)
        engine.peers, self._optimizer = self, weakref.ref(optimizer)
        engine.observers.append(self.after_step)

    def after_step(self, record: StepRecord) -> None:
        """Gradients do not outlive a step."""
        optimizer: Any = self._optimizer()
        self._saw_backward = False
        optimizer._amp_stash.drop_gradients()
        self.forget_gradients()

    def agree(self, ledger: Ledger) -> None:
        self.check_gradients()
        super().agree(ledger)

    def backward(
        self, optimizer: Any, tensor: Tensor, scaled_grad: Tensor | None, retain_graph: bool
    ) -> None:
        """From a loss, or from a gradient that is scaled already."""
        loss, engines = tensor if scaled_grad is None else None, [optimizer._amp_stash]
        options = {"delay_unscale": self.leaves_scaled, "once_per_step": True}
        with ScaledBackward(loss, self.stepping.scaler, engines, **options) as scaled:
            start = tensor if scaled is None else scaled
            torch.autograd.backward(start, scaled_grad, retain_graph=retain_graph)
        self._saw_backward = True

    def across_model_ranks(self, weight: Tensor) -> int:
        """How many different tensors the model-parallel ranks hold in the place of `weight`."""
        group = self.stepping.model_group
        tags = ("model_parallel", "tensor_model_parallel", "is_tensor_parallel")
        return group.size() if group and any(getattr(weight, tag, False) for tag in tags) else 1

    def with_model_group(self, group: dist.ProcessGroup) -> list[dist.ProcessGroup]:
        return [group] if self.stepping.model_group is None else [group, self.stepping.model_group]

    def check_gradients(self) -> None:
        if self.has_local_sums:
            raise RuntimeError(
                "The latest backward ran under no_sync(), so the gradients are not averaged. Run "
                "the last micro-batch, forward and backward, outside it."
            )
        if self._saw_backward or self.takes_plain_backward:
            return
        if any(w.grad is not None for group in self.all_weights(self._optimizer()) for w in group):
            raise RuntimeError(
                "These gradients did not come from this optimizer, so their scale is unknown. "
                "Call optimizer.backward(loss) in the place of loss.backward()."
            )

    # What each engine fills in.

    @property
    def takes_plain_backward(self) -> bool:
        return self.stepping.scaler.is_unit

    @property
    def leaves_scaled(self) -> bool:
        return False

    @property
    def has_local_sums(self) -> bool:
        raise NotImplementedError

    def forget_gradients(self) -> None:
        """Drop those that the optimizer itself does not see."""
        raise NotImplementedError

    def all_weights(self, optimizer: Any) -> list[list[Tensor]]:
        """The model's parameters by group, as they were before they were shared out."""
        return [[weight_of(p) for p in group["params"]] for group in optimizer.param_groups]

    def whole_value(self, weight: Tensor) -> Tensor:
        """The exact value of a parameter, on every rank."""
        raise NotImplementedError

    def whole_states(self, optimizer: Any) -> dict[Tensor, dict[str, Any]]:
        """The optimizer's state by model parameter, on every rank."""
        raise NotImplementedError

    # The `state_dict` of one process, whatever the number of ranks.

    def state_dict(self, optimizer: Any) -> dict[str, Any]:
        groups, states = self.all_weights(optimizer), self.whole_states(optimizer)
        weights = [weight for group in groups for weight in group]
        keys = {weight: key for key, weight in enumerate(weights)}
        masters = {keys[w]: self.whole_value(w).cpu() for w in weights if w.requires_grad}
        own = {
            "state": {keys[weight]: states[weight] for weight in weights if states.get(weight)},
            "param_groups": [
                {**group_options(group), "params": [keys[weight] for weight in members]}
                for group, members in zip(optimizer.param_groups, groups, strict=True)
            ],
        }
        return checkpoint.add_masters(own, masters)

    def load_state_dict(self, optimizer: Any, saved: Mapping[str, Any]) -> None:
        listing = _Listing([{"params": group} for group in self.all_weights(optimizer)])
        checkpoint.check_state_shapes(listing, saved)
        keys = {weight: key for key, weight in checkpoint.saved_params(listing, saved)}
        _, masters = checkpoint.split_masters(saved)
        for weight in (weight for weight, key in keys.items() if key in masters):
            checkpoint.check_shape("master", keys[weight], masters[keys[weight]], weight)
        states = {
            weight: {name: part(value, weight) for name, value in state.items()}
            for weight in own_weights(optimizer)
            if (state := saved["state"].get(keys[weight]))
        }
        load_states(optimizer, saved["param_groups"], states)
        for weight in own_weights(optimizer):
            if keys[weight] in masters:
                _restore_low_bits(weight, masters[keys[weight]])


class ZeroModel:
    """One model under ZeRO."""

    module: nn.Module
    layout: Layout

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def no_sync(self) -> AbstractContextManager[Any]:
        raise NotImplementedError

    def adopt(self, optimizer: Any, stepping: Stepping) -> ZeroPeers:
        """Make an optimizer train this model, though it may be older than the sharding."""
        raise NotImplementedError

    def whole_value(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def reshard(self) -> None:
        """Drop the gathered weights that a forward without a backward has left."""

    def gathered(self) -> AbstractContextManager[Any]:
        """Within it, the module's parameters are whole."""
        return nullcontext()


@dataclass
class _Listing:
    param_groups: list[dict[str, Any]]


def own_weights(optimizer: Any) -> list[Tensor]:
    return [weight_of(param) for group in optimizer.param_groups for param in group["params"]]


def group_options(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def load_states(
    optimizer: Any, groups: Sequence[Mapping[str, Any]], states: Mapping[Tensor, Any]
) -> None:
    """Load group options, and state by model parameter, through the optimizer's own loader."""
    keys = {weight: key for key, weight in enumerate(own_weights(optimizer))}
    listed = [
        {**group_options(saved), "params": [keys[weight_of(param)] for param in own["params"]]}
        for saved, own in zip(groups, optimizer.param_groups, strict=True)
    ]
    state = {keys[weight]: values for weight, values in states.items()}
    optimizer.load_state_dict({"state": state, "param_groups": listed})


def _restore_low_bits(weight: Tensor, saved: Tensor) -> None:
    """For a model that was saved in half precision. Where the two disagree, the model wins."""
    master = master_of(weight)
    now = local(weight).detach() if master is None else master.value()
    exact = local(part(saved, weight)).to(now)
    value = checkpoint.with_low_bits(now, exact, now, HALF_DTYPES)
    now.copy_(value) if master is None else master.assign(value)


def plan_model(module: nn.Module, layout: Layout) -> casting.Conversion:
    """Raise, on every rank, unless `module` can be sharded. Nothing is changed."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(module).__name__}.")
    if type(module).forward is nn.Module.forward:
        raise TypeError(
            f"A {type(module).__name__} has no forward. Pass the module that the loop calls."
        )
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    if units_of([module]) or any(isinstance(m, wrappers) for m in module.modules()):
        raise RuntimeError("This model is distributed already. Convert the bare model, once.")
    conversion = casting.plan_conversion(
        [module],
        dtype=layout.dtype,
        keep_batchnorm_fp32=True,
        output_dtype=layout.output_dtype,
        use_lists=False,
        cast_elsewhere=set(module.parameters()),
    )
    for name, param in module.named_parameters():
        _check_param(name, param)
    if not any(param.requires_grad for param in module.parameters()):
        raise ValueError("The model has no trainable parameter, so there is nothing to shard.")
    kernels.backend(layout.device)  # may warn, and a warning can be an error
    shapes = [(n, tuple(t.shape), t.dtype, t.requires_grad) for n, t in _named_tensors(module)]
    check_alike("The model", shapes, layout.group)
    return conversion


def _check_param(name: str, param: Tensor) -> None:
    if master_of(param) is not None or is_sharded(param):
        raise RuntimeError(
            f"{name} has been through amp already. ZeRO takes the place of amp.initialize: "
            "convert the bare model, once."
        )
    if param.is_meta:
        raise ValueError(f"{name} is on the meta device and has no values. Build it on the CPU.")
    if param.requires_grad and param.dtype not in (*HALF_DTYPES, torch.float32):
        raise TypeError(f"{name} is {param.dtype}, but ZeRO trains fp32 masters. Call .float().")


def check_state_alike(optimizer: Any, group: dist.ProcessGroup) -> None:
    states = inner_state(optimizer)
    entries = [
        (f"group {index}", tuple(param.shape), f"state {sorted(states.get(param, ()))}")
        for index, members in enumerate(optimizer.param_groups)
        for param in members["params"]
    ]
    check_alike("The optimizer", entries, group)


def start_model(module: nn.Module, layout: Layout) -> None:
    """Give every rank the weights and buffers of rank 0, and switch on half compute."""
    module.zero_grad()
    take_from_rank_zero((tensor for _, tensor in _named_tensors(module)), layout.group)
    if layout.dtype in HALF_DTYPES:
        casting.ensure_repairs(layout.dtype, [layout.device.type])


def start_state(optimizer: Any, group: dist.ProcessGroup) -> None:
    """Give every rank the optimizer state of rank 0."""
    states = inner_state(optimizer)
    for param in (param for members in optimizer.param_groups for param in members["params"]):
        values = [value for _, value in sorted(states.get(param, {}).items())]
        tensors = [v for v in values if isinstance(v, Tensor) and not is_sharded(v)]
        take_from_rank_zero(tensors, group)


def _named_tensors(module: nn.Module) -> Iterable[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]
