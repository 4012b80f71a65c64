"""`optimizer_state` beside other low-bit optimizers: bytes, tail time, decay and held-out loss."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

import amp
from benchmarks import recipes, tail_peers
from benchmarks.recipes import Prepare, with_amp, with_peer
from benchmarks.timing import Result, race, ratio
from examples import gpt

OURS = "O3 stochastic, 8-bit"
SEEDS, GPT_STEPS, TUNING_STEPS = 3, 300, 30
LOUD_STEPS, QUIET_STEPS = 1000, 4000

_O3 = {"opt_level": "O3", "stochastic_rounding": True}
SETTINGS: dict[str, dict[str, Any]] = {
    OURS: {**_O3, "optimizer_state": "8bit"},
    "compact, 8-bit": {"opt_level": "auto", "optimizer_state": "8bit"},
    "compact, bf16": {"opt_level": "auto", "optimizer_state": "bf16"},
}


def torchao() -> Prepare:
    from torchao.optim import AdamW8bit

    return with_peer(lambda params, **more: AdamW8bit(params, bf16_stochastic_round=True, **more))


def bitsandbytes() -> Prepare:
    from bitsandbytes.optim import AdamW8bit

    return with_peer(AdamW8bit)


def flashoptim() -> Prepare:
    if not torch.cuda.is_available():
        raise RuntimeError("it needs a GPU")
    from flashoptim import FlashAdamW

    return with_peer(FlashAdamW)


PEERS: dict[str, Callable[[], Prepare]] = {
    "torchao 8-bit": torchao,
    "bitsandbytes 8-bit": bitsandbytes,
    "optimi Kahan": lambda: recipes.optimi(kahan=True),
    "flashoptim": flashoptim,
}


def ours(**more: Any) -> dict[str, Prepare]:
    return {name: with_amp(**settings, **more) for name, settings in SETTINGS.items()}


def for_everyone(own: Mapping[str, Prepare], work: Callable[[Prepare], Any]) -> dict[str, Any]:
    found = {name: work(prepare) for name, prepare in own.items()}
    for name, load in PEERS.items():
        try:
            found[name] = work(load())
        except Exception as error:
            print(f"{name} is left out: {error}", file=sys.stderr)
    return found


def stock(model: nn.Module) -> torch.optim.Optimizer:
    return tail_peers.FUSED_ADAMW(model.parameters(), lr=recipes.LR)


def state_tails(device: torch.device, rounds: int) -> Iterator[Result]:
    """Everyone clips: amp by `max_grad_norm`, and the others with torch's function."""
    own = {**ours(max_grad_norm=tail_peers.MAX_NORM), "stock fp32": stock}
    found = for_everyone(own, lambda prepare: recipes.stepper(prepare, device, clips=True))
    times = race({name: contender for name, (contender, _) in found.items()}, rounds)
    for name, (_, held) in found.items():
        yield Result(name, "bytes per parameter", [held])
        if name != OURS:
            yield ratio(name, f"tail time / {OURS}", times, name, OURS)


def late_step_size(prepare: Prepare, device: torch.device) -> float:
    """The median step of the quiet elements, long after 31 of 32 gradients have shrunk tenfold."""
    model = nn.ParameterList([torch.zeros(64, 64, device=device)])
    optimizer, (weight,) = prepare(model), model
    generator, sizes = torch.Generator().manual_seed(0), []
    is_quiet = (torch.arange(64 * 64) % 32 != 0).view(64, 64)
    for step in range(LOUD_STEPS + QUIET_STEPS):
        grad = torch.randn(64, 64, generator=generator)
        grad = torch.where(is_quiet & (step >= LOUD_STEPS), grad / 10, grad)
        with torch.no_grad():
            weight.zero_()  # so that it is the step afterwards, in any dtype
        weight.grad = grad.to(weight)
        optimizer.step()
        if step >= LOUD_STEPS + QUIET_STEPS - 100:
            sizes.append(float(weight.detach().cpu()[is_quiet].abs().median()))
    return statistics.mean(sizes)


def state_decay(device: torch.device, rounds: int) -> Iterator[Result]:
    own = {"stock fp32": stock, OURS: ours()[OURS]}
    sizes = for_everyone(own, lambda prepare: late_step_size(prepare, device))
    exact = sizes.pop("stock fp32")
    for name, size in sizes.items():
        yield Result(name, "late step size / fp32", [size / exact])


def losses(work: str, train: Callable[..., float], seeds: int) -> Iterator[Result]:
    exact = [train(seed=seed, opt_level="O0") for seed in range(seeds)]
    early = {f"{OURS}, in backward": {**SETTINGS[OURS], "update_in_backward": True}}
    for name, settings in (SETTINGS | early).items():
        found = [train(seed=seed, half_dtype="bf16", **settings) for seed in range(seeds)]
        pairs = list(zip(found, exact, strict=True))
        detail = ", ".join(f"{own:.4f} / {other:.4f}" for own, other in pairs)
        yield Result(f"{work}, {name}", "held-out loss / fp32", [a / b for a, b in pairs], detail)


def state_quality(device: torch.device, rounds: int) -> Iterator[Result]:
    text = gpt.read_text(None)

    def train(**settings: Any) -> float:
        amp.reset()
        return gpt.train(text, GPT_STEPS, 2e-3, str(device), progress=False, **settings)

    yield from losses("GPT", train, SEEDS)


def state_finetune(device: torch.device, rounds: int) -> Iterator[Result]:
    try:
        from examples import finetune

        tokenizer = finetune.AutoTokenizer.from_pretrained(finetune.MODEL)
    except (ImportError, OSError) as error:
        print(f"The fine-tune is left out: {error}", file=sys.stderr)
        return
    ids = tokenizer(finetune.read_text(None), verbose=False)["input_ids"]
    rows: Tensor = finetune.to_rows(ids).to(device)

    def train(seed: int, **settings: Any) -> float:
        amp.reset()
        model = finetune.AutoModelForCausalLM.from_pretrained(finetune.MODEL, dtype=torch.float32)
        return finetune.train(model.to(device), rows, TUNING_STEPS, 5e-5, False, **settings)

    yield from losses("DistilGPT2", train, seeds=1)


SUITES = [state_tails, state_decay, state_quality, state_finetune]
