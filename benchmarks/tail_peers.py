"""What amp's tail is raced against. Each unscales, checks, clips, runs AdamW and copies back."""

from __future__ import annotations

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.timing import Contender, now, timed

SCALE, MAX_NORM = 1024.0, 1.0
FUSED_ADAMW = functools.partial(torch.optim.AdamW, fused=True)
Shapes = Sequence[tuple[int, ...]]
MakeOptimizer = Callable[[Iterable[Tensor]], torch.optim.Optimizer]


def weights(shapes: Shapes, device: torch.device) -> nn.ParameterList:
    return nn.ParameterList(torch.randn(shape, device=device) * 0.02 for shape in shapes)


def scaled_gradients(params: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [(torch.randn_like(p, dtype=torch.float32) * 1e-2 * SCALE).to(dtype) for p in params]


def stock(
    shapes: Shapes,
    device: torch.device,
    half: bool,
    by_hand: bool,
    make_optimizer: MakeOptimizer = FUSED_ADAMW,
) -> Contender:
    """GradScaler, clip_grad_norm_ and an optimizer; with `half`, over hand-kept masters.

    `by_hand` saves two passes with torch's private hooks: one norm gives both the overflow flag
    and the clip factor, and the fused optimizer divides by them itself.
    """
    masters = list(weights(shapes, device))
    halves = [master.detach().half() for master in masters] if half else []
    grads = scaled_gradients(masters, torch.float16 if half else torch.float32)
    for master in masters:
        master.grad = torch.empty_like(master)
    wide = [master.grad for master in masters]
    optimizer = make_optimizer(masters)
    scaler = torch.amp.GradScaler(device.type, init_scale=SCALE)
    scaler.scale(torch.zeros([], device=device))

    @torch.no_grad()
    def contender() -> float:
        if not half:
            torch._foreach_copy_(wide, grads)  # stands for the backward
        start = now(device)
        if half:
            torch._foreach_copy_(wide, grads)
        if by_hand:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(wide)))
            optimizer.found_inf = (~norm.isfinite()).float()
            optimizer.grad_scale = (norm / MAX_NORM).clamp(min=SCALE)
            optimizer.step()
        else:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(masters, MAX_NORM, foreach=True)
            scaler.step(optimizer)
            scaler.update()
        if half:
            torch._foreach_copy_(halves, masters)
        return now(device) - start

    return contender


def deepspeed_cpu_adam(shapes: Shapes) -> Contender:
    """Raises if DeepSpeed is missing or its kernel does not build."""
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    device = torch.device("cpu")
    masters = list(weights(shapes, device))
    halves = [master.detach().half() for master in masters]
    grads = scaled_gradients(masters, torch.float16)
    for master in masters:
        master.grad = torch.empty_like(master)
    wide = [master.grad for master in masters]
    optimizer = DeepSpeedCPUAdam(masters, weight_decay=0.01)

    @torch.no_grad()
    def tail() -> None:
        torch._foreach_copy_(wide, grads)
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(wide)))
        if norm.isfinite():
            torch._foreach_mul_(wide, 1 / max(SCALE, float(norm) / MAX_NORM))
            optimizer.step()
            torch._foreach_copy_(halves, masters)

    return timed(tail, device)


@functools.cache
def _plain_loops() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("memory_limit.cpp"), Path(folder, "loops.so")
        flags = ["-O3", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CXX", "g++"), *flags, source, "-o", library], check=True)
        return ctypes.CDLL(str(library))


def memory_limit(size: int, device: torch.device, fp32_gradients: bool) -> Contender:
    """The tail's bytes and no more: 38 per parameter, or 32 with no fp32 gradients."""
    if device.type == "cuda":
        source = torch.ones(
            size * (38 if fp32_gradients else 32) // 2, dtype=torch.uint8, device=device
        )
        target = torch.empty_like(source)
        return timed(lambda: target.copy_(source), device)

    half, weight = (torch.ones(size, dtype=torch.int16) for _ in range(2))
    wide, *state = (torch.ones(size, dtype=torch.int32) for _ in range(4))

    def loops() -> None:
        at = [ctypes.c_void_p(t.data_ptr()) for t in (half, wide, *state, weight)]
        if not fp32_gradients:
            at[1] = ctypes.c_void_p(None)
        _plain_loops().first_pass(*at[:2], ctypes.c_int64(size))
        _plain_loops().second_pass(*at, ctypes.c_int64(size))

    return timed(loops, device)
