"""Put the wrappers into torch's namespaces, and take them out again."""

import contextlib
import dataclasses
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from amp.casting import cpu, flags, lists, repairs, routes, rules, treatments
from amp.casting.auto import uncast_inside
from amp.casting.decorators import ListName, with_casts
from amp.casting.fp8.devices import forget_warnings
from amp.casting.settings import HALF_DTYPES, Settings, settings
from amp.casting.stand_in import stand_in
from amp.kernels import fp8_memos
from amp.torch_internals import backward
from amp.torch_internals import casting as internals

_NAMESPACES: dict[str, Any] = {
    "torch": torch,
    "torch.Tensor": Tensor,
    "torch.nn.functional": torch.nn.functional,
    **internals.HIDDEN_NAMESPACES,
}

# Closing it takes back every change to torch but the replacements, the last one first.
_undo = contextlib.ExitStack()
_replacements: list["_Replacement"] = []
_undo_at_reset = contextlib.ExitStack()
_registered: dict[tuple[int, str], tuple[Any, ListName]] = {}
# An op keeps one wrapper for good: compilers know functions by their id.
_wrappers: dict[tuple[Callable[..., Any], str], Callable[..., Any]] = {}
_adding_repairs = threading.Lock()


def activate(
    *,
    half_dtype: torch.dtype,
    use_lists: bool,
    auto: bool = False,
    widen: bool | Literal["auto"],
    device_types: Iterable[str],
    verbose: bool = False,
    cache: bool = True,
    ban: bool = False,
) -> None:
    """Install the wrappers, in place of any earlier ones. `use_lists` selects O1.

    `device_types` are those of the models. If there are none, any device may come.
    """
    if half_dtype not in HALF_DTYPES:
        raise ValueError(f"half_dtype must be torch.float16 or torch.bfloat16, not {half_dtype}.")
    if widen not in (True, False, "auto"):
        raise ValueError(f'widen must be True, False or "auto", not {widen!r}.')
    device_types = set(device_types)
    devices = _list_devices(device_types) if use_lists else ()
    # A model from an earlier call may still be there.
    serves_cpu = settings.installed and not settings.awaits_cpu
    widened = [d for d in HALF_DTYPES if (not cpu.has_arithmetic(d) if widen == "auto" else widen)]
    _install(
        Settings(
            installed=True,
            list_devices=devices,
            had_auto=auto or settings.had_auto,
            half_dtype=half_dtype,
            widened=tuple(widened),
            widen_small=widen is True,
            widen_short_attention=widen == "auto" and cpu.short_attention_is_slow(),
            verbose=verbose,
            cache=cache,
            ban=ban,
            awaits_cpu=not serves_cpu and _excludes_cpu(device_types),
        )
    )


def ensure_repairs(half_dtype: torch.dtype, device_types: Iterable[str]) -> None:
    """Repair and widen for one more half model. Whatever is installed stays, O1 too."""
    if not settings.installed:
        activate(half_dtype=half_dtype, use_lists=False, widen="auto", device_types=device_types)
    elif not _excludes_cpu(set(device_types)):
        _add_cpu_repairs()


def ensure_wrappers(
    half_dtype: torch.dtype = torch.float16,
    auto: bool = False,
    widen: bool | Literal["auto"] | None = None,
) -> None:
    """For a half model that is being unpickled, and so has no device yet. None is unknown."""
    if not settings.installed or (settings.is_guess and widen is not None):
        chosen: bool | Literal["auto"] = "auto" if widen is None else widen
        activate(half_dtype=half_dtype, use_lists=False, auto=auto, widen=chosen, device_types=())
        settings.is_guess = widen is None
    elif auto and not settings.had_auto:
        half_dtype = settings.half_dtype if lists_active() else half_dtype
        _install(dataclasses.replace(settings, had_auto=True, half_dtype=half_dtype))


def notice_device(model: nn.Module) -> None:
    """For a model that came to the CPU some other way than by `to`, such as from a file."""
    weight = next(model.parameters(), None)
    if weight is not None and weight.is_cpu:
        _add_cpu_repairs()


def _excludes_cpu(device_types: set[str]) -> bool:
    return bool(device_types) and "cpu" not in device_types


def _list_devices(device_types: Iterable[str]) -> tuple[str, ...]:
    """The accelerator is always one: a model that moves there later must not stay in fp32."""
    devices = set(device_types)
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        devices.add(accelerator.type)
    return tuple(sorted(filter(torch.amp.is_autocast_available, devices)))


def stop_lists() -> None:
    """End O1, but keep repairing and widening for the models that are already half."""
    if lists_active():
        _install(dataclasses.replace(settings, list_devices=()))


