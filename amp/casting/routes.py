"""Tell the native wrappers what to do, as tables made from the rules.

They serve the calls that need nothing, or only casts, and hand every other one to `treatments`.
Without the native module, that gets them all.
"""

import functools
import importlib
from collections.abc import Set
from typing import Any, NamedTuple

import torch

from amp.casting import flags, lists, repairs, widening
from amp.casting.concerns import contracts
from amp.casting.operands import CASTABLE
from amp.casting.rules import Rules
from amp.casting.settings import HALF_DTYPES, settings
from amp.torch_internals import casting as internals
from amp.torch_internals import direct

_CASTS = dict(zip(CASTABLE, ("TO_FLOAT32", "TO_FLOAT16", "TO_BFLOAT16"), strict=True))

# Ops with equal rules share a route, which lasts as long as their wrappers do.
_routes: dict[Rules, Any] = {}


class Native(NamedTuple):
    module: Any
    router: Any


@functools.cache
def native() -> Native | None:
    try:
        module = importlib.import_module("amp.casting._native")
    except ImportError:
        return None
    api = direct.find()
    return None if api is None else Native(module, module.Router(api, flags.this_thread))


def route(module: Any, rules: Rules) -> Any:
    if rules not in _routes:
        position, keyword = rules.mask or rules.leader or (0, "input")
        limits = [
            module.Limits(
                repairs.SMALLEST[dtype] if rules.numbers == "bound" else 0, repairs.LARGEST[dtype]
            )
            for dtype in HALF_DTYPES
        ]
        kind, slot, harmless = rules.concern
        _routes[rules] = module.Route(
            table=_table(module, rules, repr(settings)),
            lead_position=position,
            lead_keyword=keyword,
            limits=limits if rules.numbers else None,
            first_number=2 if rules.assigns else 0,  # An index may be any size.
            autocasts=rules.autocasts,
            is_listed=contracts if rules.einsum else None,
            concern=module.Concern(getattr(module.Kind, kind), *slot, harmless),
        )
    return _routes[rules]


def follow_settings() -> None:
    """Call whenever they have changed; at O1, on the thread that switches the flags on."""
    if (found := native()) is None:
        return
    devices = settings.list_devices
    if settings.installed:
        key = repr(settings)
        for rules, its_route in _routes.items():
            its_route.table = _table(found.module, rules, key)
    found.router.configure(
        found.module.Settings(
            installed=settings.installed,
            automatic=settings.auto,
            cpu=direct.CPU,
            gpu=direct.CUDA,
            lists_on_cpu="cpu" in devices,
            lists_on_gpu="cuda" in devices,
            lists_elsewhere=bool(set(devices) - {"cpu", "cuda"}),
            autocasts=internals.autocast_has(devices, lists.NATIVE_AUTOCAST),
            small_below=widening.SMALL_BELOW,
        )
    )


@functools.lru_cache(1024)
def _table(module: Any, rules: Rules, settings_key: str) -> Any:
    return module.Table(lambda *case: getattr(module.Action, _action(rules, *case)), CASTABLE)


def _action(
    rules: Rules,
    on_cpu: bool,
    small: bool,
    half: torch.dtype | None,
    lead: torch.dtype | None,
    others: Set[torch.dtype],
) -> str:
    """What the treatment would do. `lead` is the op's mask, or else its leader or its input.

    A `half` of fp32 stands for a block without half inside a model at "auto".
    """
    dtypes = others if lead is None else others | {lead}
    mixed = len(dtypes) > 1
    if rules.ignores(dtypes):
        return "CALL"
    if half is torch.float32:
        if rules.half or rules.fp32:
            return "PYTHON"
        half = None
    if rules.angle and settings.auto and half is not None:
        return "PYTHON"
    if rules.in_place_fp32 or (rules.bag and lead is torch.bfloat16):
        return "PYTHON"
    if rules.assigns:
        return "PYTHON" if mixed else "CALL"
    if half is not None and rules.banned and settings.ban:
        return "PYTHON"
    if rules.takes_dtype and rules.is_listed_fp32(half):
        return "PYTHON" if settings.verbose else "ADD_DTYPE"
    some = next(iter(others), lead)
    assert some is not None
    if rules.running_norm:
        matches = lead is not None and (not mixed or others == {torch.float32})
        return "CALL" if matches and not (on_cpu and rules.cpu_form(some)) else "PYTHON"

    # In these, dtypes do not show which operand decides, or what else there is to do.
    hidden_leader = rules.recurrent or (rules.leader is not None and rules.mask is not None)
    if (mixed and (rules.lerp or (hidden_leader and half is None))) or (
        rules.recurrent and not on_cpu
    ):
        return "PYTHON"

    dtype = rules.target(dtypes, some if hidden_leader else lead, half)
    if dtype is None:
        return "PYTHON" if rules.draws and lead is torch.float16 else "CALL"
    if dtype in rules.fp32_inside and rules.concern.kind != "OPTION":
        return "PYTHON"
    if rules.grouped and dtype in HALF_DTYPES:
        return "PYTHON"
    form = rules.cpu_form(dtype) if on_cpu else None
    if form and (form != "maybe wide" or widening.may_pay_off(rules.attention, dtype, small)):
        return "PYTHON"
    if dtypes == {dtype}:
        return "CALL"
    narrows_mask = rules.mask is not None and lead is torch.float32 and dtype in HALF_DTYPES
    return "PYTHON" if narrows_mask or settings.verbose else _CASTS[dtype]
