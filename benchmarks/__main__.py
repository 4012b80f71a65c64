"""Run the benchmarks, print a table, and write it and a plot to benchmarks/out."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path

import torch

import amp
from benchmarks import (
    architectures,
    auto,
    fp8,
    in_backward,
    low_bit,
    models,
    recipes,
    reference,
    report,
    tail,
    train_step,
    trainer,
    whole_step,
    wrappers,
)

_OF_STEPS = tail, whole_step, auto, recipes, reference, models, wrappers
_OF_FEATURES = trainer, train_step, low_bit, in_backward, fp8
SUITES = {
    suite.__name__: suite for module in (*_OF_STEPS, *_OF_FEATURES) for suite in module.SUITES
}


def default_suites(device: torch.device) -> list[str]:
    """At the size that a CPU can train them, the real architectures show only that they run."""
    return [name for name in SUITES if name != "model_steps" or device.type != "cpu"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--threads", default=2, type=int)
    parser.add_argument("--quick", action="store_true", help="5 rounds instead of 15")
    parser.add_argument("--out", default=Path(__file__).with_name("out"), type=Path)
    choices = {"models": architectures.MODELS, "recipes": models.RECIPES, "modes": models.MODES}
    for option, names in choices.items():
        parser.add_argument(
            f"--{option}", nargs="+", choices=names, default=list(names), help="for model_steps"
        )
    args = parser.parse_args(arguments)
    if args.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this torch sees no GPU; install a CUDA build, or use --device cpu")
    torch.set_num_threads(args.threads)

    title = report.machine(args.device)
    lines, results = [title, "", report.HEADER], []
    print(*lines, sep="\n", flush=True)
    for name in args.only or default_suites(args.device):
        options = {key: getattr(args, key) for key in choices} if name == "model_steps" else {}
        torch.manual_seed(0)
        for result in SUITES[name](args.device, 5 if args.quick else 15, **options):
            results.append(result)
            lines.append(report.row(result))
            print(lines[-1], flush=True)
        amp.reset()

    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "results.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        report.plot(results, title, args.out / "results.png")
    else:
        print("No plot: matplotlib is not installed.")
    print(f"\nWritten to {args.out}")


if __name__ == "__main__":
    main()
