import copy

import pytest
import torch
from torch import nn

import amp
from tests.L0.fp8.rig import start
from tests.rig import backward


@pytest.mark.parametrize("level", ["O1", "auto"])
def test_it_shows_the_share_of_each_operand_that_underflows(device, level, tmp_path):
    model = nn.Sequential(nn.Linear(16, 16, bias=False, device=device))
    x, grad = torch.ones(2, 8, 16, device=device)
    # The normal ranges end at 2^-14.8 and 2^-29.8 of the largest value.
    x[:2], x[2], x[4:] = 0, 2.0**-15, 2.0**-14
    grad[0], grad[1], grad[2] = 2.0**-30, 2.0**-40, 2.0**-29
    nn.init.ones_(model[0].weight).data[0] = 2.0**-20
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    start(model, optimizer, level)
    with amp.monitor(model, optimizer) as monitor:
        twin = copy.deepcopy(model)
        backward((model(x) * grad).sum(), optimizer)
        optimizer.step()
    assert {key: value for key, value in monitor.scalars().items() if "fp8" in key} == {
        "fp8_input_underflow/0": 1 / 6,
        "fp8_weight_underflow/0": 1 / 16,
        "fp8_gradient_underflow/0": 2 / 8,
    }
    assert ["0", "16.7%", "6.2%", "25.0%"] in map(str.split, monitor.report().splitlines())
    monitor.save_html(tmp_path / "page.html")
    assert "<td>16.7%</td><td>6.2%</td><td>25.0%</td>" in (tmp_path / "page.html").read_text()
    assert model[0].forward.listeners == twin[0].forward.listeners == {}
