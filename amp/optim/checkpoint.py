"""What amp adds to an optimizer's `state_dict`, and how that loads. See docs/checkpoints.md."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp.optim import coded
from amp.optim.masters import Master, master_of
from amp.optim.state import NARROWABLE, StateFormat, inner_state, is_elementwise
from amp.torch_internals.tensors import is_sharded

VERSION = 1
# Only a checkpoint that has 8-bit moments is of this version, so older releases read the others.
CODED_VERSION = 2

_ENTRY = "amp"
# In the first group, because torch's loader keeps that when it runs before amp.initialize.
_ROUNDING = "amp_rounding"

# State that is known to have its parameter's shape. A checkpoint of another model shows here.
_ELEMENTWISE = ("exp_avg", "momentum_buffer", "max_exp_avg_sq", "square_avg", "sum")
_PARTS = {part for name in coded.SIGNED for part in coded.parts_of(name)}
# What every checkpoint of an algorithm has had, in every version of torch and Apex.
_TELLING_OPTIONS = {
    *("betas", "eps", "momentum", "dampening", "alpha", "rho", "etas", "lambd", "max_iter"),
    *("momentum_decay", "beta2_decay", "ns_steps", "grad_averaging", "norm_type", "max_grad_norm"),
}
_KNOWN_PACKAGES = ("torch.optim.", "amp.optim.", "amp.compat.apex.optimizers.")
_OWN_WAYS = {"step", "state_dict", "load_state_dict", "__setstate__"}
_TELLING_STATE = {
    **dict.fromkeys(("Adam", "AdamW", "RAdam", "SparseAdam", "LAMB"), "exp_avg_sq"),
    "Adamax": "exp_inf",
    "NovoGrad": "exp_avg",
    "Adagrad": "sum",
    "SGD": "momentum_buffer",
}


def add_masters(saved: dict[str, Any], values: Mapping[Any, Tensor]) -> dict[str, Any]:
    """Write amp's entry: the fp32 `values`, by their parameters' positions in the optimizer."""
    if _has_codes(saved):
        saved[_ENTRY] = {"version": CODED_VERSION, "masters": dict(values), "moments": "8bit"}
    elif values:
        saved[_ENTRY] = {"version": VERSION, "masters": dict(values)}
    return saved


def _has_codes(saved: Mapping[str, Any]) -> bool:
    states = saved["state"].values() if isinstance(saved.get("state"), Mapping) else ()
    values = (value for state in states if isinstance(state, Mapping) for value in state.values())
    return any(isinstance(value, coded.Coded) for value in values)


def join_codes(saved: dict[str, Any], optimizer: Any) -> None:
    """Show 8-bit moments under their own names. Of a shard, torch's tools need a DTensor."""
    for key, param in saved_params(optimizer, saved):
        if key in saved["state"]:
            saved["state"][key] = state = coded.joined(saved["state"][key], param)
            for name, value in state.items() if is_sharded(param) else ():
                if isinstance(value, coded.Coded):
                    state[name] = value.values_for(param, torch.bfloat16)


def split_masters(saved: Mapping[str, Any]) -> tuple[dict[str, Any], Mapping[Any, Tensor]]:
    """The optimizer's own part of a checkpoint, and what `add_masters` was given."""
    own = dict(saved)
    if (entry := own.pop(_ENTRY, None)) is None:
        return own, {}
    entry = entry if isinstance(entry, Mapping) else {}
    version, expected = entry.get("version"), CODED_VERSION if "moments" in entry else VERSION
    if version != expected or not isinstance(entry.get("masters"), Mapping):
        raise ValueError(
            f"The optimizer checkpoint's 'amp' entry has format version {version!r}, and this amp "
            f"reads version {VERSION} with its 'masters', and {CODED_VERSION} with 'moments' too. "
            "Upgrade amp-torch; nothing was loaded."
        )
    return own, entry["masters"]


def add_rounding(saved: dict[str, Any], rounding: Tensor | None) -> None:
    if rounding is not None and _has_torch_layout(saved):
        saved["param_groups"][0][_ROUNDING] = rounding.tolist()


