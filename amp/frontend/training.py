"""What a training loop calls."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from operator import itemgetter
from typing import Any

from torch import Tensor

from amp.distributed.owners import OwnerPeers
from amp.optim.backward import ScaledBackward
from amp.optim.engine import Engine, engine_of
from amp.scaling import LossScaler
from amp.scaling.ledger import StepRecord
from amp.state import _amp_state
from amp.torch_internals.optimizers import never_compiled


@never_compiled
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: Any = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> AbstractContextManager[Tensor]:
    """Yield the scaled loss to call `backward` on. Afterwards the gradients are true values.

    If one is not finite, the next `step` of each of `optimizers` is skipped. `delay_unscale`
    leaves the gradients scaled for a later block to finish, and `delay_overflow_check` unscales
    them but puts off the verdict. `model` is there for Apex's signature; Apex ignores it too.
    """
    policy = _amp_state.opt_properties
    if policy is None:
        raise RuntimeError(
            "amp.scale_loss was called before amp.initialize. First run "
            "`model, optimizer = amp.initialize(model, optimizer, opt_level=...)`. If they "
            "come from a pickle and are prepared already, pass it the model alone."
        )
    listed = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    if not policy.enabled:
        for optimizer in listed:
            _check_still_dynamic(engine_of(optimizer))
        return nullcontext(loss)
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss must be a tensor, not {type(loss).__name__}; do not call .item().")
    scaler = _scaler(loss_id)
    if not listed:
        raise ValueError("amp.scale_loss needs the optimizers whose parameters the loss reaches.")
    engines = list(dict.fromkeys(map(required_engine, listed)))
    delays: Any = {"delay_unscale": delay_unscale, "delay_overflow_check": delay_overflow_check}
    block: Any = ScaledBackward(loss, scaler, engines, bystanders=True, **delays)
    for engine in engines:
        if scaler.schedule is None:
            _check_still_dynamic(engine)
        if engine.adopt_writes():
            warnings.warn(
                "A master weight was written, and the forward of this loss did not see that: only "
                "a call of the initialized model itself, uncompiled, takes such writes over. Call "
                "optimizer.zero_grad() between the write and the forward.",
                stacklevel=4,
            )
    return block


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The parameters that `optimizer` updates, with true gradients. Clip through these."""
    if (engine := engine_of(optimizer)) is not None:
        if isinstance(engine.peers, OwnerPeers) and engine.awaits_step:
            engine.peers.warn_of_share()
        engine.expose()
    return chain.from_iterable(map(itemgetter("params"), optimizer.param_groups))


def last_step(optimizer: Any) -> StepRecord:
    """`.skipped`, `.grad_norm` and `.overflowed` of the latest step, read only when asked."""
    record = required_engine(optimizer).last
    if record is None:
        raise RuntimeError("This optimizer has not stepped yet. Call last_step after step().")
    return record


def required_engine(optimizer: Any) -> Engine:
    if (engine := engine_of(optimizer)) is None:
        raise RuntimeError(
            f"This {type(optimizer).__name__} was not initialized. Pass every optimizer to "
            "amp.initialize, or one that is built later to amp.prepare_optimizer."
        )
    return engine


def _scaler(loss_id: Any) -> LossScaler:
    scalers = _amp_state.loss_scalers
    if type(loss_id) is int and 0 <= loss_id < len(scalers):
        return scalers[loss_id]
    if isinstance(loss_id, bool) or not hasattr(loss_id, "__index__"):
        raise TypeError(f"loss_id must be an integer, not {type(loss_id).__name__}.")
    if not 0 <= loss_id.__index__() < len(scalers):
        raise IndexError(
            f"loss_id={loss_id} is out of range: amp.initialize was called with num_losses="
            f"{len(scalers)}, so ids run from 0 to {len(scalers) - 1}. Raise num_losses."
        )
    return scalers[loss_id]


def _check_still_dynamic(engine: Engine | None) -> None:
    """For a static scale."""
    if engine is not None and engine.expects_dynamic_scale:
        engine.expects_dynamic_scale = False
        warnings.warn(
            "This optimizer was initialized with a dynamic loss scale, but a later "
            "amp.initialize made the scale static. Initialize the fp16 models last, or together.",
            stacklevel=5,
        )
