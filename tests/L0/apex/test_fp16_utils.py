"""`apex.fp16_utils`. In the rig, w = 1, its gradient is 1 and a step takes 0.25 off."""

import pytest
import torch
from torch import nn

import amp

F16, F32 = torch.float16, torch.float32


@pytest.fixture
def rig(apex, device):
    def build(lr=0.25, dtype=F16, kind=torch.optim.SGD, **options):
        weight = nn.Parameter(torch.ones(1, dtype=dtype, device=device))
        return weight, apex.fp16_utils.FP16_Optimizer(kind([weight], lr=lr), **options)

    return build


def test_small_updates_add_up_in_the_master(rig):
    weight, optimizer = rig(2**-14, static_loss_scale=128)
    for _ in range(16):
        optimizer.zero_grad()
        optimizer.backward(weight.sum())
        assert (weight.grad.item(), optimizer.inspect_master_grad_data()) == (128, [[1]])
        optimizer.step()
    assert weight.item() == optimizer.fp32_from_fp16_groups[0][0].item() == 1 - 2**-10


def test_an_overflow_is_reported_skipped_and_backed_off(rig):
    weight, optimizer = rig(dynamic_loss_scale=True, dynamic_loss_args={"scale_window": 2})
    trace = []
    for _ in range(3):
        optimizer.zero_grad()
        optimizer.backward(weight.sum())
        norm = optimizer.clip_master_grads(0.5)
        optimizer.step()
        trace.append((norm, optimizer.overflow, weight.item(), optimizer.loss_scale))
    assert trace == [(-1, True, 1, 32768), (1, False, 0.875, 32768), (1, False, 0.75, 65536)]


def test_a_batch_can_be_retried_after_an_overflow(rig):
    weight, optimizer = rig(dynamic_loss_scale=True)
    optimizer.backward(weight.sum())
    assert optimizer.overflow
    optimizer.zero_grad()
    optimizer.backward(weight.sum())
    optimizer.step()
    assert (optimizer.overflow, weight.item()) == (False, 0.75)


@pytest.mark.parametrize("dtype", [F16, F32])
@pytest.mark.parametrize("way", ["at once", "delayed", "by hand"])
def test_two_losses_add_up(rig, way, dtype):
    weight, optimizer = rig(dtype=dtype, static_loss_scale=8)
    optimizer.loss_scale = 64
    for expected in (0.25, -0.5):
        optimizer.zero_grad()
        for loss in (weight.sum(), weight.sum() * 2):
            if way == "by hand":
                (loss * optimizer.loss_scale).backward()
            else:
                optimizer.backward(loss, update_master_grads=way == "at once")
        optimizer.update_master_grads()
        optimizer.update_master_grads()
        optimizer.step()
        assert weight.item() == expected


@pytest.mark.parametrize("by_hand", [False, True])
def test_one_backward_serves_two_optimizers(rig, by_hand):
    (a, first), (b, second) = rig(static_loss_scale=8), rig(static_loss_scale=8 if by_hand else 64)
    if by_hand:
        ((a + b).sum() * 8).backward()
        first.update_master_grads()
    else:
        first.backward((a + b).sum())
    second.update_master_grads()
    first.step()
    second.step()
    assert (a.item(), b.item()) == (0.75, 0.75)


def test_a_closure(rig):
    weight, optimizer = rig(1, kind=torch.optim.LBFGS, dynamic_loss_scale=True)

    def closure():
        optimizer.zero_grad()
        loss = (weight.float() - 3).square().sum()
        optimizer.backward(loss)
        return loss

    optimizer.step(closure)
    assert weight.item() == pytest.approx(3, abs=1e-2)


def test_it_does_not_mix_with_initialize(apex, rig):
    model = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="FP16_Optimizer"):
        amp.initialize(model, rig()[1], opt_level="O2")
    assert model.weight.dtype == F32
    _, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), verbosity=0)
    with pytest.raises(RuntimeError, match=r"amp\.initialize"):
        apex.fp16_utils.FP16_Optimizer(optimizer)


@pytest.mark.parametrize("name", ["network_to_half", "FP16Model"])
def test_a_half_network_keeps_every_bit_of_batch_norm(apex, device, name):
    network = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).eval()
    network[1].running_var.fill_(1 + 2**-20)
    x = torch.randn(3, 4, device=device)
    want = network(x)
    got = getattr(apex.fp16_utils, name)(network)(x)
    torch.testing.assert_close(got, want.half(), rtol=0, atol=1e-2)
    assert [param.dtype for param in network.parameters()] == [F16, F16, F32, F32]
    assert network[1].running_var[0].item() == 1 + 2**-20
    assert apex.fp16_utils.BN_convert_float(network.half())[1].weight.dtype == F32


@pytest.mark.parametrize("flat", [False, True])
def test_masters_by_hand(apex, device, flat):
    utils = apex.fp16_utils
    model = utils.convert_network(nn.Linear(2, 1).to(device), F16)
    nn.init.ones_(model.weight)
    nn.init.ones_(model.bias)
    params, masters = utils.prep_param_lists(model, flat_master=flat)
    optimizer = torch.optim.SGD(masters, lr=2**-14)
    for _ in range(16):
        model.zero_grad()
        (model.weight[0, 0] + 2 * model.weight[0, 1]).backward()
        utils.model_grads_to_master_grads(params, masters, flat)
        optimizer.step()
        utils.master_params_to_model_params(params, masters, flat)
    assert len(masters) == (1 if flat else 2)
    assert model.weight.tolist() == [[1 - 2**-10, 1 - 2**-9]]
    assert utils.to_python_float(model.bias) == 1


def test_scalers_by_hand(apex, device):
    weight = nn.Parameter(torch.ones(1, dtype=F16, device=device))
    scaler, scales = apex.fp16_utils.DynamicLossScaler(2**17, scale_window=2), []
    for _ in range(4):
        weight.grad = None
        scaler.backward(weight.sum())
        scaler.update_scale(scaler.has_overflow([weight]))
        scales.append(scaler.loss_scale)
    assert scales == [2**16, 2**15, 2**15, 2**16]
    for _ in range(20):
        scaler.update_scale(True)
    assert scaler.cur_scale == 1

    static = apex.fp16_utils.LossScaler(2**17)
    static.backward(weight.sum())
    static.update_scale(True)
    assert (static.has_overflow([weight]), static.loss_scale) == (False, 2**17)


def test_scale_gradient_is_a_backward_hook_that_multiplies_by_the_scale(apex, device):
    layer, x = nn.Bilinear(1, 1, 1, False, device), torch.ones(1, device=device, requires_grad=True)
    nn.init.constant_(layer.weight, 3)
    layer.register_full_backward_hook(apex.fp16_utils.LossScaler(128).scale_gradient)
    layer(x, x.detach()).backward()  # the second input's gradient is None
    assert (x.grad.item(), layer.weight.grad.item()) == (3 * 128, 1)
