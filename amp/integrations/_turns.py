"""The loss scalers and O1's casts belong to the process, so trainers take turns with them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from weakref import WeakSet

from torch import nn

from amp import casting
from amp.casting.settings import settings
from amp.frontend.earlier_optimizers import warn_if_it_steps
from amp.optim.engine import known
from amp.policy import Policy
from amp.state import _amp_state

_FIELDS = "opt_properties", "loss_scalers", "handle", "verbosity"


class Setup:
    """What the latest `initialize` has set for the whole process, as it is now."""

    def __init__(self) -> None:
        self._fields = {name: getattr(_amp_state, name) for name in _FIELDS}
        self._casts = replace(settings)

    def restore(self) -> None:
        vars(_amp_state).update(self._fields)
        casting.restore(self._casts)
        Turn.ended = None


class Turn:
    """One call of a trainer. The run around it gets its set-up back, and with none O1 ends."""

    ended: Policy | None = None  # that of a turn which has left its scalers for the user to read

    def __init__(self, own: Policy | None = None) -> None:
        """`own` is the trainer's latest, which is no other run's."""
        self._outer, self._policy = Setup(), _amp_state.opt_properties
        is_anothers = self._policy is not Turn.ended and self._policy is not own
        self._models = WeakSet(self._still_served(known.models.values()) if is_anothers else ())
        engines = known.engines.values()
        self._engines = WeakSet(e for e in engines if not self._models.isdisjoint(e.models))

    def _still_served(self, models: Iterable[nn.Module]) -> list[nn.Module]:
        """Each `prepare` of a run makes a policy, and so does a visitor, with its own options."""
        outer = self._policy
        return [m for m in models if outer and outer.converts_like(known.policy_of(m))]

    def end(self) -> None:
        if self._still_served(self._models):
            self._outer.restore()
        else:
            casting.stop_lists()
            Turn.ended = _amp_state.opt_properties
            for engine in self._engines:
                warn_if_it_steps(engine)
