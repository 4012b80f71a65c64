"""`train_step`."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from amp.frontend.training import required_engine
from amp.optim.engine import Engine, engine_of, known
from amp.state import _amp_state
from amp.stepping import nests
from amp.stepping.cure import Cure
from amp.stepping.recording import Arguments
from amp.stepping.replay import Replayer
from amp.stepping.retry import Retrier

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Thread(threading.local):
    is_in_step = False


_this_thread = _Thread()


def train_step(
    models: nn.Module | Sequence[nn.Module],
    optimizers: Any = None,
    graph: bool | Literal["auto"] = "auto",
    on_overflow: Literal["skip", "retry", "cure"] = "skip",
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorate a function that makes one whole step, from `zero_grad` to `optimizer.step()`.

    On a GPU, later calls replay it from CUDA graphs and do not run its Python. With "retry" a batch
    that overflows is repeated at a lower loss scale, and with "cure" also with the module that
    overflowed in fp32. The tensors that it returns are detached. See docs/train-step.md.
    """
    model_list, optimizer_list = _checked(models, optimizers)
    if not (isinstance(graph, bool) or graph == "auto"):
        raise ValueError(f"graph must be 'auto', True or False, not {graph!r}.")
    if on_overflow not in ("skip", "retry", "cure"):
        raise ValueError(f"on_overflow must be 'skip', 'retry' or 'cure', not {on_overflow!r}.")
    policy = _amp_state.opt_properties
    is_off = policy is not None and not policy.enabled and not any(map(engine_of, optimizer_list))
    if is_off and graph is True:
        raise ValueError("graph=True needs amp's optimizer step. Use opt_level='O0' for fp32.")
    engines = [] if is_off else list(map(required_engine, optimizer_list))
    _check_trained(model_list, engines)
    repeats = on_overflow != "skip" and not is_off
    if repeats:
        _check_repeatable(engines, on_overflow)
    cures = on_overflow == "cure" and any(map(_computes_in_fp16, engines))

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        if not callable(function):
            raise TypeError(
                f"amp.train_step decorates a function, not a {type(function).__name__}."
            )
        run: Any = lambda arguments, _=False: function(*arguments[0], **arguments[1])  # noqa: E731
        if graph and not is_off:
            run = Replayer(function, model_list, optimizer_list, engines, insists=graph is True)
        if repeats:
            cure = Cure(model_list, engines) if cures else None
            run = Retrier(function, run, model_list, engines, cure)

        @functools.wraps(function)
        def step(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            return _make_step(run, (args, kwargs))

        return step

    return decorate


def _make_step(run: Callable[[Arguments], Any], arguments: Arguments) -> Any:
    if _this_thread.is_in_step:
        raise RuntimeError(
            "A function with amp.train_step was called from another. Decorate only the inner ones."
        )
    try:
        _this_thread.is_in_step = True
        result = run(arguments)
    finally:
        _this_thread.is_in_step = False
    # As a replay gives them. An autograd graph that lived on would also get in a capture's way.
    if isinstance(result, Tensor):
        return result.detach()
    if any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in nests.leaves_of(result)):
        return nests.mapped(Tensor.detach, result)
    return result


def _checked(models: Any, optimizers: Any) -> tuple[list[nn.Module], list[Any]]:
    listed = [list(x) if isinstance(x, list | tuple) else [x] for x in (models, optimizers)]
    are_models = listed[0] and all(isinstance(model, nn.Module) for model in listed[0])
    if not (are_models and listed[1] and all(hasattr(o, "param_groups") for o in listed[1])):
        raise TypeError(
            "Write @amp.train_step(model, optimizer), where each of the two may be a list. It got "
            f"a {type(models).__name__} and a {type(optimizers).__name__}."
        )
    return list(dict.fromkeys(listed[0])), list({id(o): o for o in listed[1]}.values())


def _check_trained(models: Sequence[nn.Module], engines: Sequence[Engine]) -> None:
    own = {id(param) for model in models for param in model.parameters()}
    if engines and all(own.isdisjoint(engine.table.ids) for engine in engines):
        raise ValueError(
            "These optimizers update no parameter of the models. Pass every model that the step "
            "runs, in a list."
        )


def _check_repeatable(engines: Sequence[Engine], on_overflow: str) -> None:
    if not all(engine.is_listed for engine in engines):
        raise ValueError(
            f"on_overflow={on_overflow!r} is for the optimizers of amp.initialize and "
            "amp.prepare_optimizer. The other front doors deal with an overflow by themselves."
        )
    if any(engine.options.update_in_backward for engine in engines):
        raise ValueError(
            f"on_overflow={on_overflow!r} repeats a step, which update_in_backward=True cannot "
            "undo. Omit one of the two."
        )
    is_static = not any(scaler.dynamic for scaler in _amp_state.loss_scalers)
    if on_overflow == "retry" and is_static and any(map(_computes_in_fp16, engines)):
        warnings.warn(
            "on_overflow='retry' has no effect here: a static loss scale cannot be lowered. Use "
            "loss_scale='dynamic'.",
            stacklevel=3,
        )


def _computes_in_fp16(engine: Engine) -> bool:
    policies = filter(None, map(known.policy_of, engine.models))
    return any(p.computes_in_half and p.half_dtype == torch.float16 for p in policies)
