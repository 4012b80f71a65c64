"""fp8 layers on several ranks, against one process that takes each rank's batch in turn."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import amp
from tests.L0.fp8.rig import E4M3, EVERY_LAYER, Gated, start
from tests.L1.distributed.rig import values
from tests.rig import backward


def net():
    torch.manual_seed(0)
    return nn.Sequential(Gated(), Gated())


def loss_of(model, step, micro, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    return model(torch.randn(5 + rank, 32, generator=generator)).float().square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5)


def one_process(ranks, fp8):
    model, optimizer = start(model := net(), sgd(model), "O2", fp8)
    for micro in range(2):
        for rank in range(ranks):
            backward(loss_of(model, 0, micro, rank) / ranks, optimizer)
    optimizer.step()
    amp.reset()
    return values(model)


def through(door):
    """The model, its optimizer and how to run a backward."""
    model = net()
    if isinstance(door, int):
        config = {"compute_dtype": torch.bfloat16, "fp8": EVERY_LAYER, "clip_grad_norm": 0}
        model, optimizer = amp.convert_to_zero(model, sgd(model), door, config)
        return model, optimizer, optimizer.backward
    for unit in (*model, model) if door == "fully_shard" else ():
        fully_shard(unit, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    model, optimizer = start(model, sgd(model), "O2")
    model = nn.parallel.DistributedDataParallel(model) if door == "ddp" else model
    return model, optimizer, lambda loss: backward(loss, optimizer)


@pytest.mark.parametrize("door", ["ddp", "fully_shard", 1, 2, 3])
def test_a_step_follows_one_process_and_an_overflow_skips_everywhere(ranks, door):
    first, want, in_half = values(net()), one_process(ranks, EVERY_LAYER), one_process(ranks, False)
    model, optimizer, run_backward = through(door)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        for micro in range(2):
            run_backward(loss_of(model, 0, micro, dist.get_rank()))
    optimizer.step()
    got = values(model)
    for name in (name for name in want if name.endswith("weight")):
        moved = (want[name] - first[name]).norm()
        assert (got[name] - want[name]).norm() < 0.01 * moved < (got[name] - in_half[name]).norm()
    # A whole weight in fp8 would outlive its gathered one.
    assert any(t.dtype == E4M3 and t.shape == (32, 48) for t in saved) == (door in ("ddp", 1))

    optimizer.zero_grad()
    run_backward(loss_of(model, 1, 0, 0) * (torch.inf if dist.get_rank() else 1))
    with pytest.warns(UserWarning, match="non-finite"):
        optimizer.step()
    torch.testing.assert_close(values(model), got, rtol=0, atol=0)
