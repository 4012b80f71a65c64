"""Programs that leave the usual loop: each is right on every rank, or refused, or warned of."""

import contextlib
import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter
from torch.nn.parallel import DistributedDataParallel

import amp
from amp.compat.apex import distributed as apex
from amp.compat.apex.larc import LARC
from tests.L1.distributed import doors, rig
from tests.L1.distributed.doors import Run
from tests.L1.distributed.rig import Line, numbers, plain_sgd, rank_input

LEVELS = ["zero 1", "zero 2", "zero 3"]
SLICED = ["zero 2", "zero 3", "fsdp"]

# ---- replicas ----


@pytest.mark.parametrize("wrap", [DistributedDataParallel, apex.DistributedDataParallel])
def test_naive_amp_starts_from_the_masters_of_rank_zero(ranks, wrap):
    model = Line()
    model.weight.data += dist.get_rank() * 2**-14  # the same in fp16
    model, optimizer = amp.convert_to_naive_amp(model, plain_sgd(model), {"initial_scale": 4})
    model = wrap(model)
    optimizer.backward(model(rank_input()))
    optimizer.step()
    assert numbers(model) == [-0.5, 0]


@pytest.mark.parametrize("door", LEVELS)
def test_a_group_from_outside_the_model_is_refused(ranks, door):
    run = Run(door, Line(), plain_sgd)
    with pytest.raises(ValueError, match="not in the model"):
        run.optimizer.add_param_group({"params": nn.Parameter(torch.ones(1))})
    assert len(run.optimizer.param_groups) == 1
    run.optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(1)))
    with pytest.raises(ValueError, match="not in the model"):
        run.train(run.model(rank_input()))


class Gain(Line):
    def __init__(self, shape=()):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(shape))

    def forward(self, x):
        return super().forward(x) + (self.gain * x).float().sum()


@pytest.mark.parametrize(
    ("door", "shape"),
    [*((door, (1,)) for door in doors.MAIN), ("zero 2", ()), ("zero 3", ()), ("ddp", ())],
)
def test_a_parameter_that_is_unfrozen_later(ranks, door, shape):
    model = Gain(shape)
    model.gain.requires_grad_(False)
    run = Run(door, model, plain_sgd)
    run.train(run.model(rank_input()))
    run.optimizer.add_param_group({"params": model.gain.requires_grad_()})
    if door == "zero 1":
        with pytest.raises(RuntimeError, match="unfrozen after the conversion"):
            run.train(run.model(rank_input()))
    else:
        run.train(run.model(rank_input()))
        assert numbers(run.model) == [-2, -1, -0.5]


def test_a_whole_unit_that_is_unfrozen_later(ranks):
    model = Line()
    model.blocks = nn.ModuleList([Line().requires_grad_(False)])
    model.register_forward_hook(lambda _, args, output: output + model.blocks[0](*args))
    run = Run("fsdp", model, lambda model: torch.optim.SGD(model.parameters(), lr=1))
    for trains in (False, True):
        model.blocks.requires_grad_(trains)
        run.train(run.model(rank_input()))
    assert numbers(model) == [-2, -1, -0.5, 0]


def test_apexs_ddp_averages_a_parameter_that_is_unfrozen_later(ranks):
    model = Gain()
    model.gain.requires_grad_(False)
    wrapped = apex.DistributedDataParallel(model)
    for trains in (False, False, True):
        model.gain.requires_grad_(trains)
        wrapped(rank_input()).backward()
    assert model.gain.grad == 1.5


def test_an_optimizer_whose_first_group_in_the_ddp_comes_late(ranks):
    model = nn.ModuleDict({"own": Line(), "shared": Line()})
    optimizer = plain_sgd(model["own"])
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    shared = DistributedDataParallel(model["shared"])
    optimizer.add_param_group({"params": shared.parameters()})
    own = rig.spike(model["own"](rank_input().half()), 1)
    rig.scaled_backward((shared(rank_input().half()) + own) / 1024, optimizer)
    optimizer.step()
    assert amp.last_step(optimizer).skipped


