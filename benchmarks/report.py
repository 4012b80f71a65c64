"""The table and the plot."""

from __future__ import annotations

import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

import amp
from benchmarks.timing import Result

HEADER = "| Work | Measure | Median | Quartiles | From |\n|---|---|---|---|---|"


def machine(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name, family = (re.search(rf"{key}\s*: (.*)", text) for key in ("model name", "cpu family"))
    cpu = f"{name[1]} (family {family[1]})" if name and family else platform.processor()
    gpu = f"{torch.cuda.get_device_name(device)}, " if device.type == "cuda" else ""
    return (
        f"{gpu}{cpu}, {torch.get_num_threads()} threads, back end {amp.kernels.backend(device)}, "
        f"torch {torch.__version__}"
    )


def row(result: Result) -> str:
    spread = "{:.2f} to {:.2f}".format(*result.quartiles) if len(result.values) > 1 else ""
    cells = [
        result.work,
        result.measure,
        f"{result.median:.3f}" if len(result.values) == 1 else f"{result.median:.2f}",
        spread,
        result.detail,
    ]
    return f"| {' | '.join(cells)} |"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.2 + 0.24 * len(results)), layout="constrained")
    axes = figure.subplots()
    for y, result in enumerate(results):
        axes.plot(result.quartiles, [y, y], color="tab:blue", linewidth=3)
        axes.plot(result.median, y, "o", color="tab:blue")
    axes.set_yticks(range(len(results)), [f"{r.work}: {r.measure}" for r in results], fontsize=8)
    axes.set(xscale="log", ylim=(len(results), -1), xlabel="ratio: median and quartiles")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.grid(axis="x", alpha=0.3)
    figure.suptitle(title, fontsize=9)
    figure.savefig(path, dpi=110)
