"""A CNN with batch norm learns scikit-learn's handwritten digits.

python examples/digits.py --opt-level auto O0 O1 O2 O3
"""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import amp


def load_data(device: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Training images and labels, then a held-out quarter."""
    digits = load_digits()
    order = torch.randperm(len(digits.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(digits.images, dtype=torch.float32)[order, None].to(device) / 16
    labels = torch.tensor(digits.target)[order].to(device)
    split = len(labels) * 3 // 4
    return images[:split], labels[:split], images[split:], labels[split:]


def make_model() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

    return nn.Sequential(
        *block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(32 * 16, 10)
    )


def train(epochs: int, device: str, progress: bool = True, **settings: Any) -> tuple[float, float]:
    """Returns the held-out accuracy and the median seconds per step."""
    torch.manual_seed(0)
    images, labels, test_images, test_labels = load_data(device)
    model = make_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    model, optimizer = amp.initialize(model, optimizer, verbosity=0, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)

    seconds = []
    for epoch in range(epochs):
        for batch in torch.randperm(len(labels)).tensor_split(len(labels) // 64):
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = F.cross_entropy(model(images[batch]), labels[batch])
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
            optimizer.step()
            value = loss.item()  # waits for a GPU, so that the time is real
            seconds.append(time.perf_counter() - start)
        schedule.step()
        if progress:
            print(f"  epoch {epoch + 1}/{epochs}  loss {value:.4f}", flush=True)

    with torch.no_grad():
        correct = model.eval()(test_images).argmax(1) == test_labels
    return correct.float().mean().item(), statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    levels = ["auto", "O0", "O1", "O2", "O3"]
    parser.add_argument("--opt-level", nargs="+", default=["auto"], choices=levels)
    parser.add_argument("--half-dtype", choices=["fp16", "bf16"], help="default: the level's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--epochs", type=int, default=6)
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be 1 or more")

    rows = []
    for level in args.opt_level:
        print(level)
        accuracy, step = train(
            args.epochs, args.device, opt_level=level, half_dtype=args.half_dtype
        )
        rows.append(f"{level}  accuracy {accuracy:.2%}  step {step * 1e3:.1f} ms")
        amp.reset()
    print(f"\nback end: {amp.kernels.backend(args.device)}", *rows, sep="\n")


if __name__ == "__main__":
    main()
