"""O1 on a thread of the autograd engine, which inherits torch's flags but not its cache setting."""

import threading

import pytest
import torch
from torch import nn
from torch.nn.functional import linear as early_bound_linear

from amp import casting

# A backward that is nested this deeply goes to a thread of the engine's, as a GPU's always does.
DEPTH = 62


class InBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, work):
        ctx.work = work
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.work()
        return grad, None


def run_in_function(work):
    with torch.enable_grad():
        InBackward.apply(torch.ones((), requires_grad=True), work).backward()


def run_in_hook(work):
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: work())
    x.backward()


def on_an_engine_thread(run, work):
    """Returns what `work` does. Only `run` is between the engine and it."""
    results = []

    def descend(depth):
        if depth:
            run(lambda: descend(depth - 1))
        else:
            assert threading.current_thread() is not threading.main_thread()
            results.append(work())

    descend(DEPTH)
    return results[0]


@pytest.mark.parametrize("run", [run_in_function, run_in_hook])
def test_each_backward_sees_the_present_weight(start, run):
    x, weight = torch.ones(8), nn.Parameter(torch.ones(1, 8))
    start("O1")
    seen = []
    for _ in range(2):
        seen.append(on_an_engine_thread(run, lambda: early_bound_linear(x, weight)))
        weight.data.mul_(2)
    assert [(y.dtype, y.item()) for y in seen] == [(torch.float16, 8), (torch.float16, 16)]


def test_a_reversible_layer_gets_its_gradient(start):
    x, weight = torch.ones(1), nn.Parameter(torch.ones(1, 1))

    def invert_and_recompute():
        early_bound_linear(x, weight)
        with torch.enable_grad():
            outputs = [early_bound_linear(x, weight) for _ in range(512)]
            return torch.autograd.grad(torch.cat(outputs).sum(), weight)[0].item()

    start("O1", half=torch.bfloat16)
    assert on_an_engine_thread(run_in_function, invert_and_recompute) == 512


def test_the_thread_and_torch_are_left_as_they_were(start):
    def state():
        return dict(vars(torch.autograd.function.BackwardCFunction)), dict(vars(torch.autograd))

    start("O2")  # Imports torch.compile, which changes torch for its own reasons.
    before = state()
    start("O1")
    assert not on_an_engine_thread(run_in_function, torch.is_autocast_cache_enabled)
    casting.reset()
    assert on_an_engine_thread(run_in_function, torch.is_autocast_cache_enabled)
    assert state() == before
