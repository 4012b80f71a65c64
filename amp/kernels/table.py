"""The kernels, as data: what each list of tensors means, and the torch reference."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from amp.kernels import reference, reference_guards, reference_updates


@dataclass(frozen=True)
class Op:
    name: str
    reference: Callable[..., None]
    columns: tuple[str, ...]
    written: tuple[int, ...]
    optional: frozenset[int]
    dense: int  # columns from here on hold one number per row
    numbers: tuple[str, ...]
    needs: tuple[str, ...]  # shared tensors that it cannot do without


def _op(function: Callable[..., None], columns: str, numbers: str = "", needs: str = "") -> Op:
    """In `columns`, * marks a list that is written, ? an optional one, | the per-row numbers."""
    names = columns.replace("|", " ").split()
    return Op(
        function.__name__,
        function,
        columns=tuple(name.rstrip("*?") for name in names),
        written=tuple(i for i, name in enumerate(names) if "*" in name),
        optional=frozenset(i for i, name in enumerate(names) if "?" in name),
        dense=len(columns.partition("|")[0].split()),
        numbers=tuple(numbers.split()),
        needs=tuple(needs.split()),
    )


_UPDATE = "grad param* companion*?"
_SCHEDULE = "growth backoff interval hysteresis floor ceiling forgive"
_DESCENT = "lr weight_decay grad_factor max_norm decoupled"
_AVERAGING = f"{_DESCENT} beta1 beta2 eps bias_correction grad_averaging option"

SCALE = _op(reference.scale, "x out*? carry?", "factor max_norm")
AXPBY = _op(reference.axpby, "x y out*", "a b check_x check_y")
HISTOGRAM = _op(reference.histogram, "x", needs="histogram")
READ_WEIGHTS = _op(reference.read_weights, "out* param companion?")
WRITE_WEIGHTS = _op(reference.write_weights, "value param* companion*?")
UPDATE_SCALE = _op(
    reference_guards.update_scale, "| scale* clean* strikes* overflow streak*? loss?", _SCHEDULE
)
ADAM = _op(
    reference_updates.adam, f"{_UPDATE} exp_avg* exp_avg_sq* max_exp_avg_sq*? | step*", _AVERAGING
)
SGD = _op(
    reference_updates.sgd,
    f"{_UPDATE} momentum_buffer*?",
    f"{_DESCENT} momentum dampening nesterov first_run",
)
ADAGRAD = _op(reference_updates.adagrad, f"{_UPDATE} sum* | step*", f"{_DESCENT} eps lr_decay")
LAMB_MOMENTS = _op(
    reference_updates.lamb_moments, "grad param companion? exp_avg* exp_avg_sq* | step*", _AVERAGING
)
LAMB_APPLY = _op(
    reference_updates.lamb_apply, f"{_UPDATE} exp_avg exp_avg_sq | step", _AVERAGING, "stats"
)
NOVOGRAD = _op(
    reference_updates.novograd, f"{_UPDATE} exp_avg* | exp_avg_sq* step*", _AVERAGING, "stats"
)

# The engine's own bookkeeping, which is not public.
NOTE_PASS = _op(reference_guards.note_pass, "| found* overflow* bad_loss* loss? skip*? latest*?")
COUNT_PASSES = _op(
    reference_guards.count_passes,
    "| scale* clean* strikes* overflow* bad_loss* history* after*",
    f"{_SCHEDULE} dynamic passes",
)
KEEP_FINITE = _op(
    reference_guards.keep_finite,
    "mean* variance* spare_mean* spare_variance* | count* spare_count*",
    needs="stats",
)
