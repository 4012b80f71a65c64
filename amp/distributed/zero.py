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
from amp.distributed.groups import check_alike, from_every_rank, home_of, take_from_rank_zero
from amp.distributed.tensors import own_weights, part
from amp.kernels.apply import present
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
    fp8: Any = None  # as `initialize` takes it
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
    optimizer_state: str | None = None


class ZeroPeers(GroupPeers):
    """One optimizer under ZeRO. Its scaler counts steps, however many backward passes each has."""

    # The ids of the weights that other ranks update.
    foreign: frozenset[int] = frozenset()

    def join(self, optimizer: Any, stepping: Stepping, model: ZeroModel | None) -> None:
        self.stepping, self.model = stepping, model
        self._saw_backward = self._saw_other_scale = False
        self._table: object = None
        options = StepOptions(
            materialize_master_grads=False,
            max_grad_norm=stepping.max_norm,
            optimizer_state=stepping.optimizer_state,
        )
        models = [] if model is None else [model.module]
        engine = prepare(optimizer, options, models, casting.disable_casts)
        engine.peers, self._optimizer = self, weakref.ref(optimizer)
        engine.observers.append(self.after_step)
        self.device = engine.table.device if model is None else model.layout.device
        stepping.scaler.follow(engine.table.device)
        _everyone.add(self)

    def admit(self, param: Any) -> Any:
        if isinstance(param, Tensor) and self.model is not None:
            check_own([weight_of(param)], self.model.weights)
        return param

    def after_step(self, record: StepRecord) -> None:
        """Gradients do not outlive a step."""
        optimizer: Any = self._optimizer()
        self._saw_backward = False
        optimizer._amp_stash.drop_gradients()
        self.forget(optimizer._amp_stash.gradients.table.weights)

    def check_norm(self, weights: list[Tensor]) -> None:
        self.check_gradients()

    def agree(self, ledger: Ledger) -> None:
        self.check_gradients()
        if self.model is not None and ledger.weights is not self._table:
            check_own(ledger.weights, self.model.weights)  # the groups may be changed by hand
        self._table = ledger.weights
        super().agree(ledger)

    def backward(
        self, optimizer: Any, tensor: Tensor, scaled_grad: Tensor | None, retain_graph: bool
    ) -> None:
        """From a loss, or from a gradient that is scaled already."""
        self.check_backward()
        engine, scaler = optimizer._amp_stash, self.stepping.scaler
        others = [] if scaler.is_unit else [peers for peers in _everyone if peers is not self]
        arrivals = [peers.arrivals for peers in others]
        with ScaledBackward(
            tensor if scaled_grad is None else None,
            scaler,
            [engine],
            others=engine.own_strays(self.foreign),
            delay_unscale=self.leaves_scaled,
            once_per_step=True,
        ) as scaled:
            start = tensor if scaled is None else scaled
            torch.autograd.backward(start, scaled_grad, retain_graph=retain_graph)
        self._saw_backward = True
        for peers, before in zip(others, arrivals, strict=True):
            peers._saw_other_scale |= peers.arrivals != before

    def across_model_ranks(self, weight: Tensor) -> int:
        """How many different tensors the model-parallel ranks hold in the place of `weight`."""
        group = self.stepping.model_group
        tags = ("model_parallel", "tensor_model_parallel", "is_tensor_parallel")
        return group.size() if group and any(getattr(weight, tag, False) for tag in tags) else 1

    def with_model_group(self, group: dist.ProcessGroup) -> list[dist.ProcessGroup]:
        return [group] if self.stepping.model_group is None else [group, self.stepping.model_group]

    def check_backward(self) -> None:
        """Raise unless another pass may add to the gradients."""
        self.catch_up()
        if self._saw_other_scale and (grads := self._gradients()):
            # They may have been zeroed since. One rank's part of them does not tell.
            here = any(local(grad).any() for grad in grads)
            if any(from_every_rank(here, self.groups[0], self.device)):
                raise RuntimeError(
                    "The backward of another sharded optimizer has reached this model, and left "
                    "gradients at its own loss scale. Call zero_grad() on this one after it. For a "
                    "joint loss, convert one module that holds both models."
                )
        self._saw_other_scale = False

    def _gradients(self) -> list[Tensor]:
        return present([w.grad for group in self.all_weights(self._optimizer()) for w in group])

    def check_gradients(self) -> None:
        self.check_backward()
        if self.has_local_sums:
            raise RuntimeError(
                "The latest backward ran under no_sync(), or its forward went round the converted "
                "model, so the gradients are not averaged. Run the last micro-batch, forward and "
                "backward, through that model and outside no_sync()."
            )
        if not (self._saw_backward or self.takes_plain_backward) and self._gradients():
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
    def arrivals(self) -> int:
        """A number that changes when a backward reaches the model."""
        raise NotImplementedError

    def after_load(self) -> None:
        """Runs once masters have been loaded."""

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
        checkpoint.add_rounding(own, optimizer._amp_stash.rounding_state())
        return checkpoint.add_masters(own, masters)

    def load_state_dict(self, optimizer: Any, saved: Mapping[str, Any]) -> None:
        checkpoint.check_kind(optimizer, saved)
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
        self.after_load()


_everyone: weakref.WeakSet[ZeroPeers] = weakref.WeakSet()


class ZeroModel:
    """One model under ZeRO."""

    module: nn.Module
    layout: Layout
    weights: list[nn.Parameter]  # as the conversion has left them
    syncs = True  # outside `no_sync`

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


def is_under_zero(module: nn.Module) -> bool:
    """Whether a sharded optimizer trains it, or a part of it."""
    converted = [peers.model.module for peers in _everyone if peers.model is not None]
    return not set(converted).isdisjoint(module.modules())


def zero_model_in(wrapper: nn.Module) -> ZeroModel | None:
    """If this is what a conversion has returned."""
    engine = vars(wrapper).get("engine")
    return engine if isinstance(engine, ZeroModel) else None


@dataclass
class _Listing:
    param_groups: list[dict[str, Any]]


def check_own(weights: Iterable[Tensor], converted: Iterable[Tensor]) -> None:
    if not set(map(id, converted)).issuperset(map(id, weights)):
        raise ValueError(
            "A parameter for the optimizer is not in the model as it was converted, so no one "
            "would average its gradient. Convert a module that holds them all."
        )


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
        fp8=layout.fp8,
    )
    for name, param in module.named_parameters():
        _check_param(name, param)
    if not any(param.requires_grad for param in module.parameters()):
        raise ValueError("The model has no trainable parameter, so there is nothing to shard.")
    kernels.backend(layout.device)  # may warn, and a warning can be an error
    shapes = [(n, tuple(t.shape), t.dtype, t.requires_grad) for n, t in _named_tensors(module)]
    check_alike("The model", shapes, layout.group, layout.device)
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
    check_alike("The optimizer", entries, group, home_of(own_weights(optimizer)))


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
