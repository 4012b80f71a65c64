"""What the safety of opt_level="auto" costs, against O2 in bf16, on four real architectures."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import amp
from benchmarks import architectures
from benchmarks.recipes import tensor_bytes
from benchmarks.timing import Result, race, ratio, timed
from benchmarks.whole_step import switched_on, within

LEVELS = ("auto", "O2")
ON_A_CPU = 4  # times the tiny size


class Run:
    def __init__(self, name: str, level: str, device: torch.device) -> None:
        self.model, self.batch = architectures.build(name, device, ON_A_CPU)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        settings: dict[str, Any] = {"half_dtype": "bf16", "max_grad_norm": 1.0, "verbosity": 0}
        amp.initialize(self.model, self.optimizer, opt_level=level, **settings)
        amp.reset()
        self.on = functools.partial(switched_on, device, level, torch.bfloat16)

    def step(self, passes: int = 1) -> None:
        self.optimizer.zero_grad()
        for _ in range(passes):
            with amp.scale_loss(self.model(**self.batch).loss, self.optimizer) as scaled:
                scaled.backward()
        self.optimizer.step()


def activation_bytes(model: nn.Module, batch: architectures.Batch) -> int:
    """Of what autograd saves, apart from the weights."""
    saved: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**batch)
    own = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in own)


def bytes_held(name: str, device: torch.device) -> Iterator[Result]:
    before = tensor_bytes()
    run = Run(name, "auto", device)
    before += sum(t.nbytes for t in {*run.batch.values(), *run.model.buffers()})
    size = sum(weight.numel() for weight in run.model.parameters())
    for passes, label in [(1, "one backward"), (2, "accumulation")]:
        with run.on():
            run.step(passes)
        held = (tensor_bytes() - before) / size
        yield Result(f"{name}, auto, {label}", "bytes per parameter", [held])


def auto_against_o2(device: torch.device, rounds: int) -> Iterator[Result]:
    for name in architectures.MODELS:
        yield from bytes_held(name, device)
        runs, sizes = {level: Run(name, level, device) for level in LEVELS}, {}
        for level, run in runs.items():
            with run.on():
                sizes[level] = activation_bytes(run.model, run.batch)
        detail = " / ".join(f"{level} {sizes[level] / 2**20:.1f} MiB" for level in LEVELS)
        yield Result(name, "activation bytes / O2", [sizes["auto"] / sizes["O2"]], detail)
        steps = {level: within(run.on, timed(run.step, device)) for level, run in runs.items()}
        yield ratio(name, "step time / O2", race(steps, 2 * rounds), *LEVELS)


SUITES = [auto_against_o2]
