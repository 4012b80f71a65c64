"""The state of every generator of random numbers that a step may draw from."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]

SEEDS = "it seeds torch's generator, which a replay would not do. Do that before the call"
SETTERS = {"manual_seed", "manual_seed_all", "set_rng_state", "set_rng_state_all"}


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


def _host_defaults() -> list[Any]:
    return list(filter(None, (random, sys.modules.get("numpy.random"))))


def host_state(generators: Iterable[Any] = ()) -> bytes:
    """Of those that are not torch's, whose draws a graph would take for constants."""
    found = [g for g in (*_host_defaults(), *generators) if not isinstance(g, torch.Generator)]
    return pickle.dumps([read() for read, _ in map(_access, found)])


@contextmanager
def under_another_seed() -> Iterator[None]:
    """On the CPU, so that it shows if the seed is set to what it was. A capture ignores that."""
    generator = torch.default_generator
    state = generator.get_state()
    try:
        generator.manual_seed(generator.initial_seed() ^ 1)
        yield
    finally:
        generator.set_state(state)


def mark(generators: list[Any], device: torch.device, all_kinds: bool = True) -> Callable[[], None]:
    """Returns a function that puts these, and torch's default ones, back to where they are now.

    With `all_kinds` also the default ones of Python and NumPy, which take longer to copy.
    """
    defaults = [torch.default_generator, *(_host_defaults() if all_kinds else ())]
    found = list(map(_access, [*defaults, *generators]))
    if device.type != "cpu":
        kind = torch.get_device_module(device)
        found.append((partial(kind.get_rng_state, device), lambda s: kind.set_rng_state(s, device)))
    states = [(write, read()) for read, write in found]

    def put_back() -> None:
        for write, state in states:
            write(state)

    return put_back
