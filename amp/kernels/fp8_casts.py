"""A matrix scaled by its largest magnitude and cast to fp8: natively, and in torch ops."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from amp.kernels import extensions
from amp.torch_internals.fp8 import current_gpu, raw_stream

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

# A GPU's product needs this of the size that it sums over, and of the width of its result.
MULTIPLE = 16

_STATE_FLOATS = 10  # `State` in csrc/fp8/backend.h


# Of a tensor whose last dimension is the columns, and whose others together are the rows:
# - its codes, or None
# - their transpose, with the rows padded to a multiple by zeros, or None
# - the inverse of the scale, which is not finite if any value was not
# - the native kernels' record of what they have read, or None
Cast = tuple[Any, Any, Tensor, Any]


def in_torch(x: Tensor, dtype: torch.dtype, plain: bool, turned: bool) -> Cast:
    """The reference, and what a compiler fuses into the ops around it."""
    wide = x.detach().reshape(-1, x.shape[-1]).float()
    rows, top = wide.shape[0], torch.finfo(dtype).max
    bound = wide.abs().amax().clamp_min(1e-12)
    ceiling = torch.full_like(bound, top)  # with a number, torch would multiply by a reciprocal
    if turned:
        wide = F.pad(wide, (0, 0, 0, -rows % MULTIPLE))
    codes = (wide * (ceiling / bound)).clamp(-top, top).to(dtype)
    return (
        codes[:rows].contiguous() if plain else None,
        codes.t().contiguous() if turned else None,
        bound / ceiling,
        None,
    )


def natively(x: Tensor, dtype: torch.dtype, plain: bool, turned: bool) -> Cast:
    cols, device = x.shape[-1], x.device
    rows = x.numel() // cols
    codes = torch.empty((rows, cols), dtype=dtype, device=device) if plain else None
    padded = cols, rows + -rows % MULTIPLE
    transpose = torch.empty(padded, dtype=dtype, device=device) if turned else None
    state = torch.empty((_STATE_FLOATS,), dtype=torch.float32, device=device)
    write(x, codes, transpose, state, dtype is E5M2, False)
    return codes, transpose, state[0], state


def write(x: Tensor, plain: Any, turned: Any, state: Tensor, e5m2: bool, again: bool) -> None:
    """`again`: they hold an earlier cast. The device leaves it be if the values are the same."""
    if not x.is_contiguous() or x.data_ptr() % 16:
        x = x.detach().clone(memory_format=torch.contiguous_format)
    if not x.is_cuda:
        _kernel("cpu")(x, plain, turned, state, e5m2, again, torch.get_num_threads())
    elif (index := x.get_device()) == current_gpu():
        _kernel("cuda")(x, plain, turned, state, e5m2, again, raw_stream(index))
    else:
        with torch.cuda.device(index):
            write(x, plain, turned, state, e5m2, again)


@functools.cache
def _kernel(device_type: str) -> Callable[..., None]:
    module, reader = extensions.native(device_type)
    return functools.partial(module.cast_fp8, reader)


def verify(device: torch.device) -> None:
    """Raise RuntimeError unless the native casts have the reference's bits."""
    generator = torch.Generator("cpu").manual_seed(0)
    # More than one block each way, and rows that need padding.
    values = torch.randn(259, 144, generator=generator, dtype=torch.float32, device="cpu") ** 5
    for source in (torch.float32, torch.float16, torch.bfloat16):
        for dtype in (E4M3, E5M2):
            x = values.to(source)
            got = natively(x.to(device), dtype, True, True)
            _compare(got, in_torch(x, dtype, True, True))
            write(x.neg().to(device), got[0], got[1], got[3], dtype is E5M2, True)
            _compare(got, in_torch(x.neg(), dtype, True, True))


def _compare(got: Cast, expected: Cast) -> None:
    for name, ours, theirs in zip(("plain", "turned", "inverse"), got, expected, strict=False):
        if not torch.equal(*(t.cpu().flatten().view(torch.uint8) for t in (ours, theirs))):
            raise RuntimeError(f"the cast to fp8 gave a wrong `{name}`")