def test_gradients_that_differ_under_ddp_are_warned_of(ranks):
    run = Run("ddp", Line(), plain_sgd)
    run.backward(run.model(rank_input()))
    next(amp.master_params(run.optimizer)).grad.add_(dist.get_rank())
    with pytest.warns(UserWarning, match="drift apart"):
        run.optimizer.step()


def test_a_write_to_a_master_at_level_1_is_warned_of_and_one_to_a_weight_is_kept(ranks):
    run = Run("zero 1", Line(), plain_sgd)
    for param in run.bare.parameters():
        param.detach().fill_(2)
    assert numbers(run.model) == [2, 2]
    run.train(run.model(rank_input()))
    assert numbers(run.model) == [0.5, 1]
    for param in amp.master_params(run.optimizer):
        param.detach().fill_(3)
    with pytest.warns(UserWarning, match="only its owner has it"):
        run.model(rank_input())


@pytest.mark.parametrize("door", ["zero 2", "fsdp"])
def test_a_write_to_a_gathered_weight_is_warned_of(ranks, door):
    run = Run(door, Line(), plain_sgd)
    loss = run.model(rank_input())
    run.bare.bias.detach().fill_(5)
    run.train(loss)
    with pytest.warns(UserWarning, match="that write is lost"):
        run.model(rank_input())


# ---- gradients ----


@pytest.mark.parametrize("door", doors.MAIN)
def test_a_group_that_is_added_between_backward_and_step(ranks, door):
    run = Run(door, Line(), lambda model: torch.optim.SGD([model.bias], lr=1))
    run.backward(run.model(rank_input()))
    run.optimizer.add_param_group({"params": run.bare.weight})
    run.optimizer.step()
    assert numbers(run.model) == [-0.5, 0]


def drop_each(run):
    for param in run.model.parameters():
        param.grad = None


def zero_each(run):
    for param in run.model.parameters():
        param.grad.zero_()


CLEARINGS = {
    "model": lambda run: run.model.zero_grad(),
    "bare model": lambda run: run.bare.zero_grad(set_to_none=False),
    "None": drop_each,
    "zeros": zero_each,
}


@pytest.mark.parametrize("door", ["zero 1", *SLICED])
def test_sums_from_under_no_sync_can_be_cleared(ranks, door):
    run = Run(door, Gain(() if door in LEVELS else (1,)), plain_sgd)
    for steps, (way, clear) in enumerate([*CLEARINGS.items()] * 2, 1):
        run.optimizer.zero_grad()
        if steps > len(CLEARINGS):  # so that there is an averaged sum too
            run.backward(run.model(rank_input()))
        with run.no_sync():
            run.backward(run.model(rank_input()))
        clear(run)
        run.backward(run.model(rank_input()))
        run.optimizer.step()
        assert numbers(run.model) == [1 - 1.5 * steps, 1 - steps, 1 - 1.5 * steps], way


@pytest.mark.parametrize("door", SLICED)
def test_zero_grad_between_forward_and_backward_reaches_the_shards(ranks, door):
    run = Run(door, Line(), plain_sgd)
    for _ in range(2):
        loss = run.model(rank_input())
        run.model.zero_grad()
        run.backward(loss)
    run.optimizer.step()
    assert numbers(run.model) == [-0.5, 0]


@pytest.mark.parametrize("door", SLICED)
def test_a_step_after_a_backward_that_raised(ranks, door):
    def fail(grad):
        raise MemoryError

    run, x = Run(door, Line(), plain_sgd), rank_input().requires_grad_()
    x.register_hook(fail)
    with run.no_sync():
        run.backward(run.model(rank_input()))
    with pytest.raises(MemoryError):
        run.backward(run.model(x))
    for _ in range(2):
        run.train(run.model(rank_input()))
    assert numbers(run.model) == [-2, -1]

    with run.no_sync():
        run.backward(run.model(rank_input()))
    with pytest.raises(MemoryError):
        run.backward(run.model(x))
    run.backward(run.model(rank_input()))
    with pytest.warns(UserWarning, match="went with it"):
        run.optimizer.step()


