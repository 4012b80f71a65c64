"""Tiny transformers and diffusers models train as they do in fp32, and as well as under autocast.

CI takes one of each family. AMP_LONG_TESTS=1 takes them all, in both dtypes and also at O1 and O2.
"""

import contextlib
import copy
import functools
import os

import pytest
import torch

import amp
from tests.L1.architectures import MAKERS, built, loss_of
from tests.rig import backward, start

F16, BF16 = torch.float16, torch.bfloat16
SCALE, STEPS, MICRO_BATCHES = 64, 3, 2

QUICK = [(name, BF16) for name in ("modernbert", "deepseek_v3", "detr", "dit", "fourier unet")]
QUICK += [(name, F16) for name in ("t5", "mamba2", "whisper")]
CASES = [(name, "auto", half) for name, half in QUICK]
if os.environ.get("AMP_LONG_TESTS"):
    # O2 rounds boxes and timesteps, which come in as floats. FNet binds its FFT when it is built,
    # and so misses what amp puts in its place; at "auto", autocast's own rule applies.
    ROUNDED = {"yolos", "unet", "fourier unet", "dit", "wan"}
    LEFT_OUT = {"auto": set(), "O1": {"fnet"}, "O2": {"fnet", *ROUNDED}}
    CASES = [
        (name, level, half)
        for name in MAKERS
        for level in LEFT_OUT
        for half in (BF16, F16)
        if name not in LEFT_OUT[level]
    ]


def train(name, level=None, half=None):
    """The losses and the first gradient, in an ordinary loop where the level allows that."""
    model, batch = copy.deepcopy(built(name))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scale = SCALE if half == F16 else 1
    is_amp = level not in (None, "autocast")
    is_plain = not is_amp or (level, half) == ("auto", BF16)
    if is_amp:
        start(model, optimizer, level, half_dtype=half, loss_scale=scale)
    block = torch.autocast("cpu", half) if level == "autocast" else contextlib.nullcontext()
    losses, gradients = [], []
    for step in range(STEPS):
        optimizer.zero_grad()
        for _ in range(1 if step else MICRO_BATCHES):
            torch.manual_seed(step)
            with block:
                loss = loss_of(model, batch)
            (loss * scale).backward() if is_plain else backward(loss, optimizer)
        params = list(model.parameters() if is_plain else amp.master_params(optimizer))
        grads = [param.grad for param in params if param.grad is not None]
        for grad in grads if is_plain else ():
            grad /= scale
        gradients.append(torch.cat([grad.flatten() for grad in grads]))
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        losses.append(loss.item())
    if is_amp and getattr(model, "can_generate", bool)():
        prompt = {key: value[:2] for key, value in batch.items() if key != "labels"}
        assert len(model.eval().generate(**prompt, max_new_tokens=2)) == 2
    return torch.tensor(losses), gradients[0]


reference = functools.cache(train)


def errors(got, want):
    return ((got[0] - want[0]) / want[0]).abs().max(), (got[1] - want[1]).norm() / want[1].norm()


@pytest.mark.parametrize(("name", "level", "half"), CASES, ids=str)
def test_architectures_follow_fp32_as_autocast_does(name, level, half):
    want = reference(name)
    rival_loss, rival_gradient = errors(reference(name, "autocast", half), want)
    loss, gradient = errors(train(name, level, half), want)
    # Half weights round the residual stream too, and may flip a ReLU or a router. Adam then turns
    # the sign of a gradient near zero into a whole step, in either dtype.
    assert 0 < gradient < 3 * rival_gradient + 2 * torch.finfo(half).eps
    assert loss < 2 * rival_loss + 0.005
