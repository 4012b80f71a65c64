"""The kernels, as data: what each list of tensors means, and the torch reference."""

from __future__ import annotations

from amp.kernels import reference, reference_guards, reference_updates
from amp.kernels.op import Op, describe

__all__ = ["Op"]

_UPDATE = "grad param* companion*?"
_SCHEDULE = "growth backoff interval hysteresis floor ceiling forgive"
_DESCENT = "lr weight_decay grad_factor max_norm decoupled"
_AVERAGING = f"{_DESCENT} beta1 beta2 eps bias_correction grad_averaging option"
_MOMENTUM = f"{_DESCENT} momentum dampening nesterov first_run"

SCALE = describe(reference.scale, "x out*? carry?", "factor max_norm")
AXPBY = describe(reference.axpby, "x y out*", "a b check_x check_y")
HISTOGRAM = describe(reference.histogram, "x", needs="histogram")
READ_WEIGHTS = describe(reference.read_weights, "out* param companion?")
WRITE_WEIGHTS = describe(reference.write_weights, "value param* companion*?")
UPDATE_SCALE = describe(
    reference_guards.update_scale, "| scale* clean* strikes* overflow streak*? loss?", _SCHEDULE
)
ADAM = describe(
    reference_updates.adam, f"{_UPDATE} exp_avg* exp_avg_sq* max_exp_avg_sq*? | step*", _AVERAGING
)
SGD = describe(reference_updates.sgd, f"{_UPDATE} momentum_buffer*?", _MOMENTUM)
ADAGRAD = describe(reference_updates.adagrad, f"{_UPDATE} sum* | step*", f"{_DESCENT} eps lr_decay")
LAMB_MOMENTS = describe(
    reference_updates.lamb_moments, "grad param companion? exp_avg* exp_avg_sq* | step*", _AVERAGING
)
LAMB_APPLY = describe(
    reference_updates.lamb_apply, f"{_UPDATE} exp_avg exp_avg_sq | step", _AVERAGING, "stats"
)
NOVOGRAD = describe(
    reference_updates.novograd, f"{_UPDATE} exp_avg* | exp_avg_sq* step*", _AVERAGING, "stats"
)

# These are not public.
ADAM_CODED = describe(
    reference_updates.adam_coded,
    f"{_UPDATE} exp_avg_codes* exp_avg_sq_codes* | exp_avg_scales* exp_avg_sq_scales* step*",
    _AVERAGING,
    "state_rounding",
)
SGD_CODED = describe(
    reference_updates.sgd_coded,
    f"{_UPDATE} momentum_buffer_codes* | momentum_buffer_scales*",
    _MOMENTUM,
    "state_rounding",
)
AVERAGE = describe(reference.average, "average* param companion?", "share")
NOTE_PASS = describe(
    reference_guards.note_pass, "| found* overflow* bad_loss* loss? skip*? latest*?"
)
COUNT_PASSES = describe(
    reference_guards.count_passes,
    "| scale* clean* strikes* overflow* bad_loss* history* after*",
    f"{_SCHEDULE} dynamic passes",
)
KEEP_FINITE = describe(
    reference_guards.keep_finite,
    "mean* variance* spare_mean* spare_variance* | count* spare_count*",
    needs="stats",
)
FINGERPRINT = describe(reference_guards.fingerprint, "x")
COPY_WHERE = describe(reference_guards.copy_where, "x out*", needs="stats")
