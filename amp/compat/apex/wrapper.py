"""What Apex's optimizer wrappers have in common."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from amp import casting
from amp.diagnostics.overflow import OverflowReporter
from amp.distributed import ddp
from amp.frontend import late_optimizers
from amp.optim.backward import ScaledBackward
from amp.optim.checkpoint import check_kind
from amp.optim.engine import Engine, StepOptions
from amp.optim.prepared import check_preparable, prepare
from amp.scaling import LossScaler

_TAKEN_FOR_TRUE = (
    "These gradients did not come through the optimizer's backward or scale_loss, so they are "
    "taken as not scaled. After a backward from a loss that you scaled yourself, call "
    "FP16_Optimizer's update_master_grads() before you clip or step."
)


class Wrapper:
    """Passes for the optimizer inside it."""

    optimizer: Any

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "optimizer" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.optimizer!r})"

    @property
    def optim(self) -> Any:
        return self.optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self.optimizer.state = state

    # Spelled out, since amp.initialize looks for them on the class.

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optimizer.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        check_kind(self.optimizer, state_dict)
        self.optimizer.load_state_dict(state_dict)


class ScalingWrapper(Wrapper):
    """Prepares the optimizer as amp.initialize would, but brings its own scalers."""

    def __init__(self, optimizer: Any, scaler: LossScaler, verbose: bool) -> None:
        check_preparable(optimizer)
        dtypes = {param.dtype for group in optimizer.param_groups for param in group["params"]}
        is_bf16 = torch.bfloat16 in dtypes and torch.float16 not in dtypes
        options, reporter = StepOptions(skips=scaler.dynamic or is_bf16), OverflowReporter(verbose)
        engine = prepare(optimizer, options, (), casting.disable_casts, reporter)
        engine.expects_scale = not scaler.is_unit and _TAKEN_FOR_TRUE
        engine.enlist()
        self.optimizer = optimizer

        # A DDP may exist already or come later. Unfollowed, it would miss the sums of no_sync.
        weights = self._engine.table.weights
        holder = nn.ParameterList(w for w in weights if isinstance(w, nn.Parameter))
        for wrapper in ddp.wrappers_around([holder]):
            ddp.follow(wrapper, [optimizer])
        ddp.watch.start()
        late_optimizers.watch.start()

    @property
    def _engine(self) -> Engine:
        return self.optimizer._amp_stash

    def _scaled(self, loss: Tensor | None, scaler: LossScaler, delay: bool) -> ScaledBackward:
        return ScaledBackward(loss, scaler, [self._engine], bystanders=True, delay_unscale=delay)
