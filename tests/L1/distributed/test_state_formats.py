"""`optimizer_state` on several ranks."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import amp
from amp.distributed.groups import from_every_rank
from amp.optim.coded import Coded
from amp.torch_internals.tensors import is_sharded
from tests.L1.distributed import rig


def start(engine, state="8bit"):
    """The net has two weights of 67 x 67, whose shards end in the middle of a group."""
    model = rig.net(0)
    if engine in (1, 2, 3):
        return rig.to_zero(engine, model, rig.adam(model), optimizer_state=state)
    if engine in ("fsdp", "alone"):
        model = rig.net(0, scalar=False).to(memory_format=torch.contiguous_format)
    if engine == "fsdp":
        fully_shard(model)
    level = "O0" if engine == "alone" else "O2"  # torch's tools know no masters
    settings = {"opt_level": level, "loss_scale": rig.SCALE, "optimizer_state": state}
    model, optimizer = amp.initialize(model, rig.adam(model), verbosity=0, **settings)
    return DistributedDataParallel(model) if engine == "ddp" else model, optimizer


def train(model, optimizer, steps):
    if hasattr(optimizer, "sync_grad"):
        return rig.zero_steps(model, optimizer, steps)
    for step in steps:
        optimizer.zero_grad()
        rig.scaled_backward(rig.loss_of(model, step), optimizer)
        optimizer.step()


def moments(optimizer):
    states = optimizer.state_dict()["state"]
    found = [states[key][name] for key in sorted(states) for name in ("exp_avg", "exp_avg_sq")]
    return [(t.full_tensor() if is_sharded(t) else t).float().clone() for t in found]


@pytest.mark.parametrize(
    ("engine", "state"), [*((e, "8bit") for e in ("ddp", "fsdp", 1, 3)), (2, "bf16")]
)
def test_ranks_follow_fp32_and_resume_to_the_same_bits(ranks, engine, state, tmp_path):
    model, optimizer = start(engine, state)
    train(model, optimizer, range(2))
    amp.save_sharded(tmp_path, model, optimizer)
    saved, at_save = copy.deepcopy((model.state_dict(), optimizer.state_dict())), moments(optimizer)
    train(model, optimizer, range(2, 4))
    expected = rig.values(model), moments(optimizer)
    rig.assert_same_on_all_ranks(expected)
    rig.assert_follows(model, rig.reference(range(4), make=rig.adam)[0], tolerance=0.03)
    held = [t for own in optimizer.state.values() for t in own.values() if t.numel() > 2000]
    assert {t.dtype for t in held} == {torch.uint8 if state == "8bit" else torch.bfloat16}

    for from_files in (True, False):
        if from_files:
            amp.load_sharded(tmp_path, model, optimizer)
        else:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        rig.assert_same(moments(optimizer), at_save)
        train(model, optimizer, range(2, 4))
        rig.assert_same((rig.values(model), moments(optimizer)), expected)


def test_a_sharded_save_stays_coded_and_loads_whole_and_back(ranks, tmp_path):
    model, optimizer = start(3)
    train(model, optimizer, range(2))
    amp.save_sharded(tmp_path, model, optimizer)
    expected = moments(optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    whole = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    coded = [t for own in whole["state"].values() for t in own.values() if isinstance(t, Coded)]
    assert [len(t.pieces) for t in coded] == [ranks] * 4
    stored = dcp.FileSystemReader(tmp_path / "save-1").read_metadata()
    large = [v for k, v in stored.state_dict_metadata.items() if "blocks.0.weight/exp_avg" in k]
    assert {v.properties.dtype for v in large} == {torch.uint8}

    plain = rig.net(1)
    amp.load_sharded(tmp_path, plain, from_files := rig.adam(plain))
    (from_dict := rig.adam(plain)).load_state_dict(whole)
    rig.assert_same([moments(from_files), moments(from_dict)], [expected] * 2)

    for engine in (1, 2):  # as one piece, and from that as shards again
        model, optimizer = start(engine)
        amp.load_sharded(tmp_path, model, optimizer)
        for got, wanted in zip(moments(optimizer), expected, strict=True):
            torch.testing.assert_close(got, wanted, rtol=0, atol=wanted.abs().max() * 2**-10)
        amp.save_sharded(tmp_path, model, optimizer)


def test_torch_s_tools_move_moments_between_replicas_and_shards(ranks, tmp_path):
    (model, optimizer), (sliced, shards) = start("alone"), start("fsdp")
    train(model, optimizer, range(2))
    expected, saved = moments(optimizer), copy.deepcopy(get_optimizer_state_dict(model, optimizer))

    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(sliced, shards, {} if dist.get_rank() else saved, options=options)
    dcp.save(get_optimizer_state_dict(sliced, shards), checkpoint_id=tmp_path)
    model, optimizer = start("alone")
    dcp.load(saved := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, saved)
    expected = from_every_rank(expected, dist.group.WORLD, torch.device("cpu"))[0]
    for *found, wanted in zip(moments(shards), moments(optimizer), expected, strict=True):
        torch.testing.assert_close(found, [wanted] * 2, rtol=0, atol=wanted.abs().max() * 2**-9)


def test_a_broadcast_reaches_a_saved_moment(ranks):
    model, optimizer = start("alone")
    train(model, optimizer, range(1))
    expected = from_every_rank(moments(optimizer), dist.group.WORLD, torch.device("cpu"))[0]
    for state in optimizer.state_dict()["state"].values():
        for value in state.values():
            dist.broadcast(value, 0)
    rig.assert_same(moments(optimizer), expected)


@pytest.mark.parametrize("state", ["8bit", "bf16"])
def test_what_every_rank_updates_at_level_1_is_rounded_alike(ranks, state):
    model = nn.Sequential(nn.Linear(3, 4096), nn.BatchNorm1d(4096))  # one rank has no half weight
    model[0].bias = None
    model, optimizer = rig.to_zero(1, model, rig.adam(model), optimizer_state=state)
    for _ in range(3):
        optimizer.backward(model(torch.randn(4, 3)).sin().mean())
        optimizer.step()
    rig.assert_same_on_all_ranks(rig.values(model))


def test_zero_refuses_before_it_converts(ranks):
    model = rig.net(0)
    with pytest.raises(TypeError, match="RMSprop"):
        rig.to_zero(2, model, torch.optim.RMSprop(model.parameters()), optimizer_state="8bit")
    with pytest.raises(ValueError, match="not '4bit'"):
        rig.to_zero(1, model, rig.adam(model), optimizer_state="4bit")
    assert {(type(p), p.dtype) for p in model.parameters()} == {(nn.Parameter, torch.float32)}
