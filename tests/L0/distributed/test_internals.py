"""Every private name of DDP and FSDP that amp uses, in a group of one."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel as DDP

import amp
from amp.torch_internals import distributed as internals


@pytest.fixture(autouse=True)
def _group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def sharded(**options):
    model = fully_shard(nn.Linear(3, 2), mesh=init_device_mesh("cpu", (1,)), **options)
    (unit,) = internals.units_of([model, model])
    return model, unit


@pytest.mark.parametrize("init_sync", [False, True])
def test_init_sync_shows_when_ddp_takes_its_module(init_sync):
    seen = []

    def hook(parent, name, child):
        assert {"process_group", "parameters_to_ignore"} <= vars(parent).keys()
        seen.append((name, internals.syncs_at_start(parent), "reducer" in vars(parent)))

    with register_module_module_registration_hook(hook):
        ddp = DDP(nn.Linear(2, 2), init_sync=init_sync)
    assert seen == [("module", init_sync, False)]
    assert "reducer" in vars(ddp)


def test_join():
    ddp = DDP(nn.Linear(2, 2))
    assert not internals.lets_ranks_leave(ddp)
    with ddp.join(throw_on_early_termination=True):
        assert not internals.lets_ranks_leave(ddp)
    with ddp.join():
        assert internals.lets_ranks_leave(ddp)


def test_gradients_move_only_while_they_may():
    ddp, moves = DDP(nn.Linear(2, 2), gradient_as_bucket_view=True), []
    for _ in range(4):
        may, before = internals.may_move_gradients(ddp), ddp.module.weight.grad
        output = ddp(torch.ones(2))
        moves.append((may, ddp.module.weight.grad is not before))
        output.sum().backward()
    assert moves == [(True, False), (True, True), (False, False), (False, False)]


def test_compiled_module():
    model = nn.Linear(2, 2)
    assert internals.compiled_module(torch.compile(model)) is model
    assert internals.compiled_module(model) is model


def test_without_views():
    base = torch.ones(4, requires_grad=True) * 2
    whole = {"a": base}
    assert internals.without_views(whole) is whole
    kept, copied = internals.without_views((base, base.view(2, 2)))
    assert kept is base
    assert copied.requires_grad
    assert copied.data_ptr() != base.data_ptr()


def test_a_units_dtype_can_be_set_until_it_has_run():
    model, unit = sharded()
    shards = list(model.parameters())
    assert (unit.has_run, unit.param_dtype, unit.reduce_dtype) == (False, None, torch.float32)
    unit.compute_in(torch.bfloat16, casts_inputs=True)
    assert model(torch.ones(1, 3)).dtype == unit.reduce_dtype == torch.bfloat16
    assert unit.has_run
    assert model.weight is not shards[0]
    assert list(map(id, internals.lasting_parameters(model))) == list(map(id, shards))
    unit.reshard()
    assert model.weight is shards[0] is unit.params[0]


def test_fix_parameters():
    _, unit = sharded()
    unit.fix_parameters()
    assert unit.has_run


@pytest.mark.parametrize("reduce_dtype", [None, torch.float32])
def test_held_gradients(reduce_dtype):
    model, unit = sharded(mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))
    assert not list(unit.held_gradients())
    model.set_requires_gradient_sync(False)
    model(torch.ones(1, 3)).sum().backward()
    assert unit.holds() == [True, True]
    unit.drop_held_gradients([False, True])
    assert unit.holds() == [True, False]
    model(torch.ones(1, 3)).sum().backward()
    for grad in unit.held_gradients():
        grad.mul_(4)
    model.set_requires_gradient_sync(True)
    model(torch.ones(1, 3)).sum().backward()
    assert model.bias.grad.to_local().tolist() == [5, 5]
    assert not list(unit.held_gradients())


NOBODY = SimpleNamespace(before_use=lambda: None)


def test_a_supervisor_has_fp16_divided_first_and_leaves_the_settings():
    """tests/L1 has the sums; one rank makes none."""
    _, unit = sharded(mp_policy=MixedPrecisionPolicy(torch.float16))
    group, seen = unit._group, []
    own = group._reduce_scatter_comm

    def post_backward():
        comm, sent = group._reduce_scatter_comm, torch.tensor([8.0]).half()
        output = comm.allocate((1,), dtype=torch.float16, device="cpu")
        comm(output_tensor=output, input_tensor=sent, group=dist.group.WORLD, op=dist.ReduceOp.SUM)
        seen.extend([output.item(), group.gradient_divide_factor])

    unit.fix_parameters()
    assert group.mesh_info.shard_mesh_size == 1
    assert type(own).__name__ == "DefaultReduceScatter"
    group.mesh_info = SimpleNamespace(shard_mesh_size=2, replicate_mesh_size=2)
    group.post_backward = post_backward
    assert internals.Supervisor(unit, NOBODY) is unit.supervisor
    group.post_backward()
    assert seen == [2, 1]
    assert (group._reduce_scatter_comm, group.gradient_divide_factor) == (own, None)


def test_a_supervisor_puts_a_gathered_weight_back_into_its_memory():
    model, unit = sharded()
    internals.Supervisor(unit, NOBODY)
    model(torch.zeros(1, 3))
    model.bias.data = model.bias.data.clone()
    unit.reshard()
    model.bias.detach().fill_(7)
    assert model(torch.zeros(1, 3)).tolist() == [[7, 7]]


def test_a_unit_is_rewound_after_a_backward_that_raised():
    def fail(grad):
        raise MemoryError

    (model, unit), x = sharded(), torch.ones(1, 3, requires_grad=True)
    x.register_hook(fail)
    with pytest.raises(MemoryError):
        model(x).sum().backward()
    assert unit.was_interrupted
    unit.rewind()
    model.zero_grad()
    model(torch.ones(1, 3)).sum().backward()
    unit.wait_for_reduction()
    assert not unit.was_interrupted
    assert model.bias.grad.to_local().tolist() == [1, 1]


def test_sharding_after_initialize_is_noticed():
    model = nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters())
    amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
    fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(RuntimeError, match="fully_shard first"):
        amp.scale_loss(model(torch.ones(3)).sum(), optimizer)
