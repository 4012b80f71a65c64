"""When the O1 lists apply: torch's autocast flag says so, per thread and device type.

Checkpointing, torch.compile and model libraries already save, guard and clear that flag, so
they need to know nothing about amp.
"""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import methodcaller
from types import FrameType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from amp.casting.settings import settings
from amp.torch_internals import casting as internals

_F = TypeVar("_F", bound=Callable[..., Any])

_accelerator = torch.accelerator.current_accelerator()
_BUILT_IN_DEVICES: tuple[str, ...] = ("cpu",)
if _accelerator is not None and torch.amp.is_autocast_available(_accelerator.type):
    _BUILT_IN_DEVICES += (_accelerator.type,)


@dataclass(slots=True)
class Weights:
    """The weights that one forward casts, by id. The native wrappers read and add to `seen`.

    They leave a weight to the cache only if it is there, so most never need an entry.
    """

    # Those that some forward of this model has used more than once.
    shared: set[int]
    seen: set[int]
    copies: dict[Any, Any] = field(default_factory=dict)


@dataclass(slots=True)
class _Scope:
    """A model's forward, or a block without casts, that is running on this thread."""

    owner: object
    # The flags to put back on leaving.
    flags: dict[str, bool]
    # A hook's caller. torch calls no closing hook after Ctrl-C; this shows that it is gone.
    frame: FrameType | None = None
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)
    native_cache: bool | None = None
    weights: Weights | None = None
    is_auto: bool = False
    # For the outermost call at "auto": how many torch.autocast blocks are around it.
    blocks: int | None = None


class _Thread(threading.local):
    """csrc/casting/router.h reads `scopes`, and the `weights` of the last one."""

    def __init__(self) -> None:
        self.scopes: list[_Scope] = []
        self.traced: list[tuple[str, ...]] = []


@dataclass
class _Home:
    """The thread whose flags stay on for as long as O1 does, and its state before that."""

    thread: threading.Thread
    flags: dict[str, bool]
    dtypes: dict[str, torch.dtype]
    native_cache: bool


this_thread = _Thread()
_home: _Home | None = None


