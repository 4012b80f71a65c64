"""What `apex.optimizers` adds to amp.optim, and LARC."""

import copy
import io

import pytest
import torch
from torch import nn

import amp
from amp.scaling import readback
from tests.rig import imitate_gpu

COUNTING = ["FusedAdam", "FusedLAMB", "FusedNovoGrad"]


def take_steps(optimizer, weight, count, grad=1.0):
    for _ in range(count):
        weight.grad = torch.full_like(weight, grad)
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("name", COUNTING)
def test_amsgrad_is_refused(apex, name):
    with pytest.raises(RuntimeError, match="AMSGrad"):
        getattr(apex.optimizers, name)([nn.Parameter(torch.ones(1))], amsgrad=True)


@pytest.mark.parametrize("name", COUNTING)
def test_the_group_counts_steps_but_not_skipped_ones(apex, device, name):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).to(device)
    optimizer = getattr(apex.optimizers, name)(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=8, verbosity=0)
    assert "step" not in optimizer.param_groups[0]
    counts = []
    for factor in (1, 1e9, 1):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 2, device=device))[0].sum() * factor
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        counts.append(optimizer.param_groups[0]["step"])
    assert counts == [1, 1, 2]
    saved = through_a_file(optimizer.state_dict())
    assert type(saved["param_groups"][0]["step"]) is int
    fresh = getattr(apex.optimizers, name)(model.parameters())
    fresh.load_state_dict(saved)
    assert fresh.param_groups[0]["step"] == 2


@pytest.mark.parametrize("name", COUNTING)
def test_a_state_loads_twice(apex, name):
    weight = nn.Parameter(torch.ones(2))
    optimizer = getattr(apex.optimizers, name)([weight])
    take_steps(optimizer, weight, 2)
    saved = through_a_file(optimizer.state_dict())
    for fresh in (getattr(apex.optimizers, name)([weight]), copy.deepcopy(optimizer)):
        fresh.load_state_dict(saved)
        fresh.load_state_dict(saved)
        assert fresh.param_groups[0]["step"] == 2


def test_the_count_stays_a_tensor_where_reading_it_would_wait(apex, monkeypatch):
    monkeypatch.setattr(readback, "is_free_to_read", lambda tensor: False)
    weight = nn.Parameter(torch.ones(2))
    optimizer = apex.optimizers.FusedAdam([weight])
    take_steps(optimizer, weight, 3)
    assert torch.equal(optimizer.param_groups[0]["step"], torch.tensor(3, dtype=torch.int32))
    assert type(optimizer.state_dict()["param_groups"][0]["step"]) is int


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_a_written_count_sets_the_bias_correction(apex, in_checkpoint):
    weight, twin = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer, reference = apex.optimizers.FusedAdam([weight], 0.1), torch.optim.Adam([twin], 0.1)
    take_steps(optimizer, weight, 2)
    take_steps(reference, twin, 2)
    if in_checkpoint:
        saved = optimizer.state_dict()
        saved["param_groups"][0]["step"] = 50
        optimizer.load_state_dict(saved)
    else:
        optimizer.param_groups[0]["step"] = 50
    reference.state[twin]["step"].fill_(50)
    take_steps(optimizer, weight, 1)
    take_steps(reference, twin, 1)
    torch.testing.assert_close(weight, twin)
    assert optimizer.param_groups[0]["step"] == 51


@pytest.mark.parametrize("master_weights", [False, True])
def test_master_weights_keep_updates_that_fp16_drops(apex, device, master_weights):
    weight = nn.Parameter(torch.ones(2, dtype=torch.float16, device=device))
    optimizer = apex.optimizers.FusedAdam(
        [weight], lr=1e-4, capturable=True, master_weights=master_weights
    )
    take_steps(optimizer, weight, 20)
    assert torch.equal(weight, torch.full_like(weight, 1 - 20e-4 if master_weights else 1))


