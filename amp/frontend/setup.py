"""`initialize` and `reset`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

from amp import casting, kernels
from amp.casting.fp8.planning import Fp8
from amp.diagnostics.overflow import OverflowReporter
from amp.distributed import ddp
from amp.distributed.fsdp import Sharding
from amp.frontend import checkpoint, early_clips, late_optimizers
from amp.frontend.earlier_optimizers import retire_outdated
from amp.frontend.teachers import warn_of_teachers
from amp.kernels.formats import HALF_DTYPES
from amp.optim import in_backward, plain_backward
from amp.optim.engine import known, rule_for
from amp.optim.fused import check_state_format
from amp.optim.masters import weight_of
from amp.optim.model_hooks import attach_hooks, keeping_masters
from amp.optim.prepared import behind_proxies, check_preparable, prepare
from amp.policy import DESCRIPTIONS, Policy, PolicyError, checked_flag, defaults, resolve
from amp.scaling import DEFAULT_CEILING, DynamicScale, LossScaler, readback
from amp.scaling.schedule import checked_count
from amp.state import Handle, _amp_state
from amp.torch_internals.distributed import is_rank_zero

Models = TypeVar("Models", bound=nn.Module | Sequence[nn.Module])
Optimizers = TypeVar("Optimizers")


@overload
def initialize(models: Models, optimizers: None = None, *args: Any, **kwargs: Any) -> Models: ...
@overload
def initialize(
    models: Models, optimizers: Optimizers, *args: Any, **kwargs: Any
) -> tuple[Models, Optimizers]: ...
def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | Literal[False] | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | Literal["compact"] | None = None,
    loss_scale: float | str | DynamicScale | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float | None = DEFAULT_CEILING,
    *,
    half_dtype: torch.dtype | str | None = None,
    max_grad_norm: float | None = None,
    fused: bool = True,
    materialize_master_grads: bool | None = None,
    stochastic_rounding: bool = False,
    keep_fp32: Sequence[nn.Module | type | str] | None = None,
    widen_half_compute: bool | Literal["auto"] = "auto",
    cast_model_inputs: bool | None = None,
    optimizer_state: Literal["fp32", "bf16", "8bit"] | None = None,
    update_in_backward: bool = False,
    fp8: bool | Fp8 = False,
) -> Any:
    """Prepare models and optimizers, in place, for mixed precision.

    Returns what it was given: `(models, optimizers)`, or the models alone. If it raises, nothing
    has changed. docs/reference.md describes the levels and every argument.
    """
    result = models if optimizers is None else (models, optimizers)
    if not (checked_flag("enabled", enabled) if isinstance(enabled, str) else enabled):
        _warn_of_earlier_models(None, _listed(models))
        if max_grad_norm is not None:
            _warn_unused("max_grad_norm", "with enabled=False nothing clips. Use opt_level='O0'")
        if optimizer_state is not None:
            _warn_unused("optimizer_state", "enabled=False leaves the optimizer alone. Use 'O0'")
        policy = replace(defaults("O0", torch.float16), enabled=False, opt_level=opt_level)
        _amp_state.opt_properties, _amp_state.loss_scalers = policy, []
        casting.stop_lists()
        return result

    model_list = _checked_models(models)
    devices = _devices(model_list)
    policy = resolve(
        opt_level,
        _conflict,
        devices,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
        cast_model_outputs=cast_model_outputs,
        half_dtype=half_dtype,
        max_grad_norm=max_grad_norm,
        fused=fused,
        materialize_master_grads=materialize_master_grads,
        stochastic_rounding=stochastic_rounding,
        widen_half_compute=widen_half_compute,
        cast_model_inputs=cast_model_inputs,
        optimizer_state=optimizer_state,
        update_in_backward=update_in_backward,
    )
    verbosity = checked_count("verbosity", int(verbosity), 0)
    optimizer_list = _checked_optimizers(optimizers)
    sharding, wrappers = Sharding(model_list), ddp.wrappers_around(model_list)
    if policy.update_in_backward:
        in_backward.check(optimizer_list, has_peers=bool(sharding.units or wrappers))
    conversion = casting.plan_conversion(
        model_list,
        dtype=policy.model_dtype,
        keep_batchnorm_fp32=bool(policy.keep_batchnorm_fp32),
        keep_fp32=() if keep_fp32 is None else keep_fp32,
        output_dtype=policy.output_dtype,
        use_lists=policy.patch_torch_functions,
        auto=policy.is_auto,
        cast_inputs=policy.cast_model_inputs,
        cast_elsewhere=sharding.params,
        half_dtype=policy.half_dtype,
        fp8=fp8,
    )
    conversion = sharding.plan(conversion, optimizer_list, policy.step_options, policy.is_auto)
    ddp.check_dtypes_stay(wrappers, conversion.dtypes)
    scalers = _scalers(policy, num_losses, min_loss_scale, max_loss_scale)
    if _amp_state.early_state is not None:
        checkpoint.load_into(scalers, _amp_state.early_state)
    cure = checkpoint.plan_cures(model_list, getattr(_amp_state.early_state, "_metadata", None))
    _warn_ahead(policy, optimizer_list, devices)
    _warn_of_earlier_models(policy, model_list)
    warn_of_teachers(model_list, optimizer_list, conversion.dtypes)
    if isinstance(static := policy.loss_scale, float) and (
        (min_loss_scale is not None and static < scalers[0].floor)
        or (max_loss_scale != DEFAULT_CEILING and static > scalers[0].ceiling)
    ):
        _warn_unused("min_loss_scale or max_loss_scale", f"the scale is fixed at {static}")
    if policy.max_grad_norm and not optimizer_list:
        _warn_unused("max_grad_norm", "no optimizer was given, unless prepare_optimizer gets one")

    # Everything is checked; from here on things change.
    with torch.inference_mode(False):
        kind = policy.step_options.masters
        retire_outdated(model_list, conversion.dtypes, kind)
        with keeping_masters(model_list, conversion.dtypes, kind, optimizer_list):
            conversion.apply()
        for model in model_list:
            known.add_model(model, policy)
        for optimizer in optimizer_list:
            _prepare(optimizer, policy, model_list, verbosity)
        sharding.apply(optimizer_list, policy.cast_model_inputs)
        cure()
        for wrapper in wrappers:
            ddp.follow(wrapper, optimizer_list)
    ddp.watch.start()
    late_optimizers.watch.start()
    _switch_casts(policy, devices, verbosity)

    _amp_state.opt_properties, _amp_state.loss_scalers = policy, scalers
    _amp_state.early_state, _amp_state.verbosity = None, verbosity
    _amp_state.min_loss_scale, _amp_state.max_loss_scale = min_loss_scale, max_loss_scale
    if verbosity and is_rank_zero():
        print("\n".join(filter(None, (_summary(policy), conversion.fp8.summary))))
    return result


def prepare_optimizer(optimizer: Optimizers, model: nn.Module) -> Optimizers:
    """Do for an optimizer that was built later what `initialize` would have done. Returns it.

    `model` went through `initialize`, and may since have moved or be inside DDP. If this raises,
    nothing has changed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    own = set(map(id, model.parameters()))
    models = [m for m in known.models.values() if not own.isdisjoint(map(id, m.parameters()))]
    models = [m for m in model.modules() if known.policy_of(m) is not None] or models
    if not models and not getattr(_amp_state.opt_properties, "enabled", True):
        return optimizer
    if not models or _amp_state.opt_properties is None:
        raise RuntimeError(
            "This model has not been through amp.initialize. Call that first, or pass it the "
            "optimizer too. After amp.convert_to_zero, use optimizer.add_param_group."
        )
    (inner,), policy = _checked_optimizers([optimizer]), known.policy_of(models[0])
    held = (weight_of(param) for group in inner.param_groups for param in group["params"])
    sharding = Sharding(models)
    sharding.check_optimizers([inner])
    if own.isdisjoint(map(id, held)):
        raise ValueError(
            "The optimizer holds no parameter of this model. Build it from model.parameters()."
        )
    wrappers = ddp.wrappers_around(models)
    if policy.update_in_backward:
        in_backward.check([inner], has_peers=bool(sharding.units or wrappers))
    _warn_ahead(policy, [inner], _devices(models))

    with torch.inference_mode(False):
        _prepare(inner, policy, models, _amp_state.verbosity)
        for each in models:
            attach_hooks(each)  # for weights that were frozen at first
        sharding.join([inner])
        for wrapper in wrappers:
            ddp.join(wrapper, inner)
    return optimizer


