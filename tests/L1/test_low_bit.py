"""The targets of `optimizer_state="8bit"` that need no clock, through their benchmarks."""

import pytest
import torch

from benchmarks import low_bit, recipes

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_peers(monkeypatch):
    monkeypatch.setattr(low_bit, "PEERS", {})


def test_quiet_weights_take_fp32_s_steps_long_after_their_gradients_shrank():
    (result,) = low_bit.state_decay(CPU, 1)
    assert result.median == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("name", "most"), [(low_bit.OURS, 6.2), ("compact, 8-bit", 8.2)])
def test_bytes_held(name, most, monkeypatch):
    monkeypatch.setattr(recipes, "gpt2_shapes", lambda: [(512, 512), (512,), (256, 512)])
    _, held = recipes.stepper(low_bit.ours(max_grad_norm=1.0)[name], CPU, clips=True)
    assert most - 0.2 < held < most
