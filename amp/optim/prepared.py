"""What an optimizer does once it is prepared. It keeps its identity and gains this base class."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any

import torch

from amp.optim import checkpoint, fallback, masters
from amp.optim.engine import Engine, StepOptions
from amp.optim.fused import FusedOptimizer
from amp.optim.in_backward import InBackwardEngine
from amp.torch_internals import optimizers as internals

# These do nothing that the engine's own `zero_grad` does not.
_PLAIN_ZERO_GRADS = (None, torch.optim.Optimizer.zero_grad, FusedOptimizer.zero_grad)
_PROXIES = ("AcceleratedOptimizer", "LightningOptimizer", "_FabricOptimizer")


class _StableMethod:
    """A method that stays the same object for as long as someone holds it.

    Scripts compare `optimizer.step` with a saved reference. Storing the bound method on the
    optimizer would do too, but as a reference cycle that keeps its memory from being freed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, optimizer: Prepared | None, owner: type | None = None) -> Any:
        if optimizer is None:
            return self.function
        bound = (engine := optimizer._amp_stash).bound_step and engine.bound_step()
        if bound is None or bound.__self__ is not optimizer:
            engine.bound_step = weakref.ref(bound := MethodType(self.function, optimizer))
        return bound


class Prepared:
    _amp_stash: Engine
    _amp_original: type

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """`type(optimizer)(params)` gives a bare optimizer."""
        return cls._amp_original(*args, **kwargs)

    @_StableMethod
    @internals.as_final_step
    @internals.never_compiled
    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Update from the true gradients, unless they overflowed."""
        internals.note_step_for_scheduler(self)
        return self._amp_stash.step(*args, **kwargs)

    @internals.never_compiled
    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        """Clear the gradients of masters and model weights alike."""
        asked = kwargs.get("set_to_none", args[0] if args else None)
        set_to_none = getattr(self, "set_grad_none", True) if asked is None else asked
        own = getattr(self._amp_original, "zero_grad", None)
        if own is None or (set_to_none and own in _PLAIN_ZERO_GRADS):
            self._amp_stash.zero_grad(set_to_none)
        else:
            clear = functools.partial(self._inherited("zero_grad"), *args, **kwargs)
            if fallback.clears(self._amp_stash, clear):
                self._amp_stash.zero_grad(set_to_none, masters_only=True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        given = param_group.get("params") if isinstance(param_group, dict) else None
        if given is not None and not isinstance(given, torch.Tensor | set):
            param_group["params"] = given = list(given)
        if (peers := self._amp_stash.peers) is not None and isinstance(given, list | torch.Tensor):
            param_group["params"] = given = [
                (entry[0], peers.admit(entry[1])) if type(entry) is tuple else peers.admit(entry)
                for entry in (given if isinstance(given, list) else [given])
            ]
        groups = self._amp_stash.optimizer.param_groups
        for entry in [given] if isinstance(given, torch.Tensor) else given or ():
            # torch would miss it: the groups hold the masters, not these weights.
            master = masters.master_of(entry[1] if isinstance(entry, tuple) else entry)
            if master is not None and self._amp_stash.holds(master):
                raise ValueError("some parameters appear in more than one parameter group")
        if isinstance(param_group, dict):
            self._amp_stash.state_format.check([param_group])
        count = len(groups)
        self._inherited("add_param_group")(param_group)
        for group in self._amp_stash.optimizer.param_groups[count:]:
            self._amp_stash.hold(group["params"])

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._amp_stash.refresh()
        return self._amp_stash.state_dict(self._inherited("state_dict")(*args, **kwargs))

    def load_state_dict(self, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        load = self._inherited("load_state_dict")
        return self._amp_stash.load_state_dict(state_dict, lambda s: load(s, *args, **kwargs))

    def _inherited(self, name: str) -> Callable[..., Any]:
        return getattr(super(), name)

    # Copies and pickles name the original class, and are prepared again when they are rebuilt.

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        get_state = getattr(super(), "__getstate__", None)
        state = dict(get_state() if get_state else vars(self))
        state.pop("step", None)
        return _blank, (self._amp_original,), {**state, "_amp_stash": self._amp_stash}

    def __setstate__(self, state: dict[str, Any]) -> None:
        getattr(super(), "__setstate__", vars(self).update)(state)
        if "_amp_stash" in state:
            engine = state["_amp_stash"]
            if engine.optimizer not in (None, self):  # a shallow copy
                engine = copy.copy(engine)
            vars(self)["_amp_stash"] = engine
            engine.serve(self)

    # Apex's names, which training scripts call.

    def _amp_lazy_init(self) -> None:
        self._amp_stash.refresh()

    _lazy_init_maybe_master_weights = _amp_lazy_init

    def _master_params_to_model_params(self) -> None:
        masters.publish(self._amp_stash.table.masters)


def behind_proxies(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers only decide when the optimizer inside is called."""
    while any(kind.__name__ in _PROXIES for kind in type(optimizer).__mro__):
        optimizer = optimizer.optimizer
    return optimizer


