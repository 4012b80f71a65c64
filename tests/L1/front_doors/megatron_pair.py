"""The real megatron-core on two ranks, and a stand-in for the old FP16_Optimizer."""

import math
import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from megatron.core.optimizer import ChainedOptimizer
from megatron.core.optimizer import optimizer as core
from torch import nn

from amp.compat.ort import FP16_Optimizer
from tests.L0.ort.stand_ins import OldMegatronOptimizer
from tests.L1.front_doors.on_cpu import CpuAsCuda, megatron_optimizer, start_megatron
from tests.L1.front_doors.ranks import own_group, run_checks

BOTH_RANKS = {
    "get_tensor_model_parallel_rank": dist.get_rank,
    "get_tensor_model_parallel_group": lambda: dist.group.WORLD,
}


def weights(dtype=torch.float16):
    """One that is split over the ranks, one that is duplicated, and an fp32 duplicate."""
    params = [nn.Parameter(torch.ones(9, dtype=d)) for d in (dtype, dtype, torch.float32)]
    params[0].tensor_model_parallel = True
    return params


def give(params, values, main_dtype=None):
    """With `main_dtype`, in `main_grad`, where Megatron's DDP leaves them."""
    for param, value in zip(params, values, strict=True):
        if main_dtype is not None or param.dtype == torch.float32:
            dtype = torch.float32 if param.dtype == torch.float32 else main_dtype
            param.main_grad = torch.full([9], value, dtype=dtype)
        else:
            param.grad = torch.full_like(param, value)


def train(rank, modify, dtype, main_dtype, chained, part=None):
    params, results = weights(dtype), []
    params[1].grad_norm_group = part  # which releases before 0.19 ignore
    if chained:
        optimizer = ChainedOptimizer([megatron_optimizer(p) for p in (params[:1], params[1:])])
    else:
        optimizer = megatron_optimizer(params)
    modify(optimizer)
    for step in range(6):
        optimizer.zero_grad()
        scale = optimizer.get_loss_scale().item() * 8.0 ** -(step % 3)  # some steps do not clip
        values = [(1 + rank) * scale, 2 * scale, 4 * scale]
        if dtype == torch.float16 and (step, rank) == (3, 1):
            values[:2] = math.inf, math.inf
        give(params, values, main_dtype)
        results.append((*optimizer.step()[:2], optimizer.get_loss_scale().item()))
    return results, [*params, *(p for group in optimizer.param_groups for p in group["params"])]


def modified(optimizer, **options):
    assert "get_grad_norm" in vars(FP16_Optimizer(optimizer, **options))
    return optimizer


@torch.no_grad()
def check_the_same_weights_norms_and_skips(rank):
    cases = [
        (torch.float16, None, False),
        (torch.float16, torch.float16, False),
        (torch.float16, torch.float32, False),
        (torch.float16, None, True),
        (torch.bfloat16, torch.float32, False),
        (torch.float32, torch.float32, False),
    ]
    for layout, copies in (({"tensor_parallel": 2}, 1), ({"pipeline": 2}, 2)):
        start_megatron(**layout)
        for case in cases:
            with CpuAsCuda():
                ours, theirs = (train(rank, how, *case) for how in (modified, lambda _: None))
            assert ours[0] == [
                (ok, norm and pytest.approx(norm, rel=1e-6), scale) for ok, norm, scale in theirs[0]
            ]
            assert [step[0] for step in ours[0]].count(False) == (case[0] == torch.float16)
            assert ours[0][0][1] == pytest.approx(3 * math.sqrt(1 + 4 + copies * 20), rel=1e-6)
            torch.testing.assert_close(ours[1], theirs[1], rtol=1e-6, atol=1e-7)


@torch.no_grad()
def check_the_same_weights_with_a_norm_group(rank):
    for chained in (False, True):
        with CpuAsCuda():
            case = torch.float16, None, chained, "mtp"
            ours, theirs = (train(rank, how, *case)[1] for how in (modified, lambda _: None))
        torch.testing.assert_close(ours, theirs, rtol=1e-6, atol=1e-7)


def check_a_duplicate_counts_once_whether_or_not_megatron_knows_the_group(rank):
    for size in (1, 2):
        start_megatron(tensor_parallel=size)
        with CpuAsCuda():
            params = weights()
            optimizer = modified(megatron_optimizer(params), **BOTH_RANKS)
            give(params, [128 * (1 + rank), 256, 512])
            assert optimizer.step()[:2] == (True, 15)
            give(params, [math.nan if rank else 1, 1, 1])
            assert optimizer.step()[:2] == (False, None)


