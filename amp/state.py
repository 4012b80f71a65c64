"""`_amp_state`: what the latest `initialize` has set. It holds no model or optimizer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from amp import casting
from amp.optim.engine import known
from amp.policy import Policy
from amp.scaling import DEFAULT_CEILING, LossScaler


class Handle:
    """Apex's handle on the O1 casts."""

    def is_active(self) -> bool:
        return casting.lists_active()

    def _disable_casts(self) -> Any:
        return casting.disable_casts()

    def _clear_cache(self) -> None:
        casting.clear_cache()

    def _deactivate(self) -> None:
        casting.deactivate()


@dataclass
class AmpState:
    opt_properties: Policy | None = None
    loss_scalers: list[LossScaler] = field(default_factory=list)
    # What load_state_dict was given before initialize.
    early_state: Any = None
    handle: Any = None
    verbosity: int = 1
    min_loss_scale: float | None = None
    max_loss_scale: float | None = DEFAULT_CEILING
    # Overrides that conflict with the opt level give a warning instead of an error.
    hard_override: bool = False
    # Scripts set this for Apex. Half parameters are always accepted.
    allow_incoming_model_not_fp32: bool = False

    def reset(self) -> None:
        known.forget()
        vars(self).clear()
        vars(self).update(vars(AmpState()))


_amp_state = AmpState()
