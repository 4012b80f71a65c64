"""Small models whose true gradients are known exactly."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn

import amp
from amp.kernels import host
from amp.scaling import readback

LEVELS = ["O0", "O1", "O2", "O3"]
needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch no longer has TorchScript"
)
START_AT_128 = amp.DynamicScale(init_scale=128)


def one_weight(device="cpu"):
    """w = 1. With an input of 1 and the output as loss, its gradient is 1."""
    model = nn.Linear(1, 1, bias=False, device=device)
    nn.init.ones_(model.weight)
    return model


def rig(level, device="cpu", make=torch.optim.SGD, **settings):
    """One step of the default optimizer gives w = 0.75."""
    model = one_weight(device)
    settings.setdefault("loss_scale", START_AT_128)
    return start(model, make(model.parameters(), lr=0.25), level, **settings)


def start(models, optimizers, level, **settings):
    return amp.initialize(models, optimizers, opt_level=level, verbosity=0, **settings)


def output(model, x=1.0):
    return model(torch.full((1, 1), x, device=next(model.parameters()).device)).float().sum()


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def train_step(model, optimizer, factor=1.0):
    optimizer.zero_grad()
    backward(output(model) * factor, optimizer)
    optimizer.step()


def scale(loss_id=0):
    return amp._amp_state.loss_scalers[loss_id].loss_scale()


def master_grads(optimizer):
    return [p.grad for p in amp.master_params(optimizer)]


class Dot(nn.Module):
    """The gradient of the output is the input, whatever the weights are."""

    def __init__(self, size=4, device="cpu"):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-16, 16, (size,), device=device) / 16)

    def forward(self, x):
        return (self.weight * x).float().sum()


def mlp(device="cpu", batch_norm=True):
    norm = nn.BatchNorm1d(16) if batch_norm else nn.Identity()
    return nn.Sequential(nn.Linear(8, 16), norm, nn.ReLU(), nn.Linear(16, 4)).to(device)


def mlp_loss(model, index):
    generator = torch.Generator().manual_seed(index)
    device = next(model.parameters()).device
    x, y = (torch.randn(12, n, generator=generator).to(device) for n in (8, 4))
    return nn.functional.mse_loss(model(x).float(), y)


def everything(model, optimizer):
    """A copy of all that training changes."""
    live = [p.detach().clone() for p in model.parameters()]
    saved = optimizer.state_dict()
    return copy.deepcopy(
        {"live": live, "model": dict(model.state_dict()), "state": saved["state"]}
        | {"masters": saved.get("amp", {}).get("masters", {})}
    )


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class InFlight:
    """Stands in for the event behind a copy from a GPU."""

    arrived = False

    def query(self):
        return self.arrived

    def synchronize(self):
        self.arrived = True


def imitate_gpu(monkeypatch):
    """No value is free to read, and copies to the host arrive when the returned event says so."""
    event = InFlight()
    monkeypatch.setattr(host, "is_host", lambda device: False)
    monkeypatch.setattr(readback, "_start_copies", lambda ts: ([t.clone() for t in ts], [event]))
    return event


def on_another_thread(work):
    """As a GPU's backward runs."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def interrupted(work, line):
    """Raise KeyboardInterrupt at that line of amp in `work`. False if it has fewer lines."""
    source, left = str(Path(amp.__file__).parent), line

    def trace(frame, event, _):
        nonlocal left
        if event == "line" and (left := left - 1) == -1:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(source) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt as error:
        sys.last_value = error  # as a notebook does, which keeps every frame alive
    finally:
        sys.settrace(before)
    return left < 0
