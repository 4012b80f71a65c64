"""What amp cannot run beside under Accelerate, each with the setting to change."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import accelerate
from accelerate.state import AcceleratorState
from accelerate.utils import AutocastKwargs, GradScalerKwargs, parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from amp.integrations._run import check_in_backward
from amp.torch_internals.tensors import is_sharded

_SPLIT = (
    "amp does not follow Accelerate's tensor, context or sequence parallelism. Leave tp_size, "
    "cp_size and sp_size at 1, and use DDP or FSDP2."
)


def check_arguments(given: Mapping[str, Any]) -> None:
    """Those of `Accelerator`, before they go into Accelerate's state, which cannot be changed."""
    state = getattr(AcceleratorState, "_shared_state", {})
    launched = state.get("_mixed_precision") or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if (precision := str(given.get("mixed_precision") or launched).lower()) != "no":
        raise ValueError(
            f"Accelerate's own mixed precision ({precision}) is on, and amp takes its place. Set "
            "mixed_precision='no', in the accelerate config too, and choose the dtype with "
            "amp={'half_dtype': ...}."
        )
    for name in ("deepspeed", "megatron_lm"):
        plugins = (given.get(f"{name}_plugin"), given.get(f"{name}_plugins"))
        if parse_flag_from_env(flag := f"ACCELERATE_USE_{name.upper()}") or any(plugins):
            raise ValueError(
                f"amp cannot run beside {name}, which scales and steps by itself. Remove "
                f"{name}_plugin and {flag}, and shard with FSDP2."
            )
    if (plugin := given.get("fsdp_plugin")) is not None:
        check_fsdp_version(plugin.fsdp_version)
    elif parse_flag_from_env("ACCELERATE_USE_FSDP"):
        check_fsdp_version(int(os.environ.get("FSDP_VERSION", "1")))
    if plugin is not None and getattr(plugin.mixed_precision_policy, "param_dtype", None):
        raise ValueError(
            "FSDP's own mixed precision is on, and amp takes its place. Remove param_dtype from "
            "the plugin's mixed_precision_policy, and choose it with amp={'half_dtype': ...}."
        )
    for handler in given.get("kwargs_handlers") or ():
        if isinstance(handler, GradScalerKwargs | AutocastKwargs):
            raise ValueError(
                f"{type(handler).__name__} is for Accelerate's own mixed precision. Remove it. "
                "amp's scale is set with amp={'loss_scale': amp.DynamicScale(...)}."
            )


def check_fsdp_version(version: int) -> None:
    if version != 2:
        raise ValueError(
            "amp works with FSDP2, not FSDP1. Set fsdp_version=2 in the plugin or the accelerate "
            "config, or fsdp_config={'version': 2} for a Trainer."
        )


def check_state(accelerator: accelerate.Accelerator, options: Mapping[str, Any]) -> None:
    """What shows only once Accelerate has looked at the machine."""
    if accelerator.distributed_type == accelerate.DistributedType.XLA:
        raise ValueError("amp does not run on XLA. Remove amp=, and use mixed_precision='bf16'.")
    config = accelerator.parallelism_config
    if config and (config.tp_enabled or config.cp_enabled or config.sp_enabled):
        raise ValueError(_SPLIT)
    if (kind := accelerator.distributed_type) != accelerate.DistributedType.NO:
        check_in_backward(options, f"A run with DDP or FSDP ({kind.value})", "Launch one process")
    check_accumulation(options, accelerator.gradient_accumulation_steps)


def check_accumulation(options: Mapping[str, Any], steps: int) -> None:
    if steps > 1:
        check_in_backward(options, "gradient_accumulation_steps", "Use larger batches")


def check_model(model: nn.Module) -> None:
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        check_fsdp_version(1)
    if any(map(is_sharded, model.parameters())) and not is_fully_sharded(model):
        raise ValueError(_SPLIT)


def check_optimizer(optimizer: Any) -> None:
    if (name := type(optimizer).__name__) in ("Lomo", "AdaLomo", "LayerWiseDummyOptimizer"):
        raise ValueError(
            f"{name} updates during backward, before amp has unscaled or checked a gradient. "
            "Choose an optimizer that updates in step()."
        )


def is_fully_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, FSDPModule) for module in model.modules())
