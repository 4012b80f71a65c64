"""Write the files of this checkout's release: `python -m tests.stored.record FOLDER`."""

import io
import sys
import warnings
from itertools import filterfalse
from pathlib import Path

import torch
import torch.distributed as dist

import amp
from tests.L1.distributed.pool import Pool
from tests.stored import frameworks, runs


def in_one_process(folder):
    for name, build in runs.ONE_PROCESS.items():
        if runs.folder_of(name):
            continue
        amp.reset()
        torch.manual_seed(0)
        run = build()
        run.train(runs.BEFORE)
        torch.save((run.model, run.optimizer), whole := io.BytesIO())
        pickled = torch.frombuffer(bytearray(whole.getvalue()), dtype=torch.uint8)
        files = {"checkpoint": run.state(), "pickle": pickled}
        if name == "O3-stochastic":
            amp.save_sharded(folder / name, run.model, run.optimizer, extra=name)
        run.train(runs.AFTER)
        torch.save({**files, "later": run.state()}, folder / f"{name}.pt")


def under_frameworks(folder):
    for name in filterfalse(runs.folder_of, frameworks.RUNS):
        amp.reset()
        torch.save(frameworks.RUNS[name](folder / name, resumes=False), folder / f"{name}.pt")


def on_two_ranks(folder, name):
    warnings.simplefilter("ignore")
    run = runs.TWO_RANKS[name]()
    run.train(runs.BEFORE, dist.get_rank())
    checkpoint = run.state()
    amp.save_sharded(folder / name, run.model, run.optimizer, extra=name)
    run.train(runs.AFTER, dist.get_rank())
    torch.save(
        {"checkpoint": checkpoint, "later": run.state()}, folder / f"{name}-{dist.get_rank()}.pt"
    )


if __name__ == "__main__":
    target = Path(sys.argv[1])
    target.mkdir()
    in_one_process(target)
    under_frameworks(target)
    pool = Pool(2)
    for key in filterfalse(runs.folder_of, runs.TWO_RANKS):
        errors = pool.run("tests.stored.record", "on_two_ranks", {"folder": target, "name": key})
        assert not errors, "\n".join(errors)
    pool.close()
