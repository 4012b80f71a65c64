"""`clip_grad_norm_`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from amp import kernels
from amp.frontend.training import master_params, required_engine
from amp.kernels.apply import present
from amp.optim.engine import Engine, engine_of
from amp.scaling.schedule import checked_number
from amp.state import _amp_state
from amp.torch_internals.optimizers import never_compiled
from amp.torch_internals.tensors import is_sharded


@never_compiled
def clip_grad_norm_(optimizers: Any, max_norm: float) -> Tensor:
    """Clip the gradients of one or several optimizers by their joint L2 norm, over all ranks.

    Returns the norm from before clipping. The next `step` of each applies the factor, and if one
    of them has overflowed, all skip. Nothing waits for a GPU. Every rank must call this.
    """
    listed = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    if not listed or not all(hasattr(each, "param_groups") for each in listed):
        raise TypeError(
            "amp.clip_grad_norm_ takes an optimizer or a list of them, not parameters: "
            "amp.clip_grad_norm_(optimizer, max_norm)."
        )
    limit = checked_number("max_norm", max_norm)
    if not limit > 0:
        raise ValueError(f"max_norm must be above 0, not {max_norm!r}. With inf it only measures.")
    policy = _amp_state.opt_properties
    if policy is not None and not policy.enabled and not any(map(engine_of, listed)):
        return nn.utils.clip_grad_norm_(_parameters(listed), limit)

    engines = list(dict.fromkeys(map(required_engine, listed)))
    if any(engine.current_pass for engine in engines):
        raise RuntimeError(
            "amp.clip_grad_norm_ was called inside `with amp.scale_loss(...)`, where gradients "
            "are still scaled. Move it below the block."
        )
    if any(engine.has_clipped(limit) for engine in engines):
        if engines[1:] and not math.isinf(limit):
            raise RuntimeError(
                "With update_in_backward=True each optimizer clips by itself, to max_grad_norm."
            )
        return sum(engine.measure()[0] for engine in engines).sqrt().float()  # type: ignore[union-attr]
    twice = _shared_weights(engines) if engines[1:] else []
    total, overflow = engines[0].measure()
    for squares, flag in map(Engine.measure, engines[1:]):
        total, overflow = total + squares.to(total), overflow | flag.to(overflow.device)
    if at_once := twice or not all(map(_can_shrink, engines)):
        total = _clip_now(listed, total, twice, limit)
    norm = total.sqrt()
    # Non-finite ones are left as they are, so that the step can name them.
    divisor = ((norm + 1e-6) / limit).nan_to_num(1, 1).clamp(min=1).float()
    for engine in engines:
        engine.shrink(None if at_once or math.isinf(limit) else divisor, overflow)
    return norm.float()


_can_shrink = attrgetter("can_shrink")


def _parameters(optimizers: Sequence[Any]) -> list[Tensor]:
    return list(dict.fromkeys(param for each in optimizers for param in master_params(each)))


def _shared_weights(engines: Sequence[Engine]) -> list[Tensor]:
    """Each parameter once for every optimizer but the first that holds it."""
    seen: set[int] = set()
    twice: list[Tensor] = []
    for table in (engine.table for engine in engines):
        if not seen.isdisjoint(table.ids):
            twice += (p for p, w in zip(table.params, table.weights, strict=True) if id(w) in seen)
        seen |= table.ids
    if any(map(is_sharded, twice)):
        raise ValueError("A sharded parameter is in two of these optimizers. Give it to one.")
    return twice


def _clip_now(
    optimizers: Sequence[Any], total: Tensor, twice: list[Tensor], limit: float
) -> Tensor:
    """A gradient that several optimizers share counts once, and is clipped once."""
    grads = present([param.grad for param in _parameters(optimizers)])
    extra = kernels.l2norm(present([param.grad for param in twice])).total.square()
    total = (total - extra.to(total)).clamp(min=0)
    with torch.no_grad():
        kernels.clip(grads, total.nan_to_num(0, 0), limit)
    return total
