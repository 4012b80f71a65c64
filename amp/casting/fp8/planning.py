"""Which linear layers go to fp8, and from how many tokens on."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from amp.casting import selectors
from amp.casting.fp8 import devices, layers
from amp.casting.fp8.roles import roles
from amp.casting.selectors import Selector
from amp.kernels.fp8_casts import MULTIPLE
from amp.kernels.packed import is_quantized

# At this for tokens x in x out, an H100's half products take 1.3 times the prototype's host time.
# That is the room for ours: see docs/fp8.md.
LEAST_WORK = 2**37
# The casts cost in proportion to the operands. This bounds 1 / (1/tokens + 1/in + 1/out), the
# products' work for each of their elements.
LEAST_WORK_PER_ELEMENT = 900

_ARGUMENT = "Fp8(modules=)"
_MISFIT = f"sizes are not multiples of {MULTIPLE}"


@dataclass(frozen=True)
class Fp8:
    """Which linear layers multiply in fp8. `fp8=True` is `Fp8()`. See docs/fp8.md."""

    # As `keep_fp32` selects, and at any size. None: those that gain, except heads and routers.
    modules: Selector | Sequence[Selector] | None = None
    # The same values on any device and at any size, to try the numerics.
    emulate: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.emulate, bool):
            raise TypeError(f"emulate must be True or False, not {self.emulate!r}.")
        if not isinstance(self.modules, Selector | None):
            try:
                object.__setattr__(self, "modules", tuple(self.modules))
            except TypeError:
                raise TypeError(
                    f"modules must be modules, classes or name patterns, not {self.modules!r}."
                ) from None


@dataclass(frozen=True)
class Plan:
    """Nothing has changed until `apply` is called."""

    least_tokens: dict[nn.Linear, int] = field(default_factory=dict)
    emulates: bool = False
    summary: str = ""  # empty without fp8

    def apply(self, modules: Sequence[nn.Module]) -> None:
        """Among `modules`, it replaces any earlier plan."""
        for forward in layers.forwards_of(modules).values():
            forward.retire()
        for module, tokens in self.least_tokens.items():
            vars(module)["forward"] = layers.Forward(module, tokens, self.emulates)


def plan(models: Sequence[nn.Module], wanted: Any, kept: Container[nn.Module], half: bool) -> Plan:
    """`wanted` is the user's `fp8=`. `kept` stay fp32, and `half` is whether the rest does not."""
    if (options := _parsed(wanted)) is None:
        return Plan()
    if not half:
        raise ValueError(
            "fp8 takes the place of half products, and this run has none. Use opt_level='auto', "
            "'O1' or 'O2', or under ZeRO a half compute_dtype."
        )
    named = selectors.named_modules(models)
    names: dict[nn.Linear, str] = {}
    for name, module in named:
        if isinstance(module, nn.Linear):
            names.setdefault(module, name or "(model)")
    uncalled = {m.out_proj for _, m in named if isinstance(m, nn.MultiheadAttention)}
    left = {m: why for m in names if (why := _obstacle(m, kept, uncalled))}

    if options.modules is None:
        spared = {m: role for model in models for m, role in roles(model).items()}
    else:
        chosen = _chosen(options.modules, named, names, left)
        spared = dict.fromkeys(names.keys() - chosen, "not selected")
    left |= {m: spared[m] for m in names if m in spared}
    filters = options.modules is None and not options.emulate
    tokens = {m: least_tokens(*_sizes(m)) if filters else 1 for m in names if m not in left}
    taken = {m: count for m, count in tokens.items() if count is not None}
    left |= dict.fromkeys(tokens.keys() - taken, "too narrow to gain")

    summary = _summary(names, taken, left, options.emulate)
    homes = {weight.device for m in taken or models for weight in m.parameters()}
    if options.emulate and not taken:
        raise ValueError(f"fp8 has no layer to take. Name some in {_ARGUMENT}.\n{summary}")
    if homes and not options.emulate and not any(map(devices.may_get_fp8, homes)):
        devices.forget_warnings()
        devices.stays_in_half(devices.lack_of(home := min(homes, key=str)))
        summary += f"\n  All stay in half for as long as they are on {home}."
    elif not taken:
        warnings.warn(f"fp8=True has no effect here: no layer would gain.\n{summary}", stacklevel=4)
    return Plan(taken, options.emulate, summary)


