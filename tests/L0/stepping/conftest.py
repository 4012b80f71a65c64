import pytest
import torch

from amp.stepping import cuda
from amp.stepping.recording import Recording
from tests.L0.stepping.stand_in import Gpu


class Counts:
    """Of a real GPU's captures and replays."""

    captures = replays = 0

    def __init__(self, monkeypatch):
        self._count(monkeypatch, cuda.Graphs, "capturing", "captures")
        self._count(monkeypatch, Recording, "replay", "replays")

    def _count(self, monkeypatch, kind, name, counter):
        method = getattr(kind, name)

        def counted(*args):
            setattr(self, counter, getattr(self, counter) + 1)
            return method(*args)

        monkeypatch.setattr(kind, name, counted)


@pytest.fixture
def gpu(device, monkeypatch):
    """Real graphs on a GPU, and the stand-in on a CPU."""
    found = Counts(monkeypatch) if device.type == "cuda" else Gpu(monkeypatch)
    found.device = torch.zeros(0, device=device).device
    return found
