"""Models x optimizers x losses x levels, with an overflow at each place, against plain fp32."""

import copy
import itertools

import pytest
import torch

import amp
from tests.rig import LEVELS, Dot, assert_identical, scale, start

STEPS = 3
SHAPES = [(m, o, n) for m in (1, 2, 3) for o in (1, 2) for n in (1, 2, 3) if o <= m]


def sgds(models, count):
    owned = [[p for model in models[i::count] for p in model.parameters()] for i in range(count)]
    return [torch.optim.SGD(params, lr=0.25, momentum=0.5) for params in owned]


def reached_by(loss_id, count):
    return sorted({loss_id % count, (loss_id + 1) % count})


def loss_of(models, loss_id, step):
    """Every value is a small multiple of 1/4, so that half precision is exact too."""
    x = torch.tensor([1.0, -0.5, 0.25, 0.5], device=models[0].weight.device).roll(loss_id + step)
    return sum(models[i](x) for i in reached_by(loss_id, len(models)))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(("n_models", "n_optimizers", "n_losses"), SHAPES)
@pytest.mark.covering(1)
def test_follows_fp32(n_models, n_optimizers, n_losses, level, fused, device):
    places = [(k, m) for k in range(n_losses) for m in reached_by(k, n_models)]
    for bad_step, place in [(None, None), *itertools.product((0, 1), places)]:
        models = [Dot(device=device) for _ in range(n_models)]
        plain = copy.deepcopy(models)
        optimizers, plain_optimizers = sgds(models, n_optimizers), sgds(plain, n_optimizers)
        start(models, optimizers, level, num_losses=n_losses, loss_scale="dynamic", fused=fused)
        scales = [4.0, 64.0, 1024.0][:n_losses]
        for scaler, value in zip(amp._amp_state.loss_scalers, scales, strict=True):
            scaler._loss_scale = value

        for step in range(STEPS):
            skipped = set()
            for optimizer in optimizers + plain_optimizers:
                optimizer.zero_grad()
            for loss_id in range(n_losses):
                owners = {m % n_optimizers for m in reached_by(loss_id, n_models)}
                loss_of(plain, loss_id, step).backward()
                named = [optimizers[i] for i in owners]
                with amp.scale_loss(loss_of(models, loss_id, step), named, loss_id) as scaled:
                    scaled.backward()
                    if step == bad_step and loss_id == place[0]:
                        models[place[1]].weight.grad[step] = (torch.inf, torch.nan)[step]
                        scales[loss_id] /= 2
                        skipped = owners
            for index, optimizer in enumerate(optimizers):
                optimizer.step()
                assert amp.last_step(optimizer).skipped == (index in skipped)
                if index not in skipped:
                    plain_optimizers[index].step()
            assert [scale(k) for k in range(n_losses)] == scales
            assert_identical([m.weight.float() for m in models], [m.weight for m in plain])
