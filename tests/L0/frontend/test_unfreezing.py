"""Weights that an optimizer holds from the start, and that begin to train later."""

import copy

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import amp
from tests.rig import assert_identical, backward, everything, mlp, mlp_loss, start

pytestmark = pytest.mark.filterwarnings("error")
levels = pytest.mark.parametrize("level", ["O0", "O2", "auto"])


def load(parts, saved):
    for part, state in zip(parts, saved, strict=True):
        part.load_state_dict(state)


def partly_frozen(level, seed=0, kind=torch.optim.AdamW, saved=None):
    amp.reset()
    torch.manual_seed(seed)
    model = mlp(batch_norm=False)
    optimizer = kind(model.parameters(), 1e-4)
    model[0].requires_grad_(False)
    if saved:
        load((model, optimizer), saved)
    return start(model, optimizer, level, half_dtype="bf16")


def train(model, optimizer, steps):
    for step in steps:
        backward(mlp_loss(model, step), optimizer)
        optimizer.step()
        optimizer.zero_grad()


@levels
def test_a_weight_may_thaw_just_before_a_forward(level):
    results = []
    for amp_sees_it_first in (False, True):
        model, optimizer = partly_frozen(level)
        model[3].weight.requires_grad_(False)
        train(model, optimizer, range(2))
        model.requires_grad_(True)
        if amp_sees_it_first:
            optimizer.zero_grad()
        x = torch.ones(2, 8, requires_grad=True)  # so that the backward reads every weight
        backward(model(x).float().square().mean(), optimizer)
        optimizer.step()
        results.append(everything(model, optimizer))
    assert_identical(*results)


WAYS = ["model first", "optimizer first", "before initialize", "twice", "sharded", "sharded SGD"]


@pytest.mark.parametrize("way", WAYS)
@levels
def test_a_script_may_load_and_only_then_thaw(level, way, tmp_path):
    kind = torch.optim.SGD if way == "sharded SGD" else torch.optim.AdamW
    model, optimizer = partly_frozen(level, 0, kind)
    model.requires_grad_(True)
    train(model, optimizer, range(3))
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    amp.save_sharded(tmp_path, model, optimizer)
    train(model, optimizer, range(3, 5))
    expected = everything(model, optimizer)

    if way == "twice":
        load(between := partly_frozen(level, 2), saved)
        saved = copy.deepcopy([part.state_dict() for part in between])
    model, optimizer = partly_frozen(level, 1, kind, saved if way == "before initialize" else None)
    if way.startswith("sharded"):
        amp.load_sharded(tmp_path, model, optimizer)
    elif way == "optimizer first":
        load((optimizer, model), saved[::-1])
    elif way != "before initialize":
        load((model, optimizer), saved)
    model.requires_grad_(True)
    train(model, optimizer, range(3, 5))
    assert_identical(everything(model, optimizer), expected)


@pytest.mark.parametrize("wrap", [lambda layer: layer, checkpoint_wrapper])
@levels
def test_an_average_loads_for_a_weight_that_is_frozen_for_now(level, wrap):
    torch.manual_seed(0)
    fp32_file = mlp(batch_norm=False).state_dict()
    model, optimizer = partly_frozen(level)
    model[0] = wrap(model[0])  # which has one name for a weight, and saves it under another
    average = amp.EMA(model, 0.9)
    average.load_state_dict(fp32_file)
    assert "0.weight" not in average._averages  # it would only take memory
    model.requires_grad_(True)
    for step in range(3):
        train(model, optimizer, [step])
        average.update()
    saved = copy.deepcopy([model.state_dict(), average.state_dict()])

    model, _ = partly_frozen(level, seed=1)
    model[0] = wrap(model[0])
    model.load_state_dict(saved[0])
    (average := amp.EMA(model, 0.9)).load_state_dict(saved[1])
    assert_identical(average.state_dict(), saved[1])
