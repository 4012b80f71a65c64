"""The stand-in goes wrong where a CUDA graph does, or the other tests would show nothing."""

import pytest
import torch

from amp import kernels
from amp.stepping.cuda import Graphs
from amp.torch_internals.stepping import borrowed
from tests.L0.stepping.stand_in import Gpu


@pytest.fixture
def capture(monkeypatch):
    Gpu(monkeypatch)
    graphs = Graphs(torch.device("cpu"))

    def capture(work):
        with graphs.capturing():
            graphs.begin()
            result = work()
            return graphs.end(), result

    return capture


def test_a_capture_runs_nothing_and_a_replay_has_its_numbers_and_addresses(capture):
    held, calls = {"x": torch.ones(2), "factor": 2.0}, []

    def work():
        calls.append(held["x"].add_(held["factor"]))
        kernels.scale([held["x"]], [held["x"]], held["factor"])

    replay, _ = capture(work)
    first = held["x"]
    assert first.tolist() == [1, 1]
    held.update(x=torch.zeros(2), factor=10.0)
    replay(), replay()
    assert (first.tolist(), held["x"].tolist(), len(calls)) == ([16, 16], [0, 0], 1)
    del first, calls[0]
    with pytest.raises(AssertionError, match="freed memory"):
        replay()


def test_a_result_lasts_until_any_graph_of_the_pool_runs(capture):
    x = torch.ones(1)
    (first, result), (second, _) = capture(lambda: x + 1), capture(lambda: x + 2)
    assert result.isnan()
    first()
    assert result == 2
    second()
    assert result.isnan()


@pytest.mark.parametrize("read", [float, bool, repr, lambda x: x.tolist(), lambda x: x[x > 0]])
def test_a_read_breaks_the_capture(capture, read):
    x = torch.ones(1)
    with pytest.raises(RuntimeError, match="not permitted"):
        capture(lambda: read(x))
    capture(lambda: x.add_(1))[0]()
    assert x == 2


def test_a_borrowed_tensor_has_the_memory_and_layout_of_its_owner():
    owner = torch.arange(12.0).view(3, 4)
    borrowed(owner.t()[1:, 1]).zero_()
    assert owner[1].tolist() == [4, 0, 0, 0]
