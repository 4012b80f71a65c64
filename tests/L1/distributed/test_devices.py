"""What differs on a GPU. There these tests use NCCL; on the CPU they imitate the difference."""

import contextlib
import copy
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.nn.parallel import DistributedDataParallel

import amp
from amp.torch_internals.tensors import is_sharded, local
from tests.L1.distributed import doors, rig


class MovingLSTM(nn.LSTM):
    """Moves its weights into one buffer, as cuDNN does."""

    @torch.no_grad()
    def flatten_parameters(self):
        if not any(map(is_sharded, weights := self._flat_weights)):
            flat = torch.cat([weight.flatten() for weight in weights])
            for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
                weight.set_(part.view_as(weight))


class Recurrent(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.blocks = nn.ModuleList([(MovingLSTM if device.type == "cpu" else nn.LSTM)(16, 32)])
        self.bias = nn.Parameter(torch.zeros(16))

    def forward(self, x):
        return (self.blocks[0](x)[0][..., :16] + self.bias - x.tanh()).float().square().mean()


def fast_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=2)


@pytest.mark.parametrize("door", ["zero 2", "zero 3", "fsdp"])
@pytest.mark.parametrize("flattens", [False, True])
def test_an_lstm_that_moves_its_weights_learns(ranks, device, door, flattens):
    warnings.filterwarnings("ignore", "RNN module weights are not part")
    torch.manual_seed(0)
    model, x = Recurrent(device).to(device), torch.randn(3, 4, 16).to(device)
    expected, losses = copy.deepcopy(model), []
    if flattens:  # in each forward, as many scripts do
        model.blocks[0].register_forward_pre_hook(lambda lstm, _: lstm.flatten_parameters())
    run, plain = doors.Run(door, model, fast_sgd, scale=256), fast_sgd(expected)
    for _ in range(4):
        run.train(loss := run.model(x))
        plain.zero_grad()
        losses.append(expected(x))
        losses[-1].backward()
        plain.step()
        assert loss.item() == pytest.approx(losses[-1].item(), rel=5e-3)
    assert losses[-1] < 0.9 * losses[0]


@contextlib.contextmanager
def device_peak(device):
    """Gives a list that gets the most bytes held there. On the CPU it counts what FSDP moves."""
    peak, moved, fully_shard = [0], [], fsdp.fully_shard

    def moving(unit, **options):
        for param in (param for param in unit.parameters() if not is_sharded(param)):
            param.data = param.data.clone()
            moved.append(weakref.ref(param.untyped_storage()))
        peak[0] = max(peak[0], sum(memory().nbytes() for memory in moved if memory() is not None))
        return fully_shard(unit, **options)

    if device.type == "cpu":
        with mock.patch.object(fsdp, "fully_shard", moving):
            yield peak
    else:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield peak
        peak[0] = torch.cuda.max_memory_allocated() - before


def test_offload_converts_one_block_at_a_time(ranks, device):
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    whole = 4 * sum(param.numel() for param in model.parameters())
    config = {"offload_config": {"device": "cpu"}, "compute_device": device}
    with device_peak(device) as peak:
        amp.convert_to_zero(model, rig.adam(model), 3, config)
    assert 0 < peak[0] < whole / 4


@pytest.mark.parametrize("door", doors.MAIN)
def test_a_transposed_weight(ranks, device, door):
    model = nn.Linear(3, 2, bias=False, device=device)
    model.weight = nn.Parameter(torch.arange(6.0, device=device).view(3, 2).t() + dist.get_rank())
    model.register_buffer("mask", torch.ones(3, 2, device=device).t())
    run = doors.Run(door, model, rig.plain_sgd)
    loss = run.model(torch.tensor([[1.0, 2, 3]], device=device)).float().sum()
    if door in doors.INITIALIZED:  # amp averages a second loss itself
        run.backward(loss * 0, retain_graph=True)
    run.backward(loss)
    run.optimizer.step()
    assert run.values()["weight"].tolist() == [[-1, 0, 1], [0, 1, 2]]


def test_ddp_is_built_without_going_through_gpu_0(ranks, device):
    """A script need not call torch.cuda.set_device. On the CPU, like_nccl raises."""
    own = torch.device(device.type, dist.get_rank()) if device.type == "cuda" else device
    torch.manual_seed(dist.get_rank())
    model = amp.initialize(nn.Linear(2, 2).to(own), opt_level="O2", verbosity=0)
    with torch.cuda.device(0 if device.type == "cuda" else -1):
        DistributedDataParallel(model)
    torch.manual_seed(0)
    rig.assert_same(model.state_dict()["weight"].cpu(), nn.Linear(2, 2).weight.detach())


class LateReduction:
    """Stands in for the event behind FSDP's reduce stream, which writes when it is waited for."""

    def __init__(self, grads):
        self.grads, self.values = grads, [grad.clone() for grad in grads]

    def wait(self):
        while self.grads:
            self.grads.pop().copy_(self.values.pop())


def reducing_late(patches):
    post_backward = FSDPParamGroup.post_backward

    def late(group, *args):
        post_backward(group, *args)
        grads = [local(entry.sharded_param.grad) for entry in group.fsdp_params]
        group._post_reduce_event = LateReduction(grads)

    patches.setattr(FSDPParamGroup, "post_backward", late)
    patches.setattr(torch.cpu.Stream, "wait_event", lambda _, event: event and event.wait())


def test_a_backward_that_is_not_the_last_is_waited_for(ranks, device):
    with pytest.MonkeyPatch.context() as patches:
        if device.type == "cpu":
            reducing_late(patches)
        run = doors.Run("fsdp", rig.Probe().to(device), rig.plain_sgd)
        if device.type == "cuda":  # stands for a slow collective
            run.model.set_all_reduce_hook(lambda _: torch.cuda._sleep(200_000_000))
        for is_last in (True, False):  # the first warms the allocator up
            run.optimizer.zero_grad()
            run.model.set_is_last_backward(is_last)
            run.backward(run.model(torch.ones(6, device=device)).sum())
        run.model.set_is_last_backward(True)
        run.model._get_fsdp_state()._fsdp_param_group._wait_for_post_backward()
    assert run.model.weight.grad.full_tensor().tolist() == [1] * 6


def test_under_offload_the_loss_scale_is_beside_the_loss(ranks, device):
    model = rig.Probe().to(device)
    model, optimizer = rig.to_zero(2, model, rig.plain_sgd(model), cpu_offload=True)
    for _ in range(2):
        output = model(torch.ones(6, device=device))
        optimizer.backward_by_grad(output, torch.ones_like(output) * optimizer.loss_scale)
        optimizer.step()
    assert rig.values(model)["weight"].tolist() == [-2] * 6
