"""The state of every generator of random numbers that a step may draw from."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]


def is_generator(value: Any) -> bool:
    if isinstance(value, torch.Generator | random.Random):
        return not isinstance(value, random.SystemRandom)
    numpy = sys.modules.get("numpy.random")
    return numpy is not None and isinstance(value, (numpy.Generator, numpy.RandomState))


def _access(generator: Any) -> _Access:
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    if hasattr(generator, "get_state"):
        return generator.get_state, generator.set_state
    bits = generator.bit_generator
    return partial(getattr, bits, "state"), partial(setattr, bits, "state")


def _outside_torch(generators: Iterable[Any]) -> list[_Access]:
    found = [random, sys.modules.get("numpy.random"), *generators]
    return [_access(g) for g in found if g is not None and not isinstance(g, torch.Generator)]


def host_state(generators: Iterable[Any]) -> bytes:
    """Of Python's and NumPy's, whose draws a graph would take for constants."""
    return pickle.dumps([read() for read, _ in _outside_torch(generators)])


def mark(generators: list[Any], device: torch.device) -> Callable[[], None]:
    """Returns a function that puts these, and the default ones, back to where they are now."""
    own = [g for g in (torch.default_generator, *generators) if isinstance(g, torch.Generator)]
    found = [*map(_access, own), *_outside_torch(generators)]
    if device.type != "cpu":
        kind = torch.get_device_module(device)
        found.append((partial(kind.get_rng_state, device), lambda s: kind.set_rng_state(s, device)))
    states = [(write, read()) for read, write in found]

    def put_back() -> None:
        for write, state in states:
            write(state)

    return put_back
