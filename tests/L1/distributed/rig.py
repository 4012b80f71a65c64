"""A model with every awkward kind of parameter, and plain fp32 torch to compare with."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import amp
from amp.torch_internals.tensors import is_sharded

WIDTH, WORDS, SCALE = 67, 13, 256.0


class Net(nn.Module):
    """No size divides by 2 or 3, and `gain` leaves all ranks but one an empty shard."""

    def __init__(self, scalar=True):
        super().__init__()
        self.conv = nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(5)
        self.widen = nn.Linear(5, WIDTH)
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.gain = nn.Parameter(torch.rand(1) + 0.5)
        self.temperature = nn.Parameter(torch.rand(() if scalar else 1) * 0.1 + 0.2)

    def forward(self, images, ids):
        seen = self.norm(self.conv(images)).tanh().mean((2, 3))
        hidden = self.blocks(self.widen(seen) + self.words(ids))
        return self.head(hidden * self.gain) * self.temperature


def net(seed=None, **options):
    """By default each rank starts from weights of its own."""
    torch.manual_seed(dist.get_rank() if seed is None else seed)
    return Net(**options)


def sgd(model):
    """Two groups. Unlike Adam, it shows a gradient that is off by a factor."""
    params = list(model.parameters())
    small, large = [p for p in params if p.dim() < 2], [p for p in params if p.dim() >= 2]
    groups = [{"params": large, "weight_decay": 0.01}, {"params": small, "lr": 0.05}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def loss_of(model, step, micro=0, rank=None):
    rank = dist.get_rank() if rank is None else rank
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    images = torch.randn(6, 3, 5, 5, generator=generator)
    ids, labels = torch.randint(WORDS, (2, 6), generator=generator)
    return F.cross_entropy(model(images, ids).float(), labels)


def spike(loss, on_rank):
    """A finite loss whose gradient overflows on one rank."""
    if dist.get_rank() == on_rank:
        return loss + (loss - loss.detach()) * 1e38
    return loss


def reference(steps, micros=1, max_norm=None, make=sgd, model=None, optimizer=None):
    """One process on the global batch, from rank 0's weights. Also returns each step's norm."""
    model = model or net(0)
    optimizer, ranks, norms = optimizer or make(model), dist.get_world_size(), []
    for step in steps:
        optimizer.zero_grad()
        for micro in range(micros):
            (sum(loss_of(model, step, micro, rank) for rank in range(ranks)) / ranks).backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), max_norm or 1e9)))
        optimizer.step()
    return model, norms


def values(model):
    """Whole fp32 parameters by their bare names."""
    state = {}
    for name, value in model.state_dict().items():
        if "running" not in name and "tracked" not in name:
            whole = value.full_tensor() if is_sharded(value) else value
            state[name.removeprefix("module.").removeprefix("model.")] = whole.float().clone()
    return state


def assert_follows(model, expected, tolerance=0.01, roundings=0):
    """Each tensor has moved as the reference's has, to within a fraction of that movement.

    Weights without masters may be off by half a unit of fp16 more for each of their `roundings`.
    """
    start, got, wanted = values(net(0)), values(model), values(expected)
    assert got.keys() == wanted.keys()
    for name in wanted.keys() - {"conv.bias"}:  # batch norm leaves it only rounding noise
        error = (got[name].flatten() - wanted[name].flatten()).norm()
        moved = (wanted[name].flatten() - start[name].flatten()).norm()
        allowed = tolerance * moved + roundings * 2**-11 * wanted[name].norm()
        assert error <= allowed, f"{name}: off by {error / moved:.4f} of its movement"


def assert_same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def assert_same_on_all_ranks(value):
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, value)
    for theirs in everyone:
        assert_same(theirs, everyone[0])


def scaled_backward(loss, optimizer, **options):
    retain_graph = options.pop("retain_graph", False)
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward(retain_graph=retain_graph)


def to_zero(level, model, optimizer, **config):
    """In fp16 at every level, and with no clipping unless it is asked for."""
    config = {"initial_scale": SCALE, "hysteresis": 1, "clip_grad_norm": 0, **config}
    if level in ("v2", "offload"):
        offload = {"offload_config": {"device": "cpu"}} if level == "offload" else {}
        config["cpu_offload"] = level == "offload"
        return amp.convert_to_zero_v2(model, optimizer, offload, config)
    if level == 3:
        config.setdefault("mixed_precision", True)
    return amp.convert_to_zero(model, optimizer, level, config)


def zero_steps(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step))
        optimizer.sync_grad()
        optimizer.step()


def snapshot(model, optimizer):
    return values(model), copy.deepcopy(optimizer.state_dict()["state"])


class Line(nn.Linear):
    """w * x + b, from 1 and 1. On `rank_input()` w has the mean gradient 1.5, and b has 1."""

    def __init__(self):
        super().__init__(1, 1)
        nn.init.ones_(self.weight), nn.init.ones_(self.bias)

    def forward(self, x):
        return super().forward(x).float().sum()


def rank_input():
    return torch.tensor([dist.get_rank() + 1.0])


def plain_sgd(model):
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=1)


def numbers(model):
    """Of a model whose parameters have one element each."""
    return [value.item() for value in values(model).values()]


class Probe(nn.Module):
    """Its gradient is its input."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(6))

    def forward(self, x):
        return self.weight * x