@pytest.mark.parametrize("door", ["ddp", "ddp O1"])
def test_local_sums_that_go_with_a_block_that_raised_are_warned_of(ranks, door):
    run = Run(door, Line(), plain_sgd)
    with run.no_sync():
        run.backward(run.model(rank_input()))
    with pytest.raises(MemoryError), amp.scale_loss(run.model(rank_input()), run.optimizer):
        raise MemoryError
    run.backward(run.model(rank_input()))
    with pytest.warns(UserWarning, match="start the step again"):
        run.optimizer.step()


@pytest.mark.parametrize("door", ["ddp O1", "fsdp"])
def test_a_plain_backward_and_a_scaled_one_across_no_sync(ranks, door):
    run = Run(door, Line(), plain_sgd)
    for first, last in itertools.permutations([run.backward, torch.Tensor.backward]):
        run.optimizer.zero_grad()
        with run.no_sync():
            first(run.model(rank_input()))
        last(run.model(rank_input()))
        run.optimizer.step()
    assert numbers(run.model) == [-5, -3]


@pytest.mark.parametrize("door", ["zero 1", "zero 3"])
def test_initialize_refuses_a_model_under_zero(ranks, door):
    run = Run(door, Line(), plain_sgd)
    for model in (run.model, run.bare):
        with pytest.raises(RuntimeError, match="trains under ZeRO"):
            amp.initialize(model, plain_sgd(model), opt_level="O2")


def test_a_custom_reduce_scatter_that_is_set_after_initialize(ranks):
    class Custom(DefaultReduceScatter):
        pass

    run = Run("fsdp", Line(), plain_sgd)
    run.model.set_custom_reduce_scatter(Custom())
    run.train(run.model(rank_input()))
    assert numbers(run.model) == [-0.5, 0]


@pytest.mark.parametrize("level", ["O2", "auto"])
def test_sums_under_ddps_no_sync_are_fp32(ranks, level):
    """In bf16, 256 + 1 is 256."""
    model = Line()
    optimizer = plain_sgd(model)
    amp.initialize(model, optimizer, opt_level=level, half_dtype="bf16", verbosity=0)
    model = DistributedDataParallel(model)
    for x in (256.0, 1.0, 1.0, 1.0, 1.0, 0.0):
        with model.no_sync() if x else contextlib.nullcontext():
            loss = model(torch.tensor([x]))
            loss.backward() if level == "auto" else rig.scaled_backward(loss, optimizer)
    optimizer.step()
    assert numbers(model)[0] == 1 - 260


@pytest.mark.parametrize("door", ["zero 1", "zero 2"])
def test_the_backward_of_another_sharded_optimizer_is_not_taken_for_its_own(ranks, door):
    first, second = Run(door, Line(), plain_sgd), Run(door, Line(), plain_sgd, scale=8)
    first.backward(first.model(rank_input()) + second.model(rank_input()))
    with pytest.raises(RuntimeError, match="another sharded optimizer"):
        second.backward(second.model(rank_input()))
    second.model.zero_grad(set_to_none=False)
    second.backward(second.model(rank_input()))
    second.optimizer.step()
    assert numbers(second.model) == [-0.5, 0]


def test_a_backward_through_another_sharded_model_that_is_frozen(ranks):
    first, second = Run("zero 2", Line(), plain_sgd), Run("zero 2", Line(), plain_sgd, scale=8)
    second.backward(second.model(rank_input()))
    second.model.requires_grad_(False)
    first.train(second.model(first.model(rank_input()).reshape(1)))
    second.model.requires_grad_(True)
    second.optimizer.step()
    assert numbers(first.model) == numbers(second.model) == [-0.5, 0]


# ---- norms ----


class Matrices(nn.Module):
    def __init__(self, rows=3):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Parameter(torch.randn(rows, 4)), nn.Parameter(torch.ones(2, 4))

    def forward(self, x):
        return (self.first * x).float().square().sum() + (self.second * x).float().sum()


def matrix_input(rank):
    return torch.tensor([1.0, 0.5, -1, 2]).roll(rank)


