"""The examples and the benchmark, at a tiny size. No time is judged."""

import pytest
import torch
import transformers  # noqa: F401 (beside a GPU, this file is left out where it is missing)

from amp.integrations.accelerate import Accelerator
from benchmarks import trainer as benchmark
from examples import accelerate_digits, trainer_lora
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations.test_trainer import IDS, llama


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated():
        yield


def test_the_accelerate_example_learns():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, amp=hf.options("auto-bf16"))
    assert accelerate_digits.train(accelerator, epochs=1) > 0.7


def test_the_lora_example_learns(tmp_path):
    trainer = trainer_lora.lora_trainer(llama(), IDS, str(tmp_path), 5, "auto")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.01


def test_a_trainer_on_amp_holds_fewer_bytes_than_with_bf16(monkeypatch):
    monkeypatch.setattr(benchmark, "SIZES", {"cpu": {"tiny": (32, 1, 1, 4)}})
    monkeypatch.setattr(benchmark, "WARM_UP", 1)
    monkeypatch.setattr(benchmark, "TIMED", 1)
    *times, held, peak = benchmark.trainer_step(torch.device("cpu"), 1)
    assert [result.median > 0 for result in times] == [True, True]
    assert held.median == pytest.approx(14 / 16, abs=0.01)
    assert 0 < peak.median < 1
