"""How an optimizer's per-parameter state is stored, and where an optimizer keeps it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import and_, attrgetter, ge
from typing import Any

import torch
from torch import Tensor

from amp.kernels import host, multi_tensor_apply, table
from amp.kernels.arena import empty_like_each
from amp.kernels.formats import HALF_DTYPES, Stream
from amp.optim import coded
from amp.optim.masters import laid_out_like
from amp.torch_internals.tensors import ignoring_subclasses

# The dtypes of the parameters whose state can be made smaller.
NARROWABLE = frozenset({torch.float32, *HALF_DTYPES})

# Biases and norms take next to no memory, and their elements differ most in size.
SMALLEST_CODED = 4096


@dataclass(frozen=True)
class StateFormat:
    """Stores elementwise state. Where it names no dtype, that is the parameter's."""

    for_fp16: torch.dtype
    for_bf16: torch.dtype
    # Whether an optimizer's own code gets fp32 copies of half parameters that have no master.
    updates_in_fp32: bool = True
    for_fp32: torch.dtype | None = None
    # Whether the moments of all but small parameters are 8-bit codes instead.
    is_coded: bool = False
    # Whether a step's rounding noise is for the weights too, or for the state alone.
    rounds_weights: bool = True

    @property
    def is_narrow(self) -> bool:
        """Whether it holds less than an fp32 update gives, and so is always rounded with noise."""
        return self.is_coded or self.for_fp32 in HALF_DTYPES

    def dtype_for(self, param: Tensor) -> torch.dtype | None:
        halves = {torch.float16: self.for_fp16, torch.bfloat16: self.for_bf16}
        return self.for_fp32 if param.dtype == torch.float32 else halves.get(param.dtype)

    def takes_codes(self, params: Sequence[Tensor]) -> list[bool]:
        large = map(ge, map(Tensor.numel, params), repeat(SMALLEST_CODED))
        real = map(NARROWABLE.__contains__, map(attrgetter("dtype"), params))
        return list(map(and_, large, real)) if self.is_coded else [False] * len(params)

    def check(self, groups: Iterable[Mapping[str, Any]]) -> None:
        """Raise if a group has an option that this format cannot serve."""
        for group in groups if self.is_narrow else ():
            if group.get("differentiable"):
                raise ValueError(
                    "differentiable=True needs gradients of the state, which optimizer_state "
                    "rounds. Omit one of them."
                )
            if self.is_coded and group.get("amsgrad"):
                raise ValueError(
                    "amsgrad=True would keep the highest rounding error of optimizer_state='8bit'. "
                    "Use optimizer_state='bf16', or amsgrad=False."
                )

    def create(self, params: Sequence[Tensor], start: float) -> list[Tensor]:
        values = empty_like_each(params, [self.dtype_for(p) or p.dtype for p in params])
        return [v.fill_(complex(start, start) if v.is_complex() else start) for v in values]

    def to_fp32(self, state: dict[str, Any], param: Tensor) -> None:
        """Make `state` what torch's own optimizers would hold for `param` in fp32."""
        for name, value in coded.joined(state, param).items():
            if isinstance(value, coded.Coded):
                state[name] = value.values_for(param, torch.float32)
                coded.drop_codes(state, name)
            elif is_elementwise(name, value, param):
                state[name] = value.float()

    @ignoring_subclasses
    def from_fp32(self, state: dict[str, Any], param: Tensor, but: Sequence[str] = ()) -> None:
        """Store `state`, which may be in any format, in this one and laid out like `param`."""
        (takes_codes,), dtype = self.takes_codes([param]), self.dtype_for(param)
        for name, value in coded.joined(state, param).items():
            if name in but or not is_elementwise(name, value, param):
                continue
            if takes_codes and name in coded.SIGNED:
                coded.store(state, name, value, param)
            elif isinstance(value, coded.Coded):
                state[name] = value.values_for(param, dtype or param.dtype)
                coded.drop_codes(state, name)
            else:
                state[name] = laid_out_like(param, value.to(dtype or value.dtype))

    @ignoring_subclasses
    def round(self, state: dict[str, Any], param: Tensor, key: int, rounding: Tensor) -> None:
        """As `from_fp32` after an update, which to nearest would keep a moment from decaying."""
        (takes_codes,), dtype = self.takes_codes([param]), self.dtype_for(param)
        for name, value in list(state.items()):
            if not is_elementwise(name, value, param):
                continue
            own_key = key + 2**30 * (1 + name.endswith("_sq"))  # apart from the weight's noise
            if takes_codes and name in coded.SIGNED:
                noise = Stream.of(rounding.to(param.device), host.integers([own_key], param.device))
                coded.store(state, name, value, param, noise)
            elif dtype not in (None, value.dtype):
                (narrow,) = self.create([param], 0.0)
                lists = [[value.to_dense() if value.is_sparse else value], [narrow], None]
                multi_tensor_apply(table.WRITE_WEIGHTS, lists, keys=[own_key], rounding=rounding)
                state[name] = narrow


FP32 = StateFormat(torch.float32, torch.float32)
# For stochastic rounding. Moments underflow in fp16.
BF16 = StateFormat(torch.float32, torch.bfloat16)
# Pure half training, as torch and Apex do it.
AS_WEIGHTS = StateFormat(torch.float16, torch.bfloat16, updates_in_fp32=False)

# The values of `optimizer_state`.
NAMED = {
    "fp32": FP32,
    "bf16": StateFormat(torch.bfloat16, torch.bfloat16, for_fp32=torch.bfloat16),
    "8bit": StateFormat(torch.float32, torch.float32, for_fp32=torch.float32, is_coded=True),
}


def checked_name(name: Any) -> str:
    if not (isinstance(name, str) and name in NAMED):
        raise ValueError(f"optimizer_state must be 'fp32', 'bf16' or '8bit', not {name!r}.")
    return name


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