def take_rounding(optimizer: Any) -> list[int] | None:
    groups = optimizer.param_groups
    return groups[0].pop(_ROUNDING, None) if groups else None


def _has_torch_layout(saved: Mapping[str, Any]) -> bool:
    return "state" in saved and "param_groups" in saved


def load(
    optimizer: Any,
    saved: Any,
    load_own: Callable[[Any], Any],
    give_masters: Callable[[list[Tensor]], list[Master]] = lambda weights: [],
) -> Any:
    """Check all of `saved`, let the optimizer load its part, and then load the masters."""
    if not isinstance(saved, Mapping):
        return load_own(saved)
    own, values = split_masters(saved)
    by_param = _checked_masters(optimizer, values)
    result = load_own(own)
    new = set(give_masters(list(by_param)))
    for param, value in by_param.items():
        if (master := master_of(param)) is None:
            continue
        value = value.to(master.weight.device, torch.float32)
        if master.weight_was_written or master in new:  # the model was loaded or edited first
            held = master.weight.detach()
            value = with_low_bits(master.value(), value, held, [held.dtype])
        master.assign(value)
    return result


def with_low_bits(now: Tensor, saved: Tensor, held: Tensor, dtypes: Sequence[Any]) -> Tensor:
    """`saved` where one of `dtypes` rounds it to what the model has `held`. Else the model wins."""
    agrees = torch.stack([saved.to(dtype) == held for dtype in dtypes]).any(0)
    return torch.where(agrees, saved, now)


def _checked_masters(optimizer: Any, values: Mapping[Any, Tensor]) -> dict[Tensor, Tensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    found = {}
    for key, value in values.items():
        if not 0 <= int(key) < len(params):
            raise ValueError(
                f"The checkpoint has a master for parameter {key}, but the optimizer has only "
                f"{len(params)} parameters. Build it as it was when the checkpoint was saved."
            )
        check_shape("master", key, value, params[int(key)])
        found[params[int(key)]] = value
    return found


def load_state(
    optimizer: Any,
    load_own: Callable[[Any], Any],
    state_format: StateFormat,
    per_tensor: Sequence[str],
    saved: Any,
) -> Any:
    """torch's loader rounds a half parameter's state to half, so that is taken from `saved`."""
    if not (isinstance(saved, Mapping) and _has_torch_layout(saved)):
        return load_own(saved)
    check_kind(optimizer, saved)
    check_state_shapes(optimizer, saved)
    state_format.check(saved["param_groups"])
    before, pending = dict(vars(optimizer)), [saved]

    def after_other_hooks(_: Any, given: Any) -> Any:
        pending[:] = [given]
        return _wrapped(optimizer, given) if state_format.is_narrow else given

    def finish(_: Any) -> None:
        if pending:
            _take_state(optimizer, pending.pop(), state_format, per_tensor)

    try:
        with warnings.catch_warnings(), ExitStack() as hooks:
            warnings.filterwarnings("ignore", r"Optimizer\.load_state_dict currently casts")
            kind = getattr(optimizer, "_amp_original", type(optimizer))
            if _is_known(kind) and issubclass(kind, torch.optim.Optimizer):
                # Inside the user's hooks, which so see no wrapper, and whose edits count.
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(after_other_hooks))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(finish, True))
            result = load_own(saved)
    except BaseException:
        vars(optimizer).update(before)  # torch replaces state and groups, and then checks them
        raise
    finish(optimizer)
    return result


def _take_state(
    optimizer: Any, saved: Any, state_format: StateFormat, per_tensor: Sequence[str]
) -> None:
    states = inner_state(optimizer)
    for key, param in saved_params(optimizer, saved):
        state, dtype = states.get(param, {}), state_format.dtype_for(param)
        for name, value in saved["state"].get(key, {}).items():
            if name == "step" or not isinstance(state.get(name), Tensor):
                continue
            if name in per_tensor:
                state[name] = value.to(param.device, torch.float32, copy=True)
            elif dtype not in (None, state[name].dtype) and value.is_floating_point():
                state[name] = value.to(param.device, dtype, copy=True)
        if state_format.is_narrow:  # a fused optimizer's own loader comes here first
            state.update({n: v.moment.clone() for n, v in state.items() if isinstance(v, _Wrapped)})
        state_format.from_fp32(state, param, but=per_tensor)


