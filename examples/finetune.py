"""Fine-tunes a pretrained Hugging Face language model on a text file.

python examples/finetune.py [--opt-level O2] [--text book.txt]
"""

import argparse
import codecs
import math
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import amp

MODEL = "distilbert/distilgpt2"
CONTEXT, BATCH, HELD_OUT_BATCHES = 64, 4, 8

# UTF-32 first: its little-endian mark begins with that of UTF-16.
MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


def read_text(path: Path | None, encoding: str = "utf-8") -> str:
    """By default, Python's own documentation. A byte order mark wins over `encoding`."""
    if path is None:
        return "\n".join(topics.values())
    data = path.read_bytes()
    encoding = next((name for mark, name in MARKS.items() if data.startswith(mark)), encoding)
    advice = "name its encoding, such as --encoding cp1252 or --encoding utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {encoding} at byte {error.start}; {advice}") from None
    if "\0" in text:
        raise ValueError(f"{path} has NUL characters as {encoding}; if it is text, {advice}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)  # an accent stored apart would give other tokens


def to_rows(ids: list[int]) -> Tensor:
    """Rows of CONTEXT tokens: ten at least, so that a tenth can be held out."""
    if len(ids) < (least := 10 * CONTEXT):
        raise ValueError(f"the text has {len(ids)} tokens; training needs {least} or more")
    return torch.tensor(ids[: len(ids) // CONTEXT * CONTEXT]).view(-1, CONTEXT)


def held_out_loss(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    with torch.no_grad():
        total = sum(model(ids, labels=ids).loss.item() * len(ids) for ids in rows.split(BATCH))
    return total / len(rows)


def train(
    model: nn.Module, rows: Tensor, steps: int, lr: float, progress: bool = True, **settings: Any
) -> float:
    """Returns the loss on rows from the last tenth of the text, which training never sees."""
    torch.manual_seed(0)
    split = len(rows) * 9 // 10
    held_out = rows[split:][: HELD_OUT_BATCHES * BATCH]
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    # A short run cannot spare the steps that it takes to come down from 65536.
    level, half = settings.get("opt_level"), settings.get("half_dtype")
    if (half == "fp16" and level == "auto") or (half != "bf16" and level in ("O1", "O2")):
        settings["loss_scale"] = amp.DynamicScale(init_scale=2.0**12)
    model, optimizer = amp.initialize(model, optimizer, max_grad_norm=1.0, verbosity=0, **settings)
    if progress:
        print(f"held-out loss before {held_out_loss(model, held_out):.4f}", flush=True)

    model.train()
    generator = torch.Generator().manual_seed(0)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        ids = rows[torch.randint(split, (BATCH,), generator=generator)]
        loss = model(ids, labels=ids).loss
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        if progress and step % math.ceil(steps / 10) == 0:
            print(f"step {step}/{steps}  loss {loss.item():.4f}", flush=True)
    return held_out_loss(model, held_out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the documentation that Python ships")
    parser.add_argument("--encoding", default="utf-8", help="of a text with no byte order mark")
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--half-dtype", choices=["fp16", "bf16"], help="default: the level's own")
    parser.add_argument("--optimizer-state", choices=["fp32", "bf16", "8bit"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--save", type=Path, help="a folder for the tuned model, in fp32")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    settings = {n: getattr(args, n) for n in ("opt_level", "half_dtype", "optimizer_state")}
    try:
        text = read_text(args.text, args.encoding)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        rows = to_rows(tokenizer(text, verbose=False)["input_ids"]).to(args.device)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        loss = train(model.to(args.device), rows, args.steps, args.lr, **settings)
    except (OSError, LookupError, ValueError) as error:
        parser.error(str(error))
    print(f"held-out loss {loss:.4f} nats per token")
    if args.save:
        model.save_pretrained(args.save)
        tokenizer.save_pretrained(args.save)


if __name__ == "__main__":
    main()
