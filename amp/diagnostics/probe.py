"""Measures the forward of one step, and nothing else."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from amp.diagnostics.hooks import ForwardHooks
from amp.diagnostics.layers import Layer, survey
from amp.diagnostics.sample import Event, Place, Stage
from amp.diagnostics.trace import MAX_ENTRIES, readable, tensors_in
from amp.torch_internals import diagnostics as internals


class Probe:
    """Has its hooks on the models until it is closed."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.sites = survey(models)
        self._places: list[tuple[Place, int]] = []  # with the number of tensors seen there
        self._extremes: list[Tensor] = []
        self._half_outputs: list[int] = []  # places in `_extremes`
        self._running: list[Layer] = []
        self._hooks = ForwardHooks()
        self._hooks.attach(self.sites, self)

    def close(self) -> None:
        self._hooks.detach()

    def enter(self, layer: Layer, training: bool, inputs: Any) -> None:
        self._note(Place(Stage.INPUT, layer, self._running[-1] if self._running else None), inputs)
        self._running.append(layer)

    def leave(self, layer: Layer, output: Any) -> None:
        del self._running[-1:]
        self._note(Place(Stage.OUTPUT, layer, layer), output)

    def _note(self, place: Place, values: Any) -> None:
        if internals.in_backward() or len(self._places) >= MAX_ENTRIES:
            return
        found = readable(list(tensors_in(values)))
        for tensor in found:
            if place.stage is Stage.OUTPUT and tensor.dtype is torch.float16:
                self._half_outputs.append(len(self._extremes))
            with internals.unseen_by_modes():
                self._extremes.append(torch.stack(torch.aminmax(tensor)))
        self._places += [(place, len(found))] * bool(found)

    def read(self) -> tuple[list[Event], float]:
        """What it saw, and the greatest finite magnitude in an output of fp16. This waits."""
        if not self._extremes:
            return [], 0.0
        home = self._extremes[-1].device
        pairs = torch.stack([pair.to(home, torch.float32) for pair in self._extremes]).tolist()
        sizes = (abs(value) for index in self._half_outputs for value in pairs[index])
        peak = max(filter(math.isfinite, sizes), default=0.0)
        rest = iter(pairs)
        return [Event(place, list(islice(rest, count))) for place, count in self._places], peak