def list_dtype(tensor: Tensor) -> torch.dtype | None:
    """The half dtype if the lists apply to `tensor` here and now, else None."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    if device_type not in settings.list_devices:
        return None
    if torch.compiler.is_dynamo_compiling():
        enabled = torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if enabled else None
    block = internals.exported_block(device_type) if torch.compiler.is_exporting() else None
    if block is not None and not block[1]:
        return None
    if not torch.is_autocast_enabled(device_type):
        return settings.half_dtype if on_by_default() else None
    if get_worker_info() is not None:
        # A forked DataLoader worker inherits the flag, but prepares data and runs no step.
        torch.set_autocast_enabled(device_type, False)
        return None
    return torch.get_autocast_dtype(device_type)


def on_by_default() -> bool:
    """O1 is process-wide, so a thread that never touched its flags counts as having them on."""
    return (
        _away_from_home()
        and not this_thread.scopes
        and not _in_autocast_block()
        and not internals.in_backward_or_dispatch()
        and not internals.is_compiling()
        and get_worker_info() is None
    )


def _device_types() -> set[str]:
    return {*_BUILT_IN_DEVICES, *settings.list_devices}


def _away_from_home() -> bool:
    return _home is not None and _home.thread is not threading.current_thread()


def _autocast_blocks() -> int:
    # torch has no getter. In one call of `map`, no interrupt comes between the two.
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    return list(map(methodcaller("__call__"), steps))[1]


def _in_autocast_block() -> bool:
    return _autocast_blocks() > 0


# ---- for as long as O1 lasts ----


def switch_on() -> None:
    global _home
    devices = settings.list_devices
    _home = _Home(
        threading.current_thread(),
        _set_outermost(dict.fromkeys(devices, True)),
        _set_dtypes(dict.fromkeys(devices, settings.half_dtype)),
        torch.is_autocast_cache_enabled(),
    )
    # torch empties this cache when a block ends, and here none ever does.
    torch.set_autocast_cache_enabled(False)


def switch_off() -> None:
    global _home
    home, _home = _home, None
    if home is None:
        return
    if home.thread is threading.current_thread():
        _set_outermost(home.flags)
        _set_dtypes(home.dtypes)
        torch.set_autocast_cache_enabled(home.native_cache)
    elif home.thread.is_alive():
        warnings.warn(
            f"O1 was initialized on thread {home.thread.name!r}, whose autocast flag cannot be "
            "cleared from here and stays on. Call amp.reset and amp.initialize on that thread.",
            stacklevel=2,
        )


def _set_outermost(flags: dict[str, bool]) -> dict[str, bool]:
    """Set the flags that hold outside every open scope, and return the old ones."""
    drop_abandoned_scopes()
    if _in_autocast_block():
        warnings.warn(
            "O1 was switched on or off inside a torch.autocast block, which undoes that when it "
            "ends. Call amp.initialize and amp.reset outside the block.",
            stacklevel=2,
        )
    if not this_thread.scopes:
        return _set_flags(flags)
    saved = this_thread.scopes[0].flags
    previous = {device: saved.get(device, torch.is_autocast_enabled(device)) for device in flags}
    saved.update(flags)
    return previous


def _set_flags(flags: dict[str, bool]) -> dict[str, bool]:
    previous = {device: torch.is_autocast_enabled(device) for device in flags}
    for device, enabled in flags.items():
        torch.set_autocast_enabled(device, enabled)
    return previous


def _set_dtypes(dtypes: dict[str, torch.dtype]) -> dict[str, torch.dtype]:
    previous = {device: torch.get_autocast_dtype(device) for device in dtypes}
    for device, dtype in dtypes.items():
        torch.set_autocast_dtype(device, dtype)
    return previous


# ---- the autograd engine's threads ----
# A GPU's backward runs on one. It inherits the flags, but not that torch's cache is off.


def without_native_cache(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    @internals.never_compile_alone
    def uncached(*args: Any) -> Any:
        enabled = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)
            return backward(*args)
        finally:
            torch.set_autocast_cache_enabled(enabled)

    return uncached


def clearing_native_cache(run: Callable[..., Any]) -> Callable[..., Any]:
    """For hooks and C++ code, which the engine calls directly. All threads share one cache."""

    @functools.wraps(run)
    @internals.never_compile_alone
    def run_and_clear(*args: Any, **kwargs: Any) -> Any:
        try:
            return run(*args, **kwargs)
        finally:
            torch.clear_autocast_cache()

    return run_and_clear


# ---- scopes ----


def enter_forward(owner: object, frame: FrameType, shared: set[int]) -> None:
    """Open the weight cache and, on another thread, give the flags their O1 values."""
    if this_thread.scopes:
        drop_abandoned_scopes()
    scope = _Scope(owner, {}, frame)
    if _away_from_home() and not internals.in_backward_or_dispatch():
        if on_by_default():
            scope.flags = _set_flags(dict.fromkeys(settings.list_devices, True))
        # DataParallel hands its threads the flag, but not the dtype.
        scope.dtypes = _set_dtypes(dict.fromkeys(settings.list_devices, settings.half_dtype))
        scope.native_cache = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
    if settings.cache:
        scope.weights = weights() or Weights(shared, set(shared))
    this_thread.scopes.append(scope)


def enter_auto(owner: object, frame: FrameType, dtype: torch.dtype) -> None:
    """Turn autocast on and its cache off, unless an enclosing call has. auto.py says why."""
    if this_thread.scopes:
        drop_abandoned_scopes()
    caches = torch.is_autocast_cache_enabled()
    devices = _BUILT_IN_DEVICES if caches or not in_auto_call() else ()
    flags = dict(zip(devices, map(torch.is_autocast_enabled, devices), strict=True))
    dtypes = dict(zip(devices, map(torch.get_autocast_dtype, devices), strict=True))
    # First, so that an interrupt can be undone.
    blocks = _autocast_blocks() if devices else None
    this_thread.scopes.append(_Scope(owner, flags, frame, dtypes, caches, None, True, blocks))
    _switch(dict.fromkeys(devices, True), dict.fromkeys(devices, dtype), False)


def in_auto_call() -> bool:
    """For when the cache is off, and someone else may have done that."""
    in_scope = any(scope.is_auto for scope in this_thread.scopes)
    return in_scope or internals.in_backward() or internals.in_traced_autocast()


def _switch(flags: dict[str, bool], dtypes: dict[str, torch.dtype], caches: bool | None) -> None:
    list(map(torch.set_autocast_enabled, flags, flags.values()))
    list(map(torch.set_autocast_dtype, dtypes, dtypes.values()))
    if caches is not None:
        torch.set_autocast_cache_enabled(caches)


def enter_uncast(owner: object, frame: FrameType | None = None) -> None:
    this_thread.scopes.append(
        _Scope(owner, _set_flags(dict.fromkeys(_device_types(), False)), frame)
    )


def leave(owner: object) -> None:
    """Close the innermost scope of `owner`, if it has one, and any left open inside it."""
    for depth in reversed(range(len(this_thread.scopes))):
        if this_thread.scopes[depth].owner is owner:
            return _unwind(depth)
    return None


def drop_abandoned_scopes() -> None:
    if not this_thread.scopes:
        return
    running = set()  # by id: holding this frame would make a cycle that keeps every caller's values
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        running.add(id(frame))
        frame = frame.f_back
    scopes = this_thread.scopes
    for depth, scope in enumerate(scopes):
        if scope.frame is None or id(scope.frame) in running:
            continue
        if scope.blocks is None or (_autocast_blocks() == scope.blocks and not _was_undone(scope)):
            _unwind(depth)
        elif _autocast_blocks() < scope.blocks or _is_in_a_like_block(scope):
            # A block around the call has ended, and put back older flags, but only its device's.
            others = {device: False for device, was_on in scope.flags.items() if not was_on}
            _switch(others, {device: scope.dtypes[device] for device in others}, None)
            del scopes[depth:]
        else:
            # A block that began since will bring these flags back, so the scope has to outlast it.
            scope.is_auto = False
            continue
        return


def _was_undone(scope: _Scope) -> bool:
    """For when a block has ended and another begun, so that their number is as it was."""
    return bool(scope.blocks) and torch.is_autocast_cache_enabled()


def _is_in_a_like_block(scope: _Scope) -> bool:
    """Then the flags of the other devices are ours, and not those of the new block."""
    were_on = (device for device, was_on in scope.flags.items() if was_on)
    return _was_undone(scope) and any(map(torch.is_autocast_enabled, were_on))


def _unwind(depth: int) -> None:
    while len(this_thread.scopes) > depth:
        _switch((scope := this_thread.scopes[-1]).flags, scope.dtypes, scope.native_cache)
        this_thread.scopes.pop()


def weights() -> Weights | None:
    """Those of the forward that is running, unless casts are off within it."""
    return this_thread.scopes[-1].weights if this_thread.scopes else None


def clear_cache() -> None:
    """Forget this thread's cast weights."""
    drop_abandoned_scopes()
    for scope in this_thread.scopes:
        if scope.weights:
            scope.weights.copies.clear()


