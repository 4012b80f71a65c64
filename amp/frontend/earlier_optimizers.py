"""Optimizers whose model a later `initialize` sets up in another way."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import Engine, known
from amp.optim.masters import MasterKind


def retire_outdated(
    models: Sequence[nn.Module], dtypes: Mapping[nn.Parameter, torch.dtype], kind: MasterKind
) -> None:
    """A weight has one master. Even unused, such an optimizer would swap it for its own kind."""
    weights = (weight for model in models for weight in model.parameters())
    halves = {id(weight) for weight in weights if dtypes.get(weight, weight.dtype) in HALF_DTYPES}
    for engine in [engine for engine in known.engines.values() if engine.optimizer is not None]:
        if engine.options.masters != kind and not halves.isdisjoint(engine.gradients.table.ids):
            engine.options = replace(engine.options, masters=kind)
            engine.retire()
            warn_if_it_steps(engine)


def warn_if_it_steps(engine: Engine) -> None:
    """Not at once: most such optimizers are never used again."""
    if _warn not in engine.observers:
        engine.observers.append(_warn)


def _warn(_: object) -> None:
    warnings.warn(
        "This optimizer is from before a later amp.initialize or Trainer set its model up in "
        "another way, so updates may be lost. Keep to one opt_level and dtype, or give amp a new "
        "optimizer and load this one's state_dict into it.",
        stacklevel=2,
    )
