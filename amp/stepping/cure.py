"""Finds the modules whose forward overflows in fp16, and moves them to fp32."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

from amp.casting import cured
from amp.diagnostics.attribution import Cause, locate_in_forward
from amp.diagnostics.layers import Layer, outermost
from amp.diagnostics.probe import Probe
from amp.diagnostics.sample import Stage
from amp.distributed.groups import from_every_rank
from amp.optim.engine import Engine
from amp.scaling.ledger import Outcome
from amp.torch_internals.distributed import is_rank_zero
from amp.torch_internals.tensors import version_of

# A model may clamp an inf away, as T5 does, and then no step overflows. So some calls are probed
# unasked: more of them once an activation is within a factor of 4 of fp16's limit.
EVERY, EVERY_WHEN_NEAR = 100, 10
_LIMIT = torch.finfo(torch.float16).max


class _Finding(NamedTuple):
    """Of one rank."""

    layers: list[Layer]  # the first that went non-finite, and its reader
    bad_data: bool
    peak: float


class Cure:
    """A move is a trial until the call has made its step. One that does not help is taken back."""

    def __init__(self, models: Sequence[nn.Module], engines: Sequence[Engine]) -> None:
        self._models, self._engines = models, engines
        self._calls_until_probe = 0
        self._versions: list[int] = []
        self._meant: set[Layer] = set()  # they give inf in fp32 too, and the model copes with it
        self._probe: Probe | None = None
        self._trials: list[tuple[Layer, dict[Layer, nn.Module]]] = []  # culprit, and what moved
        self._before: list[nn.Module] = []

    def begin_call(self) -> bool:
        """Returns whether its first try is to be probed."""
        self._calls_until_probe -= 1
        # Other ranks would not know of a write on this one.
        is_alone = all(engine.peers is None for engine in self._engines)
        return self._calls_until_probe <= 0 or (is_alone and self._versions != self._written())

    def _written(self) -> list[int]:
        for engine in self._engines:
            engine.adopt_writes()
        weights = (engine.gradients.table.weights for engine in self._engines)
        return list(map(version_of, chain.from_iterable(weights)))

    @contextmanager
    def probing(self) -> Iterator[None]:
        with closing(Probe(self._models)) as self._probe:
            yield

    def changes_model(self, engine: Engine, outcome: Outcome) -> bool:
        """After a probed try. If so, the batch is to be repeated. All ranks decide alike."""
        findings = [self._own_finding(outcome)]
        for group in getattr(engine.peers, "groups", ()):
            found = from_every_rank(findings, group, engine.gradients.table.device)
            findings = [finding for own in found for finding in own]
        is_near = max(finding.peak for finding in findings) > _LIMIT / 4
        self._calls_until_probe = EVERY_WHEN_NEAR if is_near else EVERY
        layers = next((finding.layers for finding in findings if finding.layers), None)
        if layers is None or (outcome.overflowed and any(f.bad_data for f in findings)):
            return False
        if layers[0] in self._meant and not outcome.overflowed:
            return False

        modules = self._modules()
        culprit = modules.get(layers[0])
        if culprit is not None and not cured.is_in_fp32(culprit) and _can_move(layers[0], culprit):
            if not self._trials:
                self._before = [m for model in self._models for m in cured.modules_in(model)]
            wanted = {layer: modules[layer] for layer in layers if layer in modules}
            moved = {k: m for k, m in wanted.items() if _can_move(k, m) and not cured.is_in_fp32(m)}
            self._trials.append((layers[0], moved))
        elif outcome.overflowed or not (self._trials and self._trials[-1][0] == layers[0]):
            return False
        else:
            self._meant.add(self._trials.pop()[0])
        self._apply()
        return True

    def _own_finding(self, outcome: Outcome) -> _Finding:
        assert self._probe is not None
        events, peak = self._probe.read()
        fault = locate_in_forward(events, outcome.bad_loss)
        if fault is None or fault.layer is None or fault.cause is not Cause.FORWARD:
            return _Finding([], fault is not None, peak)
        # One that is given too much is a reader itself, and its own result may well be small.
        given = (e for e in events if e.place.stage is Stage.INPUT and e.place.layer == fault.layer)
        is_reader = any(event.peak > _LIMIT for event in given)
        return _Finding([fault.layer, *(() if is_reader else fault.readers)], False, peak)

    def _modules(self) -> dict[Layer, Any]:
        return {site.layer: site.module() for site in self._probe.sites} if self._probe else {}

    def _apply(self) -> None:
        moved = [module for _, modules in self._trials for module in modules.values()]
        cured.keep_only(self._models, [*self._before, *moved])

    def end_call(self, has_updated: bool, verbose: bool) -> None:
        if self._trials and not has_updated:
            self._trials.clear()
            self._apply()
        trials, self._trials, self._probe = self._trials, [], None
        self._versions = self._written()
        if trials:
            self._calls_until_probe = 0  # the next batch may show the next fault
            names = [layer.name for layer in outermost([k for _, own in trials for k in own])]
            if verbose and is_rank_zero():
                print(
                    f"amp: the forward of {trials[0][0].name} overflowed in fp16, so the batch was "
                    f"repeated with fp32 from now on in {', '.join(names)}."
                )


def _can_move(layer: Layer, module: nn.Module) -> bool:
    return not layer.compiled and cured.can_be_cured(module)
