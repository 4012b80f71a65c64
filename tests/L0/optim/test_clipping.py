"""max_grad_norm clips by the norm of the very gradients that the update reads."""

import warnings

import pytest
import torch

import amp
from amp.kernels import table
from amp.kernels.apply import Launcher
from tests.rig import Dot, backward, start

SIZE = 2**10  # a gradient of ones has norm 32
RECIPES = [("O1", {}), ("O2", {}), ("O2", {"materialize_master_grads": False})]


@pytest.fixture
def passes(monkeypatch):
    """The passes over the gradients, apart from the update."""
    calls, launch = [], Launcher.__call__

    def counting(self, op, *args, **kwargs):
        calls.extend([op] if op is table.SCALE else [])
        launch(self, op, *args, **kwargs)

    monkeypatch.setattr(Launcher, "__call__", counting)
    return calls


def trainer(level, **settings):
    model = Dot(SIZE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, level, loss_scale=8.0, max_grad_norm=8.0, **settings)

    def step(edit=lambda param: None):
        """How far the last element moved."""
        before = model.state_dict()["weight"][-1].item()
        optimizer.zero_grad()
        backward(model(torch.ones(SIZE)), optimizer)
        edit(optimizer.param_groups[0]["params"][0])
        optimizer.step()
        return pytest.approx(before - model.state_dict()["weight"][-1].item(), abs=1e-6)

    return step, optimizer


@pytest.mark.parametrize(("level", "settings"), RECIPES)
def test_only_gradients_within_the_users_reach_are_read_again(level, settings, passes):
    step, _ = trainer(level, **settings)
    for _ in range(3):
        assert step() == 0.25
    model = Dot(SIZE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, level, loss_scale=8.0, max_grad_norm=8.0, **settings)
    passes.clear()
    backward(model(torch.ones(SIZE)), optimizer)
    optimizer.step()
    has_own_copy = level == "O2" and settings.get("materialize_master_grads", True)
    assert len(passes) == (1 if has_own_copy else 2)


EDITS = {
    "in place": lambda param: param.grad[: SIZE * 3 // 4].zero_(),
    "replaced": lambda param: setattr(
        param, "grad", param.grad * (torch.arange(SIZE) >= SIZE * 3 // 4)
    ),
    ".data": lambda param: param.grad.data[: SIZE * 3 // 4].zero_(),
    "uncounted": lambda param: torch.from_dlpack(param.grad)[: SIZE * 3 // 4].zero_(),
}


@pytest.mark.parametrize("clean_steps", [0, 2])
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(("level", "settings"), RECIPES)
def test_edited_gradients_are_clipped_by_their_own_norm(level, settings, edit, clean_steps):
    step, optimizer = trainer(level, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(clean_steps):
            step()
        assert [step(EDITS[edit]) for _ in range(2)] == [0.5, 0.5]
    assert amp.last_step(optimizer).grad_norm == 16


def test_an_edit_through_data_after_master_params_is_seen():
    step, optimizer = trainer("O2")
    step(), step()
    assert step(lambda _: EDITS[".data"](next(amp.master_params(optimizer)))) == 0.5
