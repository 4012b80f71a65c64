"""The torch reference, against torch.amp and torch's default optimizers."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from amp.casting import cpu
from amp.kernels import backends
from benchmarks import tail, tail_peers, whole_step
from benchmarks.timing import Result, race, ratio, timed
from benchmarks.whole_step import Task, within

RIVAL = "torch.amp"
SHAPES = {
    "200 small tensors": [(64, 64), (64,)] * 100,
    "1,000 x 1,024": [(1024,)] * 1000,
    "51M parameters": tail.gpt2_shapes(),
}
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": functools.partial(torch.optim.SGD, lr=1e-3, momentum=0.9),
}
_BF16 = {"half_dtype": "bf16", "loss_scale": None}
# The first pass unscales in place at O1 and into fp32 at O2; in the others it only measures.
RECIPES: dict[str, dict[str, Any]] = {
    "O1": {"level": "O1"},
    "O2": {"level": "O2"},
    "O2 compact": {"master_weights": "compact", "materialize_master_grads": False, **_BF16},
    "O3 stochastic": {"level": "O3", "stochastic_rounding": True, **_BF16},
}


def reference_tails(device: torch.device, rounds: int) -> Iterator[Result]:
    for size, shapes in SHAPES.items():
        for optimizer, make in OPTIMIZERS.items():
            with backends.forced("torch"):
                contenders = {
                    name: tail.ours(shapes, device, make_optimizer=make, **settings)
                    for name, settings in RECIPES.items()
                }
                contenders[RIVAL] = tail_peers.stock(shapes, device, False, False, make)
                large = sum(map(math.prod, shapes)) > 10**7  # seconds a round on a CPU
                times = race(contenders, min(rounds, 5) if large else rounds)
            contenders.clear()
            for name in RECIPES:
                work = f"Reference tail, {size}, {optimizer}, {name}"
                yield ratio(work, f"time / {RIVAL}", times, name, RIVAL)


def deep_mlp(device: torch.device) -> Task:
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(100))).to(device)
    return Task(model, torch.randn(8, 64, device=device), torch.randint(64, (8,), device=device))


def reference_steps(device: torch.device, rounds: int) -> Iterator[Result]:
    tasks = {"200 small tensors": deep_mlp}
    # Without fp16 arithmetic, autocast's large products are so slow that they hide the rest.
    if device.type != "cpu" or cpu.has_arithmetic(torch.float16):
        tasks |= whole_step.MODELS
    for name, make in tasks.items():
        task = make(device)
        with backends.forced("torch"):
            theirs = whole_step.stock_step(task, torch.float16, fused=None)
            contenders = {RIVAL: within(contextlib.nullcontext, timed(theirs, device))}
            for level in ("O1", "O2"):
                on = functools.partial(whole_step.switched_on, device, level, torch.float16)
                ours = whole_step.amp_step(task, level, torch.float16)
                contenders[level] = within(on, timed(ours, device))
            times = race(contenders, rounds)
        for level in ("O1", "O2"):
            work = f"Reference step, {name}, {level}, fp16"
            yield ratio(work, f"time / {RIVAL}", times, level, RIVAL)


SUITES = [reference_tails, reference_steps]
