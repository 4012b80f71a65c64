"""Bytes per parameter, step time and final loss of the low-memory recipes, beside their peers."""

from __future__ import annotations

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

import amp
from amp.torch_internals.tensors import ignoring_subclasses
from benchmarks import tail_peers
from benchmarks.tail import gpt2_shapes
from benchmarks.timing import Contender, Result, now, race, ratio
from examples import gpt

STEPS, LR = 300, 2e-4
Prepare = Callable[[nn.Module], Any]  # converts the model, and returns its optimizer


def with_amp(opt_level: str, **settings: Any) -> Prepare:
    def prepare(model: nn.Module) -> Any:
        optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
        amp.initialize(
            model, optimizer, opt_level=opt_level, half_dtype="bf16", verbosity=0, **settings
        )
        return optimizer

    return prepare


def with_peer(make: Callable[..., Any]) -> Prepare:
    def prepare(model: nn.Module) -> Any:
        # The same forward for everyone: only the optimizers differ.
        amp.initialize(model, opt_level="O3", half_dtype="bf16", verbosity=0)
        return make(model.parameters(), lr=LR, betas=(0.9, 0.999), eps=1e-8, weight_decay=0.01)

    return prepare


def optimi(kahan: bool) -> Prepare:
    from optimi import AdamW

    return with_peer(lambda params, **options: AdamW(params, kahan_sum=kahan, **options))


def torchao() -> Prepare:
    from torchao.optim import _AdamW

    return with_peer(
        lambda params, **options: _AdamW(params, bf16_stochastic_round=True, **options)
    )


OURS = "O3 stochastic"
RECIPES = {
    "fp32": with_amp("O0"),
    "auto": with_amp("auto"),
    "O2": with_amp("O2"),
    "O2 no fp32 gradients": with_amp("O2", materialize_master_grads=False),
    "O2 compact": with_amp("O2", master_weights="compact"),
    "O3 plain": with_amp("O3"),
    OURS: with_amp("O3", stochastic_rounding=True),
}
PEERS = {
    "optimi Kahan": lambda: optimi(kahan=True),
    "optimi plain": lambda: optimi(kahan=False),
    "torchao stochastic": torchao,
}


@ignoring_subclasses
def tensor_bytes() -> int:
    gc.collect()
    tensors = [item for item in gc.get_objects() if torch.Tensor in type(item).__mro__]
    storages = [
        t.untyped_storage()
        for t in tensors
        if type(t).__module__.startswith(("torch.nn", "amp")) or type(t) is torch.Tensor
    ]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def scaled(loss: torch.Tensor, optimizer: Any) -> Any:
    if hasattr(optimizer, "_amp_stash"):
        return amp.scale_loss(loss, optimizer)
    return contextlib.nullcontext(loss)


def stepper(prepare: Prepare, device: torch.device, clips: bool = False) -> tuple[Contender, float]:
    """A timed tail on GPT-2's shapes, and the bytes per parameter held after it.

    With `clips`, torch clips the gradients of an optimizer that amp has not prepared.
    """
    before = tensor_bytes()
    model = tail_peers.weights(gpt2_shapes(), device)
    optimizer, loss = prepare(model), torch.zeros([], device=device)
    grads = tail_peers.scaled_gradients(model, model[0].dtype)

    def contender() -> float:
        amp.optim.engine.known.engines.clear()  # the other contenders are no part of this run
        optimizer.zero_grad()
        with scaled(loss, optimizer):
            for param, grad in zip(model, grads, strict=True):
                param.grad = grad
            start = now(device)
        if clips and not hasattr(optimizer, "_amp_stash"):
            nn.utils.clip_grad_norm_(model.parameters(), tail_peers.MAX_NORM, foreach=True)
        optimizer.step()
        return now(device) - start

    contender()
    return contender, (tensor_bytes() - before) / sum(param.numel() for param in model)


def final_loss(prepare: Prepare, device: torch.device) -> float:
    torch.manual_seed(0)
    text, model = gpt.read_text(None), gpt.GPT().to(device)
    split, optimizer = len(text) * 9 // 10, prepare(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    generator = torch.Generator().manual_seed(0)
    for _ in range(STEPS):
        optimizer.zero_grad()
        with scaled(gpt.batch_loss(model, text[:split], generator, str(device)), optimizer) as loss:
            loss.backward()
        optimizer.step()
        schedule.step()
    return gpt.held_out_loss(model, text[split:], str(device))


def recipes(device: torch.device, rounds: int) -> Iterator[Result]:
    prepares, contenders, held = dict(RECIPES), {}, {}
    for name, prepare in RECIPES.items():
        contenders[name], held[name] = stepper(prepare, device)
    for name, load in PEERS.items():
        try:
            contenders[name], held[name] = stepper(prepare := load(), device)
            prepares[name] = prepare
        except Exception as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    times = race(contenders, rounds)
    contenders.clear()

    losses = {name: final_loss(prepare, device) for name, prepare in prepares.items()}
    amp.reset()
    for name in prepares:
        work = f"{name}, {held[name]:.1f} bytes per parameter"
        if name != OURS:
            yield ratio(work, "tail time / O3 stochastic", times, name, OURS)
        if name != "fp32":
            detail = f"{losses[name]:.4f} / {losses['fp32']:.4f}"
            values = [losses[name] / losses["fp32"]]
            yield Result(work, "final loss / fp32", values, detail)


SUITES = [recipes]
