"""With a fused optimizer, a step reads no value on the host. CPU tensors run the same code."""

import contextlib
from unittest import mock

import pytest
import torch

import amp
from amp.kernels import backends
from tests.rig import (
    assert_identical,
    backward,
    everything,
    imitate_gpu,
    mlp,
    rig,
    start,
    train_step,
)

READS = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    return imitate_gpu(monkeypatch)


@contextlib.contextmanager
def waiting_forbidden(device):
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error")
            stack.callback(torch.cuda.set_sync_debug_mode, "default")
        else:
            for name in READS:
                error = AssertionError(f"Tensor.{name} would wait for the device")
                stack.enter_context(mock.patch.object(torch.Tensor, name, side_effect=error))
        yield


RECIPES = [
    ("O1", {}),
    ("O2", {}),
    ("O2", {"materialize_master_grads": False}),
    ("O2", {"half_dtype": "bf16", "master_weights": "compact", "loss_scale": None}),
    ("O3", {"half_dtype": "bf16", "stochastic_rounding": True, "loss_scale": None}),
]
OPTIMIZERS = [
    torch.optim.AdamW,
    lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    amp.optim.FusedLAMB,
    amp.optim.FusedAdagrad,
    amp.optim.FusedNovoGrad,
]


def prepared(level, settings, make, device):
    torch.manual_seed(0)
    model = mlp(device)
    settings = {"loss_scale": amp.DynamicScale(64, growth_interval=2), **settings}
    model, optimizer = start(model, make(model.parameters()), level, max_grad_norm=0.5, **settings)
    x = torch.randn(6, 8, device=device)

    def step(factor):
        optimizer.zero_grad()
        for _ in range(2):
            backward(model(x).float().square().mean() * factor, optimizer)
        optimizer.step()

    return model, optimizer, step


FACTORS = [torch.nan, 1.0, 1.0, torch.inf, 1.0]


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("level", "settings"), RECIPES)
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.covering(2)
def test_steps_and_skips_never_wait(level, settings, make, native, device, request):
    with backends.forced(amp.kernels.backend(device) if native else "torch"):
        model, optimizer, step = prepared(level, settings, make, device)
        for factor in FACTORS:
            step(factor)
        expected = everything(model, optimizer), amp.state_dict()

        request.getfixturevalue("as_on_a_gpu")
        model, optimizer, step = prepared(level, settings, make, device)
        with waiting_forbidden(device):
            for factor in FACTORS:
                step(factor)
    assert_identical((everything(model, optimizer), amp.state_dict()), expected)


def test_the_check_notices_a_wait(device, as_on_a_gpu):
    _, _, step = prepared("O2", {}, torch.optim.RMSprop, device)
    with waiting_forbidden(device), pytest.raises((AssertionError, RuntimeError)):
        step(1.0)


def test_an_overflow_message_comes_when_its_values_have_arrived(as_on_a_gpu, capsys):
    model, optimizer = rig("O2")
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters()), opt_level="O2")
    train_step(model, optimizer)
    assert "overflow" not in capsys.readouterr().out
    as_on_a_gpu.arrived = True
    train_step(model, optimizer)
    assert capsys.readouterr().out.endswith("reducing loss scale to 32768.0\n")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize(("level", "settings"), RECIPES)
def test_a_captured_step_replays_like_an_eager_one(level, settings):
    device, results = torch.device("cuda"), []
    for captured in (False, True):
        model, optimizer, step = prepared(level, settings, torch.optim.AdamW, device)
        factor, graph = torch.ones([], device=device), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                step(factor)
        torch.cuda.synchronize()
        if captured:
            with torch.cuda.graph(graph):
                step(factor)
        for value in FACTORS:
            factor.fill_(value)
            graph.replay() if captured else step(factor)
        results.append((everything(model, optimizer), amp.state_dict()))
    torch.testing.assert_close(*results)
