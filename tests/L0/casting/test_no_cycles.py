import gc
import weakref

import pytest
import torch
from torch import nn

import amp


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_an_output_and_its_graph_die_without_the_garbage_collector(level):
    class Model(nn.Sequential):
        def forward(self, x):
            with amp.disable_casts():
                x = x * 2
            return super().forward(x)

    model = amp.initialize(Model(nn.Linear(4, 4), nn.Tanh()), opt_level=level, verbosity=0)
    model(torch.ones(1, 4))
    gc.disable()
    try:
        output = weakref.ref(model(torch.ones(1, 4)))
        assert output() is None
    finally:
        gc.enable()
