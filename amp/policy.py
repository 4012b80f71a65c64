"""An opt level and its overrides, resolved into one frozen, validated value."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from amp.kernels.formats import HALF_DTYPES
from amp.optim.engine import StepOptions
from amp.optim.state import checked_name
from amp.scaling import DynamicScale
from amp.scaling.schedule import checked_number, checked_scale

_HALF_NAMES = {
    "fp16": torch.float16,
    "float16": torch.float16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
}

DESCRIPTIONS = {
    "O0": "fp32 throughout.",
    "O1": "fp32 weights; each op computes in the dtype that suits it.",
    "O2": "half weights with fp32 masters and batch norm.",
    "O3": "half throughout.",
}


class PolicyError(RuntimeError, ValueError):
    """Apex raises RuntimeError for these; Python's habit is ValueError."""


class FlagError(AssertionError, ValueError):
    """Apex asserts here."""


@dataclass(frozen=True, kw_only=True)
class Policy:
    enabled: bool = True
    opt_level: str
    cast_model_type: torch.dtype | Literal[False] | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool | None
    master_weights: bool | Literal["compact"] | None
    loss_scale: float | Literal["dynamic"] | DynamicScale

    half_dtype: torch.dtype = torch.float16
    cast_model_outputs: torch.dtype | None = None
    max_grad_norm: float | None = None
    fused: bool = True
    materialize_master_grads: bool = True
    stochastic_rounding: bool = False
    widen_half_compute: bool | Literal["auto"] = "auto"
    cast_model_inputs: bool = True
    optimizer_state: str | None = None
    update_in_backward: bool = False

    @property
    def is_auto(self) -> bool:
        return self.opt_level == "auto"

    @property
    def options(self) -> dict[str, Any]:
        """Apex's seven properties."""
        return dict(list(vars(self).items())[:7])

    @property
    def dynamic(self) -> bool:
        return not isinstance(self.loss_scale, float)

    @property
    def model_dtype(self) -> torch.dtype | None:
        return None if self.opt_level == "O1" else self.cast_model_type or None

    @property
    def output_dtype(self) -> torch.dtype | None:
        return self.cast_model_outputs or (torch.float32 if self.model_dtype else None)

    @property
    def computes_in_half(self) -> bool:
        return self.patch_torch_functions or self.model_dtype in HALF_DTYPES

    @property
    def scales_loss(self) -> bool:
        """Whether its gradients need that, and are meant to get it."""
        return self.computes_in_half and self.half_dtype == torch.float16 and self.loss_scale != 1

    def converts_like(self, other: Policy) -> bool:
        """Whether a model has the same weights, masters and compute under both."""
        return self._conversion == other._conversion

    @property
    def _conversion(self) -> tuple[Any, ...]:
        weights = self.model_dtype, bool(self.keep_batchnorm_fp32), self.step_options.masters
        half = self.computes_in_half and self.half_dtype
        return *weights, half, self.patch_torch_functions, self.is_auto

    @property
    def step_options(self) -> StepOptions:
        masters = "compact" if self.master_weights == "compact" else "full"
        return StepOptions(
            masters=None if self.master_weights is False else masters,  # type: ignore[arg-type]
            skips=self.dynamic or self.half_dtype == torch.bfloat16 or self.update_in_backward,
            fused=self.fused,
            materialize_master_grads=self.materialize_master_grads,
            max_grad_norm=self.max_grad_norm,
            stochastic_rounding=self.stochastic_rounding,
            optimizer_state=self.optimizer_state,
            sums_in_fp32=self.is_auto and bool(self.master_weights) and not self.scales_loss,
            update_in_backward=self.update_in_backward,
        )


def defaults(opt_level: Any, half: torch.dtype) -> Policy:
    # bf16 has fp32's range, so it needs no scale.
    scale: Any = "dynamic" if half == torch.float16 else 1.0
    leanest = "compact" if half == torch.bfloat16 else True
    rows: dict[str, tuple[Any, ...]] = {
        "auto": (half, False, True, leanest, scale),
        "O0": (torch.float32, False, None, False, 1.0),
        "O1": (None, True, None, None, scale),
        "O2": (half, False, True, True, scale),
        "O3": (half, False, False, False, 1.0),
    }
    if not isinstance(opt_level, str) or opt_level not in rows:
        meant = f"O{str(opt_level).strip()[-1:]}"
        hint = f" Did you mean {meant!r}? It starts with the capital letter O, not a zero."
        raise PolicyError(
            f"Unknown opt_level {opt_level!r}; use 'auto', 'O0', 'O1', 'O2' or 'O3'."
            + (hint if meant in rows else "")
        )
    cast, patch, keep, masters, scale = rows[opt_level]
    return Policy(
        opt_level=opt_level,
        cast_model_type=cast,
        patch_torch_functions=patch,
        keep_batchnorm_fp32=keep,
        master_weights=masters,
        loss_scale=scale,
        half_dtype=half,
        materialize_master_grads=opt_level != "auto",
        cast_model_inputs=opt_level != "auto",
    )


