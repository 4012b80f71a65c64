"""Narrow optimizer state gives the same bits under `train_step` as without it."""

import copy

import pytest
import torch

import amp
from tests.L0.stepping.twins import Run, assert_twins
from tests.rig import assert_identical, scale

pytestmark = pytest.mark.filterwarnings("ignore:.*non-finite")


@pytest.fixture(autouse=True)
def _codes_for_small_weights(monkeypatch):
    monkeypatch.setattr("amp.optim.state.SMALLEST_CODED", 64)


@pytest.mark.parametrize(("state", "dtype"), [("8bit", torch.uint8), ("bf16", torch.bfloat16)])
def test_replays_through_a_skip_and_a_load(gpu, state, dtype):
    def program(run, decorate):
        step = decorate(run.step)
        for index in range(7):
            step(*run.batch(index, factor=1e4 if index == 4 else 1))
            if index == 3:
                saved = copy.deepcopy(run.optimizer.state_dict())
            if index == 5:
                run.optimizer.load_state_dict(saved)
        assert dtype in {t.dtype for own in run.optimizer.state.values() for t in own.values()}
        return saved["state"]

    assert_twins(program, gpu.device, optimizer_state=state)
    assert (gpu.captures, gpu.replays) == (1, 5)


def test_retries_end_where_a_run_from_the_right_scale_does(gpu):
    def train(first_scale, **options):
        run = Run(gpu.device, optimizer_state="8bit", loss_scale=amp.DynamicScale(first_scale))
        step = amp.train_step(run.model, run.optimizer, **options)(run.step)
        for index in range(4):
            step(*run.batch(index, factor=1 if index else 10))
        return run.state()

    retried = train(2**24, graph=True, on_overflow="retry")
    right = scale()
    assert right < 2**20
    assert_identical(retried, train(right, graph=False))
