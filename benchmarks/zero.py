"""Memory and step time of ZeRO 1, 2 and 3, beside FSDP2 with ShardedGradScaler.

python -m benchmarks.zero [--ranks 2] [--only memory]
"""

from __future__ import annotations

import argparse
import gc
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import amp
from benchmarks import report
from benchmarks.timing import race, ratio, timed
from examples.gpt import GPT

SCALE, CONTEXT, BATCH = 1024.0, 64, 2
# Bytes per parameter with Adam on n ranks, by ZeRO's own count.
BOUNDS = {1: lambda n: 4 + 12 / n, 2: lambda n: 2 + 14 / n, 3: lambda n: 16 / n}

# A training step in two halves: up to the gradients, and the update.
Step = tuple[Callable[[], None], Callable[[], None]]


def loss_of(model: nn.Module, device: torch.device) -> Tensor:
    ids = torch.randint(256, (BATCH, CONTEXT + 1), device=device)
    return F.cross_entropy(model(ids[:, :-1]).float().flatten(0, 1), ids[:, 1:].flatten())


def ours(level: int, model: GPT, device: torch.device) -> Step:
    config = {"compute_dtype": torch.float16, "initial_scale": SCALE, "clip_grad_norm": 1.0}
    if level == 1:
        config["find_unused_parameters"] = False
    adam = torch.optim.AdamW(model.parameters(), lr=1e-4)
    sharded, optimizer = amp.convert_to_zero(model, adam, level, config)

    def update() -> None:
        optimizer.step()
        assert device.type != "cpu" or not amp.last_step(optimizer).skipped  # a skip is cheaper

    return lambda: optimizer.backward(loss_of(sharded, device)), update


def stock(reshard: bool, model: GPT, device: torch.device) -> Step:
    """amp's widened half matmuls are global, so this gets them too: only the recipes differ."""
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    shard = partial(fully_shard, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.float16))
    for block in model.blocks:
        shard(block, reshard_after_forward=reshard)
    shard(model, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    # The fused step rejects this scaler's overflow flag, so the scaler has to do the skipping.
    optimizer._step_supports_amp_scaling = False
    scaler = ShardedGradScaler(device.type, init_scale=SCALE)

    def update() -> None:
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return lambda: scaler.scale(loss_of(model, device)).backward(), update


RECIPES: dict[str, Callable[[GPT, torch.device], Step]] = {
    **{f"ZeRO {level}": partial(ours, level) for level in BOUNDS},
    "FSDP2, weights kept": partial(stock, False),
    "FSDP2": partial(stock, True),
}


def run(step: Step) -> None:
    for half in step:
        half()


def held(device: torch.device, peak: bool = False) -> int:
    """On a CPU, the resident set: that counts DDP's buckets, and whatever else Python can't see."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() if peak else torch.cuda.memory_allocated()
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[0])


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")


def memory(args: argparse.Namespace, device: torch.device) -> None:
    for recipe in RECIPES.values():  # so that imports and code are resident already
        run(recipe(GPT(args.width, 1).to(device), device))
    say("| Bytes per parameter | After a step | ZeRO's count | Before the step | Peak |")
    say("|---|---|---|---|---|")
    for name, recipe in RECIPES.items():
        gc.collect()
        before = held(device)
        model = GPT(args.width, args.layers).to(device)
        count = sum(param.numel() for param in model.parameters())
        backward, update = step = recipe(model, device)
        for _ in range(2):  # DDP rebuilds its buckets in the second
            run(step)
        reset_peak(device)
        backward()
        with_gradients = held(device)
        update()
        sizes = torch.tensor([held(device), with_gradients, held(device, peak=True)], device=device)
        sizes -= before
        dist.all_reduce(sizes, dist.ReduceOp.MAX)
        after, waiting, peak = (sizes / count).tolist()
        bound = ""
        if name.startswith("ZeRO"):
            limit = BOUNDS[int(name[-1])](args.ranks)
            bound = f"{limit:.1f} {'met' if after <= 1.1 * limit else '**missed**'}"
        say(f"| {name} | {after:.1f} | {bound} | {waiting:.1f} | {peak:.1f} |")
        del model, step, backward, update
    say(f"\nThe fullest of {args.ranks} ranks, {count / 1e6:.1f} million parameters.\n")


def time(args: argparse.Namespace, device: torch.device) -> None:
    def contender(step: Step) -> Callable[[], float]:
        def work() -> None:
            run(step)
            dist.barrier()  # a step takes as long as its slowest rank

        return timed(work, device)

    steps = {n: r(GPT(args.width, args.layers).to(device), device) for n, r in RECIPES.items()}
    times = race({name: contender(step) for name, step in steps.items()}, args.rounds)
    say(report.HEADER)
    for level in BOUNDS:
        rival = "FSDP2" if level == 3 else "FSDP2, weights kept"
        name = f"ZeRO {level}"
        say(report.row(ratio(name, "step time / FSDP2's", times, name, rival)))


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def on_rank(rank: int, suite: Callable[..., None], args: argparse.Namespace, store: str) -> None:
    device = torch.device(args.device)
    if device.type == "cuda":
        torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    warnings.filterwarnings("ignore", "Found a non-scalar tensor")  # in ShardedGradScaler
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, f"file://{store}", world_size=args.ranks, rank=rank)
    suite(args, device)
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.zero", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--ranks", default=2, type=int)
    parser.add_argument("--width", default=512, type=int)
    parser.add_argument("--layers", default=6, type=int)
    parser.add_argument("--rounds", default=15, type=int)
    args = parser.parse_args()
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks:
        parser.error(f"{args.ranks} ranks need as many GPUs; use --device cpu")
    if args.device == "cpu" and sys.platform != "linux" and args.only != "time":
        parser.error("memory is read from Linux's /proc; use --only time")

    torch.set_num_threads(1)
    print(f"{args.ranks} ranks, each: {report.machine(torch.device(args.device))}\n", flush=True)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    for suite in (time, memory):
        if args.only in (None, suite.__name__):
            if suite is memory:  # freed tensors must go back to the system, slow as that is
                os.environ["MALLOC_MMAP_THRESHOLD_"] = "16384"
            with tempfile.TemporaryDirectory() as folder:
                mp.spawn(on_rank, (suite, args, f"{folder}/store"), args.ranks)
            print()


if __name__ == "__main__":
    main()
