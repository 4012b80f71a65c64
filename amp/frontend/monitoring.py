"""`monitor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from amp.diagnostics import Monitor
from amp.diagnostics.advice import Recipe
from amp.frontend.training import required_engine
from amp.scaling.schedule import checked_count
from amp.state import _amp_state


def monitor(model: nn.Module | Sequence[nn.Module], optimizer: Any, *, every: int = 100) -> Monitor:
    """Record the loss scale of each step of `optimizer`, and the layers of `model` on some.

    The first step is watched, then one in `every`, and those that follow a skip. Keep what this
    returns: recording ends when it is closed or dropped. No result of the run changes.
    """
    policy = _amp_state.opt_properties
    initialized = policy is not None and policy.enabled
    if not initialized and not hasattr(optimizer, "_amp_stash"):
        raise RuntimeError(
            "amp.monitor needs amp.initialize to have run, with enabled=True. To watch a run in "
            "fp32, use opt_level='O0'."
        )
    every = checked_count("every", every, 1)
    models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
    for each in models:
        if not isinstance(each, nn.Module):
            raise TypeError(
                f"model must be a torch.nn.Module or a list of them, not {type(each).__name__}."
            )
    if isinstance(optimizer, list | tuple):
        raise TypeError("A monitor follows one optimizer. Call amp.monitor once for each.")
    engine = required_engine(optimizer)
    options, trained = engine.options, engine.table.ids
    if not any(id(param) in trained for each in models for param in each.parameters()):
        raise ValueError(
            "This optimizer updates no parameter of the model. Pass the model that it trains, "
            "in a list with any others that its loss runs through."
        )
    if policy is not None and initialized:
        half_dtype, in_half = policy.half_dtype, policy.computes_in_half
    else:  # another front door prepared the optimizer, and its weights are half
        is_bf16 = any(p.dtype == torch.bfloat16 for each in models for p in each.parameters())
        half_dtype, in_half = torch.bfloat16 if is_bf16 else torch.float16, True
    recipe = Recipe(
        half_dtype=half_dtype,
        in_half=in_half,
        keeps_small_updates=options.masters is not None or options.stochastic_rounding,
    )
    return Monitor(list(dict.fromkeys(models)), engine, recipe, every)
