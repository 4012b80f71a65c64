"""The scalers' `state_dict`. docs/checkpoints.md gives the format."""

from __future__ import annotations

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import nn

from amp.casting import cured
from amp.optim.engine import known
from amp.scaling import LossScaler
from amp.state import _amp_state

VERSION = 1


class StateError(RuntimeError, ValueError):
    """Apex raises RuntimeError for a state that does not fit; Python's habit is ValueError."""


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The state of every loss scaler, as plain numbers, and the modules that were cured."""
    return state_for(latest_models(), destination)


def state_for(models: Sequence[nn.Module], destination: dict[str, Any] | None = None) -> Any:
    metadata = metadata_of(_amp_state.loss_scalers, models)
    if destination is None:
        destination = OrderedDict()
        # Beside the entries, as torch does it, so that Apex's readers find only scalers.
        vars(destination)["_metadata"] = metadata
    elif "fp32" in metadata:
        warnings.warn(
            "A `destination` has no place for the modules that on_overflow='cure' has moved to "
            "fp32, so a resumed run must find them again. Save what amp.state_dict() returns.",
            stacklevel=3,
        )
    for index, scaler in enumerate(_amp_state.loss_scalers):
        destination[f"loss_scaler{index}"] = scaler.state_dict()
    return destination


def metadata_of(scalers: Sequence[LossScaler], models: Sequence[nn.Module]) -> dict[str, Any]:
    metadata = {"version": VERSION, "unscaled": [scaler.is_unit for scaler in scalers]}
    names = list(map(cured.names_in, models))
    return {**metadata, "fp32": names} if any(names) else metadata


def latest_models() -> list[nn.Module]:
    """Those of the `initialize` call that the scalers are from, in its order."""
    policy = _amp_state.opt_properties
    return [model for model in known.models.values() if known.policy_of(model) is policy]


def plan_cures(models: Sequence[nn.Module], metadata: Any) -> Callable[[], None]:
    """Check the modules that a state has in fp32. Returns the function that moves them there."""
    # JSON loses it. A model may have given way to an unpickled one, which has its own cures.
    if not (metadata and models):
        return lambda: None
    names = metadata.get("fp32") or [[]] * len(models)
    try:
        if len(names) != len(models):
            raise ValueError(f"it is of {len(names)} model(s), and this run has {len(models)}")
        wanted = [cured.find(model, own) for model, own in zip(models, names, strict=True)]
    except (TypeError, ValueError) as error:
        raise StateError(
            f"The amp state keeps modules in fp32, but {error}. Give amp.initialize the models "
            "that it was saved with; nothing was loaded."
        ) from None
    return lambda: cured.keep_only(models, [module for own in wanted for module in own])


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Load what `amp.state_dict()`, Apex's, or a GradScaler's `state_dict()` gave.

    Before `initialize` the state is checked and kept for it.
    """
    load_for(latest_models(), state_dict)


def load_for(models: Sequence[nn.Module], state_dict: Mapping[str, Any]) -> None:
    policy = _amp_state.opt_properties
    if policy is None:
        _entries(state_dict)
        _amp_state.early_state = copy.deepcopy(state_dict)
    elif policy.enabled:
        cure = plan_cures(models, getattr(state_dict, "_metadata", None))
        load_into(_amp_state.loss_scalers, state_dict)
        cure()


def load_into(scalers: Sequence[LossScaler], saved: Mapping[str, Any]) -> None:
    entries = _entries(saved)
    if not entries:  # saved with amp or the GradScaler disabled
        return
    if len(entries) != len(scalers):
        raise StateError(
            f"The state holds {len(entries)} loss scaler(s), but amp.initialize has num_losses="
            f"{len(scalers)}. Pass num_losses={len(entries)}; nothing was loaded."
        )
    marks = getattr(saved, "_metadata", {}).get("unscaled") or [None] * len(entries)
    rows = list(zip(scalers, entries, marks, strict=True))
    keeps = [not scaler.is_unit and _was_unscaled(scaler, *saved) for scaler, *saved in rows]
    for (scaler, entry, _), kept in zip(rows, keeps, strict=True):
        # A run without scaling stays so: an fp16 run's 65536 must not become a bf16 run's.
        if not kept:
            scaler.load_state_dict({**entry, "loss_scale": 1.0} if scaler.is_unit else entry)


def _was_unscaled(scaler: LossScaler, entry: Any, mark: Any) -> bool:
    """Whether the entry's 1 only says that its run had no scale. Older states do not tell."""
    if mark is not None or entry["loss_scale"] != 1:
        return bool(mark)
    # A dynamic scale would have grown before it counted so many clean passes.
    surely = scaler.schedule is None or not 0 < entry["unskipped"] < scaler.schedule.growth_interval
    if surely:
        effect = f"It is taken for a run without scaling, so this keeps {scaler.loss_scale():g}."
    else:
        effect = "It is loaded. If it is from a bf16 or O0 run, leave the amp state out."
    warnings.warn(
        f"The amp state has a loss scale of 1, and does not say whether it was in use. {effect}",
        stacklevel=5,
    )
    return surely


def _entries(saved: Any) -> list[Mapping[str, Any]]:
    if not isinstance(saved, Mapping):
        raise TypeError(f"Pass the dict from amp.state_dict(), not a {type(saved).__name__}.")
    version = saved.get("version", getattr(saved, "_metadata", {}).get("version", VERSION))
    if version != VERSION:
        raise StateError(
            f"The amp state has format version {version!r}, and this amp reads version {VERSION}. "
            "Upgrade amp-torch; nothing was loaded."
        )
    if "_growth_tracker" in saved and "scale" in saved:
        entry = {"loss_scale": saved["scale"], "unskipped": saved["_growth_tracker"]}
        saved = {"loss_scaler0": entry}
    names = [key for key in saved if key != "version"]
    if foreign := [key for key in names if "loss_scaler" not in str(key)]:
        raise StateError(
            f"Unexpected key(s) in the amp state: {foreign}. Pass what amp.state_dict() returned; "
            "nothing was loaded."
        )
    # By number, since a JSON round trip may have sorted loss_scaler10 before loss_scaler2.
    names.sort(key=lambda name: (len(name), name))
    for name in names:
        try:
            LossScaler.parse(saved[name], name)
        except ValueError as error:
            raise StateError(f"{error} Nothing was loaded.") from None
    return [saved[name] for name in names]