def check_preparable(optimizer: Any) -> None:
    """Raise unless `prepare` will succeed."""
    if not (hasattr(optimizer, "param_groups") and callable(getattr(optimizer, "step", None))):
        raise TypeError(
            "optimizers must be an optimizer (anything with `param_groups` and `step`) or a list "
            f"of them, not {type(optimizer).__name__}."
        )
    if hasattr(optimizer, "_amp_stash"):
        raise RuntimeError(
            "This optimizer was already passed to amp.initialize, or wrapped in an FP16_Optimizer, "
            "which amp.initialize replaces. Pass a new, bare optimizer, and each one once."
        )
    if not all(isinstance(group.get("params"), list) for group in optimizer.param_groups):
        raise TypeError("Each of the optimizer's param_groups needs a list under 'params'.")
    original: type = type(optimizer)
    try:
        vars(optimizer)
        optimizer.__class__ = _prepared_class(original)
    except TypeError as error:
        raise TypeError(
            f"amp cannot extend a {original.__name__}: {error}. Write the optimizer as an "
            "ordinary class, without __slots__."
        ) from None
    optimizer.__class__ = original


def prepare(optimizer: Any, options: StepOptions, *args: Any, **kwargs: Any) -> Engine:
    """Give `optimizer` an `Engine` with these arguments, and masters for its half parameters."""
    kind = InBackwardEngine if options.update_in_backward else Engine
    engine = kind(optimizer, options, *args, **kwargs)
    replaced = vars(optimizer).pop("step", None)
    if replaced is not None and not internals.is_scheduler_wrapper(replaced):
        engine.own_step = replaced
    optimizer.__class__ = _prepared_class(optimizer.__class__)
    vars(optimizer)["_amp_stash"] = engine
    engine.resume_rounding(checkpoint.take_rounding(optimizer))
    engine.refresh()
    return engine


@functools.cache
def _prepared_class(original: type) -> type:
    namespace: dict[str, Any] = {"_amp_original": original, "__module__": original.__module__}
    switches = (name for name in ("train", "eval") if callable(getattr(original, name, None)))
    namespace |= {name: _mode_switch(name) for name in switches}
    prepared = type(original)(original.__name__, (Prepared, original), namespace)
    prepared.__qualname__ = original.__qualname__
    return prepared


def _mode_switch(name: str) -> Callable[..., Any]:
    """A schedule-free optimizer moves the weights in `train` and `eval`, which would round them."""

    def switch(self: Prepared, *args: Any, **kwargs: Any) -> Any:
        modes = {group.get("train_mode") for group in self._amp_stash.optimizer.param_groups}
        self._amp_stash.refresh()
        is_there = modes == {name == "train"}  # a Trainer calls `train` before every batch
        with nullcontext() if is_there else fallback.fp32_stand_ins(self._amp_stash):
            return self._inherited(name)(*args, **kwargs)

    return switch


def _blank(original: type) -> Any:
    return object.__new__(_prepared_class(original))
