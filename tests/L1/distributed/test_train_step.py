"""All ranks repeat a step, and cure a module, though only one has overflowed."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import amp
from amp.distributed.tensors import whole
from tests.L0.stepping.stand_in import Gpu
from tests.rig import backward, scale, start


def prepared(wrap, weights, **options):
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in weights))
    for layer, weight in zip(model, weights, strict=True):
        nn.init.constant_(layer.weight, weight)
    if wrap == "fsdp":
        fully_shard(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-12)
    start(model, optimizer, "O2", loss_scale=amp.DynamicScale(init_scale=128))
    network, calls = DistributedDataParallel(model) if wrap == "ddp" else model, []

    @amp.train_step(network, optimizer, **options)
    def step(x, factor=1):
        calls.append(scale())
        optimizer.zero_grad()
        backward(network(torch.full((1, 1), float(x))).sum() * factor, optimizer)
        optimizer.step()

    return step, calls, lambda: [whole(w).item() for w in model.state_dict().values()]


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_retry(ranks, wrap):
    step, calls, weights = prepared(wrap, [1], on_overflow="retry")
    step(1024 * dist.get_rank())
    assert (calls, weights()) == ([128, 64, 32], [1 - 512 * 2**-12])


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_cure(ranks, wrap):
    step, calls, weights = prepared(wrap, [1024, 2**-10], on_overflow="cure")
    step(128 * dist.get_rank(), 2**-16)
    assert amp.state_dict()._metadata["fp32"] == [["0", "1"]]
    assert (calls, weights()) == ([128, 128], [1024, 2**-10 - 2**-12])


def test_bad_data_on_one_rank_changes_no_module_on_any(ranks):
    step, calls, weights = prepared("ddp", [1024, 2**-10], on_overflow="cure")
    with pytest.warns(UserWarning, match="already non-finite"):
        step(128 if dist.get_rank() else torch.nan)
    assert "fp32" not in amp.state_dict()._metadata
    assert (calls, weights()) == ([128], [1024, 2**-10])


def test_several_ranks_run_eagerly(ranks):
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu = Gpu(monkeypatch)
        step, calls, _ = prepared("ddp", [1])
        with pytest.warns(UserWarning, match="several ranks") as said:
            list(map(step, [1, 1, 1, 1]))
    assert (len(calls), len(said), gpu.captures) == (4, 1, 0)
