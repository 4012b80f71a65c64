"""How an optimizer's per-parameter state is stored, and where an optimizer keeps it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from amp.kernels.arena import empty_like_each
from amp.optim.masters import laid_out_like


@dataclass(frozen=True)
class StateFormat:
    """Stores the elementwise state of half parameters. That of any other has its dtype."""

    for_fp16: torch.dtype
    for_bf16: torch.dtype
    # Whether an optimizer's own code gets fp32 copies of half parameters that have no master.
    updates_in_fp32: bool = True

    def dtype_for(self, param: Tensor) -> torch.dtype | None:
        return {torch.float16: self.for_fp16, torch.bfloat16: self.for_bf16}.get(param.dtype)

    def create(self, params: Sequence[Tensor], start: float) -> list[Tensor]:
        values = empty_like_each(params, [self.dtype_for(p) or p.dtype for p in params])
        return [v.fill_(complex(start, start) if v.is_complex() else start) for v in values]

    def to_fp32(self, state: dict[str, Any], param: Tensor) -> None:
        """Make a half parameter's `state` what torch's own optimizers would hold in fp32."""
        state.update({n: v.float() for n, v in state.items() if is_elementwise(n, v, param)})

    def from_fp32(self, state: dict[str, Any], param: Tensor, but: Sequence[str] = ()) -> None:
        """Store `state` in this format, laid out like `param`. It may be in any float dtype."""
        for name, value in state.items():
            if name not in but and is_elementwise(name, value, param):
                state[name] = laid_out_like(param, value.to(self.dtype_for(param) or value.dtype))


FP32 = StateFormat(torch.float32, torch.float32)
# For stochastic rounding. Moments underflow in fp16.
BF16 = StateFormat(torch.float32, torch.bfloat16)
# Pure half training, as torch and Apex do it.
AS_WEIGHTS = StateFormat(torch.float16, torch.bfloat16, updates_in_fp32=False)


def is_elementwise(name: object, value: object, param: Tensor) -> bool:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return is_float and name != "step" and getattr(value, "shape", None) == param.shape


def inner_state(optimizer: Any) -> Any:
    """The per-parameter state, if the optimizer keeps it the way torch's do."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, dict) else {}


def wrapped_optimizers(optimizer: Any) -> list[torch.optim.Optimizer]:
    """Those that it holds, as Lookahead and SAM do."""
    return [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]


def all_states(optimizer: Any) -> list[Any]:
    everyone = optimizer, *wrapped_optimizers(optimizer)
    return list({id(states): states for states in map(inner_state, everyone)}.values())
