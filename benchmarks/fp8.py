"""fp8 linear layers: the emulated loss, the host's time, and on a GPU the speed beside torchao."""

from __future__ import annotations

import functools
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import amp
from amp.casting.fp8.devices import has_fp8
from amp.kernels import fp8_casts
from benchmarks import architectures, models
from benchmarks.timing import Contender, Result, race, ratio, timed
from examples import gpt

STEPS, CALLS = 300, 20


def fp8_loss(device: torch.device, rounds: int) -> Iterator[Result]:
    """examples/gpt.py with its defaults."""
    text = gpt.read_text(None)
    for level in ("auto", "O1"):
        settings: dict[str, Any] = {"opt_level": level, "half_dtype": "bf16", "progress": False}
        losses = []
        for option in (amp.Fp8(emulate=True), False):
            losses.append(gpt.train(text, STEPS, 2e-3, str(device), fp8=option, **settings))
            amp.reset()
        detail = "fp8 {:.4f} / bf16 {:.4f}".format(*losses)
        work = f"GPT example, {level}, emulated fp8"
        yield Result(work, "held-out loss / bf16", [losses[0] / losses[1]], detail)


class Layers(nn.Module):
    """So small that the device takes no time. With `shares`, they all read one input."""

    def __init__(self, shares: bool, count: int = 6) -> None:
        super().__init__()
        self.shares = shares
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(count))

    def forward(self, xs: list[Tensor]) -> list[Tensor]:
        return [layer(xs[0 if self.shares else i]) for i, layer in enumerate(self.layers)]


def _passes(device: torch.device, option: Any, shares: bool, steps: bool) -> Callable[[], None]:
    model = Layers(shares).to(device)
    amp.initialize(model, opt_level="auto", fp8=option, widen_half_compute=False, verbosity=0)
    weights = list(model.parameters())
    xs = [weights[0].new_ones(1, 16, 16).requires_grad_() for _ in weights]
    wanted, grads = [*weights, *xs[: 1 if shares else None]], [torch.ones(1, 16, 16, device=device)]

    def run() -> None:
        for _ in range(CALLS):
            torch.autograd.grad(model(xs), wanted, grads * len(xs))
            if steps:
                torch.autograd.graph.increment_version(weights)

    return run


def _on_processor(work: Callable[[], None]) -> Contender:
    """Unlike the wall clock, it leaves out the time that other programs get."""

    def contender() -> float:
        start = time.thread_time()
        work()
        return time.thread_time() - start

    return contender


def fp8_host(device: torch.device, rounds: int) -> Iterator[Result]:
    """Forward and backward of one layer."""
    option = amp.Fp8(emulate=True)
    cases = {
        "bf16": (False, False, True),
        "fp8": (option, False, True),
        "fp8, shared input": (option, True, True),
        "fp8, shared input, accumulation": (option, True, False),
    }
    clock = _on_processor if device.type == "cpu" else functools.partial(timed, device=device)
    contenders = {name: clock(_passes(device, *case)) for name, case in cases.items()}
    times = race(contenders, rounds, warm_up=1)
    for name, seconds in times.items():
        each = [total * 1e3 / CALLS / len(Layers(False).layers) for total in seconds]
        yield Result(f"Tiny linear layer, {name}", "ms of host time", each)


def _has_fp8(device: torch.device, suite: str) -> bool:
    if not has_fp8(device):
        print(f"{suite} is left out: {device} has no fp8 products.", file=sys.stderr)
    return has_fp8(device)


def fp8_cast(
    device: torch.device, rounds: int, shape: tuple[int, int] = (16384, 14336)
) -> Iterator[Result]:
    """A cast reads its input twice and writes two bytes; a copy reads and writes it once."""
    for dtype in (torch.bfloat16, torch.float32) if _has_fp8(device, "fp8_cast") else ():
        x = torch.randn(shape, device=device, dtype=dtype)
        work = {
            "cast": functools.partial(fp8_casts.natively, x, fp8_casts.E4M3, True, True),
            "copy": functools.partial(torch.empty_like(x).copy_, x),
        }
        contenders = {name: timed(_repeated(run), device) for name, run in work.items()}
        name = f"Cast to fp8, {str(dtype).removeprefix('torch.')}"
        speed = ratio(name, "bandwidth / copy", race(contenders, rounds), "copy", "cast")
        moved = (dtype.itemsize + 1) / dtype.itemsize
        yield replace(speed, values=[value * moved for value in speed.values])


def _repeated(run: Callable[[], object]) -> Callable[[], None]:
    def repeat() -> None:
        for _ in range(20):
            run()

    return repeat


def llama_8b_layers(hf: Any, tiny: int) -> tuple[nn.Module, architectures.Batch]:
    """Eight of them, on 8,192 tokens."""
    words, width, layers = (256, 64, 1) if tiny else (32000, 4096, 8)
    config = hf.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    ids = torch.randint(words, (2, 16) if tiny else (8, 1024))
    return hf.LlamaForCausalLM(config), {"input_ids": ids, "labels": ids}


def with_torchao(model: nn.Module) -> Callable[[models.Forward], Tensor]:
    """Its layers, all but the head, over the same weights and optimizer as ours."""
    from torchao import float8

    config = float8.Float8LinearConfig(emulate=next(model.parameters()).is_cpu)
    float8.convert_to_float8_training(
        model, config=config, module_filter_fn=lambda _, name: name != "lm_head"
    )
    return models.with_amp("O2", master_weights="compact", materialize_master_grads=False)(model)


def fp8_llama(device: torch.device, rounds: int) -> Iterator[Result]:
    recipes = {"auto": models.with_amp("auto"), "auto, fp8": models.with_amp("auto", fp8=True)}
    if importlib.util.find_spec("torchao"):
        recipes["torchao"] = with_torchao
    name = llama_8b_layers.__name__

    def measured(label: str, recipe: models.Recipe, mode: str) -> models.Figures | None:
        with mock.patch.dict(architectures.MODELS, {name: llama_8b_layers}):
            return models.alone(label, name, recipe, mode, device, rounds)

    for mode in models.MODES if _has_fp8(device, "fp8_llama") else ():
        title = f"8 layers of Llama-8B, {mode}"
        theirs = measured(title, models.autocast, mode)
        for label, recipe in recipes.items():
            if theirs and (ours := measured(f"{title}, {label}", recipe, mode)):
                times = {"autocast": theirs.seconds, label: ours.seconds}
                speed = ratio(f"{title}, {label}", "speed-up, autocast", times, "autocast", label)
                rest = f"{ours.peak / 2**30:.1f} GiB; loss {ours.loss:.2f} / {theirs.loss:.2f}"
                yield replace(speed, detail=f"{speed.detail}; {rest}")


SUITES = [fp8_loss, fp8_host, fp8_cast, fp8_llama]
