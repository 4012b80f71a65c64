"""A short comparison of a device's native kernels with the torch reference on the CPU."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amp.kernels import extensions, fp8_casts, launch, table
from amp.kernels.codes import groups_in
from amp.kernels.formats import HISTOGRAM_BINS

_AVERAGING = (0.01, 0.1, 1.0, 1.0, True, 0.9, 0.99, 1e-3, True, True, 0.0)
_MOMENTUM = (*_AVERAGING[:5], 0.9, 0.1, False, False)
_SCHEDULE = (2.0, 0.5, 2, 1, 2.0**-14, 2.0**24, False)
_NUMBERS = {
    table.SCALE: (0.5, 0),
    table.AXPBY: (0.5, 2.0, True, True),
    table.HISTOGRAM: (),
    table.READ_WEIGHTS: (),
    table.WRITE_WEIGHTS: (),
    table.AVERAGE: (0.25,),
    table.UPDATE_SCALE: _SCHEDULE,
    table.NOTE_PASS: (),
    table.COUNT_PASSES: (*_SCHEDULE, True, 3),
    table.KEEP_FINITE: (),
    table.FINGERPRINT: (),
    table.COPY_WHERE: (),
    table.ADAM: _AVERAGING,
    table.SGD: _MOMENTUM,
    table.ADAM_CODED: _AVERAGING,
    table.SGD_CODED: _MOMENTUM,
    table.ADAGRAD: (*_AVERAGING[:5], 1e-3, 0.0),
    table.LAMB_MOMENTS: _AVERAGING,
    table.LAMB_APPLY: _AVERAGING,
    table.NOVOGRAD: _AVERAGING,
}

# Size, offset from alignment and half dtype: more than a chunk with a tail, unaligned, tiny.
_ROWS = (
    (16384 + 13, 0, torch.float16),
    (301, 0, torch.bfloat16),
    (301, 0, torch.float32),
    (301, 1, torch.bfloat16),
    (1, 0, torch.float16),
)
_HALF_COLUMNS = ("x", "grad", "companion")
# Of those with one number per row; the others are int32.
_FLOAT_COLUMNS = ("scale", "loss", "after", "step", "exp_avg_sq")
_LONG_COLUMNS = ("count", "spare_count")
_RARE_COLUMNS = ("carry", "max_exp_avg_sq")  # left out of the aligned rows, as in training


def verify(device: torch.device) -> None:
    """Raise RuntimeError, naming the kernel, unless the fastest back end agrees."""
    fastest = extensions.available(device)[0]
    with _synchronising(device):
        # A launch that wants no sums runs other kernels.
        for op, with_sums in itertools.product(_NUMBERS, (True, False)):
            expected = _results(op, torch.device("cpu"), "torch", with_sums)
            for name, got in _results(op, device, fastest, with_sums).items():
                if not _close(got.cpu(), expected[name]):
                    raise RuntimeError(f"{op.name} gave a wrong `{name}` on the {fastest} back end")
        if fastest != "torch":
            fp8_casts.verify(device)


@contextlib.contextmanager
def _synchronising(device: torch.device) -> Iterator[None]:
    """The check waits for the GPU, once, and that is not the wait the user is hunting for."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)


def _close(got: Tensor, expected: Tensor) -> bool:
    rtol = max(1e-5, torch.finfo(got.dtype).eps) if got.is_floating_point() else 0
    return torch.allclose(got, expected, rtol=rtol, atol=1e-6, equal_nan=True)


def _results(
    op: table.Op, device: torch.device, backend: str, with_sums: bool
) -> dict[str, Tensor]:
    generator = torch.Generator("cpu").manual_seed(0)  # the user's random stream stays untouched

    def tensor(column: int, size: int, offset: int, half: torch.dtype) -> Tensor | None:
        name = op.columns[column]
        if (name in _RARE_COLUMNS and not offset) or (name, half) == ("companion", torch.float32):
            return None
        if op.holds_scales(column):
            return torch.full([groups_in(size)], 118, dtype=torch.uint8, device=device)
        if column >= op.dense:
            whole = torch.int64 if name in _LONG_COLUMNS else torch.int32
            dtype = torch.float32 if name in _FLOAT_COLUMNS else whole
            return torch.full([], (offset + size + column) % 3, dtype=dtype, device=device)
        values = torch.rand(size + offset, generator=generator, dtype=torch.float32, device="cpu")
        if op.holds_codes(column):
            return values.mul_(255).to(device, torch.uint8)[offset:]
        if name == "x" and size == 1:
            values[0] = torch.inf
        return values.to(device, half if name in _HALF_COLUMNS else torch.float32)[offset:]

    def filled(value: float, dtype: torch.dtype, *shape: int) -> Tensor:
        return torch.full(shape, value, dtype=dtype, device=device)

    lists = [[tensor(column, *row) for row in _ROWS] for column in range(len(op.columns))]
    shared: dict[str, Any] = {
        "scale": filled(4, torch.float32),
        "sum_sq": filled(9, torch.float64),
        "stats": filled(2, torch.float64, len(_ROWS), 2),
        "histogram": filled(0, torch.int64, len(_ROWS), HISTOGRAM_BINS),
    }
    if op.coded:
        shared["state_rounding"] = filled(1, torch.int64, 2)
    if op is table.KEEP_FINITE:
        shared["stats"][::2] = torch.inf
    if op is table.COPY_WHERE:
        shared["stats"][::2] = 0
    if op in (table.SGD, table.ADAM_CODED) and not with_sums:
        norms = torch.tensor([9, 4, 16, 0, torch.inf], dtype=torch.float64, device="cpu")
        shared["norms"] = norms.to(device)
    if with_sums:
        shared["sums"] = filled(0, torch.float64, len(_ROWS), 2)
        shared["total"], shared["found_inf"] = filled(0, torch.float64), filled(0, torch.int32)
    launch.run_anywhere(lambda _: backend, op, [*lists], _NUMBERS[op], None, shared)
    for name, column in zip(op.columns, lists, strict=True):
        shared |= {f"{name}[{i}]": t for i, t in enumerate(column) if t is not None}
    return shared
