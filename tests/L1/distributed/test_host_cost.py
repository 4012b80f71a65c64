"""With several ranks too, what a step costs the host does not grow with the model."""

import pytest
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.L0.optim.test_host_cost import Many, lines_of_amp, steady_step


@pytest.mark.parametrize("recipe", ["O1", "O2", "compact"])
def test_ddp(ranks, recipe):
    wrap = DistributedDataParallel
    few, many = (lines_of_amp(steady_step(recipe, Many(n), wrap=wrap)) for n in (12, 200))
    assert few == many


def test_fully_shard(ranks):
    few, many = (lines_of_amp(steady_step("O2", fully_shard(Many(n)))) for n in (12, 200))
    assert few == many