def test_master_weights_survive_a_checkpoint_and_a_copy(apex):
    def build(value):
        weight = nn.Parameter(value.detach().clone())
        return apex.optimizers.FusedAdam([weight], 1e-4, master_weights=True), weight

    first, weight = build(torch.ones(2).half())
    take_steps(first, weight, 7)
    loaded, copied = build(weight), copy.deepcopy((first, weight))
    loaded[0].load_state_dict(through_a_file(first.state_dict()))
    for optimizer, param in (loaded, copied, (first, weight)):
        take_steps(optimizer, param, 3)
        master = optimizer.state_dict()["amp"]["masters"][0]
        torch.testing.assert_close(master, torch.full([2], 1 - 10e-4), rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_capturable_takes_a_grad_scaler_without_asking_the_host(apex, device, dtype, monkeypatch):
    weight, twin = (nn.Parameter(torch.ones(2, dtype=t, device=device)) for t in (dtype, None))
    # A large eps, or Adam would hide a gradient that is still scaled.
    optimizer = apex.optimizers.FusedAdam(
        [weight], 0.1, eps=1, capturable=True, master_weights=True
    )
    reference = torch.optim.Adam([twin], 0.1, eps=1)
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    monkeypatch.setattr(scaler, "_maybe_opt_step", None)  # the path that reads the flag
    for grad in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.float().sum() * grad).backward()
        scaler.step(optimizer)
        scaler.update()
    take_steps(reference, twin, 2)
    torch.testing.assert_close(weight.detach(), twin.detach().to(dtype))
    assert scaler.get_scale() == 32


@pytest.mark.parametrize("name", ["FusedAdam", "FusedMixedPrecisionLamb"])
@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_grad_scalers_step_leaves_true_gradients(apex, device, name, unscales_first):
    weight = nn.Parameter(torch.ones(2, device=device))
    options = {"capturable": True} if name == "FusedAdam" else {}
    optimizer = getattr(apex.optimizers, name)([weight], **options)
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    scaler.scale(weight.sum() * 3).backward()
    if unscales_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert weight.grad.tolist() == [3, 3]


def lamb_by_hand(weight, grads, lr, count=0, eps=0.5, decay=0.01):
    mean = square = 0
    for step, grad in enumerate(grads, count + 1):
        grad = grad / grad.norm().clamp(min=1)
        mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
        update = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + eps)
        update = update + decay * weight
        weight = weight - lr * weight.norm() / update.norm() * update
    return weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [0, 7])
def test_mixed_precision_lamb_under_a_grad_scaler(apex, device, dtype, count, monkeypatch):
    start = torch.tensor([1.0, -2.0], device=device)
    grads = torch.tensor([[3, 4], [torch.inf, 0], [0.25, -0.5]], device=device)
    weight = nn.Parameter(start.to(dtype, copy=True))
    optimizer = apex.optimizers.FusedMixedPrecisionLamb([weight], 1e-2, count, eps=0.5)
    optimizer.reduced_precision_dtype = None if dtype == torch.float32 else dtype
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    monkeypatch.setattr(scaler, "_maybe_opt_step", None)
    if dtype == torch.bfloat16 and device.type == "cuda":  # whose check has no bf16 kernel
        scaler, grads = torch.amp.GradScaler(enabled=False), grads[[0, 2]]
    for grad in grads:
        optimizer.zero_grad()
        scaler.scale(weight.float() @ grad).backward()
        scaler.step(optimizer)
        scaler.update()
    want = lamb_by_hand(start.double(), grads[[0, -1]].double(), 1e-2, count).float()
    saved = through_a_file(optimizer.state_dict())
    torch.testing.assert_close(saved["amp"]["masters"][0] if "amp" in saved else weight, want)
    assert torch.equal(weight, want.to(dtype)) or dtype == torch.float32
    assert optimizer.param_groups[0]["step"].tolist() == [count + 2]


