import copy
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.compat.colossal import NaiveAMPModel, zero
from amp.torch_internals.tensors import is_sharded, local
from tests.L1.distributed import rig
from tests.L1.distributed.rig import loss_of, to_zero, zero_steps

LEVELS = [1, 2, 3]
EVERY = [*LEVELS, "v2", "offload"]


def build(level, make=rig.sgd, **config):
    model = rig.net()
    return to_zero(level, model, make(model), **config)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("level", EVERY)
@pytest.mark.parametrize("make", [rig.sgd, rig.adam])
@pytest.mark.covering(1)
def test_follows_one_process_with_clipping_and_an_overflow_on_one_rank(ranks, level, make):
    expected, norms = rig.reference([0, 1, 3, 4], max_norm=0.4, make=make)
    model, optimizer = build(level, make, clip_grad_norm=0.4)
    rig.assert_same(rig.values(model), rig.values(rig.net(0)))
    seen = []
    for step in range(5):
        before = rig.snapshot(model, optimizer) if step == 2 else None
        optimizer.backward(rig.spike(loss_of(model, step), 1 if step == 2 else -1))
        optimizer.sync_grad()
        optimizer.step()
        assert amp.last_step(optimizer).skipped == (step == 2)
        if before:
            rig.assert_same(rig.snapshot(model, optimizer), before)
        else:
            seen.append(amp.last_step(optimizer).grad_norm)
    assert min(norms) > 0.4
    assert seen == pytest.approx(norms, rel=2e-3)
    assert float(optimizer.loss_scale) == rig.SCALE / 2
    rig.assert_follows(model, expected)
    rig.assert_same_on_all_ranks(rig.snapshot(model, optimizer))


@pytest.mark.parametrize("ranks", [2, 3])
def test_level_3_is_fp32_unless_asked(ranks):
    expected, _ = rig.reference(range(3))
    model = rig.net()
    model, optimizer = amp.convert_to_zero(model, rig.sgd(model), 3, None)
    zero_steps(model, optimizer, range(3))
    rig.assert_follows(model, expected, 1e-4)


@pytest.mark.parametrize("level", LEVELS)
def test_bf16_needs_no_scale(ranks, level):
    model = rig.net()
    config = {"compute_dtype": torch.bfloat16, "clip_grad_norm": 0}
    model, optimizer = amp.convert_to_zero(model, rig.sgd(model), level, config)
    zero_steps(model, optimizer, range(3))
    assert optimizer.loss_scale == 1
    rig.assert_follows(model, rig.reference(range(3))[0], 0.08)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("synced", ["TTT", "FFT", "TFT"])
def test_accumulation_and_a_growing_scale(ranks, level, synced):
    model, optimizer = build(level, growth_interval=1)
    for step in range(3):
        with model.no_sync():  # thrown away
            optimizer.backward(loss_of(model, 9))
        optimizer.zero_grad()
        for micro, flag in enumerate(synced):
            if flag == "T":
                optimizer.backward(loss_of(model, step, micro))
                optimizer.sync_grad()
            else:
                with model.no_sync():
                    optimizer.backward(loss_of(model, step, micro))
        optimizer.step()
    assert optimizer.loss_scale == rig.SCALE * 8
    rig.assert_follows(model, rig.reference(range(3), micros=3)[0])


@pytest.mark.parametrize("level", LEVELS)
def test_two_backward_passes_from_one_forward(ranks, level):
    model, optimizer = build(level)
    for step in range(2):
        loss = loss_of(model, step)
        optimizer.backward(loss * 0.25, retain_graph=True)
        optimizer.backward_by_grad(loss, 0.75 * optimizer.loss_scale[0])
        optimizer.step()
    rig.assert_follows(model, rig.reference(range(2))[0])


@pytest.mark.parametrize("level", LEVELS)
def test_a_step_on_unaveraged_gradients_is_an_error(ranks, level):
    model, optimizer = build(level)
    with model.no_sync():
        optimizer.backward(loss_of(model, 0, 0))
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()
    optimizer.backward(loss_of(model, 0, 1))
    optimizer.step()
    rig.assert_follows(model, rig.reference([0], micros=2)[0])


@pytest.mark.parametrize("level", LEVELS)
def test_a_plain_backward_under_a_loss_scale_is_an_error(ranks, level):
    model, optimizer = build(level)
    zero_steps(model, optimizer, [0])
    loss_of(model, 1).backward()
    with pytest.raises(RuntimeError, match=r"Call optimizer\.backward"):
        optimizer.step()


