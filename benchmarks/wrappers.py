"""What amp's wrappers cost the host: on tiny tensors, where nothing else takes time."""

from __future__ import annotations

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import amp
from benchmarks.timing import Contender, Result, race, ratio

# A round keeps the best of many short turns, since the difference is smaller than the noise.
TURNS, CALLS = 20, 100


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """On busy cores, waking a second thread can take a thousand times as long as a tiny op."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def host_time(work: Callable[[], object], calls: int) -> float:
    """Seconds for one call. It does not wait for a GPU, which keeps up with such small work."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


@one_thread()
def best_times(contenders: dict[str, Contender], rounds: int) -> dict[str, list[float]]:
    best: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, seconds in race(contenders, TURNS, warm_up=1).items():
            best[name].append(min(seconds))
    return best


@contextlib.contextmanager
def unwrapped(owner: Any, name: str) -> Iterator[None]:
    wrapper = vars(owner)[name]
    if owner is Tensor:
        delattr(owner, name)  # It inherits the original.
    else:
        setattr(owner, name, wrapper.__wrapped__)
    try:
        yield
    finally:
        setattr(owner, name, wrapper)


def added(label: str, owner: Any, name: str, work: Callable[[], object], rounds: int) -> Result:
    def plain() -> float:
        with unwrapped(owner, name):
            return host_time(work, CALLS)

    times = best_times({"amp": lambda: host_time(work, CALLS), "torch": plain}, rounds)
    values = [(a - b) * 1e6 for a, b in zip(times["amp"], times["torch"], strict=True)]
    detail = f"torch alone {statistics.median(times['torch']) * 1e6:.1f} µs"
    return Result(f"Idle wrapper, {label}", "µs added", values, detail=detail)


def start(model: nn.Module, level: str) -> nn.Module:
    return amp.initialize(model, opt_level=level, half_dtype="bf16", verbosity=0)


def idle_wrappers(device: torch.device, rounds: int) -> Iterator[Result]:
    x = torch.ones(4, 4, device=device)
    half, row, mask = x.bfloat16(), x[0].clone(), x < 0

    def assign() -> None:
        half[0] = 1.0

    def norm() -> Tensor:
        return torch.batch_norm(half, row, row, row, row, False, 0.1, 1e-5, True)

    start(nn.Linear(1, 1, device=device), "O2")
    yield added("fp32 linear", F, "linear", lambda: F.linear(x, x, row), rounds)
    yield added("half linear", F, "linear", lambda: F.linear(half, half), rounds)
    yield added("half method", Tensor, "matmul", lambda: half.matmul(half), rounds)
    yield added("assignment", Tensor, "__setitem__", assign, rounds)
    yield added("fill", Tensor, "masked_fill", lambda: half.masked_fill(mask, -1e4), rounds)
    yield added("bound", Tensor, "clamp", lambda: half.clamp(min=1e-3), rounds)
    yield added("batch norm", torch, "batch_norm", norm, rounds)

    start(nn.Linear(1, 1, device=device), "O1")
    yield added("O1, fp32 exp", torch, "exp", lambda: torch.exp(x), rounds)
    yield added("O1, half product", torch, "mm", lambda: torch.mm(half, half), rounds)
    with amp.disable_casts():
        yield added("O1, casts off", F, "linear", lambda: F.linear(x, x, row), rounds)


class Block(nn.Module):
    """The ops of a BERT layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out, self.up, self.down = (
            nn.Linear(width, width) for _ in range(6)
        )
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        mixed = F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))
        x = self.first(x + self.out(mixed))
        return self.second(x + self.down(F.gelu(self.up(x))))


def o1_forward(device: torch.device, rounds: int) -> Iterator[Result]:
    """Each turn starts or ends amp, so that autocast runs on a torch without wrappers."""
    plain = nn.Sequential(*(Block(8) for _ in range(12))).to(device)
    model, x = copy.deepcopy(plain), torch.randn(1, 1, 4, 8, device=device)

    def autocast_forward() -> None:
        with torch.autocast(device.type, torch.bfloat16):
            plain(x)

    def under_autocast() -> float:
        amp.reset()
        return min(host_time(autocast_forward, 1) for _ in range(TURNS))

    def under_amp() -> float:
        start(model, "O1")
        return min(host_time(lambda: model(x), 1) for _ in range(TURNS))

    with one_thread():
        times = race({"O1": under_amp, "autocast": under_autocast}, rounds)
    yield ratio("Forward of 12 tiny layers", "O1 / autocast", times, "O1", "autocast")


SUITES = [idle_wrappers, o1_forward]
