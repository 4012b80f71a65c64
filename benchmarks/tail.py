"""The tail of a step: everything from the end of backward to updated half weights."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any

import torch

import amp
from benchmarks import tail_peers as peers
from benchmarks.tail_peers import MakeOptimizer, Shapes
from benchmarks.timing import Contender, Result, fastest, now, race, ratio


def gpt2_shapes(width: int = 512, layers: int = 8, vocabulary: int = 50257) -> Shapes:
    """51 million parameters by default."""
    linears = [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
    block = [*linears, *((rows,) for rows, _ in linears), *[(width,)] * 4]
    return [(vocabulary, width), (1024, width), *block * layers, (width,), (width,)]


def ours(
    shapes: Shapes,
    device: torch.device,
    level: str = "O2",
    make_optimizer: MakeOptimizer = torch.optim.AdamW,
    **settings: Any,
) -> Contender:
    model = peers.weights(shapes, device)
    optimizer = make_optimizer(model.parameters())
    settings = {"loss_scale": amp.DynamicScale(peers.SCALE), **settings}
    amp.initialize(
        model, optimizer, opt_level=level, max_grad_norm=peers.MAX_NORM, verbosity=0, **settings
    )
    # Only the tail is timed. Each contender keeps its own scale, and no one runs under O1's casts.
    state = dict(vars(amp._amp_state))
    amp.reset()
    params, loss = list(model), torch.zeros([], device=device)
    source = peers.scaled_gradients(params, params[0].dtype)
    grads = [grad.clone() for grad in source]

    def contender() -> float:
        vars(amp._amp_state).update(state)
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer):
            if level == "O1":  # unscaled in place, so the backward has to be stood in for
                torch._foreach_copy_(grads, source)
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad
            start = now(device)
        optimizer.step()
        seconds = now(device) - start
        if amp.last_step(optimizer).skipped:
            raise RuntimeError("a skipped step would flatter the result")
        amp._amp_state.reset()
        return seconds

    return contender


def stock_recipes(shapes: Shapes, device: torch.device, half: bool = True) -> dict[str, Contender]:
    return {
        "GradScaler": peers.stock(shapes, device, half, by_hand=False),
        "hand-fused torch": peers.stock(shapes, device, half, by_hand=True),
    }


def o2_tail(device: torch.device, rounds: int) -> Iterator[Result]:
    shapes = gpt2_shapes()
    size = sum(map(math.prod, shapes))
    stock = stock_recipes(shapes, device)
    contenders = {
        "amp": ours(shapes, device),
        "amp lean": ours(shapes, device, materialize_master_grads=False),
        "limit": peers.memory_limit(size, device, fp32_gradients=True),
        "lean limit": peers.memory_limit(size, device, fp32_gradients=False),
        **stock,
    }
    if device.type == "cpu":
        try:
            contenders["DeepSpeed"] = peers.deepspeed_cpu_adam(shapes)
        except Exception as error:
            print(f"DeepSpeed's CPU Adam is left out: {error}", file=sys.stderr)
    times = race(contenders, rounds)

    best = fastest(times, list(stock))
    for work, name, limit in [
        (f"O2 tail, {size / 1e6:.0f}M parameters", "amp", "limit"),
        ("The same, no fp32 gradients", "amp lean", "lean limit"),
    ]:
        yield ratio(work, "speed-up, best stock", times, best, name)
        for other in ("GradScaler", "DeepSpeed"):
            if other in times and other != best:
                yield ratio(work, f"speed-up, {other}", times, other, name)
        yield ratio(work, "time / memory limit", times, name, limit)


def o1_tail(device: torch.device, rounds: int) -> Iterator[Result]:
    shapes = gpt2_shapes()
    times = race(
        {"amp": ours(shapes, device, "O1"), **stock_recipes(shapes, device, half=False)}, rounds
    )
    yield ratio("O1 tail", "speed-up, GradScaler", times, "GradScaler", "amp")
    yield ratio("O1 tail", "speed-up, hand-fused", times, "hand-fused torch", "amp")


def many_tensors(device: torch.device, rounds: int) -> Iterator[Result]:
    shapes, work = [(1024,)] * 1000, "O2 tail, 1,000 x 1,024"
    stock = stock_recipes(shapes, device)
    times = race({"amp": ours(shapes, device), **stock}, 4 * rounds)
    yield ratio(work, "speed-up, best stock", times, fastest(times, list(stock)), "amp")
    yield ratio(work, "speed-up, GradScaler", times, "GradScaler", "amp")


def growth(device: torch.device, rounds: int) -> Iterator[Result]:
    for what, small, large in [
        ("parameters", [(100_000,)] * 100, [(1_000_000,)] * 100),
        ("tensors", [(1024,)] * 1000, [(1024,)] * 10_000),
    ]:
        times = race({"1x": ours(small, device), "10x": ours(large, device)}, rounds)
        yield ratio(f"Ten times the {what}", "time", times, "10x", "1x")


SUITES = [o2_tail, o1_tail, many_tensors, growth]
