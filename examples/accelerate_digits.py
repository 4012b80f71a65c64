"""Accelerate's usual loop on amp: a classifier of scikit-learn's handwritten digits.

python examples/accelerate_digits.py [--opt-level O2]
torchrun --standalone --nproc-per-node 2 examples/accelerate_digits.py --cpu
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from amp.integrations.accelerate import Accelerator


def train(accelerator: Accelerator, epochs: int) -> float:
    """Returns the accuracy on held-out images."""
    torch.manual_seed(0)
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    loader = DataLoader(TensorDataset(images[300:], labels[300:]), batch_size=32, shuffle=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for _ in range(epochs):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    with torch.no_grad():
        guesses = model(images[:300].to(accelerator.device)).argmax(dim=1)
    return (guesses.cpu() == labels[:300]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="also where there is a GPU")
    args = parser.parse_args()
    options = {"opt_level": args.opt_level}
    accelerator = Accelerator(cpu=args.cpu, gradient_accumulation_steps=2, amp=options)
    accelerator.print(f"held-out accuracy {train(accelerator, args.epochs):.3f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
