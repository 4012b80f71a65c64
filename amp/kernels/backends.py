"""Which implementation runs on which device."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Iterator

import torch

from amp.kernels import extensions, selfcheck
from amp.kernels.extensions import available

NAMES = ("avx512", "avx2", "neon", "scalar", "cuda", "torch")


class _Forced(threading.local):
    name: str | None = None


_forced = _Forced()
_verdicts: dict[torch.device, bool] = {}


def requested() -> str:
    """The back end that is forced, or ""."""
    return _forced.name or os.environ.get("AMP_BACKEND", "")


def backend(device: torch.device | str = "cpu") -> str:
    """The back end that runs on `device`. The variable AMP_BACKEND forces one."""
    device = torch.device(device)
    choice = _choose(device.type, requested())
    if choice == "cuda" and _forced.name is None and not _trusted(device):
        return "torch"
    return choice


@contextlib.contextmanager
def forced(name: str) -> Iterator[None]:
    """Use one back end on this thread, without its self-check."""
    before, _forced.name = _forced.name, name
    try:
        yield
    finally:
        _forced.name = before


@functools.cache
def _choose(device_type: str, wanted: str) -> str:
    if wanted and wanted not in NAMES:
        raise ValueError(f"AMP_BACKEND={wanted!r} is no back end; use one of {', '.join(NAMES)}")
    if wanted == "torch" or device_type not in ("cpu", "cuda"):
        return "torch"
    choices = available(device_type)
    if wanted and (wanted == "cuda") == (device_type == "cuda"):
        if wanted not in choices:
            raise RuntimeError(
                f"AMP_BACKEND={wanted} cannot run here; unset it or use one of {', '.join(choices)}"
            )
        return wanted
    if isinstance(reason := extensions.load(device_type), str):
        _fall_back(device_type, reason)
    return choices[0]


def _trusted(device: torch.device) -> bool:
    """Whether a GPU's kernels passed their self-check, which runs on first use."""
    if device not in _verdicts:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            advice = "run one step before you capture a CUDA graph"
            _fall_back("cuda", f"their self-check cannot run during a capture; {advice}")
            return False
        try:
            selfcheck.verify(device)
            _verdicts[device] = True
        except Exception as error:
            _verdicts[device] = False
            _fall_back("cuda", f"their self-check failed ({error})")
    return _verdicts[device]


@functools.cache
def _fall_back(device_type: str, reason: str) -> None:
    warnings.warn(
        f"amp runs its slower torch reference instead of the native {device_type} kernels: "
        f"{reason}. AMP_BACKEND=torch chooses that without this warning.",
        stacklevel=2,
    )
