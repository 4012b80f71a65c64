"""A cast that is used again is never stale, and outlives nothing."""

import copy

import pytest
import torch
from torch import nn

import amp
from amp.kernels import backends, fp8_memos
from amp.torch_internals.tensors import uncounted_writes
from tests.L0.fp8 import rig
from tests.L0.fp8.rig import Gated, gradients, start
from tests.rig import assert_identical, backward, interrupted


def counted(tensor):
    with torch.no_grad():
        tensor.mul_(-2)


def through_data(tensor):
    tensor.data[-1].neg_()


def as_a_graph_or_foreach_op_writes(tensor):
    with uncounted_writes([tensor]), torch.no_grad():
        tensor.copy_(tensor.flip(0))


def other_memory(tensor):
    tensor.data = tensor.data * 3


WRITES = [counted, through_data, as_a_graph_or_foreach_op_writes, other_memory]


def without_reuse(model, x):
    with backends.forced("torch"):
        return gradients(copy.deepcopy(model), x.detach().clone().requires_grad_(x.requires_grad))


def trainer(device, level="auto"):
    model = Gated().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    start(model, optimizer, level)

    def step(passes):
        optimizer.zero_grad()
        for _ in range(passes):
            backward(model(torch.randn(5, 32, device=device)).square().sum(), optimizer)
        optimizer.step()

    return model, step


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_a_step_casts_each_weight_and_shared_input_once_and_leaves_nothing(device, level, casts):
    _, step = trainer(device, level)
    for passes, times in [(1, 1), (3, 2), (3, 1), (2, 1), (1, 1)]:  # it learns from one repeat
        casts.clear()
        step(passes)
        assert len(casts.of(32, 48)) == times
        assert casts.of(5, 32).count((True, True)) == 2 * passes  # an input, and a gradient
        assert casts.alive() == []


def test_without_accumulation_only_backwards_operands_outlive_the_forward(device, casts):
    model, step = trainer(device)
    step(1), step(1)
    x = torch.randn(5, 32, device=device)
    output = model(x)
    assert casts.alive() == [(32, 16), (48, 16), (48, 32)]
    output.sum().backward()
    assert casts.alive() == []


@pytest.mark.parametrize("how", ["no_grad", "eval", "frozen"])
def test_a_weight_that_does_not_train_is_not_kept(device, how, casts):
    model, step = trainer(device)
    step(2)
    model.train(how != "eval").requires_grad_(how != "frozen")
    x = torch.randn(5, 32, device=device)
    with torch.set_grad_enabled(how != "no_grad"):
        model(x), model(x)
    assert casts.alive() == []


def test_reset_and_an_inputs_death_drop_what_is_kept(device, casts):
    model, _ = trainer(device)
    with torch.no_grad():
        model.left(x := torch.randn(5, 32, device=device))
    assert casts.alive() == [(5, 32)]
    del x
    assert casts.alive() == []
    for _ in range(2):
        gradients(model, torch.randn(5, 32, device=device))
    assert casts.alive()
    amp.reset()
    assert casts.alive() == []


@pytest.mark.parametrize("level", ["O1", "auto"])
@pytest.mark.parametrize("write", WRITES)
def test_any_write_to_a_kept_weight_is_seen(device, level, write):
    model, _ = trainer(device, level)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    before = [gradients(model, x) for _ in range(3)][-1]
    for _ in range(2):  # the second may undo the first
        write(model.left.weight)
        assert_identical(after := gradients(model, x), without_reuse(model, x))
        assert not torch.equal(after[0], before[0])
        before = after


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("pack", [lambda t: t, torch.Tensor.detach])
def test_a_teachers_weights_between_forward_and_backward_leave_no_trace(device, mode, pack):
    model, _ = trainer(device)
    x = torch.randn(5, 32, device=device, requires_grad=True)
    want = [gradients(model, x) for _ in range(3)][-1][1][0]
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        output = model(x)
    through_data(model.left.weight)
    with mode():
        model(x)
    through_data(model.left.weight)
    assert_identical(torch.autograd.grad(output.square().sum(), x)[0], want)


def test_a_weight_that_one_pass_uses_twice_is_not_kept(device, casts):
    model, _ = trainer(device)
    gradients(nn.Sequential(model, model), torch.randn(5, 32, device=device))
    assert casts.alive() == []


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_any_write_to_a_shared_input_is_seen(device, write, mode):
    model = start(Gated(between=write).to(device))
    model.right.register_forward_hook(lambda *call: seen.extend(call[1:]))
    if mode is torch.inference_mode and write is as_a_graph_or_foreach_op_writes:
        model.between = lambda x: x.copy_(x.flip(0))  # nothing is counted here
    seen = []
    with mode():
        model(torch.randn(5, 32, device=device))
    (x,), output = seen
    rig.assert_rounds_to(output, rig.expected(model.right, x, output)[0])


def test_a_counted_write_leaves_the_earlier_layers_operand(device):
    model = start(Gated(between=counted).to(device))
    x = torch.randn(5, 32, device=device)
    assert_identical(without_reuse(model, x), gradients(model, x))


def test_a_shared_input_gets_its_transpose_when_a_later_layer_needs_it(device):
    model = start(Gated().to(device))
    model.left.requires_grad_(False)
    x = torch.randn(5, 32, device=device)
    assert_identical(gradients(model, x), without_reuse(model, x))


def test_an_interrupt_anywhere_leaves_nothing_stale():
    model = start(nn.Linear(16, 16), None, "O2")
    x, line = torch.randn(3, 16).bfloat16(), 0
    gradients(model, x), gradients(model, x)
    while interrupted(lambda: (through_data(model.weight), model.forward(x)), line := line + 1):
        through_data(model.weight)
        with backends.forced("torch"):
            want = copy.deepcopy(model)(x)
        assert_identical(model(x), want)
    assert line > 50


def test_a_capture_neither_takes_a_cast_nor_leaves_one(monkeypatch, casts):
    model, _ = trainer("cpu")
    x = torch.randn(5, 32, requires_grad=True)
    want = [gradients(model, x) for _ in range(2)][-1]
    earlier = [memory for _, memory in casts.copies if memory() is not None]
    casts.clear()
    with monkeypatch.context() as capture:
        capture.setattr(fp8_memos, "_is_captured", lambda x: True)
        assert_identical([gradients(model, x), gradients(model, x)], [want, want])
    assert len(casts.of(32, 48)) == 2
    assert [memory for _, memory in casts.copies if memory() is not None] == earlier


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_cuda_graph_follows_weights_and_inputs():
    model, _ = trainer("cuda")
    x, stream = torch.randn(5, 32, device="cuda", requires_grad=True), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients(model, x), gradients(model, x)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = gradients(model, x)
    for tensor in (model.left.weight, x):
        through_data(tensor)
        eager = gradients(model, x)
        fp8_memos.drop_all()
        graph.replay()
        assert_identical(captured, eager)
