"""Forward hooks that are on a model for the length of a watched step, and alter nothing."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import nn

from amp.diagnostics.layers import Layer, Site
from amp.torch_internals import diagnostics as internals
from amp.torch_internals.casting import is_transforming, never_compile_alone

_keys = itertools.count(-1, -1)  # torch's own count up from 0


class Listener(Protocol):
    def enter(self, layer: Layer, training: bool, inputs: Any) -> None: ...
    def leave(self, layer: Layer, output: Any) -> None: ...


class ForwardHooks:
    def __init__(self, key: int | None = None) -> None:
        self._key = key or next(_keys)
        self._listener: Listener | None = None
        self._bell: Callable[[], None] | None = None
        self._layers: weakref.WeakKeyDictionary[nn.Module, Layer] = weakref.WeakKeyDictionary()
        self._stepped_aside: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """In a copied or unpickled model the hooks have no listener, and leave when called."""
        return ForwardHooks, (self._key,)

    def attach(self, sites: Sequence[Site], listener: Listener | None) -> None:
        self._listener = listener
        for site in sites:
            if site.entrance is not None and (module := site.entrance()) is not None:
                self._layers[module] = site.layer
                internals.surround_forward(module, self._key, self.before, self.after)

    def call_once(self, sites: Sequence[Site], bell: Callable[[], None]) -> None:
        """At the next forward of any of these. If `bell` attaches a listener, that sees it all."""
        self._bell = bell
        self.attach(sites, None)

    def ring(self) -> None:
        """Do now what `call_once` has put off."""
        if (bell := self._bell) is not None:
            self.detach()
            bell()

    def detach(self) -> None:
        for module in self._layers:
            internals.remove_surrounding(module, self._key)
        self._layers.clear()
        self._stepped_aside.clear()
        self._listener = self._bell = None

    @never_compile_alone
    def before(self, module: nn.Module, *inputs: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or is_transforming():
            return
        self._come_back()
        if self._bell is not None and module in self._layers:
            self.ring()
            if self._listener is None:
                return
        if self._listener is None:
            self._abandon(module)
        elif _has_fast_path(module):
            self._step_aside(module)
        elif layer := self._layers.get(module):
            self._listener.enter(layer, module.training, inputs)

    @never_compile_alone
    def after(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch.compiler.is_dynamo_compiling() or is_transforming():
            return
        self._come_back()
        if self._listener is not None and (layer := self._layers.get(module)):
            self._listener.leave(layer, output)

    def _abandon(self, module: nn.Module) -> None:
        for part in module.modules():
            if self.after in internals.forward_hooks(part):
                internals.remove_surrounding(part, self._key)

    def _step_aside(self, module: nn.Module) -> None:
        for part in module.modules():
            if part in self._layers:
                internals.remove_surrounding(part, self._key)
                self._stepped_aside.add(part)

    def _come_back(self) -> None:
        while self._stepped_aside:
            module = self._stepped_aside.pop()
            internals.surround_forward(module, self._key, self.before, self.after)


def _has_fast_path(module: nn.Module) -> bool:
    """For inference torch runs this layer as one op, with other rounding, unless it has hooks."""
    if module.training or not isinstance(module, nn.TransformerEncoderLayer):
        return False
    return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))
