"""Where a GPU's kernels differ from a CPU's. A CPU is made to refuse what a GPU does."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.backends.cudnn import rnn
from torch.utils._python_dispatch import TorchDispatchMode

from amp.casting import repairs

BF16 = torch.bfloat16


class LikeCuda(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, dtypes = op.overloadpacket.__name__, {getattr(a, "dtype", None) for a in args}
        if name.rstrip("_") in ("igamma", "igammac", "angle"):
            assert not dtypes & {torch.float16, BF16}, f"{name} has no half kernel"
        if name == "_embedding_bag_per_sample_weights_backward":
            assert BF16 not in dtypes, f"{name} has no bf16 kernel"
        return op(*args, **(kwargs or {}))


OPS = {
    "igamma": lambda x: torch.igamma(x.detach(), x),
    "igammac": lambda x: x.detach().igammac(x),
    "igamma_": lambda x: (y := x.detach().clone(), y.igamma_(x.detach()))[0] * x,
    "igammac_": lambda x: x.detach().clone().igammac_(other=x),
    "gammainc": lambda x: torch.special.gammainc(x.detach(), x),
    "gammaincc": lambda x: torch.special.gammaincc(x.detach(), x),
    "angle": lambda x: (x - 1).angle() + torch.angle(x),
}


def result_and_gradients(function, *inputs):
    inputs = [x.requires_grad_() for x in inputs]
    y = function(*inputs)
    grads = torch.autograd.grad(y.sum(), inputs)
    return [tensor.to_dense().double() for tensor in (y, *grads)]


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", OPS)
def test_an_op_with_no_half_kernel_on_a_gpu(start, device, half, level, name):
    x = torch.tensor([0.5, 1.5, 2.0], device=device)
    want = result_and_gradients(OPS[name], x.double())
    start(level, half=half)
    with LikeCuda():
        got = result_and_gradients(OPS[name], x.to(half))
    torch.testing.assert_close(got, want, rtol=torch.finfo(half).eps, atol=0)


@pytest.mark.parametrize(
    "options", [{}, {"padding_idx": -2}, {"sparse": True}, {"include_last_offset": True}]
)
@pytest.mark.parametrize("weights_dtype", [BF16, torch.float32])
def test_the_sample_weights_of_a_bf16_bag_get_their_gradient(start, device, options, weights_dtype):
    indices, offsets = (torch.tensor(t, device=device) for t in ([3, 1, 3, 2, 0], [0, 2, 2, 5]))

    def bag(table, weights):
        given = {"mode": "sum", "per_sample_weights": weights, **options}
        return F.embedding_bag(indices, table, offsets, **given)

    table, weights = torch.arange(8.0, device=device).view(4, 2), torch.arange(5.0, device=device)
    want = result_and_gradients(bag, table.double(), weights.double())
    start("O2", half=BF16)
    with LikeCuda():
        got = result_and_gradients(bag, table.to(BF16), weights.to(weights_dtype))
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    assert bag(table.to(BF16), weights.to(BF16).requires_grad_()).dtype == BF16


@pytest.mark.parametrize(
    ("version", "capability", "flattens"),
    [(91300, (8, 0), True), (91200, (9, 0), False), (91900, (7, 5), False)],
)
def test_bf16_weights_are_flattened_where_cudnn_takes_them(
    monkeypatch, version, capability, flattens
):
    flattened = []
    monkeypatch.setattr(torch, "cudnn_is_acceptable", lambda _: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: version)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", lambda ws, *_: flattened.extend(ws))
    monkeypatch.setattr(rnn, "get_cudnn_mode", lambda mode: mode)
    weights, x = list(nn.GRU(2, 2, dtype=BF16).parameters()), torch.ones(1, 1, 2, dtype=BF16)
    given = repairs.compact_rnn_weights("gru", (x, x, weights, True, 1, 0.0, True, False, False))[2]
    assert list(map(id, given)) == list(map(id, flattened if flattens else weights))
    assert all(map(torch.equal, given, weights))


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_does_not_warn_of_scattered_weights(start, device, half, level, kind):
    layer, x = kind(4, 8, 2).to(device), torch.randn(3, 2, 4, device=device)
    want = torch.autograd.grad(layer(x)[0].sum(), layer.weight_ih_l0)[0]
    start(level, layer, half=half)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer(x)[0].float().sum().backward()
    assert (layer.weight_ih_l0.grad - want).norm() < 4 * torch.finfo(half).eps * want.norm()
