"""Moves the compute of a module to fp32 in the middle of a run.

Its parameters stay as they are, so optimizers, DDP, sharding and checkpoints notice nothing, and
the move can be taken back.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from amp.casting import flags
from amp.casting.containers import cast_arguments
from amp.casting.hooks import KeepFp32
from amp.casting.operands import Args, Kwargs
from amp.casting.settings import HALF_DTYPES
from amp.kernels.packed import is_packed, is_quantized
from amp.torch_internals import casting as internals
from amp.torch_internals.diagnostics import forward_hooks
from amp.torch_internals.stepping import weights_of
from amp.torch_internals.tensors import is_sharded


class Cured(KeepFp32):
    """The hooks of a module and all its parts. During a call, fp32 copies hide their weights."""

    def attach(self, module: nn.Module) -> None:
        # Innermost, so that they follow the cast of a model's inputs and FSDP's gathering.
        module.register_forward_pre_hook(self.before, with_kwargs=True)
        module.register_forward_hook(self.after, prepend=True, always_call=True)
        internals.settle_hook_order(module)

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if torch.compiler.is_dynamo_compiling():
            flags.trace_enter_uncast()
            _hide_weights(module, True)
        else:
            flags.drop_abandoned_scopes()
            _hide_weights(module, anew=not self._is_running())
            flags.enter_uncast(self, sys._getframe(1))
        return cast_arguments(args, kwargs, torch.float32, HALF_DTYPES)

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        super().after(module, args, output)
        if torch.compiler.is_dynamo_compiling() or not self._is_running():
            _show_weights(module)

    def _is_running(self) -> bool:
        return any(scope.owner is self for scope in flags.this_thread.scopes)


def _hide_weights(module: nn.Module, anew: bool) -> None:
    """An attribute comes before a parameter of its name, and is in no `state_dict`."""
    for part in module.modules():
        if isinstance(part, internals.BatchNorm):  # its weights must match its running statistics
            continue
        for name, weight in weights_of(part).items():
            is_half = weight is not None and weight.dtype in HALF_DTYPES and not is_sharded(weight)
            if is_half and (anew or name not in part.__dict__):
                part.__dict__[name] = weight.float()


def _show_weights(module: nn.Module) -> None:
    for part in module.modules():
        for name in weights_of(part):
            part.__dict__.pop(name, None)


def _hook_of(module: nn.Module) -> KeepFp32 | None:
    owners = (getattr(hook, "__self__", None) for hook in forward_hooks(module))
    return next((owner for owner in owners if isinstance(owner, KeepFp32)), None)


def is_in_fp32(module: nn.Module) -> bool:
    return _hook_of(module) is not None


def can_be_cured(module: nn.Module) -> bool:
    """TorchScript takes no hooks, and the others do not compute from their weights' attributes."""
    kinds = torch.jit.ScriptModule | nn.RNNBase
    is_odd = any(isinstance(part, kinds) or is_quantized(part) for part in module.modules())
    return not (is_odd or any(map(is_packed, module.parameters())))


def modules_in(model: nn.Module) -> list[nn.Module]:
    """The outermost ones that are cured."""
    if isinstance(_hook_of(model), Cured):
        return [model]
    return list(dict.fromkeys(found for child in model.children() for found in modules_in(child)))


def names_in(model: nn.Module) -> list[str]:
    cured = set(modules_in(model))
    return [name for name, module in _named(model) if module in cured]


def find(model: nn.Module, names: Iterable[str]) -> list[nn.Module]:
    modules = dict(reversed(_named(model)))
    if unknown := [name for name in names if name not in modules]:
        raise ValueError(f"the model has no module {unknown[0]!r}")
    return [modules[name] for name in names]


def _named(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(internals.without_compile_prefix(name), m) for name, m in model.named_modules()]


def keep_only(models: Sequence[nn.Module], wanted: Sequence[nn.Module]) -> None:
    """Make `wanted` the cured modules of these models."""
    now = [module for model in models for module in modules_in(model)]
    inner = {part for module in wanted for part in module.modules() if part is not module}
    outermost = [module for module in dict.fromkeys(wanted) if module not in inner]
    for module in now:
        if module not in outermost:
            _show_weights(module)
            for part in module.modules():
                internals.remove_forward_hooks(part, _is_ours)
    for module in outermost:
        hook = Cured()
        for part in module.modules():
            if not is_in_fp32(part):
                hook.attach(part)


def _is_ours(hook: object) -> bool:
    return isinstance(getattr(hook, "__self__", None), Cured)
