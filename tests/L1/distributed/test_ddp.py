import contextlib
import copy
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import amp
from tests.L1.distributed import rig
from tests.L1.distributed.rig import loss_of, scaled_backward

DYNAMIC = amp.DynamicScale(init_scale=rig.SCALE)
BF16 = {"opt_level": "O2", "half_dtype": "bf16"}
# Settings, and how far from fp32 they may land.
RECIPES = {
    "O0": ({"opt_level": "O0"}, 1e-4),
    "O1": ({"opt_level": "O1", "loss_scale": DYNAMIC}, 0.01),
    "O2": ({"opt_level": "O2", "loss_scale": DYNAMIC}, 0.01),
    "O3": ({"opt_level": "O3", "loss_scale": DYNAMIC}, 0.01),
    "lean": ({"opt_level": "O2", "loss_scale": DYNAMIC, "materialize_master_grads": False}, 0.01),
    "unfused": ({"opt_level": "O2", "loss_scale": DYNAMIC, "fused": False}, 0.01),
    "compact": ({**BF16, "master_weights": "compact"}, 0.08),
}


def build(recipe="O2", ddp=None, model=None, **more):
    model = model or rig.net()
    settings = {**RECIPES[recipe][0], **more}
    model, optimizer = amp.initialize(model, rig.sgd(model), verbosity=0, **settings)
    return DDP(model, **ddp or {}), optimizer


def scales():
    return [state["loss_scale"] for state in amp.state_dict().values()]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("synced", ["TTT", "FFT", "TFT"])
@pytest.mark.covering(1)
def test_accumulation_follows_one_process(ranks, recipe, bucket_view, synced):
    expected, norms = rig.reference(range(3), micros=3, max_norm=1.0)
    model, optimizer = build(recipe, {"gradient_as_bucket_view": bucket_view}, max_grad_norm=1.0)
    for step in range(3):
        optimizer.zero_grad(set_to_none=step != 1)
        for micro, flag in enumerate(synced):
            with contextlib.nullcontext() if flag == "T" else model.no_sync():
                scaled_backward(loss_of(model, step, micro), optimizer)
        optimizer.step()
        assert amp.last_step(optimizer).grad_norm == pytest.approx(norms[step], rel=0.02)
    assert min(norms) > 1
    rig.assert_follows(model, expected, RECIPES[recipe][1], roundings=4 * (recipe == "O3"))
    rig.assert_same_on_all_ranks(rig.snapshot(model, optimizer))


@pytest.mark.parametrize("recipe", ["O2", "lean"])
def test_a_master_that_is_frozen_for_the_last_pass_keeps_its_averaged_sum(ranks, recipe):
    model, optimizer = build(recipe, model=nn.Linear(1, 1))
    weight, bias = amp.master_params(optimizer)
    with model.no_sync():
        scaled_backward(model(torch.tensor([1.0 + dist.get_rank()])).sum(), optimizer)
    weight.requires_grad = False
    scaled_backward(model(torch.tensor([8.0])).sum(), optimizer)
    weight.requires_grad = True
    assert (weight.grad.item(), bias.grad.item()) == (1.5, 2)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("recipe", ["O2", "compact"])
def test_every_rank_starts_from_the_exact_masters_of_rank_zero(ranks, recipe):
    model, _ = build(recipe)
    rig.assert_same(rig.values(model), rig.values(rig.net(0)))


def test_init_sync_false_leaves_each_rank_its_masters(ranks):
    model, _ = build(ddp={"init_sync": False})
    rig.assert_same(rig.values(model), rig.values(rig.net()))


def test_models_that_differ_are_an_error_on_every_rank(ranks):
    model = amp.initialize(nn.Linear(2, 3 + dist.get_rank()), opt_level="O2", verbosity=0)
    with pytest.raises(RuntimeError, match="differs between ranks"):
        DDP(model)


