"""The mixin on transformers' Seq2SeqTrainer and TRL's SFTTrainer, beside their fp32 runs."""

import datasets
import pytest
import tokenizers
import torch
import transformers
import trl

from amp.integrations.transformers import TrainerMixin
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations.hugging_face import options, recipes
from tests.L1.integrations.test_trainer import (
    IDS,
    arguments,
    assert_all_near,
    llama,
    logged,
    trained,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated():
        yield


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    shape = {"vocab_size": 32, "dropout_rate": 0, "decoder_start_token_id": 0}
    shape["feed_forward_proj"] = "gelu"  # Rounding can switch a ReLU, and its gradient with it.
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, **shape))


class Seq2SeqTrainer(TrainerMixin, transformers.Seq2SeqTrainer):
    pass


class SFTTrainer(TrainerMixin, trl.SFTTrainer):
    pass


@recipes("O1-bf16")
def test_seq2seq_trains_and_generates_as_in_fp32(recipe, tmp_path):
    rows = [{"input_ids": IDS[0], "labels": torch.full([8], 5)}]

    def run(kind, **more):
        settings = {"predict_with_generate": True, "generation_max_length": 4, "learning_rate": 0.5}
        args = arguments(tmp_path, transformers.Seq2SeqTrainingArguments, **settings)
        trainer = kind(t5(), args, train_dataset=rows * 16, **more)
        before = trainer.predict(rows).predictions.tolist()
        return trained(trainer), [before, trainer.predict(rows).predictions.tolist()]

    expected, expected_tokens = run(transformers.Seq2SeqTrainer)
    results, tokens = run(Seq2SeqTrainer, amp=options(recipe))
    assert_all_near(results, expected, recipe)
    assert tokens == expected_tokens
    assert tokens[0] != tokens[1]


def sft(kind, folder, config, **more):
    words = tokenizers.models.WordLevel({str(index): index for index in range(32)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )
    rows = datasets.Dataset.from_dict({"input_ids": IDS.tolist()})
    args = arguments(folder, trl.SFTConfig, **config)
    return kind(llama(), args, train_dataset=rows, processing_class=tokenizer, **more)


@recipes("O2-fp16", "auto-bf16")
def test_trl_follows_fp32(recipe, tmp_path):
    expected = trained(sft(trl.SFTTrainer, tmp_path, {"bf16": False}))
    trainer = sft(SFTTrainer, tmp_path, {"bf16": False}, amp=options(recipe))
    assert_all_near(trained(trainer), expected, recipe)
    assert logged(trainer, "amp/skipped_steps") == [0] * 4


def test_trls_default_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"bf16=False in SFTConfig \(TRL's configs turn it on"):
        sft(SFTTrainer, tmp_path, {}, amp={})
