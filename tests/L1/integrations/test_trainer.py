"""amp's Trainer beside transformers' own in fp32. test_accelerate_ranks.py runs some on two."""

import functools

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.fsdp import fully_shard

import amp
from amp.integrations.transformers import Trainer
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations.hugging_face import assert_near, options, recipes, weights
from tests.rig import assert_identical

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IDS = 2 + (torch.arange(32)[:, None] * 7 + torch.arange(8)) % 30
ROWS = [{"input_ids": ids, "labels": ids} for ids in IDS]
Llama = transformers.LlamaForCausalLM


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated():
        yield


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    shape = {"num_hidden_layers": 1, "tie_word_embeddings": True, "initializer_range": 0.2}
    ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    return Llama(transformers.LlamaConfig(vocab_size=32, **sizes, **shape, **ends)).to(dtype)


def lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(r=4, lora_alpha=32, task_type="CAUSAL_LM"))


def sharded():
    model = llama()
    fully_shard(model.model.layers[0])
    return fully_shard(model)


def arguments(folder, kind=transformers.TrainingArguments, **settings):
    """SGD, since Adam would hide a gradient of the wrong size."""
    hf.start_afresh()
    usual = {"optim": "sgd", "learning_rate": 0.2, "max_steps": 4, "max_grad_norm": 0.5}
    usual |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    usual |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    usual |= {"use_cpu": hf.is_on_cpu(), "dataloader_pin_memory": False}
    usual |= {"ddp_find_unused_parameters": False}
    return kind(str(folder), **usual | settings)


def trainer_for(recipe, folder, make=llama, spoiled=(), given=None, **settings):
    """With no recipe it is transformers' own. The `spoiled` steps overflow in a micro-batch."""

    class Spoiling(Trainer if recipe else transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            loss = super().compute_loss(*args, **kwargs)
            is_due = self.state.global_step in spoiled and not self.accelerator.sync_gradients
            if is_due and torch.is_grad_enabled():
                hf.spoil(loss)
            return loss

    given = {"train_dataset": ROWS, "eval_dataset": ROWS[:8], **(given or {})}
    given |= {"amp": options(recipe)} if recipe else {}
    args = arguments(folder, **settings)
    return Spoiling(make and make(), args, **given)


def logged(trainer, name):
    return [row[name] for row in trainer.state.log_history if "loss" in row]


def trained(trainer, **settings):
    """What a run leaves: how far each weight has moved, and its logs."""
    start = weights(trainer.model)
    trainer.train(**settings)
    logs = {name: logged(trainer, name) for name in ("loss", "grad_norm")}
    return {"moved": weights(trainer.model) - start, **logs}


def assert_all_near(actual, expected, recipe):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert_near(actual[name], value, recipe)


def with_evaluation(trainer):
    results = trained(trainer)
    results["eval_loss"] = [row["eval_loss"] for row in trainer.state.log_history[2::3]]
    return results | {"logits": trainer.predict(ROWS[:8]).predictions}


EVERY_OTHER = {"eval_strategy": "steps", "eval_steps": 2}
_fp32 = {}


@recipes()
def test_training_and_evaluation_follow_fp32(recipe, tmp_path, **settings):
    if not _fp32:
        _fp32.update(with_evaluation(trainer_for(None, tmp_path, **EVERY_OTHER)))
    assert min(_fp32["grad_norm"]) > 1  # so it clips
    trainer = trainer_for(recipe, tmp_path, **EVERY_OTHER, **settings)
    before = trainer.evaluate()["eval_loss"]
    assert_all_near(with_evaluation(trainer), _fp32, recipe)
    assert trainer.evaluate()["eval_loss"] < before


@pytest.mark.covering(1)
@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (llama, {"max_grad_norm": 0, "learning_rate": 0.05, "gradient_accumulation_steps": 1}),
        (llama, {"activation_checkpointing": True}),
        (lora, {"activation_checkpointing": True, "learning_rate": 0.05}),
    ],
    ids=["unclipped", "checkpointing", "lora"],
)
def test_other_set_ups_follow_fp32(recipe, make, settings, tmp_path):
    def run(recipe):
        trainer = trainer_for(recipe, tmp_path, make, **settings)
        trainer.model.bfloat16().float()  # or the rounding of a frozen base would count as a move
        return trained(trainer)

    assert_all_near(run(recipe), run(None), recipe)


