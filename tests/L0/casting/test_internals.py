"""Each private part of torch does what the casting layer takes it to do."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from amp.torch_internals import casting as internals


def test_versions_count_writes():
    x = torch.ones(1)
    assert internals.version(x) + 1 == internals.version(x.add_(1))


def test_hidden_namespaces_are_the_ones_that_torch_calls():
    assert "_VF.lstm(" in inspect.getsource(nn.LSTM)
    assert "torch._C._nn.mse_loss(" in inspect.getsource(F.mse_loss)
    assert internals.HIDDEN_NAMESPACES["torch._VF"].lstm is torch.lstm
    assert issubclass(nn.SyncBatchNorm, internals.BatchNorm)


def test_autocast_can_be_read_hidden_and_bypassed():
    x = torch.ones(2, 2)
    with torch.autocast("cpu"):
        assert internals.any_autocast_enabled()
        assert getattr(*internals.CHECKPOINT_STATE_READER)("cpu")[1]["enabled"]
        with internals.without_autocast():
            assert (x @ x).dtype is torch.float32
        undo = internals.bypass_autocast(["cpu", "cuda"], keep=["linear"])
        bypassed = (x @ x).dtype, F.linear(x, x).dtype
        undo()
        assert bypassed == (torch.float32, torch.bfloat16)
        assert (x @ x).dtype is torch.bfloat16


def test_backward_and_dispatch_are_recognised():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(internals.in_backward_or_dispatch())
            return func(*args)

    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append(internals.in_backward_or_dispatch()))
    x.backward()
    with Watch():
        x.neg()
    assert seen == [True, True]
    assert not internals.in_backward_or_dispatch()


def test_transforms_and_compilers_are_recognised():
    seen = []

    @internals.run_while_tracing
    def look():
        seen.append(internals.is_transforming())
        return 1

    @internals.never_compile_alone
    def is_compiled(x):
        return x + torch.compiler.is_dynamo_compiling()

    def compiled(function):
        return torch.compile(function, backend="eager")(torch.zeros(1)).item()

    look()
    torch.vmap(lambda x: x + look())(torch.ones(1))
    assert compiled(lambda x: is_compiled(x) + look()) == 2
    assert seen == [False, True, True]
    assert compiled(is_compiled) == 0


def test_names_of_compiled_modules():
    model = nn.Sequential(torch.compile(nn.Sequential(nn.ReLU()), backend="eager"))
    names = [internals.without_compile_prefix(name) for name, _ in model.named_modules()]
    assert names == ["", "0", "0", "0.0"]


def test_attention_kernels():
    q, k, v = torch.randn(3, 1, 2, 4, 8)
    want = F.scaled_dot_product_attention(q, k, v)
    torch.testing.assert_close(internals.flash_attention(q, k, v)[0], want)
    torch.testing.assert_close(internals.math_attention(q, k, v)[0], want)
    assert internals.picks_flash_attention(q, k, v)
    with sdpa_kernel(SDPBackend.MATH):
        assert not internals.picks_flash_attention(q, k, v)


def test_onednn_answers_as_it_acts(half):
    try:
        weight = torch.ones(2, 2, dtype=half)
        torch._C._nn.mkldnn_linear(weight.to_mkldnn(), weight.to_mkldnn())
    except RuntimeError:
        assert not internals.onednn_accepts(half)
    else:
        assert internals.onednn_accepts(half)


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"num_layers": 2, "bidirectional": True, "proj_size": 3}]
)
def test_cudnn_is_asked_for_the_layout_that_the_module_asks_for(monkeypatch, options):
    from torch.backends.cudnn import rnn

    calls = []
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: True)
    monkeypatch.setattr(torch, "_cudnn_rnn_flatten_weight", lambda _, *sizes: calls.append(sizes))
    monkeypatch.setattr(rnn, "get_cudnn_mode", lambda mode: mode)
    lstm = nn.LSTM(5, 7, **options)
    with monkeypatch.context() as on_a_gpu:
        on_a_gpu.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
        on_a_gpu.setattr(nn.Parameter, "is_cuda", True, raising=False)
        lstm.flatten_parameters()
    weights = list(lstm.parameters())
    internals.flatten_for_cudnn("lstm", weights, lstm.bias, lstm.num_layers, lstm.bidirectional)
    assert len(calls) == 2
    assert calls[0] == calls[1]
