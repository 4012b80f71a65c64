"""`save_in_half`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp.casting.containers import FLOAT_DTYPES
from amp.casting.hooks import KeepFp32
from amp.casting.requests import fp32_requests
from amp.casting.vectors import loose_vectors
from amp.distributed.zero import ZeroModel
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.packed import is_quantized
from amp.optim import pretrained
from amp.optim.copies import put_once
from amp.optim.engine import known
from amp.optim.masters import master_of, reconcile
from amp.optim.model_hooks import follow_save_pretrained, own_tensors, saved_as
from amp.torch_internals.casting import BatchNorm
from amp.torch_internals.diagnostics import forward_hooks
from amp.torch_internals.tensors import local

_NAMES = {"fp16": torch.float16, "bf16": torch.bfloat16} | {half: half for half in HALF_DTYPES}


@contextmanager
def save_in_half(model: nn.Module, dtype: torch.dtype | str | None = None) -> Iterator[None]:
    """Within it, `model.state_dict()` gives half weights, and so whatever calls that saves them.

    `dtype` is by default that of the model's half weights, or else the `half_dtype` of its
    `initialize`. The model and its masters do not change. docs/pretrained.md says what stays fp32.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"amp.save_in_half takes the model itself, not a {type(model).__name__}.")
    if any(isinstance(vars(module).get("engine"), ZeroModel) for module in model.modules()):
        raise RuntimeError(
            "A ZeRO model gives its state in fp32. Load that into a bare model, and use "
            "amp.save_in_half on the bare one."
        )
    if dtype is not None and dtype not in _NAMES:
        raise ValueError(
            f"dtype must be torch.float16, torch.bfloat16, 'fp16' or 'bf16', not {dtype!r}."
        )
    half = _own_half_dtype(model) if dtype is None else _NAMES[dtype]
    tensors = _tensors_to_round(model, half)
    if not saved_as.keys().isdisjoint(map(id, tensors)):
        raise RuntimeError("This model is inside amp.save_in_half already.")
    follow_save_pretrained()
    with ExitStack() as stack:
        for tensor in tensors:
            stack.callback(saved_as.pop, id(tensor), None)
            saved_as[id(tensor)] = half
        for module in model.modules():
            stack.enter_context(module.register_state_dict_post_hook(_round))
        yield


def _own_half_dtype(model: nn.Module) -> torch.dtype:
    modules = [module for module in model.modules() if not is_quantized(module)]
    held = (weight.dtype for module in modules for weight in module.parameters(recurse=False))
    own = set(map(id, model.parameters()))
    initialized = (m for m in known.models.values() if not own.isdisjoint(map(id, m.parameters())))
    chosen = (known.policy_of(each).half_dtype for each in initialized)
    if half := next((dtype for dtype in (*held, *chosen) if dtype in HALF_DTYPES), None):
        return half
    raise ValueError(
        "The model has no half weights and has not been through amp.initialize, so say which "
        "half it should be: amp.save_in_half(model, 'bf16') or 'fp16'."
    )


def _tensors_to_round(model: nn.Module, half: torch.dtype) -> list[Tensor]:
    """What "auto" would cast, and what `from_pretrained` would round in any case."""
    base = pretrained.base_class() or ()
    reloaded = {m for owner in model.modules() if isinstance(owner, base) for m in owner.modules()}
    to_round, to_keep = set[Tensor](), set(fp32_requests([model], half).tensors)
    vectors = loose_vectors(list(model.modules()))
    for module in model.modules():
        owners = (getattr(hook, "__self__", None) for hook in forward_hooks(module))
        is_norm = isinstance(module, BatchNorm)
        is_kept = is_norm or any(isinstance(owner, KeepFp32) for owner in owners)
        for _, tensor in own_tensors(module):
            is_wide = tensor.dtype not in HALF_DTYPES
            is_spared = is_wide and (is_kept or tensor in vectors) and module not in reloaded
            if is_spared or is_quantized(module):
                to_keep.add(tensor)
            elif is_norm or not is_wide or isinstance(tensor, nn.Parameter):
                to_round.add(tensor)
    return [tensor for tensor in to_round - to_keep if tensor.dtype in FLOAT_DTYPES]


def _round(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, tensor in own_tensors(module):
        saved, dtype = state.get(key := prefix + name), saved_as.get(id(tensor))
        if dtype is None or not isinstance(saved, Tensor) or saved is tensor:
            continue
        master = master_of(tensor)
        if master is not None and not master.compact:
            reconcile([master])
        if saved.dtype == dtype:
            continue
        exact = saved if master is None else master.value()
        rounded = exact.to(dtype)
        if not exact.is_meta and (local(rounded).isinf() & local(exact).isfinite()).any():
            raise OverflowError(f"{key} has values that are too large for {dtype}. Save in bf16.")
        put_once(state, key, tensor, rounded)