@recipes()
def test_a_skip_is_logged_and_a_checkpoint_resumes_bit_for_bit(recipe, tmp_path, **settings):
    settings |= {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": 5}
    saves = {"save_strategy": "steps", "save_steps": 3}
    whole = trainer_for(recipe, tmp_path, spoiled=[1], **saves, **settings)
    whole.train()
    assert logged(whole, "amp/skipped_steps") == [0, 1, 1, 1, 1]
    assert logged(whole, "amp/loss_scale") == (
        [256, 128, 128, 128, 256] if "fp" in recipe else [1] * 5
    )
    assert logged(whole, "learning_rate") == pytest.approx([0.01, 0.008, 0.008, 0.006, 0.004])
    whole.accelerator.wait_for_everyone()
    resumed = trainer_for(recipe, tmp_path, **settings)
    resumed.train(str(tmp_path / "checkpoint-3"))
    assert_identical(weights(resumed.model), weights(whole.model))
    for name in ("loss", "amp/loss_scale", "amp/skipped_steps"):
        assert logged(resumed, name) == logged(whole, name)


@pytest.mark.covering(1)
@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize("make", [lora, functools.partial(llama, torch.bfloat16)])
def test_adapters_and_half_models_resume_bit_for_bit(recipe, make, tmp_path):
    test_a_skip_is_logged_and_a_checkpoint_resumes_bit_for_bit(recipe, tmp_path, make=make)


@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize("make", [llama, lora])
def test_the_best_model_comes_back_exactly_and_loads_without_amp(
    recipe, make, tmp_path, **settings
):
    seen = []

    class Watch(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            seen.append(weights(model))

    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    best |= {"greater_is_better": True, "save_strategy": "steps", "save_steps": 2}
    best |= EVERY_OTHER | settings
    trainer = trainer_for(recipe, tmp_path, make, (), {"callbacks": [Watch]}, **best)
    trainer.train()
    assert not torch.equal(*seen)
    assert_identical(weights(trainer.model), seen[0])
    assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    trainer.save_model(folder := tmp_path / "final")
    trainer.accelerator.wait_for_everyone()
    amp.reset()
    if make is not lora:
        assert_identical(weights(Llama.from_pretrained(folder)), seen[0])
    else:
        loaded = peft.get_peft_model_state_dict(peft.PeftModel.from_pretrained(llama(), folder))
        assert_identical(loaded, load_file(tmp_path / "checkpoint-2/adapter_model.safetensors"))


def test_checkpoints_move_to_and_from_a_trainer_without_amp(tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2}
    expected = trained(trainer_for(None, tmp_path / "fp32", **settings))
    trainer_for("O2-fp16", tmp_path / "amp", **settings).train()
    for recipe, other in (("O2-fp16", "fp32"), (None, "amp")):
        checkpoint = str(tmp_path / other / "checkpoint-2")
        resumed = trained(trainer_for(recipe, tmp_path), resume_from_checkpoint=checkpoint)
        assert_all_near(resumed, expected, "fp16")


@recipes("auto-bf16")
def test_training_again_goes_on_and_so_does_another_trainer(recipe, tmp_path, **settings):
    def run(recipe, **settings):
        first = trainer_for(recipe, tmp_path, max_steps=2, **settings)
        first.train()
        again = trained(first)
        more = {"amp": options(recipe)} if recipe else {}
        return again, trained(type(first)(first.model, first.args, train_dataset=ROWS, **more))

    expected = run(None)
    for actual, wanted in zip(run(recipe, **settings), expected, strict=True):
        assert_all_near(actual, wanted, recipe)


class Regression(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x).float() + 1000 - labels).square().mean()}


def test_labels_are_not_rounded(tmp_path):
    def run(recipe):
        torch.manual_seed(0)
        rows = [{"x": torch.randn(4), "labels": 1000 + torch.randn(1)} for _ in range(8)]
        make, given = functools.partial(Regression, 4, 1), {"train_dataset": rows}
        return trained(trainer_for(recipe, tmp_path, make, (), given, max_steps=2))

    assert_all_near(run("O2-bf16"), run(None), "bf16")


def test_a_trainer_that_has_finished_leaves_the_gradients_alone(tmp_path):
    args = arguments(tmp_path, gradient_accumulation_steps=1, max_steps=1)
    given = options("auto-bf16", update_in_backward=True)
    (first := Trainer(llama(), args, None, ROWS, amp=given)).train()
    before = weights(first.model)
    first.model(IDS, labels=IDS).loss.backward()
    assert_identical(weights(first.model), before)
    assert trained(Trainer(first.model, args, None, ROWS, amp=given))["moved"].any()


def test_model_init_starts_each_run_afresh(tmp_path):
    trainer = trainer_for("O2-fp16", tmp_path, None, [1], {"model_init": lambda: llama()})
    trainer.evaluate()
    runs = []
    for _ in range(2):
        trainer.train()
        assert trainer.model.dtype == torch.float16
        assert logged(trainer, "amp/loss_scale") == [256, 128, 128, 128]
        assert logged(trainer, "amp/skipped_steps") == [0, 1, 1, 1]
        runs.append(weights(trainer.model))
    assert_identical(*runs)


