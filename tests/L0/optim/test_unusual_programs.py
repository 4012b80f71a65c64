"""Programs that reach past the usual calls: into layouts, copies, hooks and raw memory."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

import amp
from amp.kernels import prints
from tests.rig import Dot, backward, imitate_gpu, one_weight, output, rig, start, train_step


def held(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


@pytest.mark.parametrize("lean", [False, True])
def test_a_new_layout_between_backward_and_step(lean):
    model = nn.Conv2d(2, 1, (1, 2), bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    start(model, optimizer, "O2", loss_scale=8.0, materialize_master_grads=not lean)
    backward(model(torch.tensor([1.0, 2, 3, 4]).view(1, 2, 1, 2)).sum(), optimizer)
    model.to(memory_format=torch.channels_last).state_dict()
    optimizer.step()
    assert model.weight.flatten().tolist() == [-1, -2, -3, -4]


@pytest.mark.filterwarnings("ignore:The half .grad")
@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("through", ["a hook", "an alias"])
def test_a_late_nan_in_the_only_copy_of_a_gradient(through):
    model = Dot()
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), model.weight.tolist()
    start(model, optimizer, "O2", loss_scale=amp.DynamicScale(8), materialize_master_grads=False)
    with amp.scale_loss(model(torch.ones(4)), optimizer) as scaled:
        scaled.backward()
        alias = model.weight.grad.data
    if through == "a hook":
        optimizer.register_step_pre_hook(lambda *_: [model.weight.grad.fill_(torch.nan)].clear())
    else:
        alias.fill_(torch.nan)
    optimizer.step()
    assert model.weight.tolist() == before


@pytest.mark.filterwarnings("ignore:These fp16")
@pytest.mark.parametrize("after", ["a copy", "a new group"])
def test_a_gradient_that_is_set_by_hand(after):
    model, optimizer = rig("O2")
    if after == "a copy":
        model, optimizer = copy.deepcopy((model, optimizer))
    else:
        model = start(one_weight(), None, "O2")
        optimizer.add_param_group({"params": model.parameters()})
    held(optimizer)[-1].grad = torch.ones(1, 1)
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_cycle_through_a_weight_is_collected(level):
    model, optimizer = rig(level)
    train_step(model, optimizer)
    model.weight.register_hook(lambda grad, held=(model, optimizer): grad)
    alive = weakref.ref(model.weight)
    del model, optimizer
    gc.collect()
    assert alive() is None


def test_gradients_that_were_first_read_in_inference_mode():
    model, optimizer = rig("O2")
    backward(output(model), optimizer)
    with torch.inference_mode():
        assert held(optimizer)[0].grad == held(optimizer)[0]._grad == 1
    nn.utils.clip_grad_value_(amp.master_params(optimizer), 0.5)
    optimizer.step()
    assert model.weight.item() == 0.875


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("oddity", ["shared", "a parameter", "no count"])
def test_odd_statistics_are_guarded(oddity):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    if oddity == "shared":
        model[1].running_mean, model[1].running_var = model[0].running_mean, model[0].running_var
    elif oddity == "a parameter":
        model[1].running_mean = nn.Parameter(torch.zeros(2), requires_grad=False)
    else:
        del model[1].num_batches_tracked
        model[1].num_batches_tracked = None
    optimizer = torch.optim.SGD(model.parameters())
    start(model, optimizer, "O2")
    backward(model(torch.full((4, 2), torch.inf)).sum(), optimizer)
    optimizer.step()
    assert model[1].running_mean.tolist() == [0, 0]


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("target", ["weight", "master"])
@pytest.mark.parametrize("write", [torch.neg, lambda values: values.flip(0)], ids=["sign", "order"])
def test_an_uncounted_write_that_keeps_the_norm(write, target, as_on_a_gpu, monkeypatch):
    if as_on_a_gpu:
        imitate_gpu(monkeypatch)
    model = start(Dot(), None, "O2")
    value, expected = model.state_dict()["weight"], write(model.weight.float())
    (value if target == "master" else model.weight).data.copy_(expected)
    model(torch.ones(4))
    assert model.weight.tolist() == value.tolist() == expected.tolist()


def test_writes_to_both_in_an_unknown_order():
    model, _ = rig("O2")
    value = model.state_dict()["weight"]
    model.weight.data.fill_(2)
    value.fill_(9)
    with pytest.warns(UserWarning, match="which came last"):
        assert output(model) == 2


@pytest.mark.filterwarnings("error")
def test_the_same_write_to_both():
    model, optimizer = rig("O2")
    for tensor in (*held(optimizer), model.weight):
        tensor.data.mul_(0.5)
    assert output(model) == 0.5


def test_compiled_code_reads_masters():
    _, optimizer = rig("O2")
    (master,) = held(optimizer)
    assert torch.compile(lambda: master.data * 2, backend="eager", fullgraph=True)() == 2


def test_fingerprints_begin_with_the_sum_of_squares(device):
    tensors = [torch.randn(size, device=device).half() for size in (1, 100, 20000)]
    expected = torch.stack([tensor.double().square().sum() for tensor in tensors])
    torch.testing.assert_close(prints.fingerprints(tensors)[:, 0], expected, rtol=1e-6, atol=0)


@pytest.mark.parametrize("before", ["a load", "a step"])
def test_the_torch_reference_does_not_pass_for_a_write_to_a_master(before, monkeypatch):
    monkeypatch.setattr(amp.kernels.backends, "requested", lambda: "torch")
    model, optimizer = rig("O2")
    if before == "a load":
        model.load_state_dict({"weight": torch.full((1, 1), 2.0)})
    else:
        train_step(model, optimizer)
    assert not optimizer._amp_stash.adopt_writes()
    model.weight.data.fill_(5)
    assert model.state_dict()["weight"].item() == 5
