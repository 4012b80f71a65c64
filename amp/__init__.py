"""Mixed-precision training for PyTorch.

model, optimizer = amp.initialize(model, optimizer, opt_level="auto")
with amp.scale_loss(loss, optimizer) as scaled_loss:
    scaled_loss.backward()
"""

from amp import compat, kernels, old_pickles, optim
from amp.casting import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from amp.casting.fp8.planning import Fp8
from amp.compat.apex import lists, scaler
from amp.compat.apex.handle import init
from amp.compat.colossal import convert_to_naive_amp
from amp.compat.colossal.zero import convert_to_zero, convert_to_zero_v2
from amp.compat.ort import FP16_Optimizer
from amp.frontend import (
    EMA,
    clip_grad_norm_,
    initialize,
    last_step,
    load_sharded,
    load_state_dict,
    master_params,
    monitor,
    prepare_optimizer,
    reset,
    save_in_half,
    save_sharded,
    scale_loss,
    state_dict,
)
from amp.scaling import DynamicScale, LossScaler
from amp.state import _amp_state
from amp.stepping import train_step

old_pickles.register()

__version__ = "0.1.0"

__all__ = [
    "EMA",
    "DynamicScale",
    "FP16_Optimizer",
    "Fp8",
    "LossScaler",
    "_amp_state",
    "clip_grad_norm_",
    "compat",
    "convert_to_naive_amp",
    "convert_to_zero",
    "convert_to_zero_v2",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "kernels",
    "last_step",
    "lists",
    "load_sharded",
    "load_state_dict",
    "master_params",
    "monitor",
    "optim",
    "prepare_optimizer",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "reset",
    "save_in_half",
    "save_sharded",
    "scale_loss",
    "scaler",
    "state_dict",
    "train_step",
]