def test_mixed_precision_lamb_resumes_and_restarts_its_schedule(apex):
    def build():
        weight = nn.Parameter(torch.tensor([1.0, -2.0]).half())
        lamb = apex.optimizers.FusedMixedPrecisionLamb
        return lamb([weight], 1e-4, reduced_precision_dtype=torch.float16), weight

    first = build()
    take_steps(*first, 3)
    loaded, copied = build(), copy.deepcopy(first)
    loaded[0].load_state_dict(saved := through_a_file(first[0].state_dict()))
    for run in (first, loaded, copied):
        take_steps(*run, 2)
        torch.testing.assert_close(run[0].state_dict()["amp"], first[0].state_dict()["amp"])
        assert run[0].param_groups[0]["step"].tolist() == [5]
    saved["param_groups"][0]["step"].zero_()
    saved["param_groups"][0]["lr"].fill_(0.5)
    loaded[0].load_state_dict(saved)
    assert [loaded[0].param_groups[0][key].item() for key in ("step", "lr")] == [0, 0.5]
    with pytest.raises(ValueError, match="reduced_precision_dtype"):
        first[0].reduced_precision_dtype = torch.float32


def test_a_count_that_is_a_tensor_can_be_written_in_place(apex, device, monkeypatch):
    imitate_gpu(monkeypatch)
    weight = nn.Parameter(torch.ones(2, device=device))
    optimizer = apex.optimizers.FusedAdam([weight])
    take_steps(optimizer, weight, 2)
    optimizer.param_groups[0]["step"] += 10
    take_steps(optimizer, weight, 1)
    assert optimizer.state[weight]["step"].item() == 13


def test_sgd_needs_no_rate_of_its_own(apex, device):
    a, b, c = (nn.Parameter(torch.ones(1, device=device)) for _ in range(3))
    groups = [{"params": [a], "lr": 0.25}, {"params": [b], "lr": 0.5}]
    optimizer = apex.optimizers.FusedSGD(groups, momentum=0.125)
    with pytest.raises(ValueError, match="no lr"):
        optimizer.add_param_group({"params": [c]})
    (a + b).backward()
    optimizer.step()
    assert (a.item(), b.item(), len(optimizer.param_groups)) == (0.75, 0.5, 2)


def test_a_capturable_rate_stays_one_tensor(apex, device):
    weight = nn.Parameter(torch.ones(2, device=device))
    optimizer = apex.optimizers.FusedAdam([weight], 0.5, capturable=True)
    rate = optimizer.param_groups[0]["lr"]
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    take_steps(optimizer, weight, 1)
    schedule.step()
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    take_steps(optimizer, weight, 1)
    assert optimizer.param_groups[0]["lr"] is rate
    assert rate.device == weight.device
    assert weight.tolist() == pytest.approx([0.25, 0.25])


@pytest.mark.parametrize("order", ["bare", "initialize it", "wrap the initialized", "fp16"])
@pytest.mark.parametrize("clip", [True, False])
def test_larc_follows_its_formula(apex, device, order, clip):
    model = nn.Linear(2, 1).to(device)
    model.load_state_dict({"weight": torch.tensor([[3.0, 4.0]]), "bias": torch.zeros(1)})
    x = torch.tensor([[0.0, 2.0]], device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.1)
    options = {"opt_level": "O2", "loss_scale": 128, "verbosity": 0, "enabled": order != "bare"}
    if order == "wrap the initialized":
        amp.initialize(model, optimizer, materialize_master_grads=False, **options)
    optimizer = apex.parallel.LARC.LARC(optimizer, trust_coefficient=0.02, clip=clip)
    if order == "fp16":
        model.half()
        optimizer = apex.fp16_utils.FP16_Optimizer(optimizer, 128)
        optimizer.backward(model(x.half()).sum())
    else:
        if order != "wrap the initialized":
            amp.initialize(model, optimizer, **options)
        with amp.scale_loss(model(x).sum(), optimizer) as scaled:
            scaled.backward()
    optimizer.step()

    local = 0.02 * 5 / (2 + 0.1 * 5)
    rate = min(local, 0.5) if clip else local * 0.5
    weight, bias = amp.master_params(optimizer)
    assert weight[0].tolist() == pytest.approx([3 - rate * 0.3, 4 - rate * 2.4])
    assert bias.item() == -0.5  # a zero weight has no local rate
    assert torch.equal(model.weight, weight.to(model.weight.dtype))
    assert optimizer.optim.param_groups[0]["weight_decay"] == 0.1
