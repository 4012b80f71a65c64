"""The report as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from html import escape

from amp.diagnostics import advice, fp8, plots, text
from amp.diagnostics.recorder import Log

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>amp monitor</title>
<style>
:root { --paper: #fff; --ink: #1c2430; --soft: #5b6675; --line: #dfe4ea; --band: #d9ecdf;
  --cell: #1f5fbf; --bad: #d1332e; --wash: #fdeeec; }
@media (prefers-color-scheme: dark) {
  :root { --paper: #14181e; --ink: #e6eaf0; --soft: #a2adbb; --line: #2c343f; --band: #22402d;
    --cell: #6aa7ff; --bad: #ff6b63; --wash: #3a1f1f; }
}
body { max-width: 960px; margin: 20px auto; padding: 0 20px; background: var(--paper);
  color: var(--ink); font: 14px/1.45 system-ui, sans-serif; overflow-wrap: anywhere; }
h1 { font-size: 20px; margin: 0 0 4px; }
h2 { font-size: 15px; margin: 16px 0 4px; }
p { margin: 2px 0; color: var(--soft); }
.finding { margin: 12px 0; padding: 8px 14px; border-left: 4px solid var(--bad);
  background: var(--wash); }
.clear { margin: 12px 0; padding: 8px 14px; background: var(--band); }
code, .name, td:first-child { font-family: ui-monospace, monospace; }
code { display: block; margin-top: 4px; font-weight: 600; }
svg { display: block; width: 100%; font-size: 11px; fill: var(--soft); }
.strong { fill: var(--ink); font-weight: 700; }
.scale { fill: none; stroke: var(--cell); stroke-width: 2; }
.grid { fill: var(--line); }
.edge { fill: var(--soft); fill-opacity: .5; }
.band { fill: var(--band); }
.cell { fill: var(--cell); shape-rendering: crispEdges; }
.bad { fill: var(--bad); shape-rendering: crispEdges; }
.named { fill: var(--wash); }
table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 2px 8px; border-bottom: 1px solid var(--line); text-align: right; }
th:first-child, td:first-child { text-align: left; }
</style>
<h1>amp monitor</h1>
"""


def page(log: Log, recipe: advice.Recipe) -> str:
    return _HEAD + "\n".join(_body(log, recipe)) + "\n</html>\n"


def _body(log: Log, recipe: advice.Recipe) -> Iterator[str]:
    yield from (_tag("p", line) for line in advice.summary(log))
    found = advice.findings(log, recipe)
    for finding in found:
        line = _tag("code", finding.line) if finding.line else ""
        yield f'<div class="finding">{escape(finding.text)}{line}</div>'
    if not found:
        yield f'<div class="clear">{escape(advice.all_clear(log))}</div>'
    for loss_id, history in sorted(log.scales.items()):
        yield _tag("h2", f"Scale of loss {loss_id}")
        yield plots.scale_plot(history, log.steps)
    if (sample := log.latest) is None:
        return
    yield _tag("h2", f"Magnitudes at step {sample.step}, in forward order")
    yield plots.exponent_map(sample, {f.layer for f in found if f.layer is not None})
    yield _tag("h2", f"Layers at step {sample.step}")
    yield _tag("p", text.legend(recipe.half_dtype))
    yield "<table>" + _row("th", text.HEADINGS)
    yield from (_row("td", text.cells(sample, layer, recipe.half_dtype)) for layer in sample.layers)
    yield "</table>"
    if log.clean is not None and log.clean.fp8:
        yield _tag("p", fp8.LEGEND) + "<table>" + _row("th", fp8.HEADINGS)
        yield "".join(_row("td", row) for row in fp8.rows(log.clean.fp8)) + "</table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(_tag(tag, cell) for cell in cells)}</tr>"


def _tag(tag: str, content: str) -> str:
    return f"<{tag}>{escape(content)}</{tag}>"
