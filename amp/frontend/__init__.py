"""Apex's front door over the engine."""

from amp.frontend import unpickling  # noqa: F401
from amp.frontend.checkpoint import load_state_dict, state_dict
from amp.frontend.clipping import clip_grad_norm_
from amp.frontend.ema import EMA
from amp.frontend.half_checkpoint import save_in_half
from amp.frontend.monitoring import monitor
from amp.frontend.setup import initialize, prepare_optimizer, reset
from amp.frontend.sharded import load_sharded, save_sharded
from amp.frontend.training import last_step, master_params, scale_loss

__all__ = [
    "EMA",
    "clip_grad_norm_",
    "initialize",
    "last_step",
    "load_sharded",
    "load_state_dict",
    "master_params",
    "monitor",
    "prepare_optimizer",
    "reset",
    "save_in_half",
    "save_sharded",
    "scale_loss",
    "state_dict",
]