@contextmanager
def with_norm_groups():
    """Give an older megatron-core the interface of 0.19, which needs Python 3.12."""
    base = core.MegatronOptimizer
    if hasattr(base, "get_grads_for_grad_norm"):
        yield
        return
    counted = base.get_main_grads_for_grad_norm

    def grads(self, grad_norm_group=None):
        parts = {id(p.grad): getattr(p, "grad_norm_group", None) for p in self.get_parameters()}
        return [grad for grad in counted(self) if parts[id(grad)] == grad_norm_group]

    with ExitStack() as stack:
        for owner, name, value in (
            (core, "SEPARATE_GRAD_NORM_GROUPS", ("mtp",)),
            (base, "get_main_grads_for_grad_norm", property()),
            (base, "get_grads_for_grad_norm", grads),
            (base, "has_grad_norm_group", lambda self, grad_norm_group: True),
            (ChainedOptimizer, "_get_grad_norm_for_group", lambda self, grad_norm_group: None),
        ):
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


def check_a_norm_group_is_clipped_by_its_own_norm(rank):
    for size in (1, 2):
        start_megatron(tensor_parallel=size)
        with CpuAsCuda(), with_norm_groups():
            params = weights()
            members = [megatron_optimizer(p) for p in (params[:1], params[1:])]
            mains = [main for member in members for main in member.get_parameters()]
            mains[0].grad_norm_group = mains[1].grad_norm_group = "mtp"
            chained = modified(ChainedOptimizer(members), **BOTH_RANKS)
            give(params, [128 * (1 + rank), 256, 512])
            assert not chained.prepare_grads()
            assert (chained.get_grad_norm(), chained._get_grad_norm_for_group("mtp")) == (12, 9)

            assert members[1].clip_grad_norm(0) == 12  # which only measures
            assert members[1].clip_grad_norm(3) == 12
            assert members[1].grad_norms_by_group == {"mtp": 6}
            assert [main.grad[0].item() for main in mains[1:]] == pytest.approx([1, 1])


def check_a_group_that_contradicts_megatrons_is_refused(rank):
    start_megatron(tensor_parallel=2)
    alone = own_group([0], [1])
    options = {**BOTH_RANKS, "get_tensor_model_parallel_group": lambda: alone}
    with CpuAsCuda(), pytest.warns(UserWarning, match="left unchanged.*has others"):
        FP16_Optimizer(megatron_optimizer(weights()), **options)


def check_prepare_grads_alone_and_its_timers(rank):
    seen = []
    for modify in (modified, lambda optimizer: optimizer):
        with CpuAsCuda():
            params, timers = weights(), mock.Mock()
            optimizer = modify(megatron_optimizer(params, timers=timers))
            give(params, [128, 256, 512])
            found = optimizer.prepare_grads()
        seen.append((found, timers.mock_calls, [p.grad[0] for p in optimizer.get_parameters()]))
    assert seen[0] == seen[1]


def check_the_old_class(rank):
    mpu = SimpleNamespace(
        get_model_parallel_rank=dist.get_rank, get_model_parallel_group=lambda: dist.group.WORLD
    )
    horizontal = {name.replace("tensor", "horizontal"): get for name, get in BOTH_RANKS.items()}
    alone = 3 * math.sqrt((1 + rank) ** 2 + 20)
    for options, modules, norm in (
        (BOTH_RANKS, {}, 15),
        (horizontal, {}, 15),
        ({}, {"megatron.mpu": mpu}, 15),
        (BOTH_RANKS, {"megatron.mpu": mpu}, 15),
        ({}, {}, alone),
    ):
        params = weights()
        optimizer = FP16_Optimizer(OldMegatronOptimizer(params), **options)
        for param, value in zip(params, [1 + rank, 2, 4], strict=True):
            param.grad = torch.full_like(param, 128 * value)
        with mock.patch.dict(sys.modules, modules):
            optimizer.update_master_grads()
            assert optimizer.clip_master_grads(3) == pytest.approx(norm)
            assert optimizer.updated[1].grad[0].item() == pytest.approx(2 * 3 / norm)
            assert optimizer.clip_master_grads(3, math.inf) == pytest.approx(4 * 3 / norm)
            params[0].grad[0] = math.nan if rank else 0
            assert optimizer._check_overflow() is True


if __name__ == "__main__":
    run_checks(globals())
