"""What a step costs the host does not grow with the model. These are counts, not times."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import amp
from amp.kernels import host
from tests.rig import START_AT_128, start

SOURCE = str(Path(amp.__file__).parent)
RECIPES = {
    "O1": ("O1", {"loss_scale": START_AT_128}),
    "O2": ("O2", {"loss_scale": START_AT_128}),
    "O2 in bf16": ("O2", {"half_dtype": "bf16"}),
    "lean": ("O2", {"loss_scale": START_AT_128, "materialize_master_grads": False}),
    "compact": ("O2", {"half_dtype": "bf16", "master_weights": "compact"}),
    "auto": ("auto", {}),
}
every_recipe = pytest.mark.parametrize("recipe", RECIPES)


class Many(nn.Module):
    """Its forward calls no op that amp has to cast. The norms are only there to be guarded."""

    def __init__(self, tensors, norms=0):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(4) for _ in range(tensors))
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(norms))

    def forward(self, x):
        weights = [*self.weights, *self.norms.parameters()]
        return (torch.stack(weights) * x).mean()


def steady_step(recipe, model, device="cpu", wrap=lambda model: model, passes=1):
    level, settings = RECIPES[recipe]
    optimizer = torch.optim.AdamW(model.to(device).parameters())
    amp.reset()
    start(model, optimizer, level, max_grad_norm=1.0, **settings)
    run, x = wrap(model), torch.ones(4, device=device)

    def step():
        optimizer.zero_grad()
        for _ in range(passes):
            with amp.scale_loss(run(x), optimizer) as scaled:
                scaled.backward()
        optimizer.step()

    for _ in range(3):
        step()
    assert not amp.last_step(optimizer).skipped
    return step


def lines_of_amp(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += event == "line"
        return trace if frame.f_code.co_filename.startswith(SOURCE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


class OpsOfAmp(TorchDispatchMode):
    """Those that amp's own code calls, apart from the casts of the model's inputs and outputs."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        frame = sys._getframe(1)
        while frame and frame.f_globals["__name__"].partition(".")[0] == "torch":
            frame = frame.f_back
        caller = frame.f_globals["__name__"] if frame else ""
        is_autograds = caller == "amp.torch_internals.backward"
        if caller.startswith("amp.") and not (caller.startswith("amp.casting") or is_autograds):
            self.ops.append(str(op))
        return op(*args, **(kwargs or {}))


@every_recipe
def test_lines_of_a_step(recipe):
    few, many = (lines_of_amp(steady_step(recipe, Many(count))) for count in (12, 1000))
    assert 0 < few == many <= 400


@every_recipe
def test_lines_do_not_grow_with_batch_norm_layers(recipe):
    few, many = (lines_of_amp(steady_step(recipe, Many(n, norms=n))) for n in (2, 100))
    assert few == many


@pytest.mark.parametrize("recipe", ["O1", "O2", "lean", "auto"])
def test_lines_do_not_grow_when_gradients_add_up(recipe):
    few, many = (lines_of_amp(steady_step(recipe, Many(n), passes=3)) for n in (12, 300))
    assert few == many


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("norms", [0, 10])
@every_recipe
def test_torch_ops_of_a_step(recipe, norms, as_on_a_gpu, device, monkeypatch):
    if as_on_a_gpu:
        monkeypatch.setattr(host, "is_host", lambda device: False)
    step = steady_step(recipe, Many(100, norms), device)
    with OpsOfAmp() as seen:
        step()
    assert 0 < len(seen.ops) <= 6, seen.ops


def test_a_weight_of_one_element_is_like_any_other():
    model = Many(12)
    model.weights = nn.ParameterList(torch.randn(1) for _ in range(12))
    step = steady_step("O2", model)
    with OpsOfAmp() as seen:
        step()
    assert len(seen.ops) <= 6


@pytest.mark.parametrize("idiom", ["zero_grad", "norms", "state_dict"])
def test_looking_at_every_tensor_launches_nothing_for_each(idiom, monkeypatch):
    monkeypatch.setattr(host, "is_host", lambda device: False)
    counts = []
    for size in (3, 30):
        model = Many(size)
        look = {
            "zero_grad": lambda m: m.zero_grad(set_to_none=False),
            "norms": lambda m: [p.grad is None or p.grad.norm() for p in m.parameters()],
            "state_dict": nn.Module.state_dict,
        }[idiom]
        step = steady_step("O2", model)
        with OpsOfAmp() as seen:
            look(model)
            step()
        views = ("aten.detach", "aten.select", "aten.zero_", "aten.linalg_vector_norm")
        counts.append(sum(not op.startswith(views) for op in seen.ops))
    assert counts[0] == counts[1]