def test_two_optimizers_on_one_sharded_model_are_refused(ranks):
    model = zero.ShardedModelV2(rig.net())
    first = zero.ShardedOptimizerV2(model, rig.adam(model.blocks))
    with pytest.raises(RuntimeError, match="several parameter groups"):
        zero.ShardedOptimizerV2(model, rig.adam(model.conv))
    assert first.param_groups


def rmsprop(model):
    return torch.optim.RMSprop(model.named_parameters(), lr=1e-3, eps=1e-2)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("make", [rig.sgd, rig.adam, rmsprop])
def test_the_older_optimizer_goes_on_with_its_state_and_scheduler(ranks, level, make):
    runs = []
    for seed in (0, None):
        model = rig.net(seed)
        optimizer = make(model)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        rig.reference([0], model=model, optimizer=optimizer)
        runs.append((model, optimizer, scheduler))
    (expected, plain, plain_scheduler), (model, older, scheduler) = runs
    model, optimizer = to_zero(level, model, older)
    for step in (1, 2):
        plain_scheduler.step()
        rig.reference([step], model=expected, optimizer=plain)
        scheduler.step()
        optimizer.backward(loss_of(model, step))
        (older if step == 1 else optimizer).step()
    rig.assert_follows(model, expected)


@pytest.mark.parametrize("level", LEVELS)
def test_a_forward_between_backward_and_step_leaves_no_stale_weights(ranks, level):
    model, optimizer = build(level)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)
    for step in range(3):
        optimizer.backward(loss_of(model, step))
        with torch.no_grad():
            loss_of(model, 9)
        optimizer.step()
        scheduler.step()
    rig.assert_follows(model, rig.reference(range(3))[0])


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("level", LEVELS)
def test_the_sum_over_ranks_does_not_overflow_where_the_mean_fits(ranks, level):
    model = rig.Probe()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model, optimizer = to_zero(level, model, optimizer, initial_scale=1)
    optimizer.backward(model(torch.full([6], 60000.0)).sum())
    optimizer.step()
    assert rig.values(model)["weight"].tolist() == pytest.approx([-60000] * 6, rel=1e-3)


@pytest.mark.parametrize("level", LEVELS)
def test_an_overflow_in_one_ranks_shard_only(ranks, level):
    model = rig.Probe()
    model, optimizer = to_zero(level, model, rig.adam(model))
    optimizer.backward(model(torch.tensor([1, 1, 1, 1, 1, 1000.0])).sum())
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    assert all_reduce.call_count == 1
    assert amp.last_step(optimizer).skipped
    assert optimizer.loss_scale == rig.SCALE / 2
    assert not rig.values(model)["weight"].any()


def stack():
    torch.manual_seed(0)
    return nn.Sequential(*(m for _ in range(6) for m in (nn.Linear(64, 64), nn.ReLU(inplace=True))))


@pytest.mark.parametrize("level", LEVELS)
def test_each_rank_holds_its_part(ranks, level):
    model = stack()
    whole = sum(param.numel() for param in model.parameters())
    model, optimizer = to_zero(level, model, rig.adam(model))
    loss = model(torch.ones(2, 3, 64)).sum()
    assert loss.dtype == torch.float32
    assert all(map(is_sharded, model.parameters())) == (level == 3)
    optimizer.backward(loss)
    assert all(is_sharded(param.grad) for param in model.parameters()) == (level > 1)
    optimizer.step()
    assert sum(local(p).numel() for p in amp.master_params(optimizer)) == whole / ranks
    assert sum(local(s["exp_avg"]).numel() for s in optimizer.state.values()) == whole / ranks
    assert isinstance(model, NaiveAMPModel) == (level < 3)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstms = nn.ModuleList([nn.LSTM(32, 32)])
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True), 2
        )
        self.tail = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))

    def forward(self, x):
        x = self.encoder(self.lstms[0](x)[0]).repeat(1, 1, 2)
        for index, layer in enumerate(self.tail):
            x = checkpoint(layer, x, use_reentrant=index == 1)
        return x.float().square().mean()


