"""`update_in_backward` in whole steps of a GPT: bytes and time, beside optimi's release."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from benchmarks import low_bit, tail_peers
from benchmarks.recipes import Prepare, tensor_bytes, with_amp, with_peer
from benchmarks.timing import Result, race, ratio, timed
from benchmarks.whole_step import peak_bytes
from examples import gpt

WIDTH, LAYERS, TOKENS = 512, 8, 32  # few tokens, so that activations hide nothing
EARLY = ", in backward"


def optimi() -> Prepare:
    from optimi import AdamW, prepare_for_gradient_release

    def prepare(model: nn.Module) -> Any:
        optimizer = with_peer(lambda p, **more: AdamW(p, gradient_release=True, **more))(model)
        prepare_for_gradient_release(model, optimizer)
        return optimizer

    return prepare


def contenders() -> dict[str, Prepare]:
    found = {}
    for name in (low_bit.OURS, "compact, 8-bit"):
        settings = {**low_bit.SETTINGS[name], "max_grad_norm": tail_peers.MAX_NORM}
        found[name] = with_amp(**settings)
        found[name + EARLY] = with_amp(**settings, update_in_backward=True)
    return found | {"optimi Kahan, released, unclipped": optimi()}


def measured(prepare: Prepare, device: torch.device) -> tuple[Callable[[], None], float, float]:
    """A step, and the bytes per parameter: held when its backward ends, and at the peak."""
    before, models = tensor_bytes(), []
    ids = torch.randint(256, (1, TOKENS), device=device)

    def step(then: Callable[[], None] = lambda: None) -> None:
        if not models:  # here, so that the profiler sees every allocation
            torch.set_default_dtype(torch.bfloat16)  # or the peak would be that of fp32 weights
            model = gpt.GPT(WIDTH, LAYERS).to(device)
            torch.set_default_dtype(torch.float32)
            models.extend([model, prepare(model)])
        model, optimizer = models
        model(ids).float().square().mean().backward()
        then()
        optimizer.step()
        optimizer.zero_grad()

    peak, held = peak_bytes(step, device), []

    def count() -> None:
        grads = [param.grad for param in models[0].parameters()]  # now Python knows of them
        held.append(tensor_bytes() - before)
        del grads

    step(count)
    size = sum(param.numel() for param in models[0].parameters())
    return step, held[0] / size, peak / size


def in_backward(device: torch.device, rounds: int) -> Iterator[Result]:
    found = {name: measured(prepare, device) for name, prepare in contenders().items()}
    times = race({name: timed(step, device) for name, (step, *_) in found.items()}, rounds)
    for name, (_, held, peak) in found.items():
        yield Result(name, "bytes per parameter, held", [held])
        yield Result(name, "bytes per parameter, peak", [peak])
        if name != low_bit.OURS:
            yield ratio(name, f"step time / {low_bit.OURS}", times, name, low_bit.OURS)


SUITES = [in_backward]