@dataclass
class _Wrapped:
    """Passes torch's loader, which would hold all moments in fp32 at once."""

    moment: Tensor


def _wrapped(optimizer: Any, saved: Mapping[str, Any]) -> dict[str, Any]:
    states = dict(saved["state"])
    for key, param in saved_params(optimizer, saved):
        if key in states and param.dtype in NARROWABLE:
            moments = {
                n: _Wrapped(v) for n, v in states[key].items() if is_elementwise(n, v, param)
            }
            states[key] = {**states[key], **moments}
    return {**saved, "state": states}


def saved_params(optimizer: Any, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    """Pairs of a key in `saved` and the parameter that it stands for."""
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != saved_sizes:
        raise ValueError(
            f"The checkpoint's parameter groups hold {saved_sizes} parameters, the optimizer's "
            f"{sizes}. Build the optimizer as it was when the checkpoint was saved."
        )
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        yield from zip(saved_group["params"], group["params"], strict=True)


def check_shape(what: str, key: Any, saved: Any, param: Tensor) -> None:
    if not isinstance(saved, Tensor) or saved.shape != param.shape:
        found = tuple(saved.shape) if isinstance(saved, Tensor) else type(saved).__name__
        raise ValueError(
            f"The checkpoint's {what} of parameter {key} has shape {found}, but the parameter has "
            f"{tuple(param.shape)}. It was saved from another model; nothing was loaded."
        )


def _is_known(kind: type) -> bool:
    return f"{kind.__module__}.".startswith(_KNOWN_PACKAGES)


def check_kind(optimizer: Any, saved: Mapping[str, Any]) -> None:
    """Refuse the checkpoint of another algorithm. Only torch's and amp's are known that well."""
    kinds = getattr(optimizer, "_amp_original", type(optimizer)).__mro__
    # A subclass that leaves loading and stepping alone has the checkpoints of its base.
    kind = next(k for k in kinds if _is_known(k) or vars(k).keys() & _OWN_WAYS or k is object)
    if not _is_known(kind) or kind is torch.optim.Optimizer:
        return
    if not _has_torch_layout(saved):
        raise ValueError(
            f"The checkpoint has no 'state' and 'param_groups', so no {kind.__name__} saved it. "
            "Load it into the wrapper that did; nothing was loaded."
        )
    if any(_PARTS & state.keys() for state in saved["state"].values()):
        raise ValueError(
            "The checkpoint names the parts of 8-bit moments, as optimizer.state does. Load what "
            "optimizer.state_dict() gives. With torch's set_state_dict, leave out "
            "flatten_optimizer_state_dict, or use optimizer_state='bf16'. Nothing was loaded."
        )
    options = _TELLING_OPTIONS & optimizer.defaults.keys()
    # amp's own fill in what a group lacks, unless it looks complete.
    groups = [g for g in saved["param_groups"] if "weight_decay" in g or not hasattr(kind, "rule")]
    lacking = {name for group in groups for name in options - group.keys()}
    if needed := _TELLING_STATE.get(kind.__name__.removeprefix("Fused")):
        states = (state.keys() - {"step"} for state in saved["state"].values())
        lacking |= {needed for names in states if names and needed not in names}
    sign = lacking and f"no {' or '.join(sorted(lacking))}, which {kind.__name__} needs"
    # LAMB's and NovoGrad's state has the names of Adam's.
    if "grad_averaging" not in options and all(
        "grad_averaging" in group and group.keys() & {"max_grad_norm", "norm_type"}
        for group in groups or [{}]
    ):
        sign = "the options of LAMB or NovoGrad"
    if sign:
        raise ValueError(
            f"The checkpoint has {sign}, so another kind of optimizer saved it. Load it into that "
            "kind; nothing was loaded."
        )


def check_state_shapes(optimizer: Any, saved: Mapping[str, Any]) -> None:
    for key, param in saved_params(optimizer, saved):
        for name in _ELEMENTWISE:
            if (value := saved["state"].get(key, {}).get(name)) is not None:
                check_shape(name, key, value, param)
