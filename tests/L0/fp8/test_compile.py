"""Under torch.compile the casts are torch's ops, in one graph with the rest."""

import pytest
import torch
from torch import nn

from tests.L0.fp8.rig import Gated, gradients, start
from tests.rig import assert_identical


@pytest.fixture(autouse=True)
def _no_compiled_code():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize(("level", "dynamic"), [("O1", False), ("O2", True), ("auto", False)])
def test_one_graph_gives_the_eager_bits(device, level, dynamic, casts):
    sizes = [(32, 48), (48, 16)][: 1 if dynamic else 2]  # compiling is slow
    model = start(nn.Sequential(*(nn.Linear(*size) for size in sizes)).to(device), None, level)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    for tokens in (7, 9) if dynamic else (7,):
        x = torch.randn(3, tokens, 32, device=device, requires_grad=True)
        want = gradients(model, x)
        casts.clear()
        assert_identical(gradients(compiled, x), want)
        assert casts == []
        model[0].weight.data.neg_()
    x.data[0, 0, 0] = torch.inf
    assert not any(grad.isfinite().any() for grad in gradients(compiled, x)[1])


def test_an_export_computes_in_half_and_says_so():
    model, x = start(Gated(), None, "O2"), torch.randn(5, 32)
    with pytest.warns(UserWarning, match="exported"):
        exported = torch.export.export(model, (x,)).module()
    assert_identical(exported(x), start(model, None, "O2", fp8=False)(x))