def assert_steps_as_one_process(run, wrap, make):
    expected = Matrices()
    plain = wrap(make(expected))
    (sum(expected(matrix_input(rank)) for rank in range(2)) / 2).backward()
    plain.step()
    run.backward(run.model(matrix_input(dist.get_rank())))
    wrap(run.optimizer).step()
    torch.testing.assert_close(run.values(), rig.values(expected), rtol=0, atol=2e-3)


@pytest.mark.parametrize("door", ["zero 1", *SLICED])
def test_larc_goes_by_the_norms_of_whole_tensors(ranks, door):
    def make(model):
        return torch.optim.SGD(model.parameters(), lr=1, weight_decay=0.1)

    assert_steps_as_one_process(Run(door, Matrices(), make), lambda o: LARC(o, 0.5), make)


def muon(model):
    return torch.optim.Muon(model.parameters(), lr=0.05)


def test_muon_on_slices(ranks):
    assert_steps_as_one_process(Run("zero 3", Matrices(), muon), lambda o: o, muon)


@pytest.mark.parametrize("door", SLICED)
def test_optimizers_that_cannot_work_on_slices_are_refused(ranks, door):
    for rows, make in [(1, muon), (3, lambda model: torch.optim.Adafactor(model.parameters()))]:
        with pytest.raises(TypeError, match="only a slice"):
            Run(door, Matrices(rows), make)


@pytest.mark.parametrize("listed_early", [False, True])
def test_a_norm_of_one_ranks_share_is_warned_of(ranks, listed_early):
    run = Run("zero 1", Line(), plain_sgd)
    params = list(amp.master_params(run.optimizer))
    run.backward(run.model(rank_input()))
    with pytest.warns(UserWarning, match=r"amp\.clip_grad_norm_"):  # noqa: PT031
        nn.utils.clip_grad_norm_(params if listed_early else amp.master_params(run.optimizer), 0.5)
        run.optimizer.step()


# ---- buffers ----


@pytest.mark.parametrize("door", ["naive", "zero 1", "zero 2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_the_mean_of_a_constant_buffer_is_that_constant(ranks, door, dtype):
    model = Line()
    lowest = torch.finfo(torch.float16 if door == "naive" else dtype).min
    model.register_buffer("mask", torch.full([2], lowest, dtype=dtype))
    model.register_buffer("own", torch.zeros(1))
    run = Run(door, model, plain_sgd)
    before = copy.deepcopy(model.mask)
    model.own.fill_(dist.get_rank())
    run.model(rank_input())
    rig.assert_same(model.mask, before)
    assert model.own == (0 if door == "naive" else 0.5)  # DDP sends rank 0's first


@pytest.mark.parametrize("door", ["ddp", "naive", "zero 1", "zero 2"])
def test_ranks_with_different_numbers_of_micro_batches(ranks, door):
    model = Gain()
    model.register_buffer("own", torch.zeros(1))
    run = Run(door, model, plain_sgd, growth_interval=1)
    for _ in range(2):
        run.optimizer.zero_grad()
        with run.no_sync():
            for _ in range(2 * dist.get_rank()):
                run.backward(run.model(torch.ones(1)), delay_unscale=True)
        run.backward(run.model(torch.ones(1)))
        run.optimizer.step()
    assert [run.values()[name].item() for name in ("weight", "bias", "gain")] == [-3] * 3


def test_uneven_passes_after_an_averaged_one_are_warned_of(ranks):
    run = Run("ddp", Line(), plain_sgd)
    run.backward(run.model(torch.ones(1)))
    with run.no_sync():
        for _ in range(dist.get_rank()):
            run.backward(run.model(torch.ones(1)), delay_unscale=True)
    run.backward(run.model(torch.ones(1)))
    with pytest.warns(UserWarning, match="passes before its others"):
        run.optimizer.step()


def test_ranks_that_count_different_numbers_of_passes_are_warned_at_once(ranks):
    run = Run("ddp", Line(), plain_sgd)
    with run.no_sync():
        for _ in range(dist.get_rank()):
            run.backward(run.model(torch.ones(1)))
    run.backward(run.model(torch.ones(1)))
    with pytest.warns(UserWarning, match="delay_unscale=True"):
        run.optimizer.step()
