"""With several ranks too, what a step costs the host does not grow with the model."""

import gc

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.L0.optim.test_host_cost import Many, lines_of_amp, steady_step
from tests.L1.distributed import rig
from tests.L1.distributed.doors import Run


@pytest.mark.parametrize("recipe", ["O1", "O2", "compact"])
def test_ddp(ranks, recipe):
    wrap = DistributedDataParallel
    few, many = (lines_of_amp(steady_step(recipe, Many(n), wrap=wrap)) for n in (12, 200))
    assert few == many


def test_fully_shard(ranks):
    few, many = (lines_of_amp(steady_step("O2", fully_shard(Many(n)))) for n in (12, 200))
    assert few == many


@pytest.mark.parametrize("door", ["naive", "zero 1", "zero 3"])
def test_colossal(ranks, door):
    def lines(tensors):
        gc.collect()  # a step looks at every other sharded optimizer that is alive
        run = Run(door, Many(tensors), rig.adam)

        def step():
            run.train(run.model(torch.ones(4)))

        step(), step()
        return lines_of_amp(step)

    assert lines(12) == lines(40)
