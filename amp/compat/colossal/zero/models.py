"""The models that the conversions return. Their `state_dict` is whole, exact and collective."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from amp.casting import Conversion
from amp.compat.colossal.naive import NaiveAMPModel
from amp.compat.colossal.zero import keys as config_keys
from amp.compat.colossal.zero.context import check_strategy, shards_parameters
from amp.compat.colossal.zero.keys import Keys
from amp.distributed.owners import OwnedModel
from amp.distributed.shards import SlicedModel
from amp.distributed.tensors import part
from amp.distributed.zero import Layout, ZeroModel, plan_model
from amp.torch_internals.tensors import is_sharded

_Wrapper = TypeVar("_Wrapper", bound="ZeroWrapper")


@dataclass(frozen=True)
class ModelPlan:
    """Everything is checked, and nothing is changed until `build`."""

    module: nn.Module
    layout: Layout
    conversion: Conversion
    slices: bool = True
    state_dict_device: torch.device | None = None
    state_dict_on_rank_0_only: bool = False

    def build(self, kind: type[_Wrapper]) -> _Wrapper:
        wrapper = kind.__new__(kind)
        ZeroWrapper.__init__(wrapper, self)
        if self.conversion.fp8.summary and not self.layout.group.rank():
            print(self.conversion.fp8.summary)
        return wrapper


class ZeroWrapper(nn.Module):
    # The attribute that holds the user's model, and what its state keys begin with.
    _child, _key_prefix = "module", ""

    def __init__(self, plan: ModelPlan) -> None:
        nn.Module.__init__(self)
        self.add_module(self._child, plan.module)  # before `engine` lends it the model's attributes
        engine = SlicedModel if plan.slices else OwnedModel
        with torch.inference_mode(False):
            self.engine: ZeroModel = engine(plan.module, plan.layout, plan.conversion)
        self.training = plan.module.training
        self.parallel_mode: Any = plan.layout.group
        self._state_device = plan.state_dict_device
        self._gives_state = not (plan.state_dict_on_rank_0_only and plan.layout.group.rank())
        self.register_state_dict_post_hook(_gather_state)
        self.register_load_state_dict_pre_hook(_slice_state)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "engine" or name.startswith("_"):
                raise
            return getattr(self.engine.module, name)

    def __getstate__(self) -> Any:
        raise TypeError(
            "A ZeRO model holds only this rank's part, so it cannot be copied or pickled. Use "
            "amp.save_sharded, or call model.state_dict() on every rank."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.engine.forward(*args, **kwargs)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.engine.module.zero_grad(set_to_none)

    def no_sync(self) -> AbstractContextManager[Any]:
        """Within it, gradients add up on each rank. The first backward after it averages them."""
        return self.engine.no_sync()

    def gather_full_params(self) -> AbstractContextManager[Any]:
        """Show whole parameters, and keep what is written to them. All ranks must write alike."""
        return self.engine.gathered()


def _gather_state(wrapper: ZeroWrapper, state: dict[str, Any], prefix: str, _: Any) -> None:
    inner = f"{prefix}{wrapper._child}."
    params = dict(wrapper.engine.module.named_parameters(remove_duplicate=False))
    own = {key.removeprefix(inner): state.pop(key) for key in list(state) if key.startswith(inner)}
    if any(own.get(name) is param for name, param in params.items()):  # keep_vars=True
        state.update({prefix + wrapper._key_prefix + name: value for name, value in own.items()})
        return
    values: dict[Tensor, Tensor] = {}  # so that tied weights stay tied
    for name, value in own.items():
        if (param := params.get(name)) is not None:
            value = values[param] if param in values else wrapper.engine.whole_value(param)
        if isinstance(value, Tensor):
            value = value.to(wrapper._state_device)
        if param is not None:
            values[param] = value if wrapper._gives_state else value.new_empty(0)
        if wrapper._gives_state:
            state[prefix + wrapper._key_prefix + name] = value


def _slice_state(wrapper: ZeroWrapper, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Takes the bare model's keys too."""
    wrapper.engine.reshard()
    params = dict(wrapper.engine.module.named_parameters(remove_duplicate=False))
    keys = [key for key in state if key.startswith(prefix)]
    own = prefix + wrapper._key_prefix
    # The model may have a `.model` of its own, so it goes by which reading fits more keys.
    bare = sum(prefix + name in state for name in params) > sum(own + n in state for n in params)
    renamed = {}
    for key in keys:
        name, value = key.removeprefix(prefix if bare else own), state.pop(key)
        weight = params.get(name)
        if is_sharded(weight) and getattr(value, "shape", None) == params[name].shape:
            value = part(value, weight)
        renamed[f"{prefix}{wrapper._child}.{name}"] = value
    state.update(renamed)


class ZeroNaiveAMPModel(ZeroWrapper, NaiveAMPModel):
    """Levels 1 and 2: `.model`, fp32 output, and buffers that are averaged with `sync_buffer`."""

    _child, _key_prefix = "model", "model."
    output_to_fp32 = sync_buffer = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._sync_buffers(self.engine.syncs)
        return self.engine.forward(*args, **kwargs)


class ShardedModel(ZeroWrapper):
    """Level 3, with that level's keys. Give its optimizer to `ShardedOptimizer`."""

    def __init__(self, module: nn.Module, **config: Any) -> None:
        keys = Keys(config, config_keys.LEVEL_3, "ShardedModel")
        plan = plan_level_3(module, keys, "ShardedModel")
        keys.expect("verbose", False)
        keys.finish()
        super().__init__(plan)


class ShardedModelV2(ZeroWrapper):
    """Takes `model_config`'s keys. Outputs stay in half precision."""

    def __init__(self, module: nn.Module, shard_strategy: Any = None, **config: Any) -> None:
        config["shard_strategy"] = shard_strategy
        keys = Keys(config, config_keys.V2_MODEL, "ShardedModelV2")
        plan = plan_v2(module, keys, "ShardedModelV2")
        keys.finish()
        super().__init__(plan)


def plan_level_3(module: nn.Module, keys: Keys, caller: str) -> ModelPlan:
    layout = config_keys.read_level_3(keys, module, caller)
    device = keys.take("state_dict_device")
    return ModelPlan(
        module,
        layout,
        plan_model(module, layout),
        state_dict_device=None if device is None else torch.device(device),
        state_dict_on_rank_0_only=keys.flag("state_dict_on_rank_0_only"),
    )


def plan_v2(module: nn.Module, keys: Keys, caller: str) -> ModelPlan:
    check_strategy(keys.take("shard_strategy"))
    level_3 = isinstance(module, nn.Module) and shards_parameters(module)
    layout = config_keys.read_v2_model(keys, module, level_3, caller)
    return ModelPlan(module, layout, plan_model(module, layout))
