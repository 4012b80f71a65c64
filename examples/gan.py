"""A GAN learns to write digits: two models, two optimizers, and three losses with a scale each.

python examples/gan.py [--opt-level O2]
"""

import argparse
import math

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import amp

NOISE, BATCH = 16, 128


def network(inputs: int, outputs: int) -> nn.Module:
    hidden = [nn.Linear(inputs, 128), nn.LeakyReLU(0.2), nn.Linear(128, 128), nn.LeakyReLU(0.2)]
    return nn.Sequential(*hidden, nn.Linear(128, outputs))


def energy_distance(a: Tensor, b: Tensor) -> float:
    """0 for two samples of one distribution."""
    a, b = a.cpu().double(), b.cpu().double()
    return (
        2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean()
    ).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--opt-level", default="auto", choices=["auto", "O0", "O1", "O2", "O3"])
    parser.add_argument("--half-dtype", choices=["fp16", "bf16"], help="default: the level's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()

    torch.manual_seed(0)
    real = torch.tensor(load_digits().data, dtype=torch.float32, device=args.device) / 8 - 1
    generator = nn.Sequential(network(NOISE, 64), nn.Tanh()).to(args.device)
    critic = network(64, 1).to(args.device)
    models = [generator, critic]
    optimizers = [torch.optim.Adam(m.parameters(), lr=1e-3, betas=(0.5, 0.999)) for m in models]
    models, (for_generator, for_critic) = amp.initialize(
        models,
        optimizers,
        opt_level=args.opt_level,
        half_dtype=args.half_dtype,
        num_losses=3,
        verbosity=0,
    )

    def sample(count: int) -> Tensor:
        return generator(torch.randn(count, NOISE, device=args.device))

    def backward(images: Tensor, label: float, optimizer: torch.optim.Adam, loss_id: int) -> float:
        logits = critic(images)
        loss = F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))
        with amp.scale_loss(loss, optimizer, loss_id=loss_id) as scaled_loss:
            scaled_loss.backward()
        return loss.item()

    before = energy_distance(sample(1000).detach(), real)
    for step in range(1, args.steps + 1):
        fake = sample(BATCH)
        for_critic.zero_grad()
        on_real = backward(real[torch.randint(len(real), (BATCH,))], 1.0, for_critic, loss_id=0)
        on_fake = backward(fake.detach(), 0.0, for_critic, loss_id=1)
        for_critic.step()

        for_generator.zero_grad()
        fooling = backward(fake, 1.0, for_generator, loss_id=2)
        for_generator.step()
        if step % math.ceil(args.steps / 10) == 0:
            losses = f"critic {on_real + on_fake:.3f}  generator {fooling:.3f}"
            print(f"step {step}/{args.steps}  {losses}", flush=True)

    after = energy_distance(sample(1000).detach(), real)
    print(f"energy distance to real digits {after:.3f} (untrained {before:.3f})")


if __name__ == "__main__":
    main()
