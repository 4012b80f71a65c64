"""After Ctrl-C at any line, `zero_grad` and the next step are right."""

import os

import pytest
import torch
from torch import nn

import amp
from tests.rig import START_AT_128, backward, interrupted, one_weight, output, start

COMPACT = {"half_dtype": "bf16", "master_weights": "compact"}
RECIPES = {
    "O1": ("O1", {"loss_scale": START_AT_128}),
    "O1 in bf16": ("O1", {"half_dtype": "bf16"}),
    "O2": ("O2", {"loss_scale": START_AT_128}),
    "O2 unfused": ("O2", {"loss_scale": START_AT_128, "fused": False}),
    "lean": ("O2", {"loss_scale": START_AT_128, "materialize_master_grads": False}),
    "compact unfused": ("O2", {**COMPACT, "fused": False}),
}
STRIDE = 1 if os.environ.get("AMP_LONG_TESTS") else 5


def is_torch_as_it_was():
    probe = torch.ones(1, requires_grad=True)
    return (probe * 2).requires_grad and torch._C._is_torch_function_enabled()


@pytest.mark.parametrize("recipe", RECIPES)
def test_at_each_line(recipe):
    level, settings = RECIPES[recipe]
    model = nn.ModuleList(one_weight() for _ in range(3))  # the last is in no optimizer
    optimizers = [torch.optim.SGD(layer.parameters(), lr=0.25) for layer in model[:2]]
    start(model, optimizers, level, max_grad_norm=100.0, **settings)

    def step(named):
        for optimizer in optimizers:
            optimizer.zero_grad()
        model[2].zero_grad()
        for _ in range(2):
            backward(sum(map(output, model)), optimizers[named])
        for optimizer in optimizers:
            optimizer.step()

    line = list(RECIPES).index(recipe) % STRIDE
    while True:
        model.load_state_dict({key: torch.ones(1, 1) for key in model.state_dict()})
        amp._amp_state.loss_scalers[0]._unskipped = 0
        if not interrupted(lambda: step(0), line):
            break
        before = [layer.weight.item() for layer in model]
        assert set(before) <= {1, 0.5}, line
        assert is_torch_as_it_was(), line
        step(line % 2)
        moved = [was - layer.weight.item() for was, layer in zip(before, model, strict=True)]
        assert (moved, model[2].weight.grad.item()) == ([0.5, 0.5, 0], 2), line
        line += STRIDE
    assert line > 500
