"""`amp.init()`, Apex's entry point from before `initialize`."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from amp import casting
from amp.compat.apex import lists
from amp.compat.apex.scaler import LossScaler
from amp.compat.apex.wrapper import ScalingWrapper, Wrapper
from amp.scaling.schedule import checked_count
from amp.state import Handle, _amp_state
from amp.torch_internals.distributed import is_rank_zero

__all__ = ["AmpHandle", "NoOpHandle", "OptimWrapper", "init", "maybe_print"]


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle | NoOpHandle:
    """Switch on the O1 casts in fp16: for GPU tensors, or on a machine with no GPU for the CPU."""
    handle = AmpHandle(loss_scale, enable_caching, verbose) if enabled else NoOpHandle()
    if enabled:
        casting.activate(
            half_dtype=torch.float16,
            use_lists=True,
            widen="auto",
            device_types=["cuda" if torch.cuda.is_available() else "cpu"],
            verbose=verbose,
            cache=enable_caching,
            ban=not allow_banned and bool(lists.functional_overrides.BANNED_FUNCS),
        )
    _amp_state.handle = handle
    return handle


def maybe_print(msg: str, rank0: bool = False) -> None:
    if _amp_state.verbosity > 0 and (is_rank_zero() or not rank0):
        print(msg)


class AmpHandle(Handle):
    def __init__(
        self,
        loss_scale: float | str = "dynamic",
        enable_caching: bool = True,
        verbose: bool = False,
    ) -> None:
        LossScaler(loss_scale)  # refuses a bad one now
        self.loss_scale, self.has_cache, self.verbose = loss_scale, enable_caching, verbose

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> OptimWrapper:
        return OptimWrapper(optimizer, self, num_loss)

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        raise RuntimeError(
            "The handle of amp.init() does not scale losses. Use amp.initialize and "
            "amp.scale_loss, or handle.wrap_optimizer(optimizer).scale_loss(loss)."
        )


class NoOpHandle(Handle):
    has_cache = verbose = False

    def is_active(self) -> bool:
        return False

    def _deactivate(self) -> None:
        pass

    def wrap_optimizer(self, optimizer: Any, num_loss: int = 1) -> Wrapper:
        return _Unscaled(optimizer)

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        return nullcontext(loss)


class _Unscaled(Wrapper):
    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def scale_loss(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        return nullcontext(loss)


class OptimWrapper(ScalingWrapper):
    """The losses of one step take the `num_loss` scalers in turn."""

    def __init__(self, optimizer: Any, amp_handle: AmpHandle, num_loss: int) -> None:
        count = checked_count("num_loss", num_loss, 1)
        self._loss_scaler = [LossScaler(amp_handle.loss_scale) for _ in range(count)]
        for index, scaler in enumerate(self._loss_scaler):
            scaler.loss_id = index
        self._losses_seen = 0
        super().__init__(optimizer, self._loss_scaler[0], verbose=True)

    def scale_loss(self, loss: Tensor) -> AbstractContextManager[Any]:
        scaler = self._loss_scaler[self._losses_seen % len(self._loss_scaler)]
        self._losses_seen += 1
        return self._scaled(loss, scaler, delay=False)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._losses_seen = 0
        return self.optimizer.step(*args, **kwargs)
