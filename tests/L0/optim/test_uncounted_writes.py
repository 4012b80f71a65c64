"""Some writes move no version counter: on a GPU, `_foreach_lerp_` and `_foreach_zero_` do not."""

import copy
import warnings

import pytest
import torch

import amp
from amp.kernels import host
from tests.rig import backward, one_weight, output, rig, start, train_step


def like_foreach_on_a_gpu(tensor, value):
    with torch.no_grad(), torch.autograd._unsafe_preserve_version_counter(tensor):
        torch._foreach_lerp_([tensor], [torch.full_like(tensor, value)], 1.0)


WRITES = {
    "foreach": like_foreach_on_a_gpu,
    "foreach on an alias": lambda tensor, value: like_foreach_on_a_gpu(tensor.detach(), value),
    "dlpack": lambda tensor, value: torch.from_dlpack(tensor.detach()).fill_(value),
    ".data.data": lambda tensor, value: tensor.data.data.fill_(value),
}


@pytest.fixture(params=WRITES)
def write(request):
    return WRITES[request.param]


@pytest.fixture(params=[False, True], autouse=True, ids=["reads", "never reads"])
def _reading(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(host, "is_host", lambda device: False)


HANDLES = {
    "param_groups": lambda model, optimizer: optimizer.param_groups[0]["params"][0],
    "the model's state": lambda model, optimizer: model.state_dict()["weight"],
    "the optimizer's state": lambda model, optimizer: optimizer.state_dict()["amp"]["masters"][0],
}


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("handle", HANDLES)
def test_a_write_to_a_master_is_kept(write, handle, fused, device):
    model, optimizer = rig("O2", device, fused=fused)
    train_step(model, optimizer)
    write(HANDLES[handle](model, optimizer), 3 + 2**-16)
    assert output(model).item() == 3
    train_step(model, optimizer)
    assert model.state_dict()["weight"].item() == 2.75 + 2**-16


@pytest.mark.parametrize("order", ["mw", "wm", "mwm", "wmw"])
def test_the_latest_write_wins(write, order, device):
    model, optimizer = rig("O2", device)
    tensors = {"m": next(amp.master_params(optimizer)), "w": model.weight}
    for value, which in enumerate(order, 2):
        write(tensors[which], value)
    train_step(model, optimizer)
    assert model.weight.item() == len(order) + 0.75


def test_a_look_at_the_state_does_not_hide_a_write_to_the_weight(write, device):
    model, optimizer = rig("O2", device)
    model.state_dict()
    write(model.weight, -1)  # its size stays the same
    train_step(model, optimizer)
    assert model.weight.item() == -1.25


def test_a_moving_average_in_a_copy(write, device):
    average = copy.deepcopy(rig("O2", device)[0])
    for _ in range(40):
        value = average.state_dict()["weight"]
        write(value, value.item() + 2**-12)
    assert average.state_dict()["weight"].item() == 1 + 40 * 2**-12


@pytest.mark.parametrize("settings", [{}, {"materialize_master_grads": False}])
def test_zeroed_half_gradients_clear_their_masters(write, settings, device):
    model, optimizer = rig("O2", device, **settings)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        backward(output(model) * 4, optimizer)
        write(model.weight.grad, 0)
        backward(output(model), optimizer)
        optimizer.step()
    assert model.weight.item() == 0.75


def test_a_look_at_a_zero_half_gradient_clears_nothing(device):
    model, optimizer = rig("O2", device)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for factor in (1, 0, 1):
            backward(output(model) * factor, optimizer)
            assert model.weight.grad.norm().item() == 128 * factor
        optimizer.step()
    assert model.weight.item() == 0.5


@pytest.mark.parametrize("loss_scale", [1.0, 128.0])
def test_a_loss_that_uses_a_master_itself(loss_scale, device):
    model = one_weight(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    start(model, optimizer, "O2", loss_scale=loss_scale)
    backward(output(model) + 2 * next(amp.master_params(optimizer)).sum(), optimizer)
    optimizer.step()
    assert model.weight.item() == 0.25
