"""Notices a copy of a network that no optimizer trains, such as the teacher of MoCo or DINO."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn


def warn_of_teachers(
    models: Sequence[nn.Module], optimizers: Sequence[Any], dtypes: Mapping[Any, torch.dtype]
) -> None:
    """Before the weights get these `dtypes`. Such a copy is usually a moving average."""
    held = {p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]}
    trained = set()
    untrained: dict[tuple[Any, ...], str] = {}
    for name, module in (named for model in models for named in model.named_modules()):
        weights = dict(module.named_parameters())
        if any(map(str.isdigit, name.split("."))) or not weights:
            continue  # The layers of a stack are alike too.
        form = type(module), *((key, weight.shape) for key, weight in weights.items())
        moves = [w.requires_grad and (w in held or not held) for w in weights.values()]
        if all(moves):
            trained.add(form)
        elif not any(moves) and any(dtypes.get(w, w.dtype) != w.dtype for w in weights.values()):
            untrained.setdefault(form, name or type(module).__name__)
    # A single layer is too often like another by chance.
    for name in [name for form, name in untrained.items() if form in trained and len(form) > 3][:1]:
        warnings.warn(
            f"{name} is an untrained copy of a part that is trained. If it is a moving average, "
            "half weights will lose its small updates: name it in keep_fp32, or use amp.EMA. If "
            "it never changes, call its .bfloat16() or .half() first.",
            stacklevel=3,
        )
