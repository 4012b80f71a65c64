"""Which devices multiply in fp8, and the warning when a layer has to stay in half."""

import functools
import warnings

import torch

from amp.torch_internals import casting as internals

_warned: set[str] = set()


@functools.cache
def has_fp8(device: torch.device) -> bool:
    """AMD's GPUs have other formats."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= (8, 9)


def may_get_fp8(device: torch.device) -> bool:
    """A trainer may yet move the model. Counting GPUs does not start CUDA, so it may still fork."""
    return has_fp8(device) or (device.type in ("cpu", "meta") and torch.cuda.device_count() > 0)


@internals.run_while_tracing
def has_scaled_mm(device: torch.device) -> bool:
    return has_fp8(device) or device.type == "cpu"


@internals.run_while_tracing
def serves(device: torch.device) -> bool:
    return has_fp8(device) or stays_in_half(lack_of(device))


def lack_of(device: torch.device) -> str:
    return (
        f"{device} has no fp8 products, which take an NVIDIA GPU of compute capability 8.9 or "
        "more. fp8=amp.Fp8(emulate=True) shows the numerics on any device"
    )


@internals.run_while_tracing
def stays_in_half(reason: str) -> bool:
    """Warns once for each reason. Always False, which is the caller's answer."""
    if reason not in _warned:
        warnings.warn(f"The fp8 layers stay in half: {reason}.", stacklevel=2)
        _warned.add(reason)
    return False


def forget_warnings() -> None:
    _warned.clear()
