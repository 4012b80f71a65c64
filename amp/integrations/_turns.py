"""The loss scalers and O1's casts belong to the process, so trainers take turns with them."""

from __future__ import annotations

from dataclasses import replace

from amp import casting
from amp.casting.settings import settings
from amp.optim.engine import known
from amp.policy import Policy
from amp.state import _amp_state

_FIELDS = "opt_properties", "loss_scalers", "handle", "verbosity"


class Setup:
    """What the latest `initialize` has set for the whole process, as it is now."""

    def __init__(self) -> None:
        self._fields = {name: getattr(_amp_state, name) for name in _FIELDS}
        self._casts = replace(settings)

    @property
    def has_models(self) -> bool:
        policy = self._fields["opt_properties"]
        return any(known.policy_of(model) is policy for model in known.models.values())

    def restore(self) -> None:
        vars(_amp_state).update(self._fields)
        casting.restore(self._casts)
        Turn.ended = None


class Turn:
    """One call of a trainer. The run around it gets its set-up back, and with none O1 ends."""

    ended: Policy | None = None  # that of a turn which has left its scalers for the user to read

    def __init__(self) -> None:
        self._outer = None if _amp_state.opt_properties is Turn.ended else Setup()

    def end(self) -> None:
        if self._outer is not None and self._outer.has_models:
            self._outer.restore()
        else:
            casting.stop_lists()
            Turn.ended = _amp_state.opt_properties