def least_tokens(inputs: int, outputs: int) -> int | None:
    """From which on a layer is faster in fp8. None if it never is."""
    room = 1 / LEAST_WORK_PER_ELEMENT - 1 / inputs - 1 / outputs
    return math.ceil(max(LEAST_WORK / (inputs * outputs), 1 / room)) if room > 0 else None


def _parsed(wanted: Any) -> Fp8 | None:
    if isinstance(wanted, Fp8) or wanted is None:
        return wanted
    if isinstance(wanted, int | str) and wanted in (True, False, "True", "False"):
        return Fp8() if wanted in (True, "True") else None
    raise TypeError(f"fp8 must be True, False or an amp.Fp8(...), not {wanted!r}.")


def _sizes(layer: nn.Linear) -> tuple[int, int]:
    return layer.in_features, layer.out_features


def _obstacle(layer: nn.Linear, kept: Container[nn.Module], uncalled: Container[nn.Module]) -> str:
    is_stock = isinstance(vars(layer).get("forward"), layers.Forward | None)
    if layer in kept:
        return "kept in fp32"
    if is_quantized(layer):
        return "quantized"
    if type(layer).forward is not layers.STOCK_FORWARD or not is_stock:
        return "has a forward of its own"
    if layer in uncalled:
        return "nn.MultiheadAttention does not call it"
    if any(w.dtype is torch.float64 or w.is_complex() for w in layer.parameters()):
        return "float64 or complex"
    return _MISFIT if any(size % MULTIPLE or not size for size in _sizes(layer)) else ""


def _chosen(
    wanted: Selector | Sequence[Selector],
    named: selectors.Named,
    names: dict[nn.Linear, str],
    left: dict[nn.Linear, str],
) -> set[nn.Linear]:
    if not (wanted := selectors.listed(wanted)):
        raise ValueError(f"{_ARGUMENT} is empty. Leave it out to have amp choose.")
    chosen: set[nn.Linear] = set()
    for selector in wanted:
        matches = selectors.select(_ARGUMENT, selector, named)
        inside = [m for match in matches for m in match.modules() if isinstance(m, nn.Linear)]
        for layer in (layer for layer in inside if left.get(layer) == _MISFIT):
            raise ValueError(
                f"{_ARGUMENT}: {names[layer]} has {layer.in_features} inputs and "
                f"{layer.out_features} outputs, and fp8 products need multiples of {MULTIPLE}. "
                "Pad the layer, or leave it out."
            )
        if all(layer in left for layer in inside):
            example = f" ({names[inside[0]]}: {left[inside[0]]})" if inside else ""
            raise ValueError(
                f"{_ARGUMENT}: {selectors.describe(selector)} selects no nn.Linear that can run in "
                f"fp8{example}."
            )
        chosen.update(inside)
    return chosen


def _summary(
    names: dict[nn.Linear, str],
    taken: dict[nn.Linear, int],
    left: dict[nn.Linear, str],
    emulates: bool,
) -> str:
    """One row for the layers that differ only in the number of their block."""
    alike: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for layer, name in names.items():
        fate = f"not taken, {left[layer]}" if layer in left else "fp8"
        if taken.get(layer, 1) > 1:
            fate += f" from {taken[layer]:,} tokens"
        pattern = re.sub(r"\b\d+(?=\.)", "*", name)
        alike[pattern, f"{layer.in_features} -> {layer.out_features}: {fate}"].append(name)
    rows = [f"amp: {'emulated ' * emulates}fp8 takes {len(taken)} of {len(names)} linear layers."]
    for (pattern, fate), found in alike.items():
        rows.append(f"  {f'{pattern} ({len(found)})' if found[1:] else found[0]}, {fate}")
    return "\n".join(rows)
