"""Runs a module's `check_*` functions on several ranks at once, over gloo on loopback."""

import os
import runpy
import sys
import tempfile
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.L1.distributed.pool import processes


def launch(module, size, timeout=240):
    """Starting processes is the cost, so one launch runs every check. The first failure ends it."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(module, rank, size, folder) for rank in range(size)]
        ranks = [processes().Process(target=_run, args=each) for each in arguments]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + timeout
            while None in (codes := [process.exitcode for process in ranks]):
                if any(codes) or time.monotonic() > deadline:
                    break
                time.sleep(0.1)
        finally:
            for process in filter(lambda process: process.pid, ranks):
                process.kill()
                process.join()
        logs = sorted(Path(folder).glob("*.log"))
        assert codes == [0] * size, "\n".join(f"{log.name}:\n{log.read_text()}" for log in logs)


def _run(module, rank, size, folder):
    os.environ.update(_environment(rank, size))
    torch.set_num_threads(1)
    log = os.open(Path(folder, f"{rank}.log"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv[1:] = [folder]
    runpy.run_module(f"{__package__}.{module}", run_name="__main__")


def _environment(rank, size):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(size),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
        "DS_ACCELERATOR": "cpu",
    }


@contextmanager
def process_group(folder):
    """With the ranks that `launch` started, or else alone."""
    if "RANK" not in os.environ:
        os.environ.update(_environment(0, 1))
    dist.init_process_group(
        "gloo",
        init_method=Path(folder, "store").as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(seconds=200),
    )
    yield
    dist.barrier()
    dist.destroy_process_group()


def run_checks(namespace):
    with process_group(sys.argv[1]):
        for name, check in list(namespace.items()):
            if name.startswith("check_"):
                print(name, flush=True)
                torch.manual_seed(0)
                check(dist.get_rank())


def own_group(*partition):
    """Every rank makes every group, and gets back the one that it is in."""
    groups = [dist.new_group(ranks) for ranks in partition]
    return next(g for g, ranks in zip(groups, partition, strict=True) if dist.get_rank() in ranks)