def reset() -> None:
    """Undo every patch of torch, and forget all global state and registered functions."""
    casting.reset()
    ddp.watch.stop()
    early_clips.watch.stop()
    late_optimizers.watch.stop()
    in_backward.watch.stop()
    plain_backward.watch.stop()
    readback.forget_all()
    _amp_state.reset()


def _conflict(message: str) -> None:
    if not _amp_state.hard_override:
        raise PolicyError(message)
    print(f"Warning:  {message}")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _checked_models(models: Any) -> list[nn.Module]:
    for model in _listed(models):
        if not isinstance(model, nn.Module):
            raise TypeError(
                f"models must be a torch.nn.Module or a list of them, not {type(model).__name__}."
            )
        for module in model.modules():
            if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
                raise RuntimeError(
                    f"The model is already inside {type(module).__name__}. Call amp.initialize "
                    "on the bare model first, and wrap what it returns."
                )
    return list(dict.fromkeys(_listed(models)))


def _checked_optimizers(optimizers: Any) -> list[Any]:
    listed = [] if optimizers is None else list(map(behind_proxies, _listed(optimizers)))
    for optimizer in listed:
        check_preparable(optimizer)
    if len(set(map(id, listed))) < len(listed):
        raise RuntimeError("The same optimizer is in the list twice. Pass each one once.")
    return listed