# ---- the same, as torch.compile sees it ----
# It guards on the flags, so they can be read once, while it traces.


@internals.run_while_tracing
def _enabled_devices() -> tuple[str, ...]:
    return tuple(filter(torch.is_autocast_enabled, _device_types()))


@internals.run_while_tracing
def _push_traced() -> tuple[str, ...]:
    this_thread.traced.append(_enabled_devices())
    return this_thread.traced[-1]


@internals.run_while_tracing
def _pop_traced() -> tuple[str, ...]:
    return this_thread.traced.pop()


@internals.run_while_tracing
def trace_enter_auto(dtype: torch.dtype) -> None:
    devices = _BUILT_IN_DEVICES if torch.accelerator.is_available() else ("cpu",)
    is_outermost = torch.is_autocast_cache_enabled() or not in_auto_call()
    internals.trace_enter_autocast(devices if is_outermost else (), dtype)


def trace_enter_uncast() -> None:
    for device in _push_traced():
        torch.set_autocast_enabled(device, False)


def trace_leave_uncast() -> None:
    for device in _pop_traced():
        torch.set_autocast_enabled(device, True)


class _CastsDisabled:
    @internals.never_compile_alone
    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            trace_enter_uncast()
        else:
            drop_abandoned_scopes()
            enter_uncast(self)

    @internals.never_compile_alone
    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            trace_leave_uncast()
        else:
            leave(self)

    def __call__(self, function: _F) -> _F:
        @functools.wraps(function)
        def uncast(*args: Any, **kwargs: Any) -> Any:
            with disable_casts():
                return function(*args, **kwargs)

        return cast(_F, uncast)


@internals.never_compile_alone
def disable_casts() -> _CastsDisabled:
    """Suspend the O1 lists on this thread, as a context manager or a decorator.

    Ops then run in the dtype of their operands. It nests, and works at every opt level.
    """
    if torch.compiler.is_dynamo_compiling():
        devices = _enabled_devices()
        if len(devices) == 1:
            # Unlike our own class, this lets torch.compile resume after a graph break.
            return cast(_CastsDisabled, torch.autocast(devices[0], enabled=False))
    return _CastsDisabled()
