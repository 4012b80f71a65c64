"""What `amp.monitor` returns."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from amp.diagnostics import fp8, page, text
from amp.diagnostics.advice import Recipe
from amp.diagnostics.recorder import Log, Recorder
from amp.optim.engine import Engine


class Monitor:
    """Records until it is closed or dropped. Reading from it waits for the device."""

    def __init__(
        self, models: Sequence[nn.Module], engine: Engine, recipe: Recipe, every: int
    ) -> None:
        self._recipe = recipe
        recorder = Recorder(models, engine, every)
        self._source: Recorder | Log = recorder
        weakref.finalize(self, recorder.close)

    def report(self) -> str:
        """What went wrong first, a line that should cure it, and the layers most at risk."""
        return text.report(self._log(), self._recipe)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report, with plots and every layer, as one self-contained page."""
        Path(path).write_text(page.page(self._log(), self._recipe), encoding="utf-8")

    def scalars(self) -> dict[str, float]:
        """Finite numbers for a logger. Those of layers are from the last clean, watched step."""
        log, dtype = self._log(), self._recipe.half_dtype
        values: dict[str, float | None] = {"steps": log.steps, "skipped": log.skips}
        for loss_id, history in sorted(log.scales.items()):
            values[f"loss{loss_id}/scale"] = history.scale
            values[f"loss{loss_id}/skipped"] = history.skips
        if (sample := log.clean) is not None:
            values["sampled_step"] = sample.step
            for (layer, series), spread in sample.spreads.items():
                values[f"{series.value}_headroom/{layer.name}"] = spread.headroom(dtype)
                values[f"{series.value}_underflow/{layer.name}"] = spread.underflow(dtype)
                values[f"{series.value}_zeros/{layer.name}"] = spread.zeros
            for layer in sample.stalled:
                values[f"stalled/{layer.name}"] = sample.stalled_share(layer)
            values |= fp8.scalars(sample.fp8)
        return {name: float(value) for name, value in values.items() if value is not None}

    def close(self) -> None:
        """Stop recording and leave the model as it was. What was recorded can still be read."""
        if isinstance(self._source, Recorder):
            self._source.close()

    def __enter__(self) -> Monitor:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the records so far, and is closed."""
        return {"_recipe": self._recipe, "_source": self._log()}

    def _log(self) -> Log:
        return self._source.log() if isinstance(self._source, Recorder) else self._source
