"""Breaks a small GPT in the middle of training, and lets amp find the place, or cure it.

python examples/diagnose.py [--html monitor.html] [--keep-fp32 blocks.1.up blocks.1.down]
python examples/diagnose.py --on-overflow cure
"""

import argparse
from pathlib import Path

import torch
from gpt import GPT, batch_loss, held_out_loss, read_text

import amp

STEPS, BREAKS_AT = 150, 120


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--html", type=Path, help="where to save the page with the plots")
    parser.add_argument("--keep-fp32", nargs="+", metavar="NAME", help="follow the advice")
    parser.add_argument("--on-overflow", default="skip", choices=["skip", "retry", "cure"])
    parser.add_argument("--opt-level", default="O2", choices=["O0", "O1", "O2"], help="O0 is fp32")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    torch.manual_seed(0)
    text, generator = read_text(None), torch.Generator().manual_seed(0)
    model = GPT(width=64).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    model, optimizer = amp.initialize(
        model,
        optimizer,
        opt_level=args.opt_level,
        loss_scale=amp.DynamicScale(growth_interval=10),  # so that a short run finds its level
        keep_fp32=args.keep_fp32,
        verbosity=int(args.on_overflow != "skip"),  # for a line on each repeat and cure
    )

    # It draws its batch on the CPU, which no graph can replay.
    @amp.train_step(model, optimizer, graph=False, on_overflow=args.on_overflow)
    def train() -> torch.Tensor:
        optimizer.zero_grad()
        loss = batch_loss(model, text, generator, args.device)
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
        return loss

    with amp.monitor(model, optimizer) as monitor:
        for step in range(1, STEPS + 1):
            if step == BREAKS_AT:  # the fault: one layer's activations outgrow fp16
                with torch.no_grad():
                    model.get_parameter("blocks.1.up.weight").mul_(2**15)
                    model.get_parameter("blocks.1.down.weight").div_(2**15)
            loss = train()
            if step % 10 == 0:
                print(f"step {step}  loss {loss.item():.4f}")

    print(monitor.report())
    print(f"held-out loss {held_out_loss(model, text, args.device):.4f}")
    if args.html:
        monitor.save_html(args.html)


if __name__ == "__main__":
    main()