def test_a_model_that_the_trainer_puts_in_data_parallel_gets_amp(tmp_path):
    def run(recipe):
        trainer = trainer_for(recipe, tmp_path, max_steps=2)
        trainer.args._n_gpu = 2
        results = trained(trainer)
        assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
        assert trainer.model.dtype == (torch.float16 if recipe else torch.float32)
        return results

    assert_all_near(run("O2-fp16"), run(None), "fp16")


@pytest.mark.covering(1)
@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor", "rmsprop", "given"])
def test_any_optimizer_follows_fp32(recipe, optim, tmp_path):
    def run(recipe):
        model, given = llama(), {}
        if optim == "given":
            optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
            given["optimizers"] = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        settings = {"optim": "sgd" if given else optim, "learning_rate": 0.003, "max_steps": 3}
        results = trained(trainer_for(recipe, tmp_path, lambda: model, (), given, **settings))
        # These take a full step for a gradient of any size, so one near zero may go either way.
        return results | {"moved": results["moved"].norm()}

    assert_all_near(run(recipe), run(None), recipe)


@pytest.mark.parametrize("limit", [0, 0.5])
def test_an_update_in_the_backward_takes_the_trainers_clipping(limit, tmp_path):
    settings = {"gradient_accumulation_steps": 1, "max_grad_norm": limit, "max_steps": 1}
    expected = trained(trainer_for(None, tmp_path, **settings))
    given = options("auto-bf16", update_in_backward=True, max_grad_norm=99)
    with pytest.raises(ValueError, match="gradient_accumulation_steps needs the gradients"):
        Trainer(llama(), arguments(tmp_path), amp=given)
    results = trained(Trainer(llama(), arguments(tmp_path, **settings), None, ROWS, amp=given))
    if limit:  # each tensor has its share of it
        assert 0 < results.pop("moved").norm() < 1.001 * expected.pop("moved").norm()
    assert_all_near(results, expected, "bf16")


def test_fp8_is_near_bf16_and_resumes_bit_for_bit(tmp_path):
    def trainer(fp8):
        args = arguments(tmp_path, max_steps=2, save_strategy="steps", save_steps=1)
        return Trainer(llama(), args, None, ROWS, amp=options("auto-bf16", fp8=fp8))

    expected, fp8 = trained(trainer(False))["moved"], amp.Fp8(["*.mlp"], emulate=True)
    moved = trained(trainer(fp8))["moved"]
    assert 0.01 < (moved - expected).norm() / expected.norm() < 0.2
    resumed = trained(trainer(fp8), resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    assert_identical(resumed["moved"], moved)


def test_bitsandbytes_keeps_the_embeddings_state_in_fp32(tmp_path):
    def make():
        model = llama()
        model.resize_token_embeddings(256, mean_resizing=False)  # large enough for 8 bits
        return model

    trainer = trainer_for("O2-fp16", tmp_path, make, optim="adamw_bnb_8bit", max_steps=1)
    trainer.train()
    (state,) = (s["state1"] for p, s in trainer.optimizer.state.items() if len(p) == 256)
    assert state.dtype == torch.float32


@recipes("auto-bf16")
def test_an_average_follows_the_masters(recipe, tmp_path):
    model = llama()
    average, expected = amp.EMA(model, decay=0.999), weights(model).double()

    class Average(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            average.update()
            expected.lerp_(weights(model).double(), 0.001)

    trainer = trainer_for(recipe, tmp_path, lambda: model, given={"callbacks": [Average]})
    trainer.train()
    with average.applied():
        trainer.save_model()
    saved = weights(Llama.from_pretrained(tmp_path))
    torch.testing.assert_close(saved, expected.float(), rtol=0, atol=3e-7)


@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [
        ("fp16", True, "fp16=False"),
        ("bf16_full_eval", True, "bf16_full_eval=False"),
        ("mixed_precision", "bf16", "accelerate config"),
        ("deepspeed", "config.json", "Remove deepspeed="),
        ("optim", "galore_adamw_layerwise", "updates during backward"),
    ],
)
def test_what_cannot_run_beside_amp_is_refused(name, value, advice, tmp_path):
    args = arguments(tmp_path)
    setattr(args, name, value)  # the constructor would ask for a GPU or a package
    with pytest.raises(ValueError, match=advice):
        Trainer(llama(), args, amp={})


def test_fsdp1_and_a_model_sharded_by_its_loader_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"fsdp_config=\{'version': 2\}"):
        Trainer(llama(), arguments(tmp_path, fsdp=True, fsdp_config={"version": 1}), amp={})
    monkeypatch.setattr(Llama, "is_distributed_loading_by_transformers", True)
    with pytest.raises(ValueError, match="without distributed_config"):
        Trainer(llama(), arguments(tmp_path), amp={})


def test_without_amp_it_is_transformers_own(tmp_path):
    expected = trained(trainer_for(None, tmp_path, bf16=True))
    trainer = Trainer(llama(), arguments(tmp_path, bf16=True), train_dataset=ROWS)
    assert_identical(trained(trainer), expected)
