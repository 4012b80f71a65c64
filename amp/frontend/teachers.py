"""Notices a copy of a network that no optimizer trains, such as the teacher of MoCo or DINO."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from amp.optim.engine import known

Form = tuple[Any, ...]  # a module's class, and the names and shapes of its weights


def _parts(models: Sequence[nn.Module]) -> Iterator[tuple[str, Form, list[nn.Parameter]]]:
    for name, module in (named for model in models for named in model.named_modules()):
        is_in_a_stack = any(map(str.isdigit, name.split(".")))  # whose layers are alike too
        if not is_in_a_stack and (weights := dict(module.named_parameters())):
            form = type(module), *((key, weight.shape) for key, weight in weights.items())
            yield name or type(module).__name__, form, list(weights.values())


def warn_of_teachers(
    models: Sequence[nn.Module], optimizers: Sequence[Any], dtypes: Mapping[Any, torch.dtype]
) -> None:
    """Before the weights get these `dtypes`. Such a copy is usually a moving average."""
    held = {p for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]}
    earlier = [model for model in known.models.values() if model not in models]
    trained = set()
    untrained: dict[Form, str] = {}
    for name, form, own in _parts(models):
        moves = [w.requires_grad and (w in held or not held) for w in own]
        if all(moves):
            trained.add(form)
        elif not any(moves) and any(dtypes.get(w, w.dtype).itemsize < w.itemsize for w in own):
            untrained.setdefault(form, name)
    if untrained:
        trained.update(f for _, f, own in _parts(earlier) if all(w.requires_grad for w in own))
    # A single layer is too often like another by chance.
    for name in [name for form, name in untrained.items() if form in trained and len(form) > 3][:1]:
        warnings.warn(
            f"{name} is an untrained copy of a part that is trained. If it is a moving average, "
            "half weights will lose its small updates: name it in keep_fp32, or use amp.EMA. If "
            "it never changes, call its .bfloat16() or .half() first.",
            stacklevel=3,
        )
