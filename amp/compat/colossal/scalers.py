"""ColossalAI's gradient scalers, as views of a `LossScaler`. docs/colossal.md gives the format."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from amp.compat.colossal.config import ConfigError, checked_flag
from amp.scaling import DynamicScale, LossScaler
from amp.scaling.schedule import LARGEST_SCALE, checked_count, checked_scale

VERSION = 1

_STORED_SCHEDULE = ("growth_factor", "backoff_factor", "hysteresis")
_NEVER = 2**31 - 1
_LOWEST = 2.0**-24  # fp16's smallest number


class BaseGradScaler:
    """What both scalers offer. `loss_scaler` holds all the state, and is what optimizers drive."""

    _is_placed = False

    def __init__(self, loss_scaler: LossScaler, verbose: bool) -> None:
        self.loss_scaler = loss_scaler
        self.verbose = checked_flag("verbose", verbose)
        self._follow(loss_scaler.schedule)

    @property
    def scale(self) -> Tensor:
        """Float32 of shape [1]. A copy, so that it keeps its value when the scale moves."""
        scale = self.loss_scaler.scale.reshape(1)
        # With that shape, a CPU tensor could not multiply a GPU's loss.
        device = _gpu_in_use() if scale.is_cpu and not self._is_placed else None
        return scale.to(device or scale.device, copy=True)

    @property
    def inv_scale(self) -> Tensor:
        return self.scale.reciprocal()

    def place(self, device: torch.device) -> None:
        """Keep the scale beside the losses and gradients."""
        self.loss_scaler.follow(device)
        self._is_placed = True

    def update(self, overflow: bool | Tensor) -> None:
        """Count one step. The optimizers of this package do that themselves."""
        before = self.loss_scaler.loss_scale() if self.verbose else None
        if not isinstance(overflow, Tensor):  # a copy to a GPU would wait, and a fill does not
            overflow = torch.full_like(self.loss_scaler.clean, bool(overflow))
        self.loss_scaler.update(overflow.ne(0).any().to(torch.int32))
        if before is not None and (after := self.loss_scaler.loss_scale()) != before:
            print(f"Loss scale {before:g} -> {after:g}")

    def state_dict(self) -> dict[str, Any]:
        scale = self.loss_scaler.scale.reshape(1).to("cpu", copy=True)
        state: dict[str, Any] = {"version": VERSION, "scale": scale}
        if (schedule := self._schedule) is not None:
            state.update({name: getattr(schedule, name) for name in _STORED_SCHEDULE})
            state["clean_steps"] = int(self.loss_scaler.clean)
            state["strikes"] = int(self.loss_scaler.strikes)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """ColossalAI's own checkpoints load too, with both counters at 0."""
        schedule, state = self._parse(state_dict)
        if state["loss_scale"] == 1 and state_dict.keys() <= {"version", "scale"}:
            return  # a constant 1 only says that its run had no scale
        self.loss_scaler.load_state_dict(state)
        self._follow(schedule)

    def check_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Raise whatever `load_state_dict` would, and load nothing."""
        self._parse(state_dict)

    def _follow(self, schedule: DynamicScale | None) -> None:
        self._schedule = schedule
        if schedule is not None:
            # ColossalAI multiplies in fp32. Factors rounded to that give its scales to the bit.
            factors = [schedule.growth_factor, schedule.backoff_factor]
            growth, backoff = torch.tensor(factors, dtype=torch.float32, device="cpu").tolist()
            self.loss_scaler.schedule = replace(
                schedule, growth_factor=growth, backoff_factor=backoff
            )

    def _parse(self, saved: Mapping[str, Any]) -> tuple[DynamicScale | None, dict[str, Any]]:
        if not isinstance(saved, Mapping) or "scale" not in saved:
            raise ValueError("A gradient scaler's state must be a dict with the key 'scale'.")
        check_version(saved, VERSION, "gradient scaler")
        state = {
            "loss_scale": checked_scale("The saved scale", saved["scale"]),
            "unskipped": checked_count("The saved clean_steps", saved.get("clean_steps", 0), 0),
            "strikes": checked_count("The saved strikes", saved.get("strikes", 0), 0),
        }
        schedule = self._schedule
        if schedule is not None:
            schedule = replace(schedule, **{k: saved[k] for k in _STORED_SCHEDULE if k in saved})
        return schedule, state


class ConstantGradScaler(BaseGradScaler):
    """A scale that never changes."""

    def __init__(self, initial_scale: float = 2**16, verbose: bool = False) -> None:
        with _as_config_error():
            scale = checked_scale("initial_scale", initial_scale)
        super().__init__(LossScaler(scale), verbose)


class DynamicGradScaler(BaseGradScaler):
    """Grows after `growth_interval` clean steps, and backs off from the `hysteresis`-th overflow.

    With a bound of None or 0, the scale still stays a usable number: from 2^-24 to 2^126.
    A `growth_interval` of 0 never grows.
    """

    def __init__(
        self,
        initial_scale: float = 2**16,
        growth_factor: float = 2,
        backoff_factor: float = 0.5,
        growth_interval: int = 1000,
        min_scale: float | None = None,
        max_scale: float | None = None,
        hysteresis: int = 2,
        verbose: bool = False,
    ) -> None:
        with _as_config_error():
            start = checked_scale("initial_scale", initial_scale)
            interval = checked_count("growth_interval", growth_interval, 0) or _NEVER
            schedule = DynamicScale(start, growth_factor, backoff_factor, interval, hysteresis)
            floor = checked_scale("min_scale", min_scale or min(_LOWEST, start))
            unbounded = not max_scale or max_scale == float("inf")
            ceiling = LARGEST_SCALE if unbounded else checked_scale("max_scale", max_scale)
        if floor > start:
            raise ConfigError(
                f"min_scale ({floor:g}) is above initial_scale ({start:g}); lower the first or "
                "raise the second."
            )
        if ceiling < start:
            raise ConfigError(
                f"max_scale ({ceiling:g}) is below initial_scale ({start:g}); raise the first or "
                "lower the second."
            )
        scaler = LossScaler(schedule, min_loss_scale=floor, max_loss_scale=ceiling)
        super().__init__(scaler, verbose)


def _gpu_in_use() -> torch.device | None:
    in_use = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if in_use else None


def check_version(saved: Mapping[str, Any], known: int, what: str) -> None:
    """A state with no version is ColossalAI's own."""
    if saved.get("version", known) != known:
        raise ValueError(
            f"The {what}'s checkpoint has format version {saved['version']!r}, and this amp reads "
            f"version {known}. Upgrade amp-torch; nothing was loaded."
        )


@contextmanager
def _as_config_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ConfigError(*error.args) from None
