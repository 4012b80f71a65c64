"""What the lists say about one op, and what follows from that for operands of given dtypes.

`treatments` applies these rules to a call. `routes` tabulates them for the native wrappers.
"""

import functools
from collections.abc import Set
from dataclasses import dataclass
from typing import Literal

import torch

from amp.casting import lists
from amp.casting.concerns import Concern, concern_of
from amp.casting.operands import Slot
from amp.casting.settings import HALF_DTYPES, settings

_WIDENED = frozenset({*lists.HALF, "bilinear"} - {"prelu", "addr"})
_REPAIRED = frozenset(
    {
        *lists.ALWAYS_FP32,
        *lists.IN_PLACE_FP32,
        *lists.FP32_INSIDE,
        *lists.FP32_INSIDE_FP16,
        *lists.REPEATED_READS,
        *lists.POSITIVE_DRAWS,
        *lists.NO_CPU_HALF_KERNEL,
        *lists.PROMOTE,
        *lists.FOLLOW,
        *lists.RECURRENT_LAYERS,
        *lists.RUNNING_NORMS,
    }
)
_ONLY_FP32 = frozenset({torch.float32})


def names_to_wrap() -> list[str]:
    """The ops that need a wrapper under the current settings."""
    names = {*_REPAIRED, *lists.FILLS, *lists.BOUNDS, "__setitem__"}
    if settings.awaits_cpu:
        names.difference_update(lists.REPAIRED_ONLY_ON_CPU)
    if settings.has_lists:
        names.update(lists.HALF, lists.FP32, lists.BANNED if settings.ban else ())
    if settings.auto:
        names.update(lists.FRAGILE_IN_FP16, lists.ANGLES)
    return sorted(names)


@dataclass(frozen=True)
class Rules:
    """It has no name, so that ops which are treated alike have equal rules."""

    half: bool
    fp32: bool
    fragile_in: tuple[torch.dtype, ...]
    takes_dtype: bool
    autocasts: bool
    banned: bool
    always_fp32: bool
    in_place_fp32: bool
    promotes: bool
    leader: Slot | None
    mask: Slot | None
    numbers: Literal["fill", "bound"] | None
    product: bool
    recurrent: bool
    running_norm: bool
    no_cpu_kernel: bool
    lookup: bool
    bag: bool
    fp32_weights: bool
    widened: bool
    assigns: bool
    attention: bool
    einsum: bool
    lerp: bool
    fp32_inside: tuple[torch.dtype, ...]
    reads: bool
    draws: bool
    grouped: bool
    angle: bool
    concern: Concern

    def ignores(self, dtypes: Set[torch.dtype]) -> bool:
        """Whether operands of these dtypes are left alone, lists or no lists."""
        return not dtypes or (dtypes == _ONLY_FP32 and (settings.auto or not self.half))

    def is_listed_fp32(self, half: torch.dtype | None) -> bool:
        """`half` is the dtype of the lists, or None where they are off."""
        return half in self.fragile_in if settings.auto else self.fp32 and half is not None

    def target(
        self, dtypes: Set[torch.dtype], leader: torch.dtype | None, half: torch.dtype | None
    ) -> torch.dtype | None:
        """The dtype to run in. None leaves the operands as they are.

        `leader` is the dtype of the operand that the op follows, and `half` that of the lists.
        """
        if half is not None and self.half:
            return half
        if self.always_fp32 or self.is_listed_fp32(half):
            return torch.float32
        if self.leader is not None or self.recurrent:
            return leader
        if self.promotes or self.no_cpu_kernel or self.fp32_inside or self.reads:
            return next(iter(dtypes)) if len(dtypes) == 1 else torch.float32
        return None

    def cpu_form(self, dtype: torch.dtype) -> Literal["lookup", "norm", "wide", "maybe wide", None]:
        """How the op runs on a CPU in `dtype`, if not as torch has it."""
        if dtype not in HALF_DTYPES:
            return None
        if self.lookup:
            return "lookup"
        if self.fp32_weights:
            return "norm"
        if self.no_cpu_kernel:
            return "wide"
        return "maybe wide" if self.widened else None


def _fp32_inside(name: str) -> tuple[torch.dtype, ...]:
    if name in lists.FP32_INSIDE_FP16:
        return (torch.float16,)
    return HALF_DTYPES if name in lists.FP32_INSIDE else ()


@functools.cache
def rules_of(name: str) -> Rules:
    fills = name in lists.FILLS or name == "__setitem__"
    fragile = {torch.float16: lists.FRAGILE_IN_FP16, torch.bfloat16: lists.FRAGILE_IN_BF16}
    return Rules(
        half=name in lists.HALF,
        fp32=name in lists.FP32,
        fragile_in=tuple(dtype for dtype, names in fragile.items() if name in names),
        takes_dtype=name in lists.FP32_BY_ARGUMENT,
        autocasts=name in lists.NATIVE_AUTOCAST,
        banned=name in lists.BANNED,
        always_fp32=name in lists.ALWAYS_FP32,
        in_place_fp32=name in lists.IN_PLACE_FP32,
        promotes=name in lists.PROMOTE,
        leader=lists.FOLLOW.get(name),
        mask=lists.MASKS.get(name),
        numbers="fill" if fills else "bound" if name in lists.BOUNDS else None,
        product=name in lists.PRODUCTS,
        recurrent=name in lists.RECURRENT_LAYERS,
        running_norm=name in lists.RUNNING_NORMS,
        no_cpu_kernel=name in lists.NO_CPU_HALF_KERNEL,
        lookup=name in lists.LOOKUPS,
        bag=name == "embedding_bag",
        fp32_weights=name in lists.FP32_WEIGHTS_ON_CPU,
        widened=name in _WIDENED,
        assigns=name == "__setitem__",
        attention=name == "scaled_dot_product_attention",
        einsum=name == "einsum",
        lerp=name in ("lerp", "lerp_"),
        fp32_inside=_fp32_inside(name),
        reads=name in lists.REPEATED_READS,
        draws=name in lists.POSITIVE_DRAWS,
        grouped=name == lists.GROUPED_PRODUCT_OP,
        angle=name in lists.ANGLES,
        concern=concern_of(name),
    )
