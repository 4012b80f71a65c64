"""What a release has stored under ZeRO opens whole, and trains on to the same bits."""

import warnings

import pytest
import torch
import torch.distributed as dist

import amp
from tests.stored import runs


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("name", runs.TWO_RANKS)
def test_checkpoints(ranks, name, sharded):
    release = runs.folder_of(name)
    warnings.filterwarnings("ignore", ".*finite")
    files = torch.load(release / f"{name}-{dist.get_rank()}.pt", weights_only=True)
    run = runs.TWO_RANKS[name]()
    if sharded:
        assert amp.load_sharded(release / name, run.model, run.optimizer) == name
    else:
        run.load(files["checkpoint"])
    run.train(runs.AFTER, dist.get_rank())
    runs.assert_same(run.state(), files["later"])