def restore(earlier: Settings) -> None:
    """Go back to a copy of the settings, and still serve the models that have come since."""
    if not earlier.installed:
        stop_lists()
        return
    had_auto = earlier.had_auto or settings.had_auto
    awaits_cpu = earlier.awaits_cpu and (settings.awaits_cpu or not settings.installed)
    if (new := dataclasses.replace(earlier, had_auto=had_auto, awaits_cpu=awaits_cpu)) != settings:
        _install(new)


def deactivate() -> None:
    """Leave torch as it was found."""
    _undo.close()
    while _replacements:
        _replacements.pop().undo()
    _set(Settings())
    flags.clear_cache()


def reset() -> None:
    """Deactivate, and forget every registered function and every kept cast."""
    deactivate()
    _undo_at_reset.close()
    _registered.clear()
    fp8_memos.drop_all()
    forget_warnings()


def decorate_until_reset(owner: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    """For what every level needs, O0 too. A second call changes nothing."""
    if not hasattr(function := getattr(owner, name), "amp_decorated"):
        vars(wrapper := decorator(function))["amp_decorated"] = True
        _undo_at_reset.callback(_replace(owner, name, wrapper).undo)


def lists_active() -> bool:
    return bool(settings.list_devices)


def register_function(module: Any, name: str, list_name: ListName) -> None:
    """Move `module.name` to an O1 list, or with "none" off all of them. The last call wins."""
    if list_name not in get_args(ListName):
        raise ValueError(f"list_name must be one of {get_args(ListName)}, not {list_name!r}.")
    owner = getattr(module, "__name__", module)
    if not hasattr(module, name):
        raise ValueError(f"No function named {name!r} in {owner}.")
    if not callable(getattr(module, name)) or inspect.isclass(getattr(module, name)):
        raise TypeError(f"{owner}.{name} is not a function. For a class, register its method.")
    try:
        _replace(module, name, functools.partial(getattr(module, name))).undo()
    except (TypeError, AttributeError) as error:
        raise TypeError(
            f"{owner}.{name} cannot be replaced. Call it through a function of your own, "
            "decorated with amp.half_function, amp.float_function or amp.promote_function."
        ) from error
    _registered[id(module), name] = (module, list_name)
    if settings.has_lists:
        _install(dataclasses.replace(settings))


def registered_functions(module: Any) -> dict[str, ListName]:
    """The names in `module` that were moved, and the list that each is on now."""
    return {name: on for (_, name), (owner, on) in _registered.items() if owner is module}


def register_half_function(module: Any, name: str) -> None:
    """At O1 and "auto", cast the floating arguments of `module.name` to the half dtype."""
    register_function(module, name, "half")


def register_float_function(module: Any, name: str) -> None:
    """At O1 and "auto", cast the floating arguments of `module.name` to fp32."""
    register_function(module, name, "float")


def register_promote_function(module: Any, name: str) -> None:
    """At O1 and "auto", cast the floating arguments of `module.name` to the widest among them."""
    register_function(module, name, "promote")


def _set(new: Settings) -> None:
    vars(settings).update(vars(new))
    routes.follow_settings()


def _install(new: Settings) -> None:
    deactivate()
    internals.build_function_tables()
    _set(dataclasses.replace(new, auto=new.had_auto and not new.list_devices))
    for name in rules.names_to_wrap():
        _wrap(name)

    _undo.callback(internals.precede_mapped_norm_gradients(repairs.match_mapped_norm_gradient))

    # The fused inference path of torch's transformer layers goes around every wrapper.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)

    moved = sorted((name, list_name) for (_, name), (_, list_name) in _registered.items())
    _tag_graphs(f"amp:{settings}{moved}{' without the CPU' if settings.awaits_cpu else ''}")

    # A registration has to go on top of the repair, so that cannot come later.
    if any(name in lists.REPAIRED_ONLY_ON_CPU for name, _ in moved):
        _add_cpu_repairs()
    if settings.awaits_cpu:
        _decorate(*internals.MODULE_MOVER, _noticing_moves)
    for (_, name), (owner, list_name) in _registered.items() if settings.has_lists else ():
        _replacements.append(_replace(owner, name, _registered_wrapper(owner, name, list_name)))
    if settings.auto:
        _decorate_backward(uncast_inside)
    if settings.list_devices:
        _install_lists()


def _add_cpu_repairs() -> None:
    """Unlike `_install`, this leaves the flags alone, so any thread may call it in a forward."""
    with _adding_repairs:
        if not settings.awaits_cpu:
            return
        for name in sorted(set(lists.REPAIRED_ONLY_ON_CPU).difference(rules.names_to_wrap())):
            _wrap(name)
        _tag_graphs(" and then with it")
        settings.awaits_cpu = False


def _noticing_moves(move: Callable[..., Any]) -> Callable[..., Any]:
    """A model's hook would miss a part that moves, or is called, by itself."""

    @functools.wraps(move)
    def move_and_look(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        result = move(module, *args, **kwargs)
        if any(w.is_cpu and w.dtype in HALF_DTYPES for w in module.parameters(recurse=False)):
            _add_cpu_repairs()
        return result

    return move_and_look


def _tag_graphs(text: str) -> None:
    """A cached graph names the ops, and would not tell our version of them from torch's."""
    config = torch.compiler.config
    _undo.callback(setattr, config, "cache_key_tag", config.cache_key_tag)
    config.cache_key_tag += text


def _decorate(owner: Any, name: str, decorator: Callable[[Any], Any]) -> None:
    _replacements.append(_replace(owner, name, decorator(getattr(owner, name))))


def _decorate_backward(decorator: backward.Decorator) -> None:
    backward.runner.add(decorator)
    _undo.callback(backward.runner.remove, decorator)


def _wrap(name: str) -> None:
    for path, owner, attribute in _places(name):
        op = getattr(owner, attribute)
        key = (op, name)
        if key not in _wrappers:
            treat = treatments.treatment(name, op)
            _wrappers[key] = stand_in(op, treat, path, attribute, rules.rules_of(name))
        _replacements.append(_replace(owner, attribute, _wrappers[key]))


def _install_lists() -> None:
    _decorate(*internals.CHECKPOINT_STATE_READER, _reading_default_flags)
    _decorate_backward(flags.clearing_native_cache)
    for owner, name in internals.CUSTOM_BACKWARD_CALLERS:
        _decorate(owner, name, flags.without_native_cache)
    _undo.callback(internals.bypass_autocast(settings.list_devices, keep=lists.NATIVE_AUTOCAST))
    _undo.callback(flags.switch_off)
    flags.switch_on()


@functools.cache
def _places(name: str) -> list[tuple[str, Any, str]]:
    """Each (path, namespace, attribute) at which the op `name` is replaced."""
    if "." in name:
        path, _, attribute = f"torch.{name}".rpartition(".")
        owner = functools.reduce(getattr, path.split(".")[1:], torch)
        return [(path, owner, attribute)] if hasattr(owner, attribute) else []
    places, public = [], []
    for path, owner in _NAMESPACES.items():
        op = getattr(owner, name, None)
        if op is None or _is_torch_python(op):
            continue
        # Pickle finds F.linear under its hidden name, where the original must therefore stay.
        if op in public and getattr(op, "__module__", None) == path:
            continue
        public.append(op)
        places.append((path, owner, name))
    return places


def _is_torch_python(op: object) -> bool:
    """Such a function needs no wrapper: it calls a C function that has one."""
    return isinstance(op, types.FunctionType) and op.__globals__["__name__"].startswith("torch.")


def _registered_wrapper(owner: Any, name: str, list_name: ListName) -> Any:
    function = getattr(owner, name)
    path = "torch.Tensor" if owner is Tensor else getattr(owner, "__name__", "")
    if path.partition(".")[0] == "torch":
        return _registered_op(function, list_name, path, name)
    wrapper = with_casts(function, list_name)
    stored = inspect.getattr_static(owner, name, None)
    if inspect.isclass(owner) and isinstance(stored, (staticmethod, classmethod)):
        return staticmethod(wrapper)
    return wrapper


@functools.cache
def _registered_op(op: Callable[..., Any], list_name: ListName, path: str, name: str) -> Any:
    casting = with_casts(op, list_name, is_op=True)
    return stand_in(op, lambda args, kwargs: casting(*args, **kwargs), path, name)


def _reading_default_flags(read: Callable[..., Any]) -> Callable[..., Any]:
    """Make a checkpoint record the lists as on in a thread where they are so by default."""

    def read_flags(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device in settings.list_devices if flags.on_by_default() else ():
                stack.enter_context(torch.autocast(device, settings.half_dtype, True, False))
            return read(*args, **kwargs)

    return read_flags


class _Replacement(NamedTuple):
    owner: Any
    name: str
    value: Any
    inherited: bool
    previous: Any

    def undo(self) -> None:
        # If another library has wrapped our wrapper since, both stay; ours then does nothing.
        if vars(self.owner).get(self.name) is not self.value:
            return
        if self.inherited:
            delattr(self.owner, self.name)
        else:
            setattr(self.owner, self.name, self.previous)


def _replace(owner: Any, name: str, value: Any) -> _Replacement:
    replacement = _Replacement(owner, name, value, name not in vars(owner), vars(owner).get(name))
    setattr(owner, name, value)
    return replacement
