"""Fine-tunes a pretrained language model with LoRA and the Trainer, on Python's documentation.

python examples/trainer_lora.py [--opt-level O2] [--save adapter]
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import peft
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from amp.integrations.transformers import Trainer

CONTEXT, HELD_OUT = 64, 16


def lora_trainer(model: nn.Module, rows: Tensor, folder: str, steps: int, level: str) -> Trainer:
    examples = [{"input_ids": ids, "labels": ids} for ids in rows]
    args = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=2e-3,
        per_device_train_batch_size=4,
        logging_steps=5,
        save_strategy="no",
        dataloader_pin_memory=False,
    )
    return Trainer(
        peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", lora_alpha=16)),
        args,
        train_dataset=examples[:-HELD_OUT],
        eval_dataset=examples[-HELD_OUT:],
        amp={"opt_level": level},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", help="a folder for the adapter")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False)["input_ids"]
    rows = ids[0].unfold(0, CONTEXT, CONTEXT)
    model = AutoModelForCausalLM.from_pretrained(args.model)

    with tempfile.TemporaryDirectory() as folder:
        trainer = lora_trainer(model, rows, folder, args.steps, args.opt_level)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        after = trainer.evaluate()["eval_loss"]
    print(f"held-out loss {before:.3f} before, {after:.3f} after")
    if args.save:
        trainer.save_model(args.save)


if __name__ == "__main__":
    main()
