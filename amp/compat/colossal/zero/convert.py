"""`convert_to_zero` and `convert_to_zero_v2`. If one raises, nothing has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from amp.compat.colossal.config import ConfigError
from amp.compat.colossal.zero import keys as config_keys
from amp.compat.colossal.zero.keys import Keys
from amp.compat.colossal.zero.models import (
    ModelPlan,
    ShardedModel,
    ShardedModelV2,
    ZeroNaiveAMPModel,
    ZeroWrapper,
    plan_level_3,
    plan_v2,
)
from amp.compat.colossal.zero.optimizers import (
    ShardedOptimizer,
    ShardedOptimizerV2,
    check_optimizer,
)
from amp.distributed.zero import plan_model

Config = Mapping[str, Any] | None


def convert_to_zero(
    model: nn.Module, optimizer: Any, level: int, zero_config: Config = None
) -> tuple[ZeroWrapper, ShardedOptimizer]:
    """Share masters and optimizer state (level 1), gradients (2) and weights (3) among the ranks.

    Every rank must call this, and starts from rank 0's weights. docs/distributed.md lists the keys.
    """
    if isinstance(level, bool) or level not in (1, 2, 3):
        raise ConfigError(f"level must be 1, 2 or 3, not {level!r}.")
    known = config_keys.LEVEL_3 if level == 3 else config_keys.LEVELS_1_AND_2
    keys = Keys(zero_config, (*known, *config_keys.STEPPING), f"zero_config at level {level}")
    if level == 3:
        plan = plan_level_3(model, keys, "convert_to_zero")
    else:
        layout, engine = config_keys.read_levels_1_and_2(keys, model, level)
        plan = ModelPlan(model, layout, plan_model(model, layout), slices=engine == 2)
    stepping = config_keys.read_stepping(
        keys, optimizer, plan.layout.dtype, max_norm=0 if level == 3 else 2.0
    )
    check_optimizer(optimizer, model, plan.layout.group, plan.slices)
    keys.finish()

    wrapper = plan.build(ShardedModel if level == 3 else ZeroNaiveAMPModel)
    return wrapper, ShardedOptimizer.around(wrapper, optimizer, stepping)


def convert_to_zero_v2(
    model: nn.Module, optimizer: Any, model_config: Config = None, optimizer_config: Config = None
) -> tuple[ShardedModelV2, ShardedOptimizerV2]:
    """Level 3, or 2 for a model from `ZeroInitContext(shard_param=False)`, with CPU offload."""
    model_keys = Keys(model_config, config_keys.V2_MODEL, "model_config")
    optimizer_keys = Keys(optimizer_config, config_keys.V2_OPTIMIZER, "optimizer_config")
    plan = plan_v2(model, model_keys, "convert_to_zero_v2")
    stepping = config_keys.read_v2_optimizer(optimizer_keys, optimizer, plan.layout)
    check_optimizer(optimizer, model, plan.layout.group, slices=True)
    model_keys.finish()
    optimizer_keys.finish()

    wrapper = plan.build(ShardedModelV2)
    return wrapper, ShardedOptimizerV2.around(wrapper, optimizer, stepping)
