"""The one loss-scale state machine. Its state is in tensors, so moving it never waits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import multi_tensor_apply, table
from amp.kernels.apply import Launcher
from amp.scaling.schedule import DynamicScale, checked_count, checked_scale

DEFAULT_FLOOR = 2.0**-14
DEFAULT_CEILING = 2.0**24

_factors = attrgetter("growth_factor", "backoff_factor", "growth_interval", "hysteresis")
_STATIC = SimpleNamespace(growth_factor=1, backoff_factor=1, growth_interval=math.inf, hysteresis=1)


class ScalerState(NamedTuple):
    loss_scale: float
    unskipped: int
    strikes: int


class Mark(NamedTuple):
    """Where a scaler once stood."""

    scaler: LossScaler
    scale: Tensor
    clean: Tensor
    strikes: Tensor

    def put_back(self) -> None:
        for tensor, saved in zip(self.scaler._state, self[1:], strict=True):
            tensor.copy_(saved)
        self.scaler.generation += self.scaler.dynamic


class LossScaler:
    """The scale of one loss: a number (static), "dynamic", or a `DynamicScale`."""

    _own_flag: Tensor | None = None

    def __init__(
        self,
        loss_scale: float | str | DynamicScale,
        *,
        min_loss_scale: float | None = None,
        max_loss_scale: float | None = DEFAULT_CEILING,
        device: torch.device | str = "cpu",
        loss_id: int = 0,
    ) -> None:
        if isinstance(loss_scale, str) and loss_scale == "dynamic":
            loss_scale = DynamicScale()
        self.schedule = loss_scale if isinstance(loss_scale, DynamicScale) else None
        self.loss_id = loss_id
        self.ceiling = math.inf
        if max_loss_scale is not None and max_loss_scale != math.inf:
            self.ceiling = checked_scale("max_loss_scale", max_loss_scale)
        self.floor = min(DEFAULT_FLOOR, self.ceiling)
        if min_loss_scale is not None:
            self.floor = checked_scale("min_loss_scale", min_loss_scale)
        if self.floor > self.ceiling:
            raise ValueError(
                f"min_loss_scale ({self.floor}) is above max_loss_scale ({self.ceiling}); "
                "lower the first or raise the second."
            )
        if self.schedule is None:
            start = checked_scale("loss_scale", loss_scale)
        else:
            start = min(max(self.schedule.init_scale, self.floor), self.ceiling)

        self.scale = torch.full([], start, dtype=torch.float32, device=device)
        self.clean = torch.zeros([], dtype=torch.int32, device=device)
        self.strikes = torch.zeros_like(self.clean)
        self._overflow_buf = torch.zeros([1], dtype=torch.int32, device=device)
        # Known on the host: the scale is 1 and stays so.
        self.is_unit = self.schedule is None and start == 1
        # Equal generations mean equal scales, without reading them.
        self.generation = 0
        self.manual_updates = 0

    @property
    def dynamic(self) -> bool:
        return self.schedule is not None

    def loss_scale(self) -> float:
        """The current scale. On a GPU this waits for the work in flight."""
        return self.scale.item()

    def follow(self, device: torch.device) -> None:
        """Keep the state beside the gradients."""
        if self.scale.device != device:
            self.scale, self.clean, self.strikes, self._overflow_buf = (
                _moved(t, device) for t in (*self._state, self._overflow_buf)
            )

    @property
    def _state(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.scale, self.clean, self.strikes

    @property
    def constants(self) -> tuple[Any, ...]:
        """The tensors and numbers that a captured pass is tied to."""
        return *self._state, self._overflow_buf, self._numbers(), self.is_unit, self.manual_updates

    def mark(self) -> Mark:
        return Mark(self, *map(Tensor.clone, self._state))

    def _numbers(self) -> tuple[float, ...]:
        return (*_factors(self.schedule or _STATIC), self.floor, self.ceiling, False)

    def update(self, overflow: Tensor, loss: Tensor | None = None) -> None:
        """Count one backward pass. `overflow` is an int32 flag, `loss` the unscaled fp32 loss."""
        home = self.scale.device
        self.generation += self.dynamic
        flag = overflow.to(home) if self.dynamic else torch.zeros_like(self.clean)
        losses = None if loss is None else [loss.to(home)]
        lists = [[self.scale], [self.clean], [self.strikes], [flag], None, losses]
        multi_tensor_apply(table.UPDATE_SCALE, lists, self._numbers())

    def count(self, launch: Launcher, account: Sequence[Tensor], passes: int) -> None:
        """Count `passes`, and clear their `account`: the last columns of COUNT_PASSES."""
        if launch.device != self.scale.device:
            visitors = [tensor.to(self.scale.device) for tensor in account]
            self.count(Launcher(self.scale.device), visitors, passes)
            for tensor, visitor in zip(account, visitors, strict=True):
                tensor.copy_(visitor)
            return
        self.generation += (dynamic := self.schedule is not None) and passes > 0
        row: Any = zip((self.scale, self.clean, self.strikes, *account))
        launch(table.COUNT_PASSES, list(row), (*self._numbers(), dynamic, passes))

    def flag(self) -> Tensor:
        """Where a backward pass shows its overflow. A script may have put its own there."""
        if self._own_flag is not self._overflow_buf:
            self._own_flag = self._overflow_buf = self.clean.new_zeros([1])
        return self._overflow_buf

    def state_dict(self) -> dict[str, Any]:
        state = {"loss_scale": self.loss_scale(), "unskipped": self._unskipped}
        if self.schedule is not None and self.schedule.hysteresis > 1:
            state["strikes"] = int(self.strikes)
        return state

    @staticmethod
    def parse(state: Mapping[str, Any], name: str = "the scaler's state") -> ScalerState:
        """Check a `state_dict` without loading it."""
        if not isinstance(state, Mapping) or not {"loss_scale", "unskipped"} <= state.keys():
            raise ValueError(f"{name} must be a dict with 'loss_scale' and 'unskipped'.")
        if unknown := sorted(map(str, state.keys() - ScalerState._fields)):
            raise ValueError(
                f"{name} has unknown keys {unknown}. If a newer amp wrote it, upgrade amp-torch."
            )
        return ScalerState(
            checked_scale(f"loss_scale in {name}", state["loss_scale"]),
            checked_count(f"unskipped in {name}", state["unskipped"], 0),
            checked_count(f"strikes in {name}", state.get("strikes", 0), 0),
        )

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loss_scale, self._unskipped, strikes = self.parse(state)
        self.strikes.fill_(strikes)

    # Apex's names, which training scripts read and write.

    @property
    def _loss_scale(self) -> float:
        return self.loss_scale()

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        scale = checked_scale("loss_scale", value)
        self.scale.fill_(scale)
        self.is_unit = not self.dynamic and scale == 1
        self.generation += 1

    @property
    def _unskipped(self) -> int:
        return int(self.clean)

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self.clean.fill_(checked_count("unskipped", value, 0))

    @property
    def _scale_seq_len(self) -> int:
        return (self.schedule or DynamicScale()).growth_interval

    @_scale_seq_len.setter
    def _scale_seq_len(self, value: int) -> None:
        if self.schedule is not None:
            self.schedule = DynamicScale(**{**vars(self.schedule), "growth_interval": value})

    @property
    def _has_overflow(self) -> bool:
        return bool(self._overflow_buf.any())

    def clear_overflow_state(self) -> None:
        self._overflow_buf = torch.zeros_like(self._overflow_buf)

    def update_scale(self) -> bool:
        """Update from `_overflow_buf` by hand, and say whether to skip the step."""
        self.manual_updates += 1
        self.update(self._overflow_buf.any().to(torch.int32))
        return self.dynamic and self._has_overflow


def _moved(number: Tensor, device: torch.device) -> Tensor:
    """A copy from the host would wait for the device, and a fill does not."""
    with torch.inference_mode(False):
        if number.is_cpu:
            return torch.full(number.shape, number.item(), dtype=number.dtype, device=device)
        return number.to(device)
