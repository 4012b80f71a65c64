"""Private parts of torch.optim and of the modules that an optimizer step looks after."""

from __future__ import annotations

import importlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

_F = TypeVar("_F", bound=Callable[..., Any])
_base = importlib.import_module("torch.optim.optimizer")
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_own_hooks = attrgetter(*_HOOKS)
_GLOBAL_HOOKS = (_base._global_optimizer_pre_hooks, _base._global_optimizer_post_hooks)
_HOOK_RUNNER = torch.optim.Optimizer.profile_hook_step(print).__code__

# Batch norm, its synchronised form and instance norm: whatever may keep running statistics.
NormWithStatistics = _NormBase

# A module's own buffers by name. Asking this is many times faster than asking the module.
buffers_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")


def never_compiled(function: _F) -> _F:
    """Like torch.compiler.disable, but it imports the compiler on the first call only."""
    return cast(_F, torch._disable_dynamo(function))


def as_final_step(step: _F) -> _F:
    """Keep optimizers and LR schedulers from wrapping a `step` that does their bookkeeping."""
    vars(step).update(hooked=True, _wrapped_by_lr_sched=True)
    return step


def is_scheduler_wrapper(step: object) -> bool:
    """Whether this only notes the call for an LR scheduler, and then runs the class's `step`."""
    code = getattr(step, "__code__", None)
    return code is not None and code.co_filename == torch.optim.lr_scheduler.__file__


def note_step_for_scheduler(optimizer: Any) -> None:
    optimizer._opt_called = True


class QuietHook:
    """A pre-hook of every optimizer's `step`, which those that amp has prepared need not run."""

    count = 0

    def __init__(self, hook: Callable[..., None]) -> None:
        self._hook = hook
        self._handle: Any = None

    def start(self) -> None:
        if self._handle is None:
            self._handle = _base.register_optimizer_step_pre_hook(self._hook)
            QuietHook.count += 1

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
            QuietHook.count -= 1


def has_step_hooks(optimizer: Any) -> bool:
    """A profiler counts as one: torch names the step for it where it runs the hooks."""
    others = sum(map(len, _GLOBAL_HOOKS)) > QuietHook.count or torch.autograd._profiler_enabled()
    return hasattr(optimizer, _HOOKS[0]) and (others or any(_own_hooks(optimizer)))


def silence_step_hooks(optimizer: Any) -> Callable[[], None]:
    """Returns the function that gives the optimizer its own hooks back."""
    tables = {name: vars(optimizer)[name] for name in _HOOKS if vars(optimizer).get(name)}
    vars(optimizer).update({name: OrderedDict() for name in tables})
    return partial(vars(optimizer).update, tables)


def unhooked(step: Callable[..., Any]) -> Callable[..., Any]:
    """A bound `step` without the wrapper that runs hooks, the global ones too."""
    if isinstance(step, MethodType) and getattr(step.__func__, "__code__", None) is _HOOK_RUNNER:
        return MethodType(inspect.getattr_static(step.__func__, "__wrapped__"), step.__self__)
    return step


def trainable_ids(models: Iterable[nn.Module]) -> list[int]:
    """Several times faster than going through `parameters()`."""
    found, modules, seen = [], list(models), set()
    for module in modules:
        if id(module) not in seen:
            seen.add(id(module))
            own = module._parameters.values()
            found += [id(param) for param in own if param is not None and param.requires_grad]
            modules += [child for child in module._modules.values() if child is not None]
    return found


def is_ordinary_forward(module: nn.Module) -> bool:
    """False while a forward is traced, transformed, or runs on a DataParallel replica."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    return not (torch._C._are_functorch_transforms_active() or vars(module).get("_is_replica"))


def find_hook(module: nn.Module, kind: type[Any]) -> Any:
    """The hook of this class that the module has already, or None."""
    for hooks in (module._forward_pre_hooks, module._state_dict_hooks):
        for hook in hooks.values():
            if isinstance(hook, kind):
                return hook
    return None
