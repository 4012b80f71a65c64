"""What `amp.train_step` adds to an eager step, and on a GPU what its replay saves."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from time import thread_time
from typing import Any

import torch
from torch import Tensor, nn

import amp
from amp.stepping import cure
from benchmarks import architectures, models
from benchmarks.timing import Result, race, ratio
from examples.gpt import GPT, batch_loss, read_text

MODES = ("skip", "retry", "cure")


def decorator_cost(device: torch.device, rounds: int, width: int = 128) -> Iterator[Result]:
    """On the GPT example in fp16, in the CPU time of the calling thread.

    It is far below the noise between two steps. So a call's time is split into the decorator's own
    code and the rest, and a probed step, which costs more inside the model, is raced.
    """
    text, generator = read_text(None), torch.Generator().manual_seed(0)
    model = GPT(width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scale = amp.DynamicScale(init_scale=2**10, growth_interval=10**9)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=scale, verbosity=0)
    engine, inside = optimizer._amp_stash, [0.0]

    def timed_referee(referee: Callable[[Any], None], engine: Any) -> None:
        start = thread_time()
        referee(engine)
        inside[0] -= thread_time() - start

    def step() -> Tensor:
        start, inside[0] = thread_time(), 0.0
        if engine.referee is not None:
            engine.referee = partial(timed_referee, engine.referee)
        optimizer.zero_grad()
        loss = batch_loss(model, text, generator, str(device))
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        inside[0] += thread_time() - start
        return loss

    def seconds(call: Callable[[], Tensor]) -> float:
        start = thread_time()
        call()
        return thread_time() - start

    def decorated(mode: str) -> Callable[[], Tensor]:
        return amp.train_step(model, optimizer, on_overflow=mode)(step)

    for mode in MODES:
        call = decorated(mode)
        calls = [(seconds(call), inside[0]) for _ in range(3 + 4 * rounds)][3:]
        added = [100 * (whole - own) / own for whole, own in calls]
        detail = f"step {sorted(own for _, own in calls)[len(calls) // 2] * 1e3:.1f} ms"
        yield Result(f"GPT, on_overflow={mode!r}", "% added by train_step", added, detail)

    def probed() -> float:
        seconds(call)  # so that both meet the same caches
        with torch.no_grad():
            model.norm.bias.add_(0)  # a write has the next step probed
        return seconds(call)

    times = race({"probed": probed, "usual": lambda: (seconds(call), seconds(call))[1]}, 2 * rounds)
    yield ratio(
        f"GPT, one step in {cure.EVERY} of 'cure'", "time / usual", times, "probed", "usual"
    )


def replayed(**options: Any) -> models.Recipe:
    def prepare(model: nn.Module) -> Callable[[models.Forward], Tensor]:
        optimizer = torch.optim.AdamW(model.parameters(), models.LR)
        settings = {"half_dtype": "bf16", "max_grad_norm": models.MAX_NORM, "verbosity": 0}
        amp.initialize(model, optimizer, opt_level="auto", **settings)

        @amp.train_step(model, optimizer, **options)
        def step(**batch: Tensor) -> Tensor:
            optimizer.zero_grad()
            loss = model(**batch).loss
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            return loss

        batch = architectures.build("bert", next(model.parameters()).device)[1]
        return lambda _: step(**batch)

    return prepare


def replayed_bert(device: torch.device, rounds: int) -> Iterator[Result]:
    """The target is 2.5 on an H100. A CPU has no graphs, and shows only that this runs."""
    title = f"bert{' (tiny)' if device.type == 'cpu' else ''}"
    theirs = models.alone(title, "bert", models.autocast, "eager", device, rounds)
    for mode in MODES[:2]:
        recipe = replayed(graph=device.type == "cuda", on_overflow=mode)
        ours = models.alone(title, "bert", recipe, "eager", device, rounds)
        if ours and theirs:
            times = {"autocast": theirs.seconds, "train_step": ours.seconds}
            work = f"{title}, train_step with {mode!r}"
            speed = ratio(work, "speed / eager autocast", times, "autocast", "train_step")
            yield replace(speed, detail=f"{speed.detail}; loss {theirs.loss:.2f} / {ours.loss:.2f}")


def train_step(device: torch.device, rounds: int) -> Iterator[Result]:
    yield from (decorator_cost if device.type == "cpu" else replayed_bert)(device, rounds)


SUITES = [train_step]
