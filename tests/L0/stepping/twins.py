"""The same program with and without the decorator."""

import torch
import torch.nn.functional as F
from torch import nn

import amp
from tests.rig import assert_identical, backward, everything, start

SCALE = amp.DynamicScale(init_scale=2**10, growth_interval=4)


class Run:
    def __init__(self, device, level="O2", make=torch.optim.AdamW, **settings):
        amp.reset()
        torch.manual_seed(0)
        layers = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 4)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimizer = make(self.model.parameters())
        if "half_dtype" not in settings and level != "auto":
            settings.setdefault("loss_scale", SCALE)
        start(self.model, self.optimizer, level, **settings)

    def batch(self, index, rows=6, factor=1.0):
        generator = torch.Generator().manual_seed(index)
        x, y = (torch.randn(rows, n, generator=generator).to(self.device) for n in (8, 4))
        return x, y * factor

    def loss(self, x, y):
        return F.mse_loss(self.model(x).float(), y)

    def step(self, x, y):
        self.optimizer.zero_grad()
        backward(loss := self.loss(x, y), self.optimizer)
        self.optimizer.step()
        return loss.detach()

    def state(self):
        random = torch.rand(2, device=self.device)
        return everything(self.model, self.optimizer), dict(amp.state_dict()), random


def assert_twins(program, device, options=None, twin=None, **settings):
    """`program(run, decorate)` must give the same bits and leave the same state either way."""
    results = []
    for chosen in (twin, options or {"graph": True}):
        run = Run(device, **settings)
        decorate = amp.train_step(run.model, run.optimizer, **chosen) if chosen else lambda f: f
        results.append((program(run, decorate), run.state()))
    torch.testing.assert_close(results[1][0], results[0][0], rtol=0, atol=0, equal_nan=True)
    assert_identical(results[1][1], results[0][1])
