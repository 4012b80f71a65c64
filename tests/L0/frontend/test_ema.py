"""`amp.EMA`, against an average in float64."""

import copy
import pickle

import pytest
import torch
from torch import nn

import amp
from tests.L0.optim.test_host_cost import lines_of_amp
from tests.rig import (
    assert_identical,
    backward,
    everything,
    interrupted,
    mlp,
    mlp_loss,
    rig,
    start,
    train_step,
)

BF16 = {"half_dtype": "bf16", "loss_scale": None}
RECIPES = [
    ("O1", {}),
    ("O2", {}),
    ("O2", BF16),
    ("O2", {**BF16, "master_weights": "compact"}),
    ("O3", BF16),
]
every_recipe = pytest.mark.parametrize(("level", "settings"), RECIPES)


def prepared(level, settings, device="cpu"):
    model = mlp(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return start(model, optimizer, level, **{"loss_scale": 8.0, **settings})


def train(model, optimizer, index):
    optimizer.zero_grad()
    backward(mlp_loss(model, index), optimizer)
    optimizer.step()


def doubles(owner):
    return {n: v.double() for n, v in owner.state_dict().items() if v.is_floating_point()}


@every_recipe
def test_it_follows_masters_and_buffers(level, settings, device):
    model, optimizer = prepared(level, settings, device)
    average, expected = amp.EMA(model, 0.9), doubles(model)
    for index in range(8):
        train(model, optimizer, index)
        average.decay = min(0.9, index / 4)
        average.update()
        expected = {n: v.lerp(expected[n], average.decay) for n, v in doubles(model).items()}
    torch.testing.assert_close(doubles(average), expected, rtol=1e-6, atol=1e-7)
    assert average.state_dict()["1.num_batches_tracked"] == 8


@every_recipe
def test_it_does_not_stall(level, settings):
    model, _ = rig(level, **settings)
    average = amp.EMA(model)
    model.load_state_dict({"weight": torch.full((1, 1), 1.125)})
    for _ in range(2000):
        average.update()
    assert average.state_dict()["weight"].item() == pytest.approx(1.125 - 0.999**2000 / 8, abs=1e-5)


@every_recipe
def test_applied_gives_everything_back(level, settings):
    model, optimizer = prepared(level, settings)
    average = amp.EMA(model, 0.5)
    train(model, optimizer, 0)
    average.update()
    before, twin = everything(model, optimizer), copy.deepcopy(model)
    twin.load_state_dict(average.state_dict())
    with pytest.raises(MemoryError), average.applied():  # noqa: PT012
        assert mlp_loss(model.eval(), 1) == mlp_loss(twin.eval(), 1)
        raise MemoryError
    assert_identical(everything(model, optimizer), before)


@pytest.mark.parametrize("how", ["state_dict", "pickle"])
@every_recipe
def test_it_resumes(level, settings, how):
    model, optimizer = prepared(level, settings)
    average = amp.EMA(model, 0.5)
    train(model, optimizer, 0)
    average.update()
    if how == "pickle":
        other = pickle.loads(pickle.dumps(average))
    else:
        other = amp.EMA(model, 0.5)
        other.load_state_dict(average.state_dict())
    average.update()
    other.update()
    assert_identical(other.state_dict(), average.state_dict())


def test_it_may_be_made_before_initialize_and_its_optimizer():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    average = amp.EMA(model, 0)
    start(model.requires_grad_(False), None, "O2", loss_scale=1.0)
    model.requires_grad_()
    average.update()
    train_step(model, amp.prepare_optimizer(torch.optim.SGD(model.parameters(), 2**-14), model))
    average.update()
    assert average.state_dict()["weight"].item() == 1 - 2**-14


def test_a_written_master_counts():
    model, optimizer = rig("O2")
    average = amp.EMA(model, 0.5)
    average.update()
    next(amp.master_params(optimizer)).data.fill_(3)
    average.update()
    assert average.state_dict()["weight"].item() == 2


def test_odd_tensors():
    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(3))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    model.register_buffer("level", torch.zeros([], dtype=torch.float64))
    start(model, None, "O2")
    average = amp.EMA(model, 0.5)
    average.update()
    model.level = model.level + 4
    average.update()
    state = average.state_dict()
    assert (state["mask"].tolist(), state["level"].item()) == ([0, -torch.inf], 2)
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state["2.weight"].data_ptr() == model[2].weight.data_ptr()


def test_an_update_runs_no_python_for_each_tensor():
    counts = []
    for layers in (2, 50):
        model = nn.Sequential(*(mlp() for _ in range(layers)))
        average = amp.EMA(start(model, None, "O2"))
        average.update()
        counts.append(lines_of_amp(average.update))
    assert counts[0] == counts[1]


def test_bad_calls():
    model, optimizer = rig("O2")
    with pytest.raises(TypeError, match="the model itself"):
        amp.EMA(model.parameters())
    with pytest.raises(ValueError, match="from 0 to 1"):
        amp.EMA(model, 999)
    average = amp.EMA(model)
    with pytest.raises(ValueError, match=r"'weight' of shape \[1, 1\]"):
        average.load_state_dict({"weight": torch.ones(2)})
    with average.applied(), pytest.raises(RuntimeError, match="below the block"):
        average.update()
    with pytest.warns(UserWarning, match="now undone"), average.applied():
        train_step(model, optimizer)


def test_odd_buffers():
    model = nn.Linear(1, 1)
    model.register_buffer("expanded", torch.arange(3.0).expand(2, 3))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    model.register_buffer("least", torch.tensor(torch.inf))
    average = amp.EMA(model, 0.5)
    for least in (4, 2):
        model.least.fill_(least)
        average.update()
    with average.applied():
        assert model.least == 3
        assert model.expanded.tolist() == [[0, 1, 2]] * 2


def test_a_module_of_buffers_that_is_replaced():
    model = nn.Sequential(nn.BatchNorm1d(1, affine=False))
    average = amp.EMA(model, 0.5)
    average.update()
    model[0] = nn.BatchNorm1d(1, affine=False)
    model[0].running_mean.fill_(8)
    average.update()
    assert average.state_dict()["0.running_mean"] == 4


def test_an_interrupt_never_leaves_the_averages_in_the_model():
    model, optimizer = rig("O2")
    average, line = amp.EMA(model, 0.5), 0
    train_step(model, optimizer)

    def evaluate():
        with average.applied():
            pass

    while interrupted(evaluate, line):
        assert (model.weight.item(), model.state_dict()["weight"].item()) == (0.75, 0.75)
        assert average.state_dict()["weight"] == 1
        line += 1
