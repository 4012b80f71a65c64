"""amp.train_step on transformers' models, the example and the benchmark."""

import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import amp
from benchmarks import models, train_step
from tests.L0.stepping.conftest import gpu  # noqa: F401 (a fixture)
from tests.rig import assert_identical, backward, start

long = pytest.mark.skipif(not os.environ.get("AMP_LONG_TESTS"), reason="for make test-long")
IDS = (torch.arange(4)[:, None] * 5 + torch.arange(8)) % 31 + 1
WO = "encoder.block.0.layer.1.DenseReluDense.wo"
SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "bert": ("BertForMaskedLM", "BertConfig", {"intermediate_size": 16}),
    "gpt2": ("GPT2LMHeadModel", "GPT2Config", {}),
    "llama": ("LlamaForCausalLM", "LlamaConfig", {"intermediate_size": 16}),
}


def train(model, batches, settings, lr=1e-3, **options):
    """The losses. With no settings, in plain torch."""
    amp.reset()
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)

    def step(batch):
        optimizer.zero_grad()
        loss = model(**batch).loss
        backward(loss, optimizer) if settings else loss.backward()
        optimizer.step()
        return loss

    if settings:
        start(model, optimizer, **settings)
    if options:
        step = amp.train_step(model, optimizer, **options)(step)
    return [step(batch).item() for batch in batches]


@pytest.mark.parametrize("name", MODELS)
def test_models_are_replayed_with_their_attention_masks(gpu, name):  # noqa: F811
    masks = [(torch.arange(8) < 7 - index).long().expand(4, 8).clone() for index in range(5)]
    batches = [{"input_ids": IDS, "labels": IDS, "attention_mask": mask} for mask in masks]
    batches = [transformers.BatchEncoding(batch).to(gpu.device) for batch in batches]
    results = []
    for options in ({}, {"graph": True}):
        torch.manual_seed(0)
        kind, config, more = MODELS[name]
        model = getattr(transformers, kind)(getattr(transformers, config)(**SIZES, **more))
        losses = train(model.to(gpu.device), batches, {"level": "auto"}, **options)
        results.append((losses, dict(model.state_dict())))
    if gpu.device.type == "cpu":
        assert_identical(*results)
    else:  # the backward of attention adds in no fixed order
        assert results[1][0] == pytest.approx(results[0][0], rel=1e-2)
    assert (gpu.captures, gpu.replays) == (1, 3)


def loud(model, factor=1):
    feed_forward = model.encoder.block[0].layer[1].DenseReluDense
    feed_forward.wi.weight.data *= factor
    feed_forward.wo.weight.data *= 60
    for module in model.modules():
        module._keep_in_fp32_modules = None
    return model


def tiny_t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=32, dropout_rate=0, decoder_start_token_id=0, **sizes)
    return loud(transformers.T5ForConditionalGeneration(config), 4000)


@pytest.mark.filterwarnings("ignore:The loss was already")
@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_t5_follows_fp32_though_it_clamps_its_inf(level):
    batches = [{"input_ids": IDS, "labels": IDS}] * 2
    settings = {"level": level, "half_dtype": "fp16", "max_loss_scale": 1024}
    want = pytest.approx(train(tiny_t5(), batches, None), rel=1e-3)
    assert train(tiny_t5(), batches, settings) != want
    assert train(model := tiny_t5(), batches, settings, on_overflow="cure") == want
    reader = ["encoder.final_layer_norm"] if level == "O1" else []  # it clamps only half sums
    assert amp.state_dict()._metadata["fp32"] == [[WO, *reader]]
    assert model.get_submodule(WO).weight.dtype is model.shared.weight.dtype


@long
def test_the_pretrained_t5_is_as_good_as_with_its_own_list():
    def t5():
        return transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")

    batches = [{"input_ids": IDS, "labels": IDS}] * 2
    settings = {"level": "O2", "max_loss_scale": 4096}
    got = train(loud(t5()), batches, settings, 1e-4, on_overflow="cure")
    assert got[0] == pytest.approx(loud(t5())(**batches[0]).loss.item(), rel=1e-3)
    (listed := t5()).get_submodule(WO).weight.data *= 60
    assert got == pytest.approx(train(listed, batches, settings, 1e-4), rel=1e-2)


@long
def test_the_example_follows_fp32(monkeypatch, capsys):
    folder = Path(amp.__file__).parents[1] / "examples"
    monkeypatch.syspath_prepend(folder)

    def losses(*arguments):
        amp.reset()
        monkeypatch.setattr(sys, "argv", ["diagnose.py", *arguments])
        runpy.run_path(str(folder / "diagnose.py"), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        return [float(line.split()[-1]) for line in lines if line.startswith(("step ", "held-out"))]

    assert losses("--on-overflow", "cure") == pytest.approx(losses("--opt-level", "O0"), rel=1e-2)


def test_the_benchmarks_run(monkeypatch):
    monkeypatch.setattr(models, "STEPS_IN_A_ROW", 1)
    monkeypatch.setattr(models, "peak_bytes", lambda step, device: 0)
    monkeypatch.setattr(models, "gc", SimpleNamespace(collect=int))  # it takes long
    monkeypatch.setattr("examples.gpt.BATCH", 1)
    cpu = torch.device("cpu")
    results = [*train_step.decorator_cost(cpu, 1, width=32), *train_step.replayed_bert(cpu, 1)]
    assert [result.median > 0 for result in results] == [True] * 6
