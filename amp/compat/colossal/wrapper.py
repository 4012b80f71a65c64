"""What ColossalAI's optimizer wrappers share: forwarding, and gradients that stay scaled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from amp import casting
from amp.compat.colossal.layout import Layout, LayoutPeers
from amp.diagnostics.overflow import OverflowReporter
from amp.frontend import early_clips, late_optimizers
from amp.optim.backward import ScaledBackward
from amp.optim.engine import Engine, StepOptions, rule_for
from amp.optim.prepared import check_preparable, prepare
from amp.scaling import LossScaler
from amp.scaling.ledger import StepRecord


class OptimizerWrapper(torch.optim.Optimizer):
    """Forwards to `.optim`. It is an `Optimizer` so that LR schedulers take it."""

    def __init__(self, optim: Any) -> None:
        self.optim = optim

    def __getattr__(self, name: str) -> Any:
        """`param_groups`, `state` and `defaults`, and the tables that torch's hooks go in."""
        if name == "optim" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("param_groups", "state", "defaults"):
            setattr(self.optim, name, value)
        else:
            super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # A scheduler puts a `step` on the instance, which would go on stepping the original.
        return {name: value for name, value in vars(self).items() if name != "step"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients of the model's weights and of their masters."""
        takes_flag = isinstance(self.optim, torch.optim.Optimizer) and not set_to_none
        self.optim.zero_grad(*([False] if takes_flag else []))

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)


class ScaledOptimizer(OptimizerWrapper):
    """Prepares `optim`, and keeps ColossalAI's rule: whatever is in `.grad` is scaled.

    That holds from one step to the next, however the gradient got there, so a pipeline stage may
    call autograd itself. To the engine it is one long `delay_unscale`.
    """

    def __init__(
        self,
        optim: Any,
        layout: Layout,
        max_norm: float | None,
        verbose: bool = False,
        models: Sequence[nn.Module] = (),
    ) -> None:
        super().__init__(optim)
        self._layout, self._peers = layout, LayoutPeers(layout)
        # Nothing can ask for fp32 gradients before the step, and a fused step needs none.
        materialize = rule_for(optim) is None
        options = StepOptions(max_grad_norm=max_norm, materialize_master_grads=materialize)
        reporter = OverflowReporter(verbose)
        prepare(optim, options, models, casting.disable_casts, reporter).drop_gradients()
        self._listen()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen()

    def _listen(self) -> None:
        self._engine.before_use = WeakMethod(self._before_use)
        early_clips.look_after(self)
        late_optimizers.watch.start()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """An overflow goes with its gradients: only `step` judges, and moves the scale."""
        if not self._engine.is_scaled:
            self._engine.overrule(skip=False)
        super().zero_grad(set_to_none)
        self._engine.overrule(skip=False)
        self._engine.discard()

    @property
    def max_norm(self) -> float:
        """0 when clipping is off."""
        return self._engine.max_norm

    @property
    def _engine(self) -> Engine:
        return self.optim._amp_stash

    @property
    def _loss_scaler(self) -> LossScaler:
        raise NotImplementedError

    def _scaling(self, loss: Tensor | None = None) -> ScaledBackward:
        return ScaledBackward(loss, self._loss_scaler, [self._claim()], delay_unscale=True)

    def _before_use(self) -> None:
        """Someone wants true gradients ahead of the step."""
        self._claim()

    @property
    def _scales(self) -> bool:
        return not self._loss_scaler.is_unit

    def _has_scaled(self, grads: Sequence[Tensor]) -> bool:
        engine = self._engine
        if not self._scales or (engine.awaits_step and not engine.is_scaled):
            return False
        return not set(map(id, grads)).isdisjoint(id(w.grad) for w in engine.table.weights)

    def _claim(self) -> Engine:
        """The first call after a step fixes the scale that the next one divides by."""
        self._engine.peers = self._peers if self._peers.groups else None
        self._peers.look_for_wrappers(self._engine.table.ids)
        self._engine.adopt_scaled(self._loss_scaler)
        return self._engine

    def _step(self) -> StepRecord:
        self.optim.step()
        # True values that stayed in `.grad` would be taken for scaled ones.
        self._engine.drop_gradients()
        return self.optim._amp_stash.last


def check_wrappable(optimizer: Any) -> None:
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError(
            "This optimizer already has a loss scale and master weights, from an earlier "
            "conversion or from amp.initialize. Use one of them, once; or build a new optimizer."
        )
    check_preparable(optimizer)


def parameters_of(optimizer: Any) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def refuse_closure(closure: Any) -> None:
    if closure is not None:
        raise TypeError(
            "step() takes no closure here. Call backward() and then step(); for an optimizer that "
            "needs a closure, such as LBFGS, use amp.initialize."
        )
