"""`clip_grad_norm_`, `prepare_optimizer` and `EMA` on several ranks, against one fp32 process."""

import copy
import math

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import amp
from tests.L1.distributed import doors, rig
from tests.L1.distributed.doors import Run
from tests.L1.distributed.rig import Line, loss_of, numbers, plain_sgd, rank_input


@pytest.mark.parametrize("door", [*doors.MAIN, "ddp O1", "offload"])
def test_clipping_by_the_global_norm(ranks, door):
    expected, norms = rig.reference([0, 2], max_norm=0.4)
    run, seen = Run(door, rig.net(scalar=door != "fsdp"), rig.sgd, rig.SCALE), []
    for step in range(3):
        run.optimizer.zero_grad()
        run.backward(rig.spike(loss_of(run.model, step), 1 if step == 1 else -1))
        seen.append(amp.clip_grad_norm_(run.optimizer, 0.4).item())
        run.optimizer.step()
        assert amp.last_step(run.optimizer).skipped == (step == 1)
    assert min(norms) > 0.4
    assert not math.isfinite(seen.pop(1))
    assert seen == pytest.approx(norms, rel=2e-3)
    rig.assert_follows(run.model, expected)
    rig.assert_same_on_all_ranks([seen, run.values()])


def test_two_zero_optimizers_are_clipped_together(ranks):
    runs = [Run("zero 1", Line(), plain_sgd), Run("zero 3", Line(), plain_sgd)]
    for run in runs:
        run.backward(run.model(rank_input()))
    norm = math.hypot(1.5, 1, 1.5, 1)
    assert amp.clip_grad_norm_([run.optimizer for run in runs], 1).item() == pytest.approx(norm)
    for run in runs:
        run.optimizer.step()
        assert numbers(run.model) == pytest.approx([1 - 1.5 / norm, 1 - 1 / norm], rel=1e-5)


@pytest.mark.parametrize("door", ["zero 1", "zero 2"])
def test_a_norm_of_sums_from_under_no_sync_is_refused(ranks, door):
    run = Run(door, Line(), plain_sgd)
    with run.no_sync():
        run.backward(run.model(rank_input()))
    with pytest.raises(RuntimeError, match="no_sync"):
        amp.clip_grad_norm_(run.optimizer, 1)
    run.backward(run.model(rank_input()))
    run.optimizer.step()
    assert numbers(run.model) == [-2, -1]


def test_gradients_that_are_dropped_after_a_norm_leave_the_scales_equal(ranks):
    run = Run("ddp", Line(), plain_sgd)
    run.backward(run.model(rank_input()))
    amp.clip_grad_norm_(run.optimizer, 1)
    with run.no_sync():
        run.backward(rig.spike(run.model(rank_input()), 1))
    run.train(run.model(rank_input()))
    rig.assert_same_on_all_ranks([amp.state_dict(), run.values()])


@pytest.mark.parametrize("engine", ["ddp", "ddp O1", "fsdp"])
def test_two_late_optimizers_that_are_clipped_together(ranks, engine):
    expected, norms = rig.reference([0, 2], micros=2, max_norm=0.4)
    model = doors.shard(rig.net(scalar=False)) if engine == "fsdp" else rig.net()
    scale = amp.DynamicScale(rig.SCALE)
    amp.initialize(model, loss_scale=scale, verbosity=0, **doors.INITIALIZED[engine])
    model = model if engine == "fsdp" else DistributedDataParallel(model)
    groups = rig.sgd(model).param_groups
    optimizers = [amp.prepare_optimizer(torch.optim.SGD([group]), model) for group in groups]
    for step in range(3):
        model.zero_grad()
        with doors.no_sync(model):
            loss = rig.spike(loss_of(model, step, 0), 1 if step == 1 else -1)
            rig.scaled_backward(loss, optimizers)
        rig.scaled_backward(loss_of(model, step, 1), optimizers)
        norm = amp.clip_grad_norm_(optimizers, 0.4)
        for optimizer in optimizers:
            optimizer.step()
    assert norm.item() == pytest.approx(norms[-1], rel=2e-3)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == rig.SCALE / 2
    rig.assert_follows(model, expected)
    rig.assert_same_on_all_ranks(rig.values(model))


@pytest.mark.parametrize("door", ["naive", "zero 1", "zero 3"])
def test_prepare_optimizer_refuses_a_converted_model(ranks, door):
    run = Run(door, Line(), plain_sgd)
    optimizer = plain_sgd(run.model)
    with pytest.raises(RuntimeError, match="add_param_group"):
        amp.prepare_optimizer(optimizer, run.model)
    assert type(optimizer) is torch.optim.SGD


def small_sgd(model):
    """Its steps are far below what a half weight can show."""
    return torch.optim.SGD(model.parameters(), lr=2**-16)


@pytest.mark.parametrize("door", [*doors.MAIN, "offload"])
@pytest.mark.parametrize("of", ["model", "bare"])
def test_an_average_follows_the_masters_on_every_rank(ranks, door, of):
    run = Run(door, Line(), small_sgd)
    average = amp.EMA(getattr(run, of), decay=0.5)
    for _ in range(2):
        run.train(run.model(rank_input()))
        average.update()
    expected, live = [1 - 1.25 * 1.5 * 2**-16, 1 - 1.25 * 2**-16], run.values()
    assert numbers(average) == expected
    with average.applied(), torch.no_grad():
        assert numbers(run.model) == expected
        run.model(rank_input())
    rig.assert_same(run.values(), live)

    state, again = copy.deepcopy(average.state_dict()), amp.EMA(getattr(run, of))
    again.load_state_dict(state)
    assert numbers(again) == expected
    getattr(run, of).load_state_dict(state)
    assert numbers(run.model) == expected


@pytest.mark.parametrize("door", ["zero 1", "zero 3"])
def test_an_average_under_zero_is_whole_and_has_the_models_keys(ranks, door):
    run = Run(door, rig.net(), rig.sgd)
    state, own = amp.EMA(run.model).state_dict(), run.model.state_dict()
    rig.assert_same(dict(state), dict(own))
    assert {type(value) for value in state.values()} == {torch.Tensor}


@pytest.mark.parametrize("door", ["zero 1", "zero 3", "fsdp"])
def test_an_average_that_is_older_than_the_sharding(ranks, door):
    average = amp.EMA(model := Line(), decay=0.5)
    average.update()
    run = Run(door, model, plain_sgd)
    run.train(run.model(rank_input()))
    average.update()
    assert numbers(average) == [0.25, 0.5]
