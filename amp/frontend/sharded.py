"""`save_sharded` and `load_sharded`: one checkpoint for any engine and any number of ranks."""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from amp.distributed import checkpoint
from amp.distributed.zero import ZeroPeers, zero_model_in
from amp.frontend.checkpoint import StateError, latest_models, load_into, metadata_of, plan_cures
from amp.optim.engine import engine_of
from amp.scaling import LossScaler
from amp.state import _amp_state
from amp.torch_internals.distributed import compiled_module


def save_sharded(
    directory: checkpoint.Directory, model: nn.Module, optimizer: Any, extra: Any = None
) -> None:
    """Save masters, buffers, optimizer state and loss scales. Every rank must call this.

    Each rank writes its own part. The previous save in `directory` stays until this one is whole.
    `extra` is whatever else the run needs, such as its step count; rank 0's is kept.
    """
    optimizer, scalers = _unwrapped(optimizer)
    states = [scaler.state_dict() for scaler in scalers]
    marks = metadata_of(scalers, latest_models())
    del marks["version"]
    entries = {"scalers": states, **marks, "extra": extra}
    checkpoint.save(directory, _bare(model), optimizer, entries)


def load_sharded(directory: checkpoint.Directory, model: nn.Module, optimizer: Any) -> Any:
    """Load what `save_sharded` wrote, on any number of ranks, and return its `extra`.

    Like `torch.distributed.checkpoint`, this unpickles: load only what you trust.
    """
    optimizer, scalers = _unwrapped(optimizer)
    return checkpoint.load(directory, _bare(model), optimizer, partial(_loader, scalers))


def _bare(model: Any) -> nn.Module:
    """Without the wrappers that would put themselves into its parameters' names."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    model = compiled_module(model)
    if (engine := zero_model_in(model)) is not None:
        return _bare(engine.module)
    return _bare(model.module) if isinstance(model, DistributedDataParallel) else model


def _unwrapped(optimizer: Any) -> tuple[Any, Sequence[LossScaler]]:
    """The optimizer that holds the state, and its scalers. One that amp never saw has none."""
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be one optimizer, not a {type(optimizer).__name__}.")
    if (engine := engine_of(optimizer)) is None:
        return optimizer, []
    if isinstance(engine.peers, ZeroPeers):
        return engine.optimizer, [engine.peers.stepping.scaler]
    # The optimizers of ColossalAI and of apex.fp16_utils bring their own.
    own = getattr(optimizer, "_loss_scaler", None) or getattr(optimizer, "loss_scaler", None)
    if isinstance(own, LossScaler | list):
        return engine.optimizer, own if isinstance(own, list) else [own]
    return engine.optimizer, _amp_state.loss_scalers


def _loader(scalers: Sequence[LossScaler], manifest: Mapping[str, Any]) -> Callable[[], None]:
    """Whatever raises or warns does so here, on copies."""
    states = manifest["scalers"] if scalers else []
    if states and len(states) != len(scalers):
        raise StateError(
            f"The checkpoint holds {len(states)} loss scaler(s), and this run has {len(scalers)}. "
            f"Pass num_losses={len(states)} to amp.initialize; nothing was loaded."
        )
    saved = OrderedDict((f"loss_scaler{index}", state) for index, state in enumerate(states))
    vars(saved)["_metadata"] = {"unscaled": manifest.get("unscaled")}
    load_into(copies := copy.deepcopy(scalers), saved)
    cure = plan_cures(latest_models(), manifest)

    def load() -> None:
        cure()
        for scaler, loaded in zip(scalers, copies, strict=True):
            scaler.load_state_dict(loaded.state_dict())

    return load
