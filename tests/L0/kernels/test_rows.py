"""The native loops over an optimizer's parameters, and those in Python, find the same rows."""

import pytest
import torch
from torch import nn

from amp.kernels import rows
from amp.optim.edits import Gradient
from amp.optim.masters import Master


@pytest.fixture(params=["native", "python"], autouse=True)
def _loops(request, monkeypatch):
    assert rows._native() is not None
    if request.param == "python":
        monkeypatch.setattr(rows, "_native", lambda: None)


@pytest.fixture
def table(device):
    """Four rows with masters, and one without."""
    weights = [nn.Parameter(torch.ones(2, 3, device=device).half()) for _ in range(5)]
    masters = [Master(weight, weight.detach().float()) for weight in weights[:4]]
    params = [*(master.param for master in masters), weights[4]]
    return rows.rows_of(weights, params, masters, 4), weights, masters, params


MOVES = {
    "memory": lambda data: data.clone(),
    "dtype": lambda data: data.view(torch.bfloat16),
    "shape": lambda data: data.view(3, 2),
    "strides": lambda data: data.view(3, 2).T,
}


@pytest.mark.parametrize("change", [*MOVES, "group", "member", "order", "unfrozen"])
def test_what_ends_a_table(table, change):
    loops, weights, _, params = table
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    loops.expect([group["params"] for group in groups], [weights[4].requires_grad_(False)])
    assert loops.is_current(groups)
    if change in MOVES:
        weights[3].data = MOVES[change](weights[3].data)
    elif change == "group":
        groups.append({"params": []})
    elif change == "unfrozen":
        weights[4].requires_grad_()
    else:
        groups[1]["params"].pop() if change == "member" else groups[1]["params"].reverse()
    assert not loops.is_current(groups)


def test_absent_and_odd_gradients(table):
    loops, weights, _, params = table
    for weight in weights[1:]:
        weight.grad = torch.ones_like(weight)
    weights[1].grad = weights[1].grad.to_sparse()
    weights[4].grad.requires_grad_()
    params[2].requires_grad_(False)
    grads, absent, odd = loops.gradients()
    assert (absent, odd) == ([0], [1, 2, 4])
    assert all(grad is weight.grad for grad, weight in zip(grads, weights, strict=True))
    loops.clear(4)
    assert loops.gradients()[1] == [0, 1, 2, 3]


def test_touched_gradients(table):
    loops, weights, _, _ = table
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    loops.mark_read(torch.Tensor, Gradient, True)
    assert loops.touched(Gradient) == ([], [])
    weights[0].grad = None
    weights[1].sum().backward()
    weights[2].grad.norm()
    assert loops.touched(Gradient) == ([0], [1, 2])


def test_written_masters_and_weights(table):
    loops, weights, masters, _ = table
    masters[0].stored.add_(1)
    masters[1].value()
    weights[2].detach().add_(1)
    assert (loops.written(), loops.outdated()) == (masters[:2], masters[2:3])
    loops.mark_updated()
    assert loops.outdated() == []


def test_states_in_any_order(table):
    loops, _, _, params = table
    states = {params[3]: "d", "counter": 1, params[0]: "a", params[1]: "b"}
    assert loops.states(states) == ["a", "b", None, "d", None]


def test_overlapping_tensors(device):
    block = torch.zeros(8, device=device)
    tensors = [block[:4], None, block[4:], block[5:6], block[2:2], block[:4], block.to_sparse()]
    assert sorted(rows.overlapping(tensors)) == [3, 5]


def test_a_change_of_the_trainable_parameters_shows():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1))
    model[0].parent = model
    seen = [rows.trainable([model])]
    assert rows.trainable([model, model]) == seen[0]
    model[1].bias.requires_grad_(False)
    seen.append(rows.trainable([model]))
    model.append(nn.Linear(1, 1))
    assert rows.trainable([model]) not in seen
    assert seen[0] != seen[1]
