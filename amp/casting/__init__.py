"""Which dtype each op and each module computes in.

- lists: which op gets which treatment; rules: what follows from that for given dtypes
- patching: puts a `stand_in` in the place of each such op
- treatments: what a call then does, with `operands` and `repairs`
- concerns: what dtypes do not show about a call; sums: those over repeated indices
- routes: the rules as tables, from which the native stand-ins serve the common calls
- widening, lookups, norms: half compute on a CPU
- exporting: what an exported graph must hold
- flags: when the O1 lists apply; auto: the same for opt_level="auto"
- decorators: the lists, for a user's own functions
- conversion: a model's dtypes and `hooks`, which watch its `inputs`
- selectors: the modules that an argument names; fp8: linear layers below half
- graphs: those around a CUDA graph
- requests: what a pretrained model asks to keep in fp32; vectors: what "auto" keeps unasked
"""

from amp.casting import auto
from amp.casting.containers import cast_floats
from amp.casting.conversion import Conversion, plan_conversion
from amp.casting.decorators import float_function, half_function, promote_function
from amp.casting.flags import clear_cache, disable_casts
from amp.casting.patching import (
    activate,
    deactivate,
    ensure_repairs,
    ensure_wrappers,
    lists_active,
    register_float_function,
    register_function,
    register_half_function,
    register_promote_function,
    registered_functions,
    reset,
    restore,
    stop_lists,
)

__all__ = [
    "Conversion",
    "activate",
    "auto",
    "cast_floats",
    "clear_cache",
    "deactivate",
    "disable_casts",
    "ensure_repairs",
    "ensure_wrappers",
    "float_function",
    "half_function",
    "lists_active",
    "plan_conversion",
    "promote_function",
    "register_float_function",
    "register_function",
    "register_half_function",
    "register_promote_function",
    "registered_functions",
    "reset",
    "restore",
    "stop_lists",
]
