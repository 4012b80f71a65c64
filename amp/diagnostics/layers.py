"""The modules of the monitored models, under the names that `keep_fp32` knows them by."""

from __future__ import annotations

import glob
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from amp.casting.hooks import KeepFp32
from amp.torch_internals import diagnostics as internals


@dataclass(frozen=True)
class Layer:
    """What a report says of a module. It does not refer to the module."""

    model: str  # "models[1]" among several, else empty
    path: str
    kind: str = field(compare=False)
    kept_fp32: bool = field(compare=False)
    weighted: bool = field(compare=False)  # has parameters of its own, or in compiled code
    compiled: bool = field(compare=False)  # itself, or as part of a larger module
    stock: bool = field(default=False, compare=False)  # one of torch.nn's, with weights

    @property
    def name(self) -> str:
        return ".".join(filter(None, (self.model, self.path))) or "(model)"

    @property
    def pattern(self) -> str:
        return glob.escape(self.path)

    def holds(self, other: Layer) -> bool:
        """Whether `other` is this module or lies inside it."""
        inside = not self.path or f"{other.path}.".startswith(f"{self.path}.")
        return self.model == other.model and inside


@dataclass(frozen=True)
class Site:
    """A layer, and where to find it while it lives."""

    layer: Layer
    module: weakref.ref[nn.Module]
    # What to hook: the module, its compiled wrapper, or nothing inside compiled code.
    entrance: weakref.ref[nn.Module] | None


def survey(models: Sequence[nn.Module]) -> list[Site]:
    """Each module once, under its first name."""
    seen: set[nn.Module] = set()
    labels = [f"models[{index}]" for index in range(len(models))] if len(models) > 1 else [""]
    return [
        site
        for label, model in zip(labels, models, strict=False)
        for site in _walk(model, label, "", seen, sealed=False)
    ]


def _walk(
    module: nn.Module, label: str, path: str, seen: set[nn.Module], sealed: bool
) -> Iterator[Site]:
    module, wrapper = _unwrapped(module)
    if module in seen:
        return
    seen.add(module)
    scripted = isinstance(module, torch.jit.ScriptModule)
    compiled = sealed or scripted or wrapper is not None or internals.is_compiled_in_place(module)
    owners = (getattr(hook, "__self__", None) for hook in internals.forward_hooks(module))
    weighted = next(module.parameters(recurse=compiled), None) is not None
    layer = Layer(
        label,
        path,
        type(module).__name__,
        kept_fp32=any(isinstance(owner, KeepFp32) for owner in owners),
        weighted=weighted,
        compiled=compiled,
        stock=weighted and type(module).__module__.startswith("torch.nn."),
    )
    entrance = None if sealed or scripted else weakref.ref(module if wrapper is None else wrapper)
    yield Site(layer, weakref.ref(module), entrance)
    for name, child in module.named_children():
        yield from _walk(child, label, f"{path}.{name}" if path else name, seen, compiled)


def _unwrapped(module: nn.Module) -> tuple[nn.Module, nn.Module | None]:
    """The module inside DDP and torch.compile, and the outermost wrapper of the latter."""
    if (inner := internals.inside_compile_wrapper(module)) is not None:
        return _unwrapped(inner)[0], module
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return module, None


def outermost(layers: Sequence[Layer]) -> list[Layer]:
    """Those that lie inside no other, each once."""
    unique = list(dict.fromkeys(layers))
    return [a for a in unique if not any(b != a and b.holds(a) for b in unique)]
