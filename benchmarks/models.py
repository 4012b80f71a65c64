"""Whole steps of real architectures against torch.autocast: time and peak memory.

Every recipe runs in bf16, clips to norm 1 and uses AdamW. They run one after another, not
interleaved: several Llamas do not fit on one GPU, and switching amp off drops compiled code.
"""

from __future__ import annotations

import functools
import gc
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import amp
from benchmarks import architectures
from benchmarks.timing import Result, race, ratio, timed
from benchmarks.whole_step import peak_bytes

LR, MAX_NORM = 1e-4, 1.0
STEPS_IN_A_ROW = 4  # between two waits for the device, so that the host can run ahead

Forward = Callable[[], Tensor]  # gives the loss
Recipe = Callable[[nn.Module], Callable[[Forward], Tensor]]  # prepares a model, gives its step


def autocast(model: nn.Module) -> Callable[[Forward], Tensor]:
    params = list(model.parameters())
    optimizer = torch.optim.AdamW(params, LR, fused=True)

    def step(forward: Forward) -> Tensor:
        with torch.autocast(params[0].device.type, torch.bfloat16):
            loss = forward()
        loss.backward()
        nn.utils.clip_grad_norm_(params, MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def with_amp(level: str, **settings: Any) -> Recipe:
    settings = {"half_dtype": "bf16", "max_grad_norm": MAX_NORM, "verbosity": 0, **settings}

    def prepare(model: nn.Module) -> Callable[[Forward], Tensor]:
        optimizer = torch.optim.AdamW(model.parameters(), LR)
        amp.initialize(model, optimizer, opt_level=level, **settings)

        def step(forward: Forward) -> Tensor:
            loss = forward()
            with amp.scale_loss(loss, optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    return prepare


# A new recipe is one more line here.
RECIPES: dict[str, Recipe] = {
    "auto": with_amp("auto"),
    "O1": with_amp("O1"),
    "O2": with_amp("O2"),
    "O2-compact": with_amp("O2", master_weights="compact", materialize_master_grads=False),
    "O3-stochastic": with_amp("O3", stochastic_rounding=True),
}
MODES = ("eager", "compiled")


class Figures(NamedTuple):
    seconds: list[float]  # of one step, in each round
    peak: int
    loss: float  # at the end, to show that the recipes did the same work


def measure(name: str, recipe: Recipe, mode: str, device: torch.device, rounds: int) -> Figures:
    @functools.cache
    def prepared() -> Callable[[], Tensor]:
        model, batch = architectures.build(name, device)
        train = recipe(model)
        network = torch.compile(model) if mode == "compiled" else model
        return lambda: train(lambda: network(**batch).loss)

    def step() -> Tensor:
        return prepared()()

    if device.type == "cuda":
        others = torch.cuda.memory_allocated(device)
        step(), step()  # what compiling and cuDNN's search take is no part of training
        peak = torch.cuda.memory_allocated(device) - others + peak_bytes(step, device)
    else:  # here only a profiler counts memory, so it has to see the model being built
        peak = peak_bytes(step, device)
    steps = timed(lambda: [step() for _ in range(STEPS_IN_A_ROW)], device)
    seconds = [total / STEPS_IN_A_ROW for total in race({name: steps}, rounds, warm_up=1)[name]]
    loss = float(step())
    if not math.isfinite(loss):
        raise RuntimeError(f"{name}'s loss is {loss}, and skipped steps would flatter the result")
    return Figures(seconds, peak, loss)


def alone(label: str, *arguments: Any) -> Figures | None:
    """`measure`, with nothing left of the run before: amp patches torch for the whole process."""
    amp.reset()
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
    searches, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        return measure(*arguments)
    except torch.OutOfMemoryError:
        print(f"{label} is left out: it does not fit in the device's memory.", file=sys.stderr)
        return None
    finally:
        torch.backends.cudnn.benchmark = searches
        amp.reset()


def model_steps(
    device: torch.device,
    rounds: int,
    models: Sequence[str] = tuple(architectures.MODELS),
    recipes: Sequence[str] = tuple(RECIPES),
    modes: Sequence[str] = MODES,
) -> Iterator[Result]:
    for name, mode in [(name, mode) for mode in modes for name in models]:
        title = f"{name}{' (tiny)' if device.type == 'cpu' else ''}, {mode}"
        theirs = alone(title, name, autocast, mode, device, rounds)
        if theirs is None:
            continue
        for recipe in recipes:
            work = f"{title}, {recipe}"
            if ours := alone(work, name, RECIPES[recipe], mode, device, rounds):
                times = {recipe: ours.seconds, "autocast": theirs.seconds}
                speed = ratio(work, "time / autocast", times, recipe, "autocast")
                losses = f"loss {ours.loss:.2f} / {theirs.loss:.2f}"
                yield replace(speed, detail=f"{speed.detail}; {losses}")
                detail = f"{ours.peak / 2**20:,.1f} MiB / {theirs.peak / 2**20:,.1f} MiB"
                yield Result(work, "peak memory / autocast", [ours.peak / theirs.peak], detail)


SUITES = [model_steps]