def _devices(models: Sequence[nn.Module]) -> set[torch.device]:
    return {t.device for model in models for t in (*model.parameters(), *model.buffers())}


def _scalers(
    policy: Policy, count: int, floor: float | None, ceiling: float | None
) -> list[LossScaler]:
    return [
        LossScaler(policy.loss_scale, min_loss_scale=floor, max_loss_scale=ceiling, loss_id=index)
        for index in range(checked_count("num_losses", count, 1))
    ]


def _warn_ahead(policy: Policy, optimizers: Sequence[Any], devices: set[torch.device]) -> None:
    """Whatever may warn does so before anything changes, since a warning can be an error."""
    for device in devices:
        kernels.backend(device)
    for optimizer in optimizers:
        check_state_format(optimizer, policy.optimizer_state)
    for optimizer in filter(_has_rounded_state, () if policy.stochastic_rounding else optimizers):
        warnings.warn(
            f"This {type(optimizer).__name__} has state that torch has rounded to half, as it does "
            "for half weights, and small values there are lost. Give the optimizer to amp first, "
            "and load its checkpoint afterwards.",
            stacklevel=3,
        )
    if policy.model_dtype != torch.float16 or policy.master_weights or policy.stochastic_rounding:
        return
    if policy.optimizer_state is not None:  # then the update is in fp32
        return
    for optimizer in optimizers:
        smallest = min((group.get("eps") or 1 for group in optimizer.param_groups), key=_least)
        if _least(smallest) < 2**-24 and rule_for(optimizer) is None:
            warnings.warn(
                f"{type(optimizer).__name__} will compute in fp16, where its epsilon (eps="
                f"{smallest}) is 0 and a zero gradient gives NaN. Use O2, or eps=1e-4.",
                stacklevel=3,
            )


def _has_rounded_state(optimizer: Any) -> bool:
    states = getattr(optimizer, "state", {}).values()
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    halves = [v for v in values if isinstance(v, torch.Tensor) and v.dtype in HALF_DTYPES]
    was_filled = any(group.get("initial_accumulator_value") for group in optimizer.param_groups)
    return any(was_filled or value.any() for value in halves)


