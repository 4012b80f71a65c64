"""The fp8 suites run, at a tiny size. No time is judged."""

import pytest
import torch
import torchao  # noqa: F401 (beside a GPU, this file is left out where it is missing)
import transformers  # noqa: F401

from benchmarks import fp8, models

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("ignore:The fp8 layers stay in half")
def test_each_gives_its_figures(monkeypatch):
    assert [*fp8.fp8_cast(CPU, 1), *fp8.fp8_llama(CPU, 1)] == []
    monkeypatch.setattr(fp8, "has_fp8", lambda device: True)
    monkeypatch.setattr(fp8, "CALLS", 1)
    monkeypatch.setattr(fp8.gpt, "BATCH", 1)
    monkeypatch.setattr(fp8.gpt, "CONTEXT", 4)
    monkeypatch.setattr(fp8, "STEPS", 1)
    monkeypatch.setattr(models, "MODES", ["eager"])
    monkeypatch.setattr(models, "STEPS_IN_A_ROW", 1)
    monkeypatch.setattr(models, "peak_bytes", lambda step, device: 1)
    results = [*fp8.fp8_loss(CPU, 1), *fp8.fp8_host(CPU, 1), *fp8.fp8_llama(CPU, 1)]
    results += fp8.fp8_cast(CPU, 1, (16, 16))
    assert len(results) == 2 + 4 + 3 + 2
    assert all(result.median > 0 for result in results)