@pytest.mark.parametrize("recipe", ["O1", "O2", "lean"])
@pytest.mark.parametrize("delay", [False, True])
def test_losses_with_their_own_scales_across_no_sync(ranks, recipe, delay):
    model, optimizer = build(recipe, num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 8
    for step in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            scaled_backward(loss_of(model, step, 0), optimizer, loss_id=0, delay_unscale=delay)
        scaled_backward(loss_of(model, step, 1), optimizer, loss_id=1)
        optimizer.step()
    rig.assert_follows(model, rig.reference(range(2), micros=2)[0])
    rig.assert_same_on_all_ranks(rig.values(model))


@pytest.mark.parametrize("recipe", ["O0", "O1", "O2"])
@pytest.mark.parametrize("one_block", [False, True])
def test_a_second_loss_from_the_same_forward_is_averaged(ranks, recipe, one_block):
    model, optimizer = build(recipe, {"gradient_as_bucket_view": True}, num_losses=2)
    for step in range(3):
        optimizer.zero_grad()
        loss = loss_of(model, step)
        if one_block:
            with amp.scale_loss(loss, optimizer) as scaled:
                (scaled * 0.25).backward(retain_graph=True)
                (scaled * 0.75).backward()
        else:
            scaled_backward(loss * 0.25, optimizer, retain_graph=True)
            scaled_backward(loss * 0.75, optimizer, loss_id=1)
        optimizer.step()
    rig.assert_follows(model, rig.reference(range(3))[0])
    rig.assert_same_on_all_ranks(rig.values(model))


@pytest.mark.parametrize("call", ["compiled", "direct"])
def test_other_ways_to_call_the_wrapper(ranks, call):
    model, optimizer = build()
    forward = torch.compile(model, backend="eager") if call == "compiled" else model.forward
    for step in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            scaled_backward(loss_of(forward, step, 0), optimizer)
        scaled_backward(loss_of(forward, step, 1), optimizer)
        optimizer.step()
    rig.assert_follows(model, rig.reference(range(2), micros=2)[0])


def test_a_copy_is_followed_on_request(ranks):
    model, optimizer = copy.deepcopy(build())
    amp.distributed.follow(model, [optimizer])
    with model.no_sync():
        scaled_backward(loss_of(model, 0, 0), optimizer)
    scaled_backward(loss_of(model, 0, 1), optimizer)
    optimizer.step()
    rig.assert_follows(model, rig.reference([0], micros=2)[0])


def test_another_models_backward_between_forward_and_backward(ranks):
    model, other = rig.net(), nn.Linear(2, 2)
    optimizers = [rig.sgd(model), torch.optim.SGD(other.parameters(), lr=0.1)]
    amp.initialize([model, other], optimizers, verbosity=0, **RECIPES["O2"][0])
    model, other = DDP(model), DDP(other)
    with model.no_sync():
        scaled_backward(loss_of(model, 0, 0), optimizers[0])
    loss = loss_of(model, 0, 1)
    scaled_backward(other(torch.ones(2)).sum(), optimizers[1])
    scaled_backward(loss, optimizers[0])
    optimizers[0].step()
    rig.assert_follows(model, rig.reference([0], micros=2)[0])


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.probes = nn.ModuleList(rig.Probe() for _ in range(4))

    def forward(self, index):
        return self.probes[index](torch.ones(6)).sum()


@pytest.mark.parametrize("recipe", ["O0", "O1", "O2", "O3", "lean"])
@pytest.mark.parametrize("bucket_view", [False, True])
def test_unused_parameters(ranks, recipe, bucket_view):
    model = Branches()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, verbosity=0, **RECIPES[recipe][0])
    model = DDP(model, find_unused_parameters=True, gradient_as_bucket_view=bucket_view)
    for _ in range(2):
        optimizer.zero_grad()
        with model.no_sync():
            scaled_backward(model(dist.get_rank()), optimizer)
        scaled_backward(model(2 * dist.get_rank()), optimizer)
        scaled_backward(model(0), optimizer)
        optimizer.step()
    assert [probe.weight[0].item() for probe in model.module.probes] == [-4, -1, -1, 0]
    assert model.module.probes[3].weight.grad is None


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("recipe", ["O1", "O2", "O3"])
@pytest.mark.parametrize("micro", [0, 1])
def test_an_overflow_on_one_rank_skips_on_all(ranks, recipe, micro):
    model, optimizer = build(recipe)
    for step in range(3):
        before = rig.snapshot(model, optimizer)
        optimizer.zero_grad()
        for index in range(2):
            with model.no_sync() if index == 0 else contextlib.nullcontext():
                loss = loss_of(model, step, index)
                scaled_backward(
                    rig.spike(loss, 1 if (step, index) == (1, micro) else -1), optimizer
                )
        optimizer.step()
        assert amp.last_step(optimizer).skipped == (step == 1)
        if step == 1:
            rig.assert_same(rig.snapshot(model, optimizer), before)
    assert scales() == [rig.SCALE / 2]
    rig.assert_follows(
        model,
        rig.reference([0, 2], micros=2)[0],
        RECIPES[recipe][1],
        roundings=4 * (recipe == "O3"),
    )


