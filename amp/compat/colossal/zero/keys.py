"""The keys of the ZeRO configs, read into what amp.distributed takes. Nothing is changed here."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from amp.compat.colossal.config import ConfigError, check_keys, checked_flag, checked_max_norm
from amp.compat.colossal.parallel import ParallelMode, check_group, resolve_group
from amp.compat.colossal.scalers import BaseGradScaler, ConstantGradScaler, DynamicGradScaler
from amp.distributed.groups import device_for, require_group
from amp.distributed.zero import Layout, Stepping
from amp.kernels.formats import HALF_DTYPES
from amp.optim.fused import check_state_format
from amp.optim.state import checked_name
from amp.scaling.schedule import checked_scale

_SCALER = {
    "initial_scale": 2**32,
    "min_scale": 1,
    "growth_factor": 2,
    "backoff_factor": 0.5,
    "growth_interval": 1000,
    "hysteresis": 2,
    "max_scale": 2**32,
}
STEPPING = (*_SCALER, "clip_grad_norm", "optimizer_state", "verbose")
LEVELS_1_AND_2 = (
    "communication_dtype",
    "compute_dtype",
    "cpu_fp16_grad",
    "cpu_fp16_param",
    "cpu_offload",
    "dp_parallel_mode",
    "find_unused_parameters",
    "fp8",
    "mp_parallel_mode",
    "overlap_communication",
    "partition_grad",
    "reduce_bucket_size",
)
_SHARDED = (
    "compute_dtype",
    "fp32_reduce_scatter",
    "fp8",
    "gradient_predivide_factor",
    "offload_config",
    "process_group",
    "reduce_scatter_bucket_size_mb",
    "reduce_scatter_process_group",
)
LEVEL_3 = (
    *_SHARDED,
    "buffer_dtype",
    "clear_autocast_cache",
    "compute_device",
    "disable_reshard_on_root",
    "flatten_parameters",
    "force_input_to_fp32",
    "mixed_precision",
    "no_broadcast_optim_state",
    "reshard_after_forward",
    "state_dict_device",
    "state_dict_on_rank_0_only",
    "verbose",
)
V2_MODEL = (
    *_SHARDED,
    "reuse_fp16_shard",
    "shard_strategy",
    "tensor_placement_policy",
    "use_memory_tracer",
)
V2_OPTIMIZER = (
    *STEPPING,
    "cpu_offload",
    "dp_process_group",
    "gpu_margin_mem_ratio",
    "mp_process_group",
)


class Keys:
    """A copy of a config. A key that is given and never taken has had no effect."""

    def __init__(self, config: Mapping[str, Any] | None, known: Collection[str], what: str) -> None:
        self.left = check_keys(config, set(known), what)
        self.what = what

    def take(self, key: str, default: Any = None) -> Any:
        value = self.left.pop(key, None)
        return default if value is None else value

    def flag(self, key: str, default: bool = False) -> bool:
        return checked_flag(key, self.take(key, default))

    def dtype(self, key: str, default: torch.dtype) -> torch.dtype:
        dtype = self.take(key, default)
        if dtype not in (*HALF_DTYPES, torch.float32):
            raise ConfigError(
                f"{key} must be torch.float16, torch.bfloat16 or torch.float32, not {dtype!r}."
            )
        return dtype

    def group(self, key: str, caller: str) -> dist.ProcessGroup:
        given = self.take(key, ParallelMode.DATA)
        require_group(caller)
        check_group(key, given)
        if given is ParallelMode.MODEL:
            raise ConfigError(f"{key} must be ParallelMode.DATA or a process group.")
        return require_group(caller, None if given is ParallelMode.DATA else given)

    def expect(self, key: str, value: Any) -> None:
        """Take a key that asks for what happens anyway."""
        if key in self.left and self.left[key] in (value, None):
            del self.left[key]

    def finish(self) -> None:
        warn_of_no_effect(list(self.left), self.what)


def warn_of_no_effect(names: Sequence[str], what: str) -> None:
    if names:
        warnings.warn(
            f"{what}: no effect from {', '.join(names)}, since torch's engines do the sharding "
            "here. docs/distributed.md lists the keys that count.",
            stacklevel=4,
        )


@dataclass(frozen=True)
class OptimizerPlan:
    stepping: Stepping
    grad_scaler: BaseGradScaler
    verbose: bool


def read_stepping(
    keys: Keys,
    optimizer: Any,
    dtype: torch.dtype,
    max_norm: float = 0,
    model_key: str = "mp_parallel_mode",
) -> OptimizerPlan:
    """Only fp16 needs a scale, so the other dtypes get one only if the config speaks of it."""
    verbose = keys.flag("verbose")
    given = {key: keys.left.pop(key) for key in _SCALER if key in keys.left}
    scaler: BaseGradScaler = ConstantGradScaler(1)
    if given or dtype == torch.float16:
        if given.get("max_scale") and "initial_scale" not in given:
            given["initial_scale"] = min(checked_scale("max_scale", given["max_scale"]), 2**32)
        scaler = DynamicGradScaler(**{**_SCALER, **given})
    model_group = keys.take(model_key)
    check_group(model_key, model_group)
    if (state := keys.take("optimizer_state")) is not None:
        check_state_format(optimizer, checked_name(state))
    stepping = Stepping(
        optimizer_state=state,
        scaler=scaler.loss_scaler,
        max_norm=checked_max_norm("clip_grad_norm", keys.left.pop("clip_grad_norm", max_norm)),
        model_group=resolve_group(model_group),
    )
    return OptimizerPlan(stepping, scaler, verbose)


def read_levels_1_and_2(keys: Keys, model: nn.Module, level: int) -> tuple[Layout, int]:
    """Also returns the level to run: what level 1's engine cannot do, level 2's does."""
    partitions = keys.flag("partition_grad", level == 2)
    if level == 2 and not partitions:
        raise ConfigError(
            "Level 2 partitions gradients. Drop partition_grad=False, or use level 1."
        )
    group = keys.group("dp_parallel_mode", "convert_to_zero")
    dtype = keys.dtype("compute_dtype", torch.float16)
    layout = Layout(
        group=group,
        device=_device(model, group),
        dtype=dtype,
        output_dtype=torch.float32,
        fp8=keys.take("fp8"),
        reduce_dtype=keys.dtype("communication_dtype", dtype),
        offload=keys.flag("cpu_offload"),
    )
    keys.expect("overlap_communication", True)
    keys.expect("cpu_fp16_param", False)
    keys.expect("cpu_fp16_grad", False)
    if partitions or layout.offload or layout.reduce_dtype != dtype or dtype == torch.float32:
        return layout, 2
    size = keys.take("reduce_bucket_size")
    return replace(
        layout,
        bucket_bytes=None if size is None else 2 * checked_scale("reduce_bucket_size", size),
        find_unused_parameters=keys.flag("find_unused_parameters", True),
    ), 1


def read_level_3(keys: Keys, model: nn.Module, caller: str) -> Layout:
    mixed = keys.flag("mixed_precision")
    dtype = keys.dtype("compute_dtype", torch.float16 if mixed else torch.float32)
    if keys.left.get("fp32_reduce_scatter") and dtype == torch.float32 and not mixed:
        raise ConfigError("fp32_reduce_scatter needs mixed_precision=True: without it all is fp32.")
    layout = _read_sharded(keys, model, dtype, caller)
    reshards = keys.flag("reshard_after_forward", True)
    keeps_root = keys.flag("disable_reshard_on_root", True)
    keys.expect("buffer_dtype", torch.float32)
    for key in ("clear_autocast_cache", "force_input_to_fp32", "no_broadcast_optim_state"):
        keys.expect(key, False)
    return replace(
        layout,
        output_dtype=torch.float32,
        reshard_blocks=reshards,
        reshard_root=reshards and not keeps_root,
    )


def read_v2_model(keys: Keys, model: nn.Module, shards_parameters: bool, caller: str) -> Layout:
    layout = _read_sharded(keys, model, keys.dtype("compute_dtype", torch.float16), caller)
    placement = keys.take("tensor_placement_policy", "cuda")
    if placement not in ("cpu", "cuda", "auto"):
        raise ConfigError(
            f"tensor_placement_policy must be 'cpu', 'cuda' or 'auto', not {placement!r}."
        )
    keys.expect("use_memory_tracer", False)
    keys.expect("reuse_fp16_shard", False)
    offload = layout.offload or placement != "cuda"
    return replace(layout, offload=offload, reshard_blocks=shards_parameters)


def read_v2_optimizer(keys: Keys, optimizer: Any, layout: Layout) -> OptimizerPlan:
    if keys.flag("cpu_offload") and not layout.offload:
        raise RuntimeError(
            "cpu_offload=True updates on the host, so the model must send its gradients there. "
            "Add offload_config={'device': 'cpu'} to the model's config."
        )
    if keys.take("dp_process_group", layout.group) not in (layout.group, ParallelMode.DATA):
        raise ConfigError("dp_process_group must be the model's process_group. Leave it out.")
    if not 0 <= (keys.left.get("gpu_margin_mem_ratio") or 0) <= 1:
        raise ConfigError("gpu_margin_mem_ratio must lie between 0 and 1.")
    keys.expect("gpu_margin_mem_ratio", 0)
    return read_stepping(keys, optimizer, layout.dtype, model_key="mp_process_group")


def _read_sharded(keys: Keys, model: nn.Module, dtype: torch.dtype, caller: str) -> Layout:
    group = keys.group("process_group", caller)
    offload = check_keys(keys.take("offload_config"), ["device"], "offload_config").get("device")
    if offload is not None and str(offload) != "cpu":
        raise ConfigError(f"offload_config's device must be 'cpu', not {offload!r}.")
    keys.expect("reduce_scatter_process_group", group)
    keys.expect("gradient_predivide_factor", 1)
    device = keys.take("compute_device")
    return Layout(
        group=group,
        device=_device(model, group) if device is None else torch.device(device),
        dtype=dtype,
        output_dtype=None,
        fp8=keys.take("fp8"),
        reduce_dtype=torch.float32 if keys.flag("fp32_reduce_scatter") else dtype,
        offload=offload is not None,
    )


def _device(model: nn.Module, group: dist.ProcessGroup) -> torch.device:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    devices = (param.device for param in model.parameters() if not param.is_meta)
    return device_for(group, next(devices, torch.device("cpu")))
