"""A small GPT learns any text file, byte by byte.

python examples/gpt.py [--opt-level O2] [--text book.txt]
torchrun --standalone --nproc-per-node 2 examples/gpt.py --zero 3
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import amp

CONTEXT, BATCH = 64, 16


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(
        self, width: int = 128, layers: int = 2, vocabulary: int = 256, context: int = CONTEXT
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, max(1, width // 32)) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.head(self.norm(self.blocks(x)))


def read_text(path: Path | None) -> Tensor:
    """The file's bytes, whatever its encoding; by default, Python's own documentation."""
    data = path.read_bytes() if path else "\n".join(topics.values()).encode()
    if len(data) < (least := 10 * (CONTEXT + 2)):
        raise ValueError(f"{path} has {len(data)} bytes; training needs {least} or more")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def batch_loss(model: nn.Module, text: Tensor, generator: torch.Generator, device: str) -> Tensor:
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
    ids = text[starts + torch.arange(CONTEXT + 1)].long().to(device)
    return F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())


def held_out_loss(model: nn.Module, text: Tensor, device: str) -> float:
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        return sum(batch_loss(model, text, generator, device).item() for _ in range(20)) / 20


def train(
    text: Tensor,
    steps: int,
    lr: float,
    device: str,
    progress: bool = True,
    seed: int = 0,
    **settings: Any,
) -> float:
    """Returns the loss on the last tenth of the text, which training never sees."""
    torch.manual_seed(seed)
    split = len(text) * 9 // 10
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    model, optimizer = amp.initialize(model, optimizer, max_grad_norm=1.0, verbosity=0, **settings)

    generator = torch.Generator().manual_seed(seed)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        loss = batch_loss(model, text[:split], generator, device)
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        schedule.step()
        if progress and step % math.ceil(steps / 10) == 0:
            print(f"step {step}/{steps}  loss {loss.item():.4f}", flush=True)
    return held_out_loss(model, text[split:], device)


def train_sharded(
    text: Tensor, steps: int, lr: float, device: str, level: int, dtype: torch.dtype, **config: Any
) -> float:
    """The same on every rank of a process group, each with batches of its own."""
    torch.manual_seed(0)
    split = len(text) * 9 // 10
    model: nn.Module = GPT().to(device)
    adam = torch.optim.AdamW(model.parameters(), lr=lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, steps)
    config |= {"compute_dtype": dtype, "clip_grad_norm": 1.0}
    if dtype == torch.float16:
        config["initial_scale"] = 2**16
    if level == 1:
        config["find_unused_parameters"] = False
    model, optimizer = amp.convert_to_zero(model, adam, level, config)

    generator = torch.Generator().manual_seed(dist.get_rank())
    for step in range(1, steps + 1):
        loss = batch_loss(model, text[:split], generator, device)
        optimizer.backward(loss)
        optimizer.sync_grad()
        optimizer.step()
        schedule.step()
        if dist.get_rank() == 0 and step % math.ceil(steps / 10) == 0:
            print(f"step {step}/{steps}  loss {loss.item():.4f}", flush=True)
    return held_out_loss(model, text[split:], device)


def run_zero(args: argparse.Namespace) -> float:
    if args.opt_level not in ("auto", "O2") or args.stochastic_rounding:
        raise ValueError(
            "--zero keeps half weights and fp32 masters, as O2; drop the other options"
        )
    if "LOCAL_RANK" not in os.environ:
        raise ValueError(
            f"--zero needs torchrun: torchrun --standalone --nproc-per-node 2 {__file__} "
            f"--zero {args.zero}"
        )
    text, device = read_text(args.text), torch.device(args.device).type
    if device != "cpu":
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    dtype = torch.bfloat16 if args.half_dtype == "bf16" else torch.float16
    try:
        config = {"optimizer_state": args.optimizer_state}
        return train_sharded(text, args.steps, args.lr, device, args.zero, dtype, **config)
    finally:
        dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=Path, help="default: the documentation that Python ships")
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--half-dtype", choices=["fp16", "bf16"], help="default: the level's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=2e-3)
    parser.add_argument("--stochastic-rounding", action="store_true", help="with O3")
    parser.add_argument("--optimizer-state", choices=["fp32", "bf16", "8bit"])
    parser.add_argument("--zero", type=int, choices=[1, 2, 3], help="ZeRO level, under torchrun")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be 1 or more")
    names = "opt_level", "half_dtype", "stochastic_rounding", "optimizer_state"
    settings = {name: getattr(args, name) for name in names}
    try:
        if args.zero:
            loss = run_zero(args)
        else:
            loss = train(read_text(args.text), args.steps, args.lr, args.device, **settings)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if os.environ.get("RANK", "0") == "0":
        print(f"held-out loss {loss:.4f} nats per byte")


if __name__ == "__main__":
    main()