@pytest.mark.parametrize("level", LEVELS)
def test_recurrent_attention_and_checkpointed_layers(ranks, level):
    torch.manual_seed(0)
    model, x = Recurrent(), torch.randn(2, 5, 32)
    expected = copy.deepcopy(model)
    plain, older = (torch.optim.Adagrad(m.parameters(), eps=0.01) for m in (expected, model))
    # DDP's search for unused parameters cannot see into a reentrant checkpoint.
    config = {"find_unused_parameters": False} if level == 1 else {}
    model, optimizer = to_zero(level, model, older, **config)
    for _ in range(3):
        plain.zero_grad()
        expected(x).backward()
        plain.step()
        optimizer.backward(model(x))
        optimizer.step()
    torch.testing.assert_close(rig.values(model), rig.values(expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize("level", LEVELS)
def test_frozen_and_unused_parameters_stay(ranks, level):
    model = rig.net()
    model.spare = nn.Linear(3, 3)
    model.widen.requires_grad_(False)
    model, optimizer = to_zero(level, model, rig.adam(model))
    before = rig.values(model)
    zero_steps(model, optimizer, range(2))
    for name, value in rig.values(model).items():
        assert torch.equal(value, before[name]) == name.startswith(("spare", "widen")), name


@pytest.mark.parametrize("saved_at", [1, 3])
@pytest.mark.parametrize("level", LEVELS)
def test_state_dicts_are_whole_and_move_between_levels(ranks, saved_at, level):
    model, optimizer = build(saved_at, rig.adam, growth_interval=2)
    zero_steps(model, optimizer, range(3))
    weights, state = model.state_dict(), optimizer.state_dict()
    assert all(name.startswith("model.") == (saved_at == 1) for name in weights)
    weights = {name.removeprefix("model."): value for name, value in weights.items()}

    plain = rig.net(5)
    plain.load_state_dict(weights)
    plain_optimizer = rig.adam(plain)
    plain_optimizer.load_state_dict(copy.deepcopy(state))
    rig.reference([3], model=plain, optimizer=plain_optimizer)

    fresh, fresh_optimizer = build(level, rig.adam, growth_interval=2)
    fresh.load_state_dict(weights)
    fresh.load_state_dict(fresh.state_dict())
    fresh_optimizer.load_state_dict(state)
    rig.assert_same(rig.values(fresh), rig.values(model))
    rig.assert_same(fresh_optimizer.state_dict(), state)
    zero_steps(fresh, fresh_optimizer, [3])
    assert fresh_optimizer.loss_scale == rig.SCALE * 4
    rig.assert_follows(fresh, plain)


@pytest.mark.parametrize("level", [1, 3])
def test_the_optimizers_masters_complete_a_model_that_was_saved_in_half(ranks, level):
    model, optimizer = build(level)
    exact, state = rig.values(model), optimizer.state_dict()
    model.load_state_dict({name: v.half() for name, v in model.state_dict().items()})
    model.load_state_dict({n: v.half().float() for n, v in model.state_dict().items()})
    optimizer.load_state_dict(state)
    rig.assert_same(rig.values(model), exact)


def test_gather_full_params_shows_whole_weights_and_keeps_writes(ranks):
    model, _ = build(3, state_dict_on_rank_0_only=True)
    with model.gather_full_params(), torch.no_grad():
        rig.assert_same(model.head.weight, rig.net(0).head.weight)
        model.head.weight.fill_(2)
        loss_of(model, 0)
    assert is_sharded(model.words.weight)
    state = model.state_dict()
    assert state == {} if dist.get_rank() else (state["words.weight"] == 2).all()


@pytest.mark.parametrize("shard_param", [False, True])
def test_v2_by_hand_with_its_context(ranks, shard_param):
    strategy, count = zero.TensorShardStrategy(), torch.zeros(1, dtype=torch.int64)
    with zero.ZeroInitContext(True, "cpu", strategy, shard_param, model_numel_tensor=count):
        model = rig.net()
    assert count == sum(param.numel() for param in model.parameters())
    older = rig.sgd(model)
    model = zero.ShardedModelV2(model, strategy, fp32_reduce_scatter=True)
    optimizer = zero.ShardedOptimizerV2(model, older, initial_scale=rig.SCALE)
    for step in range(3):
        loss = loss_of(model, step)
        assert is_sharded(model.blocks[0].weight) == shard_param
        optimizer.backward(loss)
        if step < 2:
            optimizer.clip_grad_norm(model, 0.1)
        optimizer.step()
    assert model(torch.ones(2, 3, 5, 5), torch.arange(2)).dtype == torch.float16
    assert isinstance(optimizer.loss_scale, float)
    expected = rig.net(0)
    plain = rig.sgd(expected)
    rig.reference([0, 1], max_norm=0.1, model=expected, optimizer=plain)
    rig.assert_follows(model, rig.reference([2], model=expected, optimizer=plain)[0])


@pytest.mark.parametrize("wrapper", ["ShardedModel", "NaiveAMPModel"])
def test_a_sharded_optimizer_by_hand(ranks, wrapper):
    if wrapper == "ShardedModel":
        model = zero.ShardedModel(rig.net(), mixed_precision=True)
    else:
        model = NaiveAMPModel(rig.net())
    optimizer = zero.ShardedOptimizer(rig.sgd(model), initial_scale=rig.SCALE, clip_grad_norm=0.4)
    zero_steps(model, optimizer, range(3))
    # The bare NaiveAMPModel gives the weights that other ranks own as rounded to fp16.
    roundings = int(wrapper == "NaiveAMPModel")
    rig.assert_follows(model, rig.reference(range(3), max_norm=0.4)[0], roundings=roundings)


def test_offload_updates_with_the_cpu_kernels(ranks):
    model, optimizer = build("offload", rig.adam)
    with mock.patch.object(torch.optim.Adam, "step", side_effect=AssertionError):
        zero_steps(model, optimizer, [0])
    assert all(state["exp_avg"].is_cpu for state in optimizer.state.values())
    assert optimizer.state


def test_a_tensor_parallel_group_shares_the_norm_and_the_skip(ranks):
    alone, _ = dist.new_subgroups(1)
    model = nn.Sequential(rig.Probe(), rig.Probe())
    nn.init.ones_(model[0].weight), nn.init.ones_(model[1].weight)
    model[1].weight.tensor_model_parallel = True
    config = {"dp_parallel_mode": alone, "mp_parallel_mode": dist.group.WORLD}
    model, optimizer = to_zero(1, model, rig.adam(model), **config)
    optimizer.backward(model(torch.ones(6)).sum())
    optimizer.step()
    assert amp.last_step(optimizer).grad_norm == pytest.approx(18**0.5)
    optimizer.backward(rig.spike(model(torch.ones(6)).sum(), 1))
    optimizer.step()
    assert amp.last_step(optimizer).skipped


def test_the_config_is_not_changed_and_idle_keys_warn_once(ranks):
    config = {"offload_config": {"device": "cpu"}, "flatten_parameters": True, "hysteresis": 3}
    config["reduce_scatter_bucket_size_mb"] = 5
    given, model = copy.deepcopy(config), rig.net()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        amp.convert_to_zero(model, rig.sgd(model), 3, given)
    assert given == config
    (warning,) = (str(w.message) for w in caught if w.category is UserWarning)
    assert "flatten_parameters, reduce_scatter_bucket_size_mb" in warning


def test_whatever_is_refused_changes_nothing(ranks):
    model = rig.net()
    optimizer, before = rig.sgd(model), rig.values(model)
    lamb = amp.optim.FusedLAMB(model.parameters())
    foreign = torch.optim.SGD([*model.parameters(), nn.Parameter(torch.ones(1))], lr=1)
    uneven = nn.Linear(2, 2 + dist.get_rank())
    for arguments, error, message in [
        ((model, optimizer, 2, {"partition_grad": False}), AssertionError, "use level 1"),
        ((model, optimizer, 3, {"fp32_reduce_scatter": True}), ValueError, "mixed_precision"),
        ((model, optimizer, 1, {"growth_factor": 0.5}), AssertionError, "growth_factor"),
        ((model, optimizer, 1, {"cpu_fp16_param": True}), UserWarning, "no effect"),
        ((model, lamb, 2), TypeError, "whole tensor"),
        ((model, foreign, 1), ValueError, "not in the model"),
        ((nn.ModuleList([model]), optimizer, 1), TypeError, "no forward"),
        ((uneven, rig.adam(uneven), 3), RuntimeError, "differs between ranks"),
    ]:
        with pytest.raises(error, match=message):
            amp.convert_to_zero(*arguments)
    with pytest.raises(RuntimeError, match="offload_config"):
        amp.convert_to_zero_v2(model, optimizer, None, {"cpu_offload": True})
    rig.assert_same(rig.values(model), before)
    assert all(type(p) is nn.Parameter and p.dtype == torch.float32 for p in model.parameters())

    wrapped, _ = to_zero(1, model, optimizer)
    with pytest.raises(RuntimeError, match="already"):
        to_zero(1, wrapped, rig.sgd(wrapped))
