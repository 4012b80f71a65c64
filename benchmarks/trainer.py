"""A step of transformers' Trainer on amp, against the same Trainer with `bf16=True`."""

from __future__ import annotations

import gc
import statistics
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

import amp
from benchmarks.recipes import tensor_bytes
from benchmarks.timing import Result, now, race, ratio
from benchmarks.whole_step import peak_bytes

# Width, layers, rows of a batch, and tokens of a row. The narrow one shows the cost of Python.
SIZES = {
    "cpu": {"narrow Llama": (32, 8, 1, 16), "Llama": (256, 4, 4, 64)},
    "cuda": {"narrow Llama": (32, 8, 1, 16), "Llama": (2048, 8, 8, 1024)},
}
VOCABULARY, WARM_UP, TIMED = 2048, 2, 3
AUTO = {"opt_level": "auto", "half_dtype": "bf16", "verbosity": 0}
# On a CPU without bf16 arithmetic, amp's own products are most of the gain. The rival has torch's.
RECIPES = {"auto": AUTO, "auto, torch's products": AUTO | {"widen_half_compute": False}}


def train(options: Any, size: tuple[int, ...], device: torch.device, **events: Any) -> None:
    """A short run with the Trainer's defaults: fused AdamW, clipping, no accumulation."""
    import transformers
    from accelerate.state import AcceleratorState

    from amp.integrations.transformers import Trainer

    width, layers, rows, tokens = size
    torch.manual_seed(0)
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    shape |= {"vocab_size": VOCABULARY, "num_attention_heads": max(width // 64, 1)}
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (64, tokens))]
    settings = {"per_device_train_batch_size": rows, "max_steps": WARM_UP + TIMED}
    settings |= {"bf16": options is None, "use_cpu": device.type == "cpu", "save_strategy": "no"}
    kind = transformers.Trainer if options is None else partial(Trainer, amp=options)
    try:
        with tempfile.TemporaryDirectory() as folder:
            args = transformers.TrainingArguments(folder, disable_tqdm=True, **settings)
            model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape))
            trainer = kind(model, args, train_dataset=data)
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.add_callback(type("Watch", (transformers.TrainerCallback,), events))
            trainer.train()
    finally:
        amp.reset()  # it patches torch for the whole process, and the rival must run without
        AcceleratorState._reset_state(reset_partial_state=True)


def seconds(options: Any, size: tuple[int, ...], device: torch.device) -> float:
    """From the end of one step to the end of the next."""
    ends: list[float] = []
    train(options, size, device, on_step_end=lambda *_, **__: ends.append(now(device)))
    return statistics.median(
        b - a for a, b in zip(ends[WARM_UP - 1 :], ends[WARM_UP:], strict=False)
    )


def held_bytes(options: Any, size: tuple[int, ...], device: torch.device) -> int:
    """Weights, masters, gradients and the optimizer's state, just after the last update."""
    counts = [tensor_bytes()]

    def count(_: Any, args: Any, state: Any, control: Any, model: Any, **__: Any) -> None:
        if state.global_step == args.max_steps - 1:
            grads = [param.grad for param in model.parameters()]  # the collector sees only these
            counts.append(tensor_bytes())
            del grads

    train(options, size, device, on_optimizer_step=count)
    return counts[1] - counts[0]


def most_bytes(options: Any, size: tuple[int, ...], device: torch.device) -> int:
    """Over a whole run, activations included."""

    def run() -> None:
        train(options, size, device)
        gc.collect()  # a Trainer refers to itself

    gc.collect()
    return peak_bytes(run, device)


def trainer_step(device: torch.device, rounds: int) -> Iterator[Result]:
    recipes = RECIPES if device.type == "cpu" else {"auto": AUTO}
    for name, size in SIZES[device.type].items():
        everyone = {"bf16=True": None, **recipes}
        runs = {label: partial(seconds, each, size, device) for label, each in everyone.items()}
        times = race(runs, rounds, warm_up=0)
        for label in recipes:
            yield ratio(f"Trainer, {name}, {label}", "time / bf16=True", times, label, "bf16=True")

    for measure, count in (("bytes held", held_bytes), ("peak memory", most_bytes)):
        ours, rival = (count(options, size, device) for options in (AUTO, None))
        detail = f"auto {ours / 2**20:.1f} MiB / bf16=True {rival / 2**20:.1f} MiB"
        yield Result(f"Trainer, {name}, auto", f"{measure} / bf16=True", [ours / rival], detail)


SUITES = [trainer_step]