def resolve(
    opt_level: Any,
    conflict: Callable[[str], None],
    devices: Iterable[torch.device] = (),
    **given: Any,
) -> Policy:
    """Apply the arguments that are not None. `conflict` hears of those that defeat the level."""
    given = {name: value for name, value in given.items() if value is not None}
    prefers_bf16 = opt_level == "auto" and all(map(_has_bf16, devices))
    usual = torch.bfloat16 if prefers_bf16 else torch.float16
    half = _half_dtype(given.pop("half_dtype", None), given.get("cast_model_type"), usual)
    base = defaults(opt_level, half)
    policy = replace(base, **{name: _PARSERS[name](name, v) for name, v in given.items()})

    if policy.is_auto:
        _check_auto(policy)
    elif opt_level == "O1":
        if given.get("cast_model_inputs") and policy.cast_model_inputs:
            conflict("O1 casts ops, not inputs. Omit cast_model_inputs=True, or use O2.")
        for name in ("keep_batchnorm_fp32", "master_weights"):
            if name in given:
                conflict(f"O1 keeps the weights in fp32, so {name} has no use. Omit it, or use O2.")
        if policy.cast_model_type not in (None, False, torch.float32):
            conflict("O1 casts ops, not the model. Omit cast_model_type, or use O2.")
    elif policy.patch_torch_functions:
        conflict(f"patch_torch_functions=True belongs to O1. Omit it at {opt_level}, or use O1.")
    _check_recipes(policy)
    return policy


def _has_bf16(device: torch.device) -> bool:
    """A CPU without it widens, which is no slower than for fp16. NVIDIA's GPUs have it from 8.0."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return not is_nvidia or torch.cuda.get_device_capability(device) >= (8, 0)


def _check_auto(policy: Policy) -> None:
    against = {
        "cast_model_type": policy.model_dtype not in HALF_DTYPES,
        "patch_torch_functions": policy.patch_torch_functions,
        "stochastic_rounding": policy.stochastic_rounding and policy.master_weights,
        "master_weights": policy.master_weights == "compact" and policy.half_dtype == torch.float16,
    }
    for name in filter(against.get, against):
        raise PolicyError(
            f"{name}={getattr(policy, name)!r} contradicts opt_level='auto', which here has "
            f"{policy.half_dtype} weights with exact masters, and casts only inside the model. "
            f"Omit {name}, or choose one of O0 to O3."
        )


def _check_recipes(policy: Policy) -> None:
    if policy.master_weights == "compact" and policy.model_dtype != torch.bfloat16:
        raise PolicyError(
            "master_weights='compact' completes bf16 weights: use O2 with half_dtype='bf16'."
        )
    if policy.stochastic_rounding and (
        policy.model_dtype not in HALF_DTYPES or policy.master_weights is not False
    ):
        raise PolicyError(
            "stochastic_rounding is for half weights without masters: use O3, or "
            "master_weights=False."
        )
    if policy.update_in_backward and policy.dynamic:
        raise PolicyError(
            "update_in_backward=True cannot undo a step, which a dynamic loss scale has to. Use "
            "half_dtype='bf16', or a fixed loss_scale."
        )
    if policy.update_in_backward and not policy.fused:
        raise PolicyError("update_in_backward=True runs on amp's kernels. Omit fused=False.")


def _half_dtype(value: Any, model_dtype: Any, usual: torch.dtype) -> torch.dtype:
    implied = model_dtype if model_dtype in HALF_DTYPES else None
    if value is None:
        return implied or usual
    dtype = _HALF_NAMES.get(value) if isinstance(value, str) else value
    if dtype not in HALF_DTYPES:
        raise PolicyError(
            f"half_dtype must be torch.float16, torch.bfloat16, 'fp16' or 'bf16', not {value!r}."
        )
    if implied not in (None, dtype):
        raise PolicyError(f"cast_model_type={implied} contradicts half_dtype={dtype}; give one.")
    return dtype


def _flag(*words: str) -> Callable[[str, Any], Any]:
    def parse(name: str, value: Any) -> Any:
        if isinstance(value, str) and value in ("True", "False", *words):
            return {"True": True, "False": False}.get(value, value)
        if isinstance(value, int) and value in (0, 1):
            return bool(value)
        choices = " or ".join(["True", "False", *map(repr, words)])
        raise FlagError(f"{name} must be {choices}, not {value!r}.")

    return parse


checked_flag = _flag()


def _dtype(name: str, value: Any) -> Any:
    if (value is False and name == "cast_model_type") or (
        isinstance(value, torch.dtype) and value in (*HALF_DTYPES, torch.float32, torch.float64)
    ):
        return value
    raise PolicyError(f"{name} must be a floating-point torch.dtype, not {value!r}.")


def _loss_scale(name: str, value: Any) -> Any:
    if isinstance(value, DynamicScale) or (isinstance(value, str) and value == "dynamic"):
        return value
    try:
        return checked_scale(name, value)
    except ValueError as error:
        raise PolicyError(f"{error} Or pass 'dynamic' to have one found.") from None


def _max_norm(name: str, value: Any) -> float | None:
    norm = checked_number(name, value)
    if not norm > 0:
        raise PolicyError(f"{name} must be above 0, not {value!r}. Omit it to clip nothing.")
    return None if math.isinf(norm) else norm


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "cast_model_type": _dtype,
    "patch_torch_functions": _flag(),
    "keep_batchnorm_fp32": _flag(),
    "master_weights": _flag("compact"),
    "loss_scale": _loss_scale,
    "cast_model_outputs": _dtype,
    "cast_model_inputs": _flag(),
    "max_grad_norm": _max_norm,
    "fused": _flag(),
    "materialize_master_grads": _flag(),
    "stochastic_rounding": _flag(),
    "optimizer_state": lambda _, value: checked_name(value),
    "widen_half_compute": _flag("auto"),
    "update_in_backward": _flag(),
}
