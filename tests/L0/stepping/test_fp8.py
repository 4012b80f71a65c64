"""Layers in fp8 are replayed, repeated and cured like others."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp
from amp.kernels import fp8_memos
from tests.rig import assert_identical, backward, everything, scale, start


def build(device, level, first_scale=256):
    amp.reset()
    torch.manual_seed(0)
    layers = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16), nn.LayerNorm(16), nn.Linear(16, 16)
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if level:
        settings = {"half_dtype": "fp16", "loss_scale": amp.DynamicScale(init_scale=first_scale)}
        start(model, optimizer, level, fp8=amp.Fp8(nn.Linear, emulate=True), **settings)

    def step(*parts):
        optimizer.zero_grad()
        for x in parts:  # accumulation, under which a weight's cast is kept
            loss = F.mse_loss(model(x).float(), x.sign())
            backward(loss, optimizer) if level else loss.backward()
        optimizer.step()
        return loss.detach()

    return model, optimizer, step


def train(step, device, steps):
    batches = torch.randn(steps, 2, 8, 16, generator=torch.Generator().manual_seed(1))
    return [step(*batch.to(device)) for batch in batches]


@pytest.mark.parametrize("level", ["O2", "auto"])
def test_a_replay_casts_the_weights_of_its_own_step(gpu, level, monkeypatch):
    take = fp8_memos._take

    def take_outside_captures(*args):
        assert not torch.cuda.is_current_stream_capturing()
        return take(*args)

    monkeypatch.setattr(fp8_memos, "_take", take_outside_captures)
    results = []
    for graph in (False, True):
        model, optimizer, step = build(gpu.device, level)
        losses = train(amp.train_step(model, optimizer, graph)(step), gpu.device, 5)
        results.append((losses, everything(model, optimizer)))
    assert_identical(*results)
    assert (gpu.captures, gpu.replays) == (1, 3)


def test_a_retry_ends_where_the_right_scale_does(device):
    model, optimizer, step = build(device, "O2", 2**22)
    step = amp.train_step(model, optimizer, False, "retry")(step)
    retried = train(step, device, 1), everything(model, optimizer)
    assert scale() < 2**22
    model, optimizer, step = build(device, "O2", scale())
    assert_identical(retried, (train(step, device, 1), everything(model, optimizer)))


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_a_cured_layer_leaves_fp8(device, level):
    results = []
    for each in (None, level):
        model, optimizer, step = build(device, each)
        with torch.no_grad():
            model[0].weight.mul_(2**17)
        if each:
            step = amp.train_step(model, optimizer, False, "cure")(step)
        results.append(torch.stack(train(step, device, 3)))
    torch.testing.assert_close(*results, rtol=0.03, atol=0)  # the last layer is fp8 still
    assert amp.state_dict()._metadata["fp32"] == [["0", "2"]]
    x, layer = torch.randn(8, 16, device=device), model[0]
    with amp.disable_casts():
        want = F.linear(x, layer.weight.float(), layer.bias.float())
    assert_identical(layer(x), want)
