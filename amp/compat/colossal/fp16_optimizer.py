"""`FP16Optimizer` and `NaiveAMPOptimizer`. docs/colossal.md gives the checkpoint format."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from amp import kernels
from amp.compat.colossal.config import checked_flag, checked_max_norm
from amp.compat.colossal.layout import Layout
from amp.compat.colossal.scalers import BaseGradScaler, check_version
from amp.compat.colossal.wrapper import (
    OptimizerWrapper,
    ScaledOptimizer,
    check_wrappable,
    parameters_of,
    refuse_closure,
)
from amp.optim import checkpoint
from amp.scaling import LossScaler

VERSION = 1

_MASTERS = "fp32_master_param_groups"

# To find the optimizers that share a scaler. It keeps none of them alive.
_optimizers: WeakSet[FP16Optimizer] = WeakSet()


class FP16Optimizer(ScaledOptimizer):
    """Gives the fp16 parameters of `optimizer` fp32 masters, and scales losses by `grad_scaler`.

    `Layout` explains the process groups. `models` lets a skipped step name its parameters and
    restore batch norm statistics.
    """

    def __init__(
        self,
        optimizer: Any,
        grad_scaler: BaseGradScaler,
        verbose: bool = False,
        clip_grad_norm: float = 0,
        dp_process_group: Any = None,
        mp_process_group: Any = None,
        *,
        pp_process_group: Any = None,
        tp_process_group: Any = None,
        models: Sequence[nn.Module] = (),
    ) -> None:
        if not isinstance(grad_scaler, BaseGradScaler):
            raise TypeError(
                "grad_scaler must be a DynamicGradScaler or a ConstantGradScaler, not "
                f"{type(grad_scaler).__name__}."
            )
        verbose = checked_flag("verbose", verbose) or grad_scaler.verbose
        max_norm = checked_max_norm("clip_grad_norm", clip_grad_norm)
        layout = Layout(dp_process_group, mp_process_group, pp_process_group, tp_process_group)
        check_optimizer(optimizer, layout, max_norm, {})

        super().__init__(optimizer, layout, max_norm, verbose, models)
        self._grad_scaler = grad_scaler
        grad_scaler.place(self._engine.table.device)
        self._knows_of_scale = False
        _optimizers.add(self)
        if verbose:
            print(
                f"FP16Optimizer around {type(optimizer).__name__}: "
                f"{len(self._engine.table.masters)} fp32 masters, {type(grad_scaler).__name__} "
                f"at {grad_scaler.scale.item():g}, clip_grad_norm={self.max_norm:g}"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _optimizers.add(self)

    @property
    def optimizer(self) -> Any:
        return self.optim

    @property
    def grad_scaler(self) -> BaseGradScaler:
        return self._grad_scaler

    @property
    def loss_scale(self) -> Tensor:
        self._knows_of_scale = True
        self._grad_scaler.place(self._engine.table.device)  # the model may have moved
        return self._grad_scaler.scale

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        """Add the gradients of the scaled `loss`. `kwargs` go to `Tensor.backward`."""
        if not isinstance(loss, Tensor):
            raise TypeError(f"loss must be a tensor, not {type(loss).__name__}.")
        self._knows_of_scale = True
        with self._scaling(loss) as scaled:
            assert scaled is not None
            scaled.backward(**kwargs)

    def backward_by_grad(self, tensor: Any, grad: Any, **kwargs: Any) -> None:
        """Go on from the gradient that the next pipeline stage sent, which is scaled already."""
        self._knows_of_scale = True
        with self._scaling():
            torch.autograd.backward(tensor, grad, **kwargs)

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Unscale now and clip to `clip_grad`. Returns the true norm from before clipping."""
        max_norm = checked_max_norm("clip_grad", clip_grad)
        self._layout.check_norm_is_defined(parameters_of(self))
        sum_sq, _ = self._claim().measure()
        if max_norm:
            grads = [param.grad for param in parameters_of(self) if param.grad is not None]
            # Non-finite ones are left as they are, so that the step can name them.
            kernels.clip(grads, sum_sq.nan_to_num(0, 0), max_norm)
        return float(sum_sq.sqrt())

    def step(self, closure: None = None) -> tuple[bool, float | None]:  # type: ignore[override]
        """`(False, None)` after an overflow, else `(True, norm)`; None if clipping is off."""
        refuse_closure(closure)
        self._warn_of_plain_backward()
        self._claim()
        for other in self._siblings():
            if other._has_grads():
                other._claim()  # this step may move the scale that they were made at
        record = self._step()
        if record.skipped:
            return False, None
        return True, record.grad_norm if self.max_norm else None

    @property
    def _loss_scaler(self) -> LossScaler:
        return self._grad_scaler.loss_scaler

    def _siblings(self) -> list[FP16Optimizer]:
        return [o for o in _optimizers if o is not self and o.grad_scaler is self.grad_scaler]

    def _has_grads(self) -> bool:
        return any(weight.grad is not None for weight in self._engine.table.weights)

    def _warn_of_plain_backward(self) -> None:
        """A pipeline stage, or one of several optimizers, is handed gradients that are scaled."""
        if self._knows_of_scale or self._layout.splits_model or not self._has_grads():
            return
        self._knows_of_scale = True
        if not self._siblings() and not self._loss_scaler.is_unit:
            warnings.warn(
                "step() divides gradients by the loss scale, but these did not come from this "
                "optimizer. Call optimizer.backward(loss) in the place of loss.backward(), or "
                "optimizer.backward_by_grad(tensor, grad) for a gradient that is scaled already.",
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        inner, values = checkpoint.split_masters(self.optim.state_dict())
        return {
            "version": VERSION,
            "optimizer": inner,
            "grad_scaler": self._grad_scaler.state_dict(),
            _MASTERS: [[values[key] for key in keys] for keys in self._master_keys()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Everything is checked before anything is loaded."""
        needed = ("optimizer", "grad_scaler", _MASTERS)
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, not {type(state_dict).__name__}.")
        check_version(state_dict, VERSION, "FP16Optimizer")
        if missing := [key for key in needed if key not in state_dict]:
            raise ValueError(
                f"The checkpoint lacks {missing}, so it is not an FP16Optimizer's. Load a plain "
                "optimizer's state into the plain optimizer, before it is wrapped."
            )
        self._grad_scaler.check_state_dict(state_dict["grad_scaler"])
        keys, saved = self._master_keys(), state_dict[_MASTERS]
        if list(map(len, keys)) != list(map(len, saved)):
            raise ValueError(
                f"The checkpoint's groups hold {list(map(len, saved))} masters, the optimizer's "
                f"{list(map(len, keys))}. Build it, and freeze parameters, as when it was saved."
            )
        masters = {
            key: value
            for group in zip(keys, saved, strict=True)
            for key, value in zip(*group, strict=True)
        }
        self.optim.load_state_dict(checkpoint.add_masters({**state_dict["optimizer"]}, masters))
        self._grad_scaler.load_state_dict(state_dict["grad_scaler"])

    def _master_keys(self) -> list[list[int]]:
        """For each group, the positions in the whole optimizer of its masters."""
        table = self._engine.table
        keys: list[list[int]] = [[] for _ in table.group_sizes]
        for part in table.parts:
            keys[part.group] += part.columns.keys if part.mastered else ()
        return keys


class NaiveAMPOptimizer(OptimizerWrapper):
    """Builds an `FP16Optimizer` from its arguments, as `.optim`, and forwards to it."""

    def __init__(self, optim: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(FP16Optimizer(optim, *args, **kwargs))

    def step(self, closure: None = None) -> tuple[bool, float | None]:  # type: ignore[override]
        return self.optim.step(closure)

    def clip_grad_norm(self, model: nn.Module, max_norm: float) -> None:
        """Clipping is part of `step`. This only checks that it is to the same norm."""
        if max_norm != self.optim.max_norm:
            raise RuntimeError(
                f"This optimizer clips inside step(), to {self.optim.max_norm:g} (0 is off), not "
                f"to {max_norm}. Set clip_grad_norm={max_norm} in amp_config."
            )


def check_optimizer(
    optimizer: Any, layout: Layout, max_norm: float | None, dtypes: Mapping[Any, torch.dtype]
) -> None:
    """Raise unless `FP16Optimizer` can take `optimizer` once its parameters have `dtypes`."""
    check_wrappable(optimizer)
    for index, param in enumerate(parameters_of(optimizer)):
        dtype = dtypes.get(param, param.dtype)
        if param.requires_grad and dtype not in (torch.float16, torch.float32):
            raise TypeError(
                f"FP16Optimizer takes fp16 and fp32 parameters, but parameter {index} is {dtype}. "
                "Cast it, or use amp.initialize, which takes every dtype."
            )
    if max_norm:
        layout.check_norm_is_defined(parameters_of(optimizer))
