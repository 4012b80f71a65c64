"""Real processes in a group over loopback, which run the functions that they are sent."""

import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

import amp
from tests.L1.distributed import like_nccl

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
PATIENCE = 240
# Importing these is most of what a rank costs, so it is done once, and the ranks are forked.
HEAVY = ["pytest", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]


def processes():
    may_fork = sys.platform == "linux" and not torch.cuda.is_available()
    context = multiprocessing.get_context("forkserver" if may_fork else "spawn")
    context.set_forkserver_preload([*HEAVY, "amp"])
    return context


class Pool:
    def __init__(self, size, backend="gloo"):
        context = processes()
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = backend, rank, size, self.folder.name, theirs
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def run(self, module, name, arguments, patience_after_error=2):
        """What went wrong, one entry for each rank that failed, died or hung."""
        for pipe in self.pipes:
            pipe.send((module, name, arguments))
        busy, errors = list(self.pipes), []
        while busy and (ready := wait(busy, patience_after_error if errors else PATIENCE)):
            for pipe in ready:
                busy.remove(pipe)
                try:
                    error = pipe.recv()
                except EOFError:
                    error = "died"
                errors += [f"rank {self.pipes.index(pipe)}: {error}"] if error else []
        return errors + [f"rank {self.pipes.index(pipe)}: hung" for pipe in busy]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(backend, rank, size, folder, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    timeout = timedelta(seconds=2 * PATIENCE)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    torch.cuda.set_device(rank) if backend == "nccl" else like_nccl.install()
    gc.freeze()  # amp.initialize searches the collector's objects for a DDP
    while True:
        module, name, arguments = pipe.recv()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", UserWarning)
                # torch.compile hides this one, but only if it is not an error.
                warnings.filterwarnings("ignore", "The .grad attribute of a Tensor")
                getattr(importlib.import_module(module), name)(**arguments)
            pipe.send(None)
        except BaseException:  # pytest's failures are not Exceptions
            pipe.send(traceback.format_exc())
        amp.reset()
