"""Every way to train on several ranks, behind one interface."""

import contextlib

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import amp
from tests.L1.distributed import rig

SCALE = 4
INITIALIZED = {
    "ddp O1": {"opt_level": "O1"},
    "ddp": {"opt_level": "O2"},
    "ddp lean": {"opt_level": "O2", "materialize_master_grads": False},
    "ddp compact": {"opt_level": "O2", "half_dtype": "bf16", "master_weights": "compact"},
    "ddp auto": {"opt_level": "auto", "half_dtype": "bf16"},
    "fsdp": {"opt_level": "O2"},
    "fsdp auto": {"opt_level": "auto", "half_dtype": "bf16"},
}
ZERO = {"zero 1": 1, "zero 2": 2, "zero 3": 3, "offload": "offload"}
MAIN = ["ddp", "naive", "zero 1", "zero 2", "zero 3", "fsdp"]


class Run:
    """`make` builds the optimizer of the `bare` model. The loop calls `model`."""

    def __init__(self, door, bare, make, scale=SCALE, growth_interval=1000):
        amp.reset()
        self.door, self.bare = door, bare
        schedule = {"initial_scale": scale, "growth_interval": growth_interval}
        schedule |= {"max_scale": max(scale, 64), "hysteresis": 1}
        if door in ZERO:
            self.model, self.optimizer = rig.to_zero(ZERO[door], bare, make(bare), **schedule)
        elif door == "naive":
            model, self.optimizer = amp.convert_to_naive_amp(bare, make(bare), schedule)
            self.model = DistributedDataParallel(model)
        else:
            settings = {"verbosity": 0, "num_losses": 2, **INITIALIZED[door]}
            if "half_dtype" not in settings:
                settings["loss_scale"] = amp.DynamicScale(scale, growth_interval=growth_interval)
                settings["max_loss_scale"] = schedule["max_scale"]
            if is_sharded := door.startswith("fsdp"):
                shard(bare)
            _, self.optimizer = amp.initialize(bare, make(bare), **settings)
            self.model = bare if is_sharded else DistributedDataParallel(bare)

    def backward(self, loss, **options):
        if self.door in INITIALIZED:
            rig.scaled_backward(loss, self.optimizer, **options)
        else:
            self.optimizer.backward(loss)

    def no_sync(self):
        return no_sync(self.model)

    def train(self, loss):
        self.optimizer.zero_grad()
        self.backward(loss)
        self.optimizer.step()

    def values(self):
        return rig.values(self.model)


@contextlib.contextmanager
def no_sync(model):
    if hasattr(model, "no_sync"):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def shard(model):
    """From rank 0's weights. Each of its `blocks` is a unit too."""
    first = next(model.parameters())
    mesh = init_device_mesh(first.device.type, (dist.get_world_size(),))
    for param in model.parameters():
        param.data = param.data.contiguous()
        dist.broadcast(param.data, 0)
    for unit in (*getattr(model, "blocks", ()), model):
        if not isinstance(unit, nn.Tanh):
            fully_shard(unit, mesh=mesh)
    return model
