"""The optimizers that the conversions return. Every level has the same loop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp.compat.colossal.config import checked_max_norm
from amp.compat.colossal.wrapper import (
    OptimizerWrapper,
    check_wrappable,
    parameters_of,
    refuse_closure,
)
from amp.compat.colossal.zero import keys as config_keys
from amp.compat.colossal.zero.keys import Keys, OptimizerPlan
from amp.compat.colossal.zero.models import ZeroWrapper
from amp.diagnostics.overflow import OverflowReporter
from amp.distributed.fsdp import check_elementwise
from amp.distributed.owners import deal_alone, dealt_weights
from amp.distributed.shards import SlicedModel, model_of, successor
from amp.distributed.zero import ZeroPeers, check_own, check_state_alike
from amp.torch_internals.distributed import is_rank_zero

_Optimizer = TypeVar("_Optimizer", bound="ShardedOptimizer")


class ShardedOptimizer(OptimizerWrapper):
    """`backward`, `sync_grad`, `step`. `.optim` is the user's optimizer, with this rank's part.

    Built by hand, it takes the optimizer of a `ShardedModel`, or shards that of a half-precision
    model as level 1 does.
    """

    def __init__(self, optimizer: Any, **config: Any) -> None:
        known = (*config_keys.STEPPING, *config_keys.LEVELS_1_AND_2)
        keys = Keys(config, known, "ShardedOptimizer")
        group = keys.group("dp_parallel_mode", "ShardedOptimizer")
        check_wrappable(optimizer)
        model, halves = model_of(parameters_of(optimizer)), dealt_weights(optimizer)
        if model is not None:
            plan = config_keys.read_stepping(keys, optimizer, model.layout.dtype)
            model.check_sole_optimizer(optimizer)
            check_optimizer(optimizer, model.module, model.layout.group, slices=True)
            keys.finish()
            self._begin(optimizer, model.adopt(optimizer, plan.stepping), plan)
            return
        if not halves:
            raise TypeError(
                "ShardedOptimizer shards the masters of half-precision weights, and this optimizer "
                "has none. Use amp.convert_to_zero, which converts the model too."
            )
        plan = config_keys.read_stepping(keys, optimizer, halves[0].dtype, max_norm=2.0)
        check_state_alike(optimizer, group)
        for key in ("partition_grad", "cpu_offload", "overlap_communication"):
            keys.expect(key, False)
        keys.expect("communication_dtype", halves[0].dtype)
        keys.finish()
        self._begin(optimizer, deal_alone(optimizer, group, plan.stepping), plan)

    @classmethod
    def around(
        cls: type[_Optimizer], model: ZeroWrapper, optimizer: Any, plan: OptimizerPlan
    ) -> _Optimizer:
        """For an optimizer that `check_optimizer` has passed."""
        wrapper = cls.__new__(cls)
        with torch.inference_mode(False):
            wrapper._begin(optimizer, model.engine.adopt(optimizer, plan.stepping), plan)
        return wrapper

    def _begin(self, optimizer: Any, peers: ZeroPeers, plan: OptimizerPlan) -> None:
        super().__init__(optimizer)
        self.grad_scaler, self._peers = plan.grad_scaler, peers
        speaks = plan.verbose and is_rank_zero()
        optimizer._amp_stash.reporter = OverflowReporter(speaks)

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError(
            "A sharded optimizer holds only this rank's part, so it cannot be copied or pickled. "
            "Use amp.save_sharded, or call optimizer.state_dict() on every rank."
        )

    @property
    def loss_scale(self) -> Any:
        """Beside the loss, also where the update runs on the host."""
        return self.grad_scaler.scale.to(self._peers.device)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        """Add the gradients of `loss`, averaged over the ranks."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
        self._peers.backward(self.optim, loss, None, retain_graph)

    def backward_by_grad(self, tensor: Tensor, grad: Tensor, retain_graph: bool = False) -> None:
        """Go on from a gradient that is multiplied by `loss_scale` already."""
        self._peers.backward(self.optim, tensor, grad, retain_graph)

    def sync_grad(self) -> None:
        """`backward` has averaged already, unless it ran under `no_sync`, which is an error."""
        self._peers.check_gradients()

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> None:
        """Have the next `step` clip to `max_norm`, where it costs no pass and no collective."""
        if limit := checked_max_norm("max_norm", max_norm):
            self.optim._amp_stash.clip(limit)

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Update, or skip on every rank, and release the gradients. `amp.last_step` says which."""
        refuse_closure(closure)
        self.sync_grad()
        self.optim.step()

    def state_dict(self) -> dict[str, Any]:
        """That of the unsharded optimizer, and the scaler's. Every rank must call this."""
        return {**self._peers.state_dict(self.optim), "grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes that of an unsharded optimizer too."""
        if (
            not isinstance(state_dict, Mapping)
            or not {"state", "param_groups"} <= state_dict.keys()
        ):
            raise ValueError("Pass an optimizer's state_dict, with 'state' and 'param_groups'.")
        scaler: Any = state_dict.get("grad_scaler")
        # A constant scale is a setting: an fp16 run's must not become a bf16 run's, nor the
        # reverse. Only a dynamic one is saved with a schedule.
        loads_scaler = scaler is not None and self.grad_scaler.loss_scaler.dynamic
        if loads_scaler:
            self.grad_scaler.check_state_dict(state_dict["grad_scaler"])
            loads_scaler = "growth_factor" in scaler or float(scaler["scale"]) != 1
        self._peers.load_state_dict(self.optim, state_dict)
        if loads_scaler:
            self.grad_scaler.load_state_dict(state_dict["grad_scaler"])


class ShardedOptimizerV2(ShardedOptimizer):
    """Takes `optimizer_config`'s keys. `optimizer` may be older than `sharded_model`."""

    def __init__(self, sharded_model: ZeroWrapper, optimizer: Any, **config: Any) -> None:
        engine = getattr(sharded_model, "engine", None)
        if not isinstance(engine, SlicedModel):
            raise TypeError(
                f"sharded_model must be a ShardedModelV2, not a {type(sharded_model).__name__}."
            )
        keys = Keys(config, config_keys.V2_OPTIMIZER, "ShardedOptimizerV2")
        plan = config_keys.read_v2_optimizer(keys, optimizer, engine.layout)
        engine.reshard()
        check_optimizer(optimizer, engine.module, engine.layout.group, slices=True)
        engine.check_sole_optimizer(optimizer)
        keys.finish()
        self._begin(optimizer, engine.adopt(optimizer, plan.stepping), plan)

    @property
    def loss_scale(self) -> float:
        return self.grad_scaler.loss_scaler.loss_scale()


def check_optimizer(optimizer: Any, module: nn.Module, group: Any, slices: bool) -> None:
    check_wrappable(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS works on all parameters at once. Use amp.initialize and DDP.")
    if slices:
        shapes = [(param.shape, group.size()) for param in parameters_of(optimizer)]
        check_elementwise(optimizer, shapes)
    check_own(map(successor, parameters_of(optimizer)), module.parameters())
    check_state_alike(optimizer, group)
