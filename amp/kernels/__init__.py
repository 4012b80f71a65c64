"""Ops over many tensors at once: native on CPU and CUDA, and in plain torch everywhere else."""

from amp.kernels.apply import multi_tensor_apply
from amp.kernels.backends import backend
from amp.kernels.extensions import available
from amp.kernels.ops import (
    Norms,
    axpby,
    clip,
    exponent_histogram,
    l2norm,
    max_norm,
    scale,
    unscale,
)
from amp.kernels.validation import OverlapError

__all__ = [
    "Norms",
    "OverlapError",
    "available",
    "axpby",
    "backend",
    "clip",
    "exponent_histogram",
    "l2norm",
    "max_norm",
    "multi_tensor_apply",
    "scale",
    "unscale",
]
