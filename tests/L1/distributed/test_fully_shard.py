"""`amp.initialize` on a model that the user has sharded."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import amp
from tests.L1.distributed import rig
from tests.L1.distributed.rig import loss_of, scaled_backward

DYNAMIC = amp.DynamicScale(init_scale=rig.SCALE)


def sharded(own_norm=True, shape=None, dtype=torch.float32, **options):
    model = rig.net(0, scalar=False).to(dtype, memory_format=torch.contiguous_format)
    names = ("replicate", "shard") if shape else None
    mesh = init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)
    if own_norm:
        fully_shard(model.norm, mesh=mesh)
    for unit in (model.blocks[0], model.blocks[2], model):
        fully_shard(unit, mesh=mesh, **options)
    return model


def initialize(model, opt_level="O2", **settings):
    if opt_level != "O0":
        settings.setdefault("loss_scale", DYNAMIC)
    return amp.initialize(model, rig.sgd(model), opt_level=opt_level, verbosity=0, **settings)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize(
    ("opt_level", "fused", "own_norm"),
    [("O1", True, True), ("O2", True, True), ("O2", True, False), ("O2", False, True)],
)
def test_follows_one_process(ranks, opt_level, fused, own_norm):
    expected, norms = rig.reference([0, 2, 3], max_norm=0.4)
    model, optimizer = initialize(sharded(own_norm), opt_level, max_grad_norm=0.4, fused=fused)
    seen = []
    model.blocks[2].register_forward_hook(lambda module, args, out: seen.append(out.dtype))
    for step in range(4):
        optimizer.zero_grad()
        scaled_backward(rig.spike(loss_of(model, step), 0 if step == 1 else -1), optimizer)
        optimizer.step()
        assert amp.last_step(optimizer).skipped == (step == 1)
    assert set(seen) == {torch.float16}
    assert amp.last_step(optimizer).grad_norm == pytest.approx(norms[-1], rel=2e-3)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == rig.SCALE / 2
    rig.assert_follows(model, expected)


@pytest.mark.parametrize("shape", [None, (2, 1), (1, 2)])
@pytest.mark.parametrize(("opt_level", "tolerance"), [("O0", 1e-4), ("O2", 0.01)])
def test_a_replicated_shard_counts_once_in_the_norm(ranks, shape, opt_level, tolerance):
    expected, norms = rig.reference([0])
    model, optimizer = initialize(sharded(shape=shape), opt_level)
    scaled_backward(loss_of(model, 0), optimizer)
    optimizer.step()
    assert amp.last_step(optimizer).grad_norm == pytest.approx(norms[0], rel=2e-3)
    rig.assert_follows(model, expected, tolerance)


def test_clipping_through_master_params(ranks):
    model, optimizer = initialize(sharded())
    scaled_backward(loss_of(model, 0), optimizer)
    torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.1)
    optimizer.step()
    rig.assert_follows(model, rig.reference([0], max_norm=0.1)[0])


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_held_back_gradients_follow_a_change_of_scale(ranks, reduce_dtype):
    policy = MixedPrecisionPolicy(torch.float16, reduce_dtype)
    model, optimizer = initialize(sharded(mp_policy=policy), num_losses=2)
    amp._amp_state.loss_scalers[1]._loss_scale = 8
    for step in range(3):
        optimizer.zero_grad()
        for micro in range(3):
            model.set_requires_gradient_sync(micro != 1)
            loss = rig.spike(loss_of(model, step, micro), 1 if step == micro == 1 else -1)
            scaled_backward(loss, optimizer, loss_id=int(micro == 2))
        optimizer.step()
    # The overflow showed only in the pass of the other loss.
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == rig.SCALE / 2
    rig.assert_follows(model, rig.reference([0, 2], micros=3)[0])


def test_half_shards_train_at_o3(ranks):
    model, optimizer = initialize(sharded(dtype=torch.float16), "O3")
    for step in range(3):
        optimizer.zero_grad()
        scaled_backward(loss_of(model, step), optimizer)
        optimizer.step()
    rig.assert_follows(model, rig.reference(range(3))[0], roundings=4)


@pytest.mark.parametrize("ranks", [3])
@pytest.mark.parametrize("factor", [None, 6.0])
def test_the_sum_over_ranks_does_not_overflow_where_the_mean_fits(ranks, factor):
    policy = MixedPrecisionPolicy(reduce_dtype=torch.float16)
    model = fully_shard(rig.Probe(), mesh=init_device_mesh("cpu", (ranks,)), mp_policy=policy)
    model, optimizer = initialize(model, loss_scale=1)
    if factor:  # the user's own, which then replaces amp's
        model.set_gradient_divide_factor(factor)
    scaled_backward(model(torch.full([6], 60000.0)).sum(), optimizer)
    assert model.weight.grad.to_local()[0] == pytest.approx(30000 if factor else 60000, rel=1e-3)


def test_what_cannot_work_is_refused(ranks):
    def refused(model, message, optimizer=None, **settings):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            amp.initialize(model, optimizer or rig.sgd(model), **{"opt_level": "O2", **settings})

    model = sharded()
    refused(model, "Use O2", opt_level="O3")
    refused(model, "Use O2", half_dtype="bf16", master_weights="compact")
    refused(model, "fully_shard on its module", keep_fp32=["widen"])
    refused(model, "whole tensor", amp.optim.FusedLAMB(model.parameters()))
    refused(model, "build the optimizer after", rig.sgd(rig.net()))
    older = rig.sgd(model)
    loss_of(model, 0)
    refused(model, "holds the gathered copies")
    refused(model, "before the first forward", older)
    refused(sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16)), "half_dtype=torch.bfloat16")
    refused(sharded(dtype=torch.float16), "Shard the fp32 model")


@pytest.mark.parametrize(("half", "tolerance"), [("bf16", 0.08), ("fp16", 0.01)])
def test_auto_takes_the_shards_for_masters_and_casts_no_input(ranks, half, tolerance):
    model, optimizer = initialize(sharded(), "auto", half_dtype=half)
    seen = []
    model.conv.register_forward_hook(lambda _, args, out: seen.extend([args[0].dtype, out.dtype]))
    for step in range(2):
        optimizer.zero_grad()
        scaled_backward(loss_of(model, step), optimizer)
        optimizer.step()
    assert seen[:2] == [torch.float32, torch.bfloat16 if half == "bf16" else torch.float16]
    rig.assert_follows(model, rig.reference(range(2))[0], tolerance)
