"""A step through the optimizer's own code: it sees fp32 parameters and true, clipped gradients."""

from __future__ import annotations

import copy
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from amp import kernels
from amp.kernels import table as ops
from amp.kernels.apply import present
from amp.kernels.rows import separate_gradients
from amp.optim import masters
from amp.optim.state import NARROWABLE, all_states, inner_state, wrapped_optimizers
from amp.scaling.ledger import Outcome
from amp.torch_internals.optimizers import silence_step_hooks, unhooked

if TYPE_CHECKING:
    from amp.optim.engine import Engine

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def step(engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    if _closure_in(args, kwargs) is not None:
        return _step_with_closure(engine, args, kwargs)
    engine.judge()
    return update(engine, args, kwargs)


def update(engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """Once the gradients have been judged."""
    if not _offer_gradients(engine):
        return None
    with _updating(engine), _counting_inner_steps(engine) as counts:
        result = _own_step(engine, args, kwargs)
    engine.gradients.outlasts_step = bool(counts) and not any(counts.values())
    return result


@contextmanager
def _counting_inner_steps(engine: Engine) -> Iterator[dict[int, int]]:
    """A wrapper that adds up micro-batches calls the optimizer inside it only now and then."""
    inner = wrapped_optimizers(engine.optimizer)
    counts = Counter(dict.fromkeys(map(id, inner), 0))
    with ExitStack() as hooks:
        for each in inner:
            hooks.enter_context(each.register_step_post_hook(lambda o, *_: counts.update([id(o)])))
        yield counts


def clears(engine: Engine, own_zero_grad: Callable[[], Any]) -> bool:
    """Call a `zero_grad` of the optimizer's own, and say whether it cleared the gradients."""
    if not (engine.awaits_step and wrapped_optimizers(engine.optimizer)):
        own_zero_grad()
        return True
    engine.expose()
    params = engine.table.params
    before = [param.grad for param in params]
    own_zero_grad()
    kept = all(param.grad is grad for param, grad in zip(params, before, strict=True))
    return not (kept and kernels.max_norm(present(before)).total != 0)


def _own_step(engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    optimizer = engine.optimizer
    own = engine.own_step or unhooked(optimizer._inherited("step"))
    with _undone_by(engine, silence_step_hooks(optimizer)):  # the engine runs them
        return own(*args, **kwargs)


def _offer_gradients(engine: Engine, clip: bool = True) -> bool:
    """Make them what the optimizer expects, unless the step is skipped."""
    if engine.last.skipped:
        return False
    gradients, sum_sq = engine.gradients, engine.last.sum_sq
    if gradients.clip is not None:
        sum_sq = gradients.clip.after(sum_sq)
        gradients.clip_now()
    gradients.expose_masters(even_if_none=True)
    if engine.max_norm and clip:
        params = gradients.table.params
        separate_gradients(params)
        kernels.clip(present([param.grad for param in params]), sum_sq, engine.max_norm)
    return True


def warn_of_update_outside_step(engine: Engine) -> None:
    """Masters moved without `step`, which is the only thing that can skip."""
    if engine.awaits_step and engine.already_patched:
        warnings.warn(
            "Master weights were updated outside optimizer.step() after an overflow, so the "
            "update could not be skipped. With SAM and its kind, use step(closure).",
            stacklevel=5,
        )


# ---- closures ----


def _closure_in(args: Args, kwargs: Kwargs) -> Callable[[], Any] | None:
    return kwargs.get("closure") or (args[0] if args and callable(args[0]) else None)


def call_simple_closure(engine: Engine, args: Args, kwargs: Kwargs) -> tuple[Any, Args, Kwargs]:
    """Call the closure now if `step` is known to call it once, first. Returns what is left."""
    closure, kind = _closure_in(args, kwargs), engine.optimizer._amp_original
    from_torch = kind.__module__.startswith("torch.optim") and kind is not torch.optim.LBFGS
    if closure and not (engine.own_step is None and (from_torch or engine.rule is not None)):
        return None, args, kwargs
    if "closure" in kwargs:
        kwargs = {name: value for name, value in kwargs.items() if name != "closure"}
    elif args and args[0] is closure:
        args = args[1:]
    with torch.enable_grad():
        return closure and closure(), args, kwargs


class _Overflow(Exception):
    pass


def _step_with_closure(engine: Engine, args: Args, kwargs: Kwargs) -> Any:
    """For optimizers that move the weights between evaluations, such as LBFGS and SAM.

    An evaluation that overflows is repeated at the lower scale. If no scale helps, the step is
    undone.
    """
    closure: Any = _closure_in(args, kwargs)
    # Gradients that were left over from the last step are not this step's business.
    is_fresh = engine.awaits_step
    engine.gradients.saw_block |= not is_fresh
    engine.judge()
    if not _offer_gradients(engine, clip=is_fresh) and engine.last.outcome().losses:
        return None
    undo = _snapshot(engine) if engine.skips else None
    updating = ExitStack()

    def evaluate() -> Any:
        updating.close()
        while True:
            engine.gradients.resume()
            with torch.enable_grad():
                loss = closure()
            engine.refresh().settle()
            engine.judge()
            if _offer_gradients(engine):
                updating.enter_context(_updating(engine))
                return loss
            if not _lower_scale_may_help(engine.last.outcome()):
                raise _Overflow
            engine.optimizer.zero_grad()

    if "closure" in kwargs:
        kwargs = {**kwargs, "closure": evaluate}
    else:
        args = (evaluate, *args[1:])
    try:
        with updating:
            updating.enter_context(_updating(engine))
            return _own_step(engine, args, kwargs)
    except _Overflow:
        if undo is not None:
            undo()
        return None


def _lower_scale_may_help(outcome: Outcome) -> bool:
    return any(loss.floor and loss.finite and not loss.at_floor for loss in outcome.blamed)


def _snapshot(engine: Engine) -> Callable[[], None]:
    """Returns a function that puts weights, masters and state back as they are now."""
    table = engine.gradients.table
    masters.reconcile(table.masters)
    columns = [part.columns for part in table.parts]
    tensors = [t for each in columns for t in present([*each.stored, *each.companions])]
    values = [tensor.detach().clone() for tensor in tensors]
    states = inner_state(engine.optimizer)
    saved = copy.deepcopy(dict(states), {id(t): t for t in (*tensors, *table.params)})

    def undo() -> None:
        with torch.no_grad():
            for tensor, value in zip(tensors, values, strict=True):
                tensor.copy_(value)
        masters.publish(table.masters)
        states.clear()
        states.update(saved)

    return undo


# ---- what the optimizer gets to see ----


@contextmanager
def _updating(engine: Engine) -> Iterator[None]:
    table = engine.gradients.table
    masters.reconcile(table.masters)
    table.rows.mark_updated()
    params = table.params[: table.mastered]

    def publish() -> None:
        _set_class(params, masters.MasterParameter)
        masters.publish(table.masters)
        table.rows.mark_updated()

    uncast = engine.without_casts()
    cast_again = partial(uncast.__exit__, None, None, None)
    with (
        _undone_by(engine, publish),
        _undone_by(engine, cast_again),
        _fp32_state(engine),
        fp32_stand_ins(engine),
    ):
        uncast.__enter__()
        _set_class(params, nn.Parameter)  # which torch's multi-tensor paths ask for
        yield
        if any(master.weight_was_written for master in table.masters):
            warnings.warn(
                "The optimizer wrote to the model's half weights during its step, and their "
                "masters will overwrite that. Have it use the tensors in its param_groups.",
                stacklevel=2,
            )


@contextmanager
def _undone_by(engine: Engine, repair: Callable[[], object]) -> Iterator[None]:
    """Like `finally`, but the engine makes up for a `repair` that an interrupt has cut short."""
    engine.repairs.append(repair)
    try:
        yield
    finally:
        if repair in engine.repairs:
            repair()
            engine.repairs.remove(repair)


def _set_class(params: list[Any], kind: type) -> None:
    for param in params:
        param.__class__ = kind


@contextmanager
def _fp32_state(engine: Engine) -> Iterator[None]:
    """Widen state that is kept in a narrow format, and round it back."""
    narrow, optimizer = engine.state_format, engine.optimizer
    if not narrow.is_narrow:
        yield
        return
    narrow.check(optimizer.param_groups)
    rows = [
        (param, stored, key)
        for part in engine.gradients.table.parts
        for param, stored, _, key in zip(*part.columns, strict=True)
        if stored.dtype in NARROWABLE
    ]

    def round_back() -> None:
        rounding: Any = engine.rounding_state()
        for param, stored, key in rows:
            narrow.round(optimizer.state.get(param, {}), stored, key, rounding)
        rounding[1:].add_(1)

    with _undone_by(engine, round_back):
        for param, stored, _ in rows:
            narrow.to_fp32(optimizer.state.get(param, {}), stored)
        yield


@contextmanager
def fp32_stand_ins(engine: Engine) -> Iterator[None]:
    """Swap half parameters that have no full master for fp32 copies, and round those back.

    Changing the dtype of the parameters themselves would silently detach DDP's hooks.
    """
    optimizer, table = engine.optimizer, engine.gradients.table
    rows = [
        row[1:]
        for part in table.parts
        if table.mastered <= part.rows.start < table.halves
        for row in zip(*part.columns, strict=True)
        if row[0].requires_grad and engine.state_format.updates_in_fp32
    ]
    if not rows:
        yield
        return
    params, companions, keys = (list(column) for column in zip(*rows, strict=True))
    wide = [nn.Parameter(torch.empty_like(param, dtype=torch.float32)) for param in params]
    kernels.multi_tensor_apply(ops.READ_WEIGHTS, [wide, params, companions])
    for param, stand_in in zip(params, wide, strict=True):
        vars(stand_in).update(vars(param))
        stand_in.grad = None if param.grad is None else param.grad.float()
        engine.state_format.to_fp32(inner_state(optimizer).get(param, {}), param)

    def round_back() -> None:
        _swap(optimizer, wide, params)
        rounding = engine.rounding_state() if engine.options.stochastic_rounding else None
        write = partial(kernels.multi_tensor_apply, keys=keys, rounding=rounding)
        write(ops.WRITE_WEIGHTS, [wide, params, companions])
        if rounding is not None:
            rounding[1:].add_(1)

    with _undone_by(engine, round_back):
        _swap(optimizer, params, wide)
        yield


def _swap(optimizer: Any, old: list[Any], new: list[Any]) -> None:
    replacement: dict[Tensor, Tensor] = dict(zip(old, new, strict=True))
    for group in optimizer.param_groups:
        group["params"][:] = [replacement.get(param, param) for param in group["params"]]
    for states in all_states(optimizer):
        for before, after in replacement.items():
            if before in states:
                states[after] = states.pop(before)
