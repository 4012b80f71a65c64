"""Streams, graphs, several GPUs and very long tensors."""

import pytest
import torch

from amp import kernels
from amp.kernels import backends, table

from .helpers import CHUNK, F16, OPS, RECIPES, Call, flag, name_of

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

ROWS = [(3 * CHUNK + 1, 0, RECIPES[3])] + [(9, 1, RECIPES[7])] * 200  # two launch tables


@pytest.mark.parametrize("op", OPS, ids=name_of)
def test_the_host_never_waits(op):
    call = Call(op, ROWS, "cuda")
    backends._verdicts.clear()  # the self-check must not trip the mode either
    torch.cuda.set_sync_debug_mode("error")
    try:
        call.run()
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert kernels.backend("cuda") == "cuda"


def test_a_graph_replays_steps_and_skips():
    got, expected = Call(table.ADAM, ROWS, "cuda"), Call(table.ADAM, ROWS, "cuda").run().run()
    skip = got.shared["skip"] = flag("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got.run()
    for value in (0, 1, 0):
        skip.fill_(value)
        graph.replay()
    expected.assert_equals(got)


@pytest.mark.parametrize("op", OPS, ids=name_of)
def test_the_reference_never_waits_and_can_be_captured(op):
    rows = [(2**22 + 1, 0, RECIPES[3])] + [(9 + i, i % 2, RECIPES[i % 9]) for i in range(54)]
    got, expected = Call(op, rows, "cuda"), Call(op, rows, "cuda")
    got.shared["rounding"] = expected.shared["rounding"] = torch.tensor([1, 2], device="cuda")
    skip, graph = got.shared.setdefault("skip", flag("cuda")), torch.cuda.CUDAGraph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got.run("torch")
    finally:
        torch.cuda.set_sync_debug_mode(0)
    with torch.cuda.graph(graph):
        got.run("torch")
    for value in (0, 1, 0):
        skip.fill_(value)
        graph.replay()
    expected.run("torch").run("torch").run("torch").assert_equals(got)


def test_work_goes_to_the_current_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**26, device="cuda")
        for _ in range(100):
            x += 1
        assert kernels.l2norm([x]).total == 100 * 2**13


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two GPUs")
def test_one_call_spans_gpus_and_leaves_the_current_one():
    tensors = [torch.ones(4, device="cuda:0"), torch.full([1], torch.inf, device="cuda:1")]
    found = flag("cuda:0")
    assert kernels.l2norm(tensors, found_inf=found).per_tensor.tolist() == [2, torch.inf]
    assert found
    assert torch.cuda.current_device() == 0


def test_a_tensor_past_two_to_the_31():
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB of free GPU memory")
    x = torch.zeros(2**31 + 9, dtype=F16, device="cuda")
    x[-9:] = 2
    assert kernels.unscale([x], [x], torch.tensor(2.0, device="cuda")).total == 3
    assert (x[-9:] == 1).all()
