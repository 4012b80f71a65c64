"""torch's own make_graphed_callables. On a CPU its graphs are lists of ops that write in place."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import amp
from amp.torch_internals.casting import without_autocast
from tests import rig

ORIGINAL = torch.cuda.make_graphed_callables
SCALE = amp.DynamicScale(init_scale=128)


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self.calls.append((op, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch.no_grad(), without_autocast():
            for op, args, kwargs, kept in self.calls:
                for old, new in zip(*map(tree_leaves, (kept, op(*args, **kwargs))), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


@pytest.fixture(autouse=True)
def _graphs(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
        monkeypatch.setattr(torch.cuda, "graph", lambda graph, **_: graph)
        monkeypatch.setattr(torch.cuda, "stream", lambda _: contextlib.nullcontext())
        for name in ("synchronize", "Stream"):
            monkeypatch.setattr(torch.cuda, name, mock.Mock())
        monkeypatch.setattr(torch.cuda.graphs, "graph_pool_handle", mock.Mock())


def trained(device, level, graph, passes=1, **settings):
    torch.manual_seed(0)
    model = rig.mlp(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if graph == "first":
        sample = torch.zeros(12, 8, device=device)
        torch.cuda.make_graphed_callables(model, (sample,))
    rig.start(model, optimizer, level, **{"loss_scale": SCALE, **settings})
    if callable(graph):
        graph(model, torch.zeros(12, 8, device=device))
    for step in range(3):
        optimizer.zero_grad()
        for index in range(passes):
            rig.backward(rig.mlp_loss(model, 2 * step + index), optimizer)
        optimizer.step()
    amp.reset()
    return [param.detach() for param in amp.master_params(optimizer)]


def whole(model, x):
    assert torch.cuda.make_graphed_callables(model, (x,)) is model


def parts(model, x):
    hidden = x.new_zeros(12, 16, requires_grad=True)
    first = x.to(model[0].weight.dtype)
    torch.cuda.make_graphed_callables((model[0], model[3]), ((first,), (hidden,)))


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(
    ("level", "graph", "settings"),
    [
        ("O0", whole, {"loss_scale": None}),
        ("O0", "first", {}),
        ("O1", whole, {}),
        ("O2", whole, {}),
        ("O2", whole, {"half_dtype": "bf16", "master_weights": "compact", "loss_scale": None}),
        ("O1", parts, {"keep_fp32": ["3"]}),
        ("O2", parts, {"keep_fp32": ["3"]}),
    ],
)
def test_a_graphed_model_trains_like_an_eager_one(device, level, graph, settings, passes):
    got, want = (trained(device, level, how, passes, **settings) for how in (graph, None))
    torch.testing.assert_close(got, want)


def test_the_hooks_still_run_around_the_graph(device):
    model, optimizer = rig.rig("O2", device)
    with amp.monitor(model, optimizer):
        x = torch.ones(1, 1, device=device)
        torch.cuda.make_graphed_callables(model, (x,))
    with torch.no_grad():
        next(amp.master_params(optimizer)).fill_(3)
    for mode in (True, False):
        output = model.train(mode)(x)
        assert (output.item(), output.dtype) == (3, torch.float32)


def test_a_users_hook_is_still_refused_and_nothing_changes(device):
    model = rig.start(rig.mlp(device), None, "O1", keep_fp32=[""])
    model.register_forward_hook(lambda *_: None)
    before = {name: copy.copy(value) for name, value in vars(model).items() if "forward" in name}
    with pytest.raises(AssertionError, match="hooks"):
        torch.cuda.make_graphed_callables(model, (torch.ones(2, 8, device=device),))
    assert {name: value for name, value in vars(model).items() if "forward" in name} == before
    amp.reset()
    assert torch.cuda.make_graphed_callables is torch.cuda.graphs.make_graphed_callables is ORIGINAL


def test_weights_that_a_graph_reads_are_not_cast(device):
    model = nn.Linear(1, 1, device=device)
    torch.cuda.make_graphed_callables(model, (torch.ones(1, device=device),))
    with pytest.raises(RuntimeError, match="Convert the model first"):
        rig.start(model, None, "O2")
    assert model.weight.dtype == torch.float32


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_module_that_amp_does_not_know_keeps_its_exact_gradients(device, dtype):
    rig.rig("O2", device)
    model, x = nn.Linear(3, 1, device=device, dtype=dtype), torch.randn(3, dtype=dtype).to(device)
    torch.cuda.make_graphed_callables(model, (x.clone(),))
    model(x).real.backward()
    assert torch.equal(model.weight.grad[0], x.conj())
