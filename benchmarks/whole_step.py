"""Whole training steps of a small GPT and a small ResNet: time, wrapper cost and peak memory."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import amp
from amp.casting import cpu
from benchmarks.timing import Contender, Result, race, ratio, timed
from examples.gpt import GPT

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()

        def conv(start: int, size: int, stride: int) -> list[nn.Module]:
            layer = nn.Conv2d(start, outputs, size, stride, size // 2, bias=False)
            return [layer, nn.BatchNorm2d(outputs)]

        stride = outputs // inputs
        self.body = nn.Sequential(*conv(inputs, 3, stride), nn.ReLU(), *conv(outputs, 3, 1))
        self.skip = nn.Sequential(*conv(inputs, 1, stride) if stride > 1 else [])

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.skip(x))


@dataclass
class Task:
    model: nn.Module
    inputs: Tensor
    targets: Tensor

    def loss(self, model: nn.Module) -> Tensor:
        return F.cross_entropy(model(self.inputs).flatten(0, -2).float(), self.targets.flatten())


def gpt(device: torch.device, more: int = 1) -> Task:
    """On a GPU, GPT-2's own size."""
    width, layers, words, length = (
        (256, 4, 256, 128) if device.type == "cpu" else (768, 12, 50304, 512)
    )
    ids = torch.randint(words, (4 * more if device.type == "cpu" else 8, length + 1), device=device)
    return Task(GPT(width, layers, words, length).to(device), ids[:, :-1], ids[:, 1:])


def resnet(device: torch.device, more: int = 1) -> Task:
    stages = [Residual(a, b) for a, b in [(32, 32), (32, 64), (64, 128)]]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)]
    model = nn.Sequential(nn.Conv2d(3, 32, 3, padding=1), *stages, *head).to(device)
    batch = 16 * more if device.type == "cpu" else 512
    images = torch.randn(batch, 3, 32, 32, device=device)
    return Task(model, images, torch.randint(10, (batch,), device=device))


def stock_step(
    task: Task, dtype: torch.dtype | None, fused: bool | None = True
) -> Callable[[], None]:
    """AdamW in fp32, or under torch.autocast with a GradScaler for fp16."""
    model, kind = copy.deepcopy(task.model), task.inputs.device.type
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(kind, init_scale=256, enabled=dtype == torch.float16)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(kind, dtype, enabled=dtype is not None):
            loss = task.loss(model)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


@contextlib.contextmanager
def switched_on(device: torch.device, level: str, dtype: torch.dtype) -> Iterator[None]:
    """amp patches torch for the whole process, so its rivals must run with it switched off."""
    scale = amp.DynamicScale(256) if dtype == torch.float16 else None
    placeholder = nn.Linear(1, 1, device=device)
    amp.initialize(placeholder, opt_level=level, half_dtype=dtype, loss_scale=scale, verbosity=0)
    try:
        yield
    finally:
        amp.reset()


def amp_step(task: Task, level: str, dtype: torch.dtype) -> Callable[[], None]:
    """Call it inside `switched_on`."""
    model = copy.deepcopy(task.model)
    optimizer = torch.optim.AdamW(model.parameters())
    amp.initialize(model, optimizer, opt_level=level, half_dtype=dtype, verbosity=0)
    amp.reset()

    def step() -> None:
        optimizer.zero_grad()
        with amp.scale_loss(task.loss(model), optimizer) as scaled:
            scaled.backward()
        optimizer.step()

    return step


def within(context: Callable[[], Any], contender: Contender) -> Contender:
    """Patching torch empties its caches, so the step that is timed is the second in a row."""

    def run() -> float:
        with context():
            contender()
            return contender()

    return run


def step_time(device: torch.device, rounds: int) -> Iterator[Result]:
    for (name, make), (label, dtype) in [(m, d) for m in MODELS.items() for d in DTYPES.items()]:
        task = make(device)
        contenders = {"fp32": within(contextlib.nullcontext, timed(stock_step(task, None), device))}
        for level in ("O1", "O2"):
            on = functools.partial(switched_on, device, level, dtype)
            contenders[level] = within(on, timed(amp_step(task, level, dtype), device))
        native = device.type != "cpu" or cpu.has_arithmetic(dtype)
        autocast = timed(stock_step(task, dtype), device)
        if native:
            times = race(
                {**contenders, "autocast": within(contextlib.nullcontext, autocast)}, rounds
            )
        else:  # autocast takes seconds per step here
            times = race(contenders, rounds)
            slow = race({**contenders, "autocast": autocast}, 2, warm_up=1)

        for level in ("O1", "O2"):
            work = f"{name} step, {level}, {label} ({'native' if native else 'CPU lacks it'})"
            yield ratio(work, "time / fp32", times, level, "fp32")
            if native:
                yield ratio(work, "time / autocast", times, level, "autocast")
            else:
                yield ratio(work, "speed-up, autocast", slow, "autocast", level)


def wrapper_cost(device: torch.device, rounds: int) -> Iterator[Result]:
    """fp32 work with the wrappers installed: they look at every call and change nothing."""
    task, x = gpt(device), torch.ones(4, device=device)
    on = functools.partial(switched_on, device, "O2", torch.float16)
    for work, run in [
        ("Wrappers, GPT step", stock_step(task, None)),
        ("Wrappers, unlisted op", lambda: [torch.neg(x) for _ in range(5000)]),
    ]:
        bare = timed(run, device)
        times = race(
            {"patched": within(on, bare), "bare": within(contextlib.nullcontext, bare)}, 2 * rounds
        )
        yield ratio(work, "time / unpatched", times, "patched", "bare")


def peak_bytes(step: Callable[[], None], device: torch.device) -> int:
    """The most that tensors take at once in a first step: activations, gradients and state."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step(), step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs into the table
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step(), step()
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def peak_memory(device: torch.device, rounds: int) -> Iterator[Result]:
    for name, make in MODELS.items():
        task = make(device, more=16 if name == "GPT" else 4)
        size = sum(param.numel() for param in task.model.parameters())
        fp32 = peak_bytes(stock_step(task, None), device) + 4 * size
        for label, dtype in DTYPES.items():
            step = amp_step(task, "O2", dtype)
            with switched_on(device, "O2", dtype):
                half = peak_bytes(step, device) + 6 * size  # weights and masters
            detail = f"O2 {half / 2**20:.0f} MiB / fp32 {fp32 / 2**20:.0f} MiB"
            work = f"{name}, batch {len(task.inputs)}, O2, {label}"
            yield Result(work, "peak memory / fp32", [half / fp32], detail)


MODELS = {"GPT": gpt, "ResNet": resnet}
SUITES = [step_time, wrapper_cost, peak_memory]