def test_an_overflow_outside_the_wrapped_submodule_reaches_every_rank(ranks):
    model = nn.ModuleDict({"shared": rig.Probe(), "own": rig.Probe()})
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, verbosity=0, **RECIPES["O2"][0])
    shared, ones = DDP(model["shared"]), torch.ones(6).half()
    scaled_backward(shared(ones).sum() + rig.spike(model["own"](ones).float().sum(), 1), optimizer)
    optimizer.step()
    assert amp.last_step(optimizer).skipped
    assert scales() == [rig.SCALE / 2]


def test_a_parameter_in_no_optimizer_is_averaged_too(ranks):
    """It counts in `clip_grad_norm_(model.parameters())`, which must be equal on all ranks."""
    model = nn.Sequential(rig.Probe(), rig.Probe())
    nn.init.ones_(model[1].weight)
    optimizer = torch.optim.SGD(model[1].parameters(), lr=1)
    amp.initialize(model, optimizer, verbosity=0, **RECIPES["O1"][0])
    model, x = DDP(model), torch.full([6], 1.0 + dist.get_rank())
    with model.no_sync():
        scaled_backward(model(x).sum(), optimizer)
    scaled_backward(model(x).sum(), optimizer)
    assert model.module[0].weight.grad[0] == 3


def test_a_wrapper_around_a_parent_is_followed(ranks):
    model = rig.net()
    amp.initialize(model, rig.sgd(model), verbosity=0, opt_level="O2")
    DDP(nn.Sequential(model))
    rig.assert_same(rig.values(model), rig.values(rig.net(0)))


def test_a_wrapper_that_is_older_than_initialize(ranks):
    model = rig.net()
    wrapped, optimizer = DDP(model), rig.sgd(model)
    with pytest.raises(RuntimeError, match=r"Call amp\.initialize first"):
        amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    amp.initialize(model, optimizer, verbosity=0, **RECIPES["O1"][0])
    with wrapped.no_sync():
        scaled_backward(loss_of(wrapped, 0, 0), optimizer)
    scaled_backward(loss_of(wrapped, 0, 1), optimizer)
    optimizer.step()
    rig.assert_follows(model, rig.reference([0], micros=2)[0])


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_sum_over_ranks_does_not_overflow_where_the_mean_fits(ranks):
    model = rig.Probe()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
    wrapped = DDP(model)
    loss = wrapped(torch.full([6], 60000.0)).sum()
    for _ in range(2):  # averaged by DDP, and then by amp
        scaled_backward(loss, optimizer, retain_graph=True)
    assert next(amp.master_params(optimizer)).grad[0] == pytest.approx(120000, rel=1e-3)


def test_stochastic_rounding_is_equal_across_ranks(ranks):
    model = rig.net()
    settings = {"opt_level": "O3", "half_dtype": "bf16", "stochastic_rounding": True}
    model, optimizer = amp.initialize(model, rig.adam(model), verbosity=0, **settings)
    model = DDP(model)
    for step in range(3):
        optimizer.zero_grad()
        scaled_backward(loss_of(model, step), optimizer)
        optimizer.step()
    rig.assert_same_on_all_ranks(rig.snapshot(model, optimizer))


def test_a_step_takes_one_collective(ranks):
    model, optimizer = build(max_grad_norm=1.0)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        with model.no_sync():
            scaled_backward(loss_of(model, 0), optimizer)
        scaled_backward(loss_of(model, 1), optimizer)
        optimizer.step()
    assert all_reduce.call_count == 1


def test_unequal_scales_are_an_error_before_the_update(ranks):
    model, optimizer = build()
    amp._amp_state.loss_scalers[0]._loss_scale = 2 + dist.get_rank()
    scaled_backward(loss_of(model, 0), optimizer)
    with pytest.raises(RuntimeError, match="load_state_dict on every rank"):
        optimizer.step()
    rig.assert_same(rig.values(model), rig.values(rig.net(0)))


def test_join_is_refused_and_does_not_hang(ranks):
    model, _ = build()
    with pytest.raises(RuntimeError, match="as many batches"), model.join():
        loss_of(model, 0)


def test_the_wrapper_can_be_copied_and_dropped(ranks):
    model, optimizer = build()
    bare, gone = model.module, weakref.ref(model)
    rig.assert_same(rig.values(copy.deepcopy(model)), rig.values(model))
    del model
    gc.collect()
    assert gone() is None
    if dist.get_rank() == 0:  # alone, so any collective would hang
        scaled_backward(loss_of(bare, 0), optimizer)
        optimizer.step()


def test_after_reset_ddp_is_torchs_own(ranks):
    amp.initialize(nn.Linear(2, 2), opt_level="O2", verbosity=0)
    amp.reset()
    assert not nn.modules.module._global_module_registration_hooks
