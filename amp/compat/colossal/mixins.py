"""The mixed-precision mixins: five hooks that an optimizer calls around backward and step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from amp.compat.colossal.parallel import ParallelMode, check_group, resolve_group
from amp.compat.colossal.scalers import DynamicGradScaler
from amp.distributed.groups import device_for


class OptimState(Enum):
    SCALED = 0
    UNSCALED = 1


class NotScaledError(RuntimeError, AssertionError):
    """There are no scaled gradients to divide. ColossalAI asserts that there are."""


class MixedPrecisionMixin(ABC):
    """An optimizer asks `should_skip_step`, and if not, divides by `get_grad_div_scale`."""

    dtype: torch.dtype

    @abstractmethod
    def pre_backward(self, loss: Tensor) -> Tensor:
        """The loss to call `backward` on."""

    @abstractmethod
    def pre_backward_by_grad(self, tensor: Tensor, grad: Tensor) -> Tensor:
        """The gradient to go on from, in a pipeline stage that has no loss."""

    @abstractmethod
    def should_skip_step(self) -> bool:
        """Called once in each step, on every rank."""

    @abstractmethod
    def pre_zero_grad(self) -> None:
        """Called before gradients are cleared."""

    @abstractmethod
    def get_grad_div_scale(self) -> float:
        """What to divide the gradients by."""


class BF16MixedPrecisionMixin(MixedPrecisionMixin):
    """bf16 has fp32's range, and needs no scale."""

    dtype = torch.bfloat16

    def pre_backward(self, loss: Tensor) -> Tensor:
        return loss

    def pre_backward_by_grad(self, tensor: Tensor, grad: Tensor) -> Tensor:
        return grad

    def should_skip_step(self) -> bool:
        """It sees no gradients. `MixedPrecisionOptimizer` does, and skips non-finite ones."""
        return False

    def pre_zero_grad(self) -> None:
        pass

    def get_grad_div_scale(self) -> float:
        return 1.0


class FP16MixedPrecisionMixin(MixedPrecisionMixin):
    """A dynamic loss scale. A subclass supplies `check_local_overflow`.

    An overflow on any rank of `process_group`, which is every rank by default, skips on all.
    """

    dtype = torch.float16

    def __init__(
        self,
        initial_scale: float = 2**16,
        min_scale: float = 1,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        hysteresis: int = 2,
        max_scale: float = 2**32,
        *,
        process_group: Any = ParallelMode.DATA,
    ) -> None:
        super().__init__()
        check_group("process_group", process_group)
        self.process_group = process_group
        self.grad_scaler = DynamicGradScaler(
            initial_scale=initial_scale,
            growth_factor=growth_factor,
            backoff_factor=backoff_factor,
            growth_interval=growth_interval,
            min_scale=min_scale,
            max_scale=max_scale,
            hysteresis=hysteresis,
        )
        self.optim_state = OptimState.UNSCALED
        self.found_overflow = torch.zeros(1, dtype=torch.float32, device="cpu")
        # The scale may grow in should_skip_step, before the gradients have been divided.
        self._backward_scale: Tensor | None = None

    @property
    def loss_scale(self) -> float:
        return self.grad_scaler.loss_scaler.loss_scale()

    @abstractmethod
    def check_local_overflow(self) -> bool:
        """Whether a gradient of this rank holds an inf or a NaN."""

    def check_overflow(self) -> bool:
        """Whether one of any rank does."""
        group = resolve_group(self.process_group)
        host = torch.device("cpu")
        device = host if group is None else device_for(group, host)
        found = float(bool(self.check_local_overflow()))
        self.found_overflow = torch.full([1], found, dtype=torch.float32, device=device)
        if group is not None:
            dist.all_reduce(self.found_overflow, dist.ReduceOp.MAX, group)
        return bool(self.found_overflow)

    def pre_backward(self, loss: Tensor) -> Tensor:
        self.grad_scaler.place(loss.device)
        wide = loss if loss.dtype == torch.float64 else loss.float()
        return wide * self._begin_backward()

    def pre_backward_by_grad(self, tensor: Tensor, grad: Tensor) -> Tensor:
        if isinstance(tensor, Tensor):
            self.grad_scaler.place(tensor.device)
        self._begin_backward()
        return grad

    def should_skip_step(self) -> bool:
        overflow = self.check_overflow()
        if self._backward_scale is None:
            self._backward_scale = self.grad_scaler.scale
        self.grad_scaler.update(overflow)
        if overflow:
            self.optim_state, self._backward_scale = OptimState.UNSCALED, None
        return overflow

    def pre_zero_grad(self) -> None:
        pass

    def get_grad_div_scale(self) -> float:
        """The scale that the backward used, also when `should_skip_step` has just raised it."""
        require_scaled(self)
        scale = self.loss_scale if self._backward_scale is None else float(self._backward_scale)
        self.optim_state, self._backward_scale = OptimState.UNSCALED, None
        return scale

    def _begin_backward(self) -> Tensor:
        self.optim_state = OptimState.SCALED
        self._backward_scale = self.grad_scaler.scale.reshape(())
        return self._backward_scale


def require_scaled(mixin: FP16MixedPrecisionMixin) -> None:
    if mixin.optim_state is not OptimState.SCALED:
        raise NotScaledError(
            "No scaled backward has run since the last step. Call optimizer.backward(loss) or "
            "backward_by_grad, which call the mixin's pre_backward hooks, not loss.backward()."
        )