def _warn_of_earlier_models(policy: Policy | None, models: Sequence[Any]) -> None:
    """The casts of O1 and the loss scalers are the process's, so a new call replaces them."""
    before = _amp_state.opt_properties
    own = {id(p) for model in models if isinstance(model, nn.Module) for p in model.parameters()}
    earlier = [m for m in known.models.values() if own.isdisjoint(map(id, m.parameters()))]
    if before is None or not earlier:
        return
    keeps_lists = policy is not None and policy.patch_torch_functions
    keeps_lists = keeps_lists and policy is not None and policy.half_dtype == before.half_dtype
    keeps_scale = policy is not None and (policy.dynamic or policy.loss_scale == before.loss_scale)
    effects = []
    uses_lists = any(known.policy_of(model).patch_torch_functions for model in earlier)
    if casting.lists_active() and uses_lists and not keeps_lists:
        effects.append("ends or changes O1's casts for them")
    engines = [e for e in known.engines.values() if any(m in earlier for m in e.models)]
    if engines and any(scaler.dynamic and scaler.generation for scaler in _amp_state.loss_scalers):
        effects.append("starts their loss scale afresh")
    elif engines and not before.dynamic and before.scales_loss and not keeps_scale:
        effects.append(f"ends their loss scale of {before.loss_scale}")
    if effects:
        warnings.warn(
            f"Earlier models went through amp.initialize, and this call {' and '.join(effects)}. "
            "Pass all models to one call, or initialize the trained ones last. A model that is "
            "only evaluated needs just `.half()` or `.bfloat16()`.",
            stacklevel=3,
        )


def _warn_unused(argument: str, reason: str) -> None:
    warnings.warn(f"{argument} has no effect here: {reason}.", stacklevel=3)


def _least(eps: Any) -> float:
    return min(e or 1 for e in eps) if isinstance(eps, tuple | list) else float(eps)


def _prepare(optimizer: Any, policy: Policy, models: list[nn.Module], verbosity: int) -> None:
    options = policy.step_options
    if getattr(optimizer, "materialize_master_grads", True) is False:
        options = replace(options, materialize_master_grads=False)
    reporter = OverflowReporter(verbose=verbosity > 0)
    engine = prepare(optimizer, options, models, casting.disable_casts, reporter)
    engine.expects_dynamic_scale = policy.dynamic and policy.half_dtype == torch.float16
    engine.expects_scale = policy.scales_loss
    engine.enlist()


def _switch_casts(policy: Policy, devices: set[torch.device], verbosity: int) -> None:
    _amp_state.handle = Handle() if policy.patch_torch_functions else None
    if not policy.computes_in_half:
        casting.stop_lists()
        return
    casting.activate(
        half_dtype=policy.half_dtype,
        use_lists=policy.patch_torch_functions,
        auto=policy.is_auto,
        widen=policy.widen_half_compute,
        device_types={device.type for device in devices if device.type != "meta"} or {"cpu"},
        verbose=verbosity > 1,
    )


def _summary(policy: Policy) -> str:
    def table(shown: Policy) -> list[str]:
        return [f"{name:22} : {value}" for name, value in shown.options.items()]

    level = policy.opt_level
    if policy.is_auto:
        masters = policy.step_options.masters or "no"
        scale = "a dynamic loss scale" if policy.dynamic else f"a loss scale of {policy.loss_scale}"
        return (
            f"amp: opt_level='auto' chose {policy.half_dtype} weights with {masters} masters and "
            f"{'no loss scale' if policy.loss_scale == 1 else scale}."
        )
    return "\n".join(
        [
            f"Selected optimization level {level}:  {DESCRIPTIONS[level]}",
            "The level's defaults:",
            *table(defaults(level, policy.half_dtype)),
            "With your overrides:",
            *table(policy),
        ]
    )
