"""`apex.normalization` and SyncBatchNorm, against the formulas."""

import copy

import pytest
import torch
from torch import nn

import amp
from tests.rig import assert_identical, needs_torchscript

F16, F32 = torch.float16, torch.float32


def formula(x, weight, bias, eps, centred):
    x = x.double() - x.double().mean(-1, keepdim=True) * centred
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias


@pytest.mark.parametrize("weights", [F16, F32])
@pytest.mark.parametrize("inputs", [F16, F32])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("prefix", ["Fused", "MixedFused"])
def test_a_norm_in_any_two_dtypes(apex, device, prefix, kind, inputs, weights):
    layer = getattr(apex.normalization, prefix + kind)(8, eps=0.1).to(device, weights)
    for param in layer.parameters():
        nn.init.normal_(param)
    x = (torch.randn(3, 8, device=device) * 300).to(inputs)  # its squares overflow fp16
    want = formula(x, layer.weight, getattr(layer, "bias", 0), 0.1, kind == "LayerNorm")
    got = layer(x)
    torch.testing.assert_close(got, want.to(inputs if prefix == "Fused" else weights))
    grads = [torch.autograd.grad(y.sum(), layer.weight) for y in (got, want)]
    torch.testing.assert_close(*grads, rtol=2e-3, atol=2e-3)


def test_the_functions(apex):
    functions = apex.normalization.fused_layer_norm
    x, weight, bias = torch.randn(3, 8) / 1000, torch.randn(8), torch.randn(8)
    cases = [
        (functions.fused_layer_norm_affine(x, weight, bias, (8,)), (weight, bias, 1e-6, True)),
        (functions.fused_layer_norm(x, (8,), 1e-5), (1, 0, 1e-5, True)),
        (functions.fused_rms_norm_affine(x, weight, [8]), (weight, 0, 1e-6, False)),
        (functions.fused_rms_norm(x, 8), (1, 0, 1e-6, False)),
        (apex.normalization.FusedRMSNorm(8, elementwise_affine=False)(x), (1, 0, 1e-5, False)),
    ]
    for got, arguments in cases:
        torch.testing.assert_close(got, formula(x, *arguments).float())


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
@pytest.mark.parametrize("name", ["FusedLayerNorm", "FusedRMSNorm"])
@needs_torchscript
def test_a_norm_can_be_scripted_for_export(apex, name):
    layer, x = getattr(apex.normalization, name)(8), torch.randn(3, 8)
    want = formula(x, 1, 0, 1e-5, name == "FusedLayerNorm")
    torch.testing.assert_close(torch.jit.script(layer)(x), want.float())


def test_options_that_cannot_be_honoured_say_so(apex):
    with pytest.warns(UserWarning, match="memory_efficient"):
        apex.normalization.FusedLayerNorm(8, memory_efficient=True)
    with pytest.raises(RuntimeError, match="plain"):
        apex.normalization.MixedFusedRMSNorm(8, elementwise_affine=False)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_fused_norms_run_under_amp(apex, device, level):
    norms = apex.normalization
    model = nn.Sequential(nn.Linear(8, 8), norms.FusedLayerNorm(8), norms.FusedRMSNorm(8))
    x = torch.randn(3, 8, device=device)
    want = model.to(device)(x)
    amp.initialize(model, opt_level=level, verbosity=0)
    torch.testing.assert_close(model(x).float(), want, rtol=0, atol=1e-2)


def test_sync_batch_norm_with_channels_last_a_residual_and_relu(apex, device):
    layer = apex.parallel.SyncBatchNorm(3, channel_last=True, fuse_relu=True).to(device)
    x, z = torch.randn(2, 4, 5, 6, 3, device=device)
    variance, mean = torch.var_mean(x, (0, 1, 2), correction=0)
    torch.testing.assert_close(layer(x, z), ((x - mean) / (variance + 1e-5).sqrt() + z).relu())
    torch.testing.assert_close(layer.running_mean, mean / 10)


def test_conversion_keeps_a_fused_relu(apex):
    layer = apex.parallel.SyncBatchNorm(3, fuse_relu=True)
    model = apex.parallel.convert_syncbn_model(nn.Sequential(layer))
    assert model(torch.randn(8, 3)).min() == 0


def test_conversion_keeps_parameters_and_o2_keeps_them_fp32(apex, device):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.InstanceNorm2d(4))
    model.to(device, memory_format=torch.channels_last)
    x, weight = torch.randn(2, 3, 5, 5, device=device), model[1].weight
    want = copy.deepcopy(model)(x)
    model = apex.parallel.convert_syncbn_model(model)
    assert [type(m) for m in model[1:]] == [apex.parallel.SyncBatchNorm, nn.InstanceNorm2d]
    amp.initialize(model, opt_level="O2", verbosity=0)
    assert model[1].weight is weight
    assert weight.dtype == F32
    torch.testing.assert_close(model(x), want, rtol=0, atol=1e-2)
    assert apex.parallel.create_syncbn_process_group(0) is None


@pytest.mark.parametrize("half", [F16, torch.bfloat16])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize("prefix", ["Fused", "MixedFused"])
def test_under_autocast_a_norm_is_the_half_one(apex, device, prefix, kind, half):
    """Apex rounds the input first. From the fp32 input, values near the mean come out otherwise."""
    layer = getattr(apex.normalization, prefix + kind)([4, 16]).to(device)
    reference = getattr(nn, kind)([4, 16], 1e-5).to(device, half)
    x = torch.randn(16, 4, 16, device=device, requires_grad=True)
    with torch.autocast(device.type, half):
        got = layer(x)
    want, pull = reference(x.to(half)), torch.rand_like(got)
    assert_identical(got, want)
    assert_identical(*(torch.autograd.grad(y, x, pull) for y in (got, want)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("name", ["FusedRMSNorm", "MixedFusedRMSNorm"])
@needs_torchscript
def test_an_rms_norm_exports_to_onnx(apex, device, name, scripted):
    layer, x = getattr(apex.normalization, name)([2, 8]).to(device), torch.randn(3, 2, 8).to(device)
    nn.init.normal_(layer.weight)
    exported = torch.jit.script(layer) if scripted else torch.jit.trace(layer, x)
    want = formula(x.flatten(1), layer.weight.flatten(), 0, 1e-5, False)
    torch.testing.assert_close(exported(x).flatten(1), want.float())
    # Writing the file would need the onnx package.
    graph = torch.onnx.utils._model_to_graph(exported if scripted else layer, (x,))[0]
    assert "onnx::ReduceMean" in str(graph)
