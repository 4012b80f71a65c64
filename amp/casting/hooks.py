"""The forward hooks of an initialized model.

A hook refers to no module and changes no attribute, so models can be copied, pickled and
replicated, and die with their last reference.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn

from amp.casting import flags, patching
from amp.casting.containers import cast_arguments, cast_floats
from amp.casting.inputs import LossyInputs
from amp.casting.operands import Args, Kwargs
from amp.casting.settings import HALF_DTYPES, settings
from amp.torch_internals import casting as internals


class Hooks:
    """What happens before and after one module's forward."""

    def attach(self, module: nn.Module) -> None:
        # First in line, so that hooks which derive weights run within ours.
        module.register_forward_pre_hook(self.before, with_kwargs=True, prepend=True)
        module.register_forward_hook(self.after, prepend=True, always_call=True)
        internals.settle_hook_order(module)

    @staticmethod
    def remove_all(module: nn.Module) -> None:
        internals.remove_forward_hooks(
            module, lambda hook: isinstance(getattr(hook, "__self__", None), Hooks)
        )

    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        return None

    def after(self, module: nn.Module, args: Args, output: Any) -> Any:
        return None


class CastInputs(Hooks):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if not torch.compiler.is_dynamo_compiling():
            if settings.awaits_cpu:
                patching.notice_device(module)
            self.lossy.look((*args, *kwargs.values()))
        return cast_arguments(args, kwargs, self.dtype)

    @functools.cached_property
    def lossy(self) -> LossyInputs:
        return LossyInputs(self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {"dtype": self.dtype}


class CastOutputs(Hooks):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> Any:
        return cast_floats(output, self.dtype)


class ListedForward(Hooks):
    """O1: cast each weight once per forward, on whichever thread that runs."""

    @functools.cached_property
    def shared(self) -> set[int]:
        """The ids of the weights that are used more than once. A stale one only costs time."""
        return set()

    def __getstate__(self) -> dict[str, Any]:
        return {}

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if not torch.compiler.is_dynamo_compiling():
            if settings.awaits_cpu:
                patching.notice_device(module)
            flags.enter_forward(self, sys._getframe(1), self.shared)

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            flags.leave(self)


class AutoForward(Hooks):
    """opt_level="auto": for the model, and for its parts, which people also call directly."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        patching.ensure_wrappers(self.dtype, auto=True)  # a part may have been pickled alone

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        if torch.compiler.is_dynamo_compiling():
            flags.trace_enter_auto(self.dtype)
            return
        if settings.awaits_cpu and not flags.this_thread.scopes:
            patching.notice_device(module)
        flags.enter_auto(self, sys._getframe(1), self.dtype)

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            internals.trace_leave_autocast()
        else:
            flags.leave(self)


class KeepFp32(Hooks):
    """fp32 inputs and no casts. The output stays fp32: it may be too large for half."""

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if torch.compiler.is_dynamo_compiling():
            flags.trace_enter_uncast()
        else:
            flags.enter_uncast(self, sys._getframe(1))
        return cast_arguments(args, kwargs, torch.float32, HALF_DTYPES)

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            flags.trace_leave_uncast()
        else:
            flags.leave(self)


class MatchRnnInput(Hooks):
    """torch's recurrent modules refuse mixed dtypes before any wrapper could repair them."""

    @internals.never_compile_alone
    def before(self, module: nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs] | None:
        if internals.any_autocast_enabled():
            return None
        # DataParallel's replicas have no parameters, and a derived weight may be out of date.
        weights: list[Any] = list(module.parameters()) or [module.weight_ih_l0]
        dtype = weights[0].dtype
        return cast_arguments(args, kwargs, dtype)
