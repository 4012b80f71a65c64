"""The report as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

import torch

from amp.diagnostics import advice, fp8
from amp.diagnostics.layers import Layer
from amp.diagnostics.recorder import Log
from amp.diagnostics.sample import Sample, Spread

MAX_ROWS = 8
HEADINGS = ("layer", "act. room", "act. under", "grad. room", "grad. under", "stalled")
FORMAT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def report(log: Log, recipe: advice.Recipe) -> str:
    found = advice.findings(log, recipe)
    paragraphs = ["\n".join(advice.summary(log))]
    for finding in found:
        paragraphs.append(
            _wrapped(finding.text) + (f"\n    {finding.line}" if finding.line else "")
        )
    if not found:
        paragraphs.append(advice.all_clear(log))
    if log.latest is not None:
        named = [finding.layer for finding in found if finding.layer is not None]
        paragraphs.append(_table(log.latest, named, recipe.half_dtype))
    if log.clean is not None and log.clean.fp8:
        paragraphs.append(fp8.table(log.clean.fp8, MAX_ROWS))
    return "\n\n".join(paragraphs)


def cells(sample: Sample, layer: Layer, dtype: torch.dtype) -> list[str]:
    """One row under `HEADINGS`."""
    row = [layer.name]
    for spread in sample.of(layer):
        if spread is None:
            row += "-", "-"
        elif spread.non_finite:
            row += "inf/NaN", "-"
        elif spread.zeros == 1:
            row += "all 0", "-"
        else:
            star = "" if spread.dtype == dtype else "*"
            row += f"{spread.headroom(dtype)}{star}", f"{spread.underflow(dtype):.1%}{star}"
    stalled = sample.stalled_share(layer)
    return [*row, "-" if stalled is None else f"{stalled:.1%}"]


def legend(dtype: torch.dtype) -> str:
    name = FORMAT_NAMES[dtype]
    return (
        f"room: doublings left before {name} overflows. under: share of the non-zero values below "
        f"{name}'s normal range. stalled: share of the updates that did not move a half weight. "
        f"*: the values are not held in {name}."
    )


def _table(sample: Sample, named: Sequence[Layer], dtype: torch.dtype) -> str:
    layers, shown = sample.layers, _worth_showing(sample, named, dtype)
    rows = [HEADINGS, *(cells(sample, layer, dtype) for layer in shown)]
    width = max(len(row[0]) for row in rows)
    lines = [row[0].ljust(width) + "".join(cell.rjust(13) for cell in row[1:]) for row in rows]
    title = (
        f"Step {sample.step}, {len(shown)} of {len(layers)} layers, loss scale {sample.scale:g}:"
    )
    return "\n".join([title, *lines, _wrapped(legend(dtype))])


def _worth_showing(sample: Sample, named: Sequence[Layer], dtype: torch.dtype) -> list[Layer]:
    """The neighbours of a fault, or else the layers closest to either end of the range."""
    layers = list(sample.layers)
    broken = any(spread.non_finite for spread in sample.spreads.values())
    if broken and (places := [layers.index(layer) for layer in named if layer in layers]):
        start = max(0, min(places[0] - MAX_ROWS // 2, len(layers) - MAX_ROWS))
        return layers[start : start + MAX_ROWS]

    def risk(spread: Spread | None) -> tuple[bool, float]:
        if spread is None:
            return False, 0.0
        room = spread.headroom(dtype)
        nearness = 0.0 if room is None else 2.0 ** -max(room, 0)
        share = max(bool(spread.non_finite), nearness, spread.underflow(dtype))
        return spread.dtype == dtype, share  # an fp32 value is in no danger yet

    def urgency(layer: Layer) -> tuple[bool, tuple[bool, float]]:
        return layer in named, max(map(risk, sample.of(layer)))

    return sorted(sorted(layers, key=urgency, reverse=True)[:MAX_ROWS], key=layers.index)


def _wrapped(text: str) -> str:
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)
