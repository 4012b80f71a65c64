"""16, 14 and 8 bytes per parameter."""

import gc

import pytest
import torch
from torch import nn

import amp
from amp.kernels import host
from tests.rig import Dot, assert_identical, backward, everything, mlp, mlp_loss, start

LEAN = {"materialize_master_grads": False}
COMPACT = {"half_dtype": "bf16", "master_weights": "compact"}
STOCHASTIC = {"half_dtype": "bf16", "stochastic_rounding": True}
OPTIMIZERS = [torch.optim.AdamW, lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9)]


def trained(make, level, device, passes=1, seed=0, **settings):
    torch.manual_seed(0)
    model = mlp(device)
    optimizer = make(model.parameters())
    torch.manual_seed(seed)
    start(model, optimizer, level, **settings)
    for step in range(20):
        optimizer.zero_grad()
        for index in range(passes):
            backward(mlp_loss(model, step + index), optimizer)
        optimizer.step()
    return everything(model, optimizer)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_no_fp32_gradients_gives_the_same_bits(make, clip, passes, device):
    settings = {"max_grad_norm": clip, "loss_scale": amp.DynamicScale(3e5, growth_interval=4)}
    lean = trained(make, "O2", device, passes, **settings, **LEAN)
    assert_identical(lean, trained(make, "O2", device, passes, **settings))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("make", OPTIMIZERS)
def test_a_compact_master_is_the_exact_fp32_one(make, fused, device):
    results = []
    for settings in (COMPACT, {"half_dtype": "bf16"}):
        torch.manual_seed(0)
        model = Dot(1000, device)
        optimizer = make(model.parameters())
        start(model, optimizer, "O2", fused=fused, **settings)
        for _ in range(20):
            optimizer.zero_grad()
            backward(model(torch.randn(1000, device=device)), optimizer)
            optimizer.step()
        results.append((model.state_dict(), optimizer.state_dict()["state"]))
    assert_identical(*results)


# A parameter's own size, and that of the block which holds its fp32 gradient, padded to 64 bytes.
SIZES = (2**16 + 1, 4 * 2**16 + 64)


def live_bytes():
    """For each element of the parameter."""
    tensors = [o for o in gc.get_objects() if type(o).__mro__.count(torch.Tensor)]
    storages = [t.untyped_storage() for t in tensors if t.numel() in SIZES]
    return sum({storage.data_ptr(): storage.nbytes() // SIZES[0] for storage in storages}.values())


@pytest.mark.parametrize(
    ("level", "settings", "expected"),
    [("O2", {}, 20), ("O2", LEAN, 16), ("O2", COMPACT, 14), ("O3", STOCHASTIC, 8)],
)
def test_bytes_per_parameter(level, settings, expected):
    gc.collect()
    model = Dot(2**16 + 1)
    optimizer = torch.optim.AdamW(model.parameters())
    start(model, optimizer, level, max_grad_norm=1.0, loss_scale=1.0, **settings)
    for _ in range(2):
        optimizer.zero_grad()
        backward(model.weight.float().sum(), optimizer)
        optimizer.step()
    assert model.weight.grad is not None
    assert live_bytes() == expected


@pytest.mark.parametrize("looks", [False, True])
def test_on_a_gpu_fp32_gradients_go_with_the_step(looks, monkeypatch):
    monkeypatch.setattr(host, "is_host", lambda device: False)
    gc.collect()
    model = Dot(2**16 + 1)
    optimizer = torch.optim.AdamW(model.parameters())
    start(model, optimizer, "O2", loss_scale=1.0)
    for state_bytes in (0, 8):
        backward(model.weight.float().sum(), optimizer)
        assert live_bytes() == 12 + state_bytes
        if looks:
            assert next(amp.master_params(optimizer)).grad.sum() == 2**16 + 1
        optimizer.step()
        assert live_bytes() == 16
        optimizer.zero_grad()
        assert live_bytes() == 14


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("half_dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_keeps_small_updates_on_average(half_dtype, fused, device):
    size, steps, gap = 10_000, 50, torch.finfo(half_dtype).eps
    means = []
    for stochastic in (True, False):
        model = Dot(size, device)
        nn.init.constant_(model.weight, 1.75)
        optimizer = torch.optim.SGD(model.parameters(), lr=gap / 10)
        start(
            model,
            optimizer,
            "O3",
            half_dtype=half_dtype,
            stochastic_rounding=stochastic,
            fused=fused,
        )
        for _ in range(steps):
            optimizer.zero_grad()
            backward(model(torch.ones(size, device=device)), optimizer)
            optimizer.step()
        means.append(model.weight.double().mean().item())
    # Each element takes a binomial number of whole gaps.
    standard_error = gap * (steps * 0.1 * 0.9 / size) ** 0.5
    assert abs(means[0] - (1.75 - steps * gap / 10)) < 4 * standard_error
    assert means[1] == 1.75


def test_a_bf16_second_moment_keeps_decaying(device):
    model = Dot(10_000, device)
    optimizer = torch.optim.AdamW(model.parameters())
    start(model, optimizer, "O3", **STOCHASTIC)
    for step in range(201):
        optimizer.zero_grad()
        backward(model(torch.full((10_000,), float(step == 0), device=device)), optimizer)
        optimizer.step()
    moment = optimizer.state[model.weight]["exp_avg_sq"]
    assert moment.dtype == torch.bfloat16
    assert moment.double().mean().item() == pytest.approx(0.001 * 0.999**200, rel=2e-3)


def test_stochastic_rounding_follows_torchs_seed(device):
    runs = [trained(torch.optim.AdamW, "O3", device, seed=seed, **STOCHASTIC) for seed in (1, 1, 2)]
    assert_identical(runs[0], runs[1])
    assert not torch.equal(runs[0]["live"][0], runs[2]["live"][0])
