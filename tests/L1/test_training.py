"""Real models on real data, through the examples."""

import functools
import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp
from amp.kernels import backends
from examples import digits, gpt
from tests.rig import backward, start

EXAMPLES = Path(digits.__file__).parent
EPOCHS = 4


@functools.cache
def fp32_accuracy(device):
    accuracy, _ = digits.train(EPOCHS, device, progress=False, opt_level="O0")
    amp.reset()
    return accuracy


def test_fp32_learns_the_digits(device):
    assert fp32_accuracy(device) > 0.97


CASES = [
    (level, loss_scale, keep, dtype)
    for level, loss_scale, keep, dtype in itertools.product(
        ["O0", "O1", "O2", "O3"], [1.0, 128.0, "dynamic"], [None, True, False], ["fp16", "bf16"]
    )
    if (keep is None) == (level in ("O0", "O1")) and (level, dtype) != ("O0", "bf16")
]


@pytest.mark.parametrize(("level", "loss_scale", "keep", "dtype"), CASES)
@pytest.mark.covering(1)
def test_digits(level, loss_scale, keep, dtype, device):
    expected = fp32_accuracy(device)
    settings = {"loss_scale": loss_scale, "keep_batchnorm_fp32": keep, "half_dtype": dtype}
    native, _ = digits.train(EPOCHS, device, progress=False, opt_level=level, **settings)
    with backends.forced("torch"):
        reference, _ = digits.train(EPOCHS, device, progress=False, opt_level=level, **settings)
    assert abs(native - reference) <= 0.005
    assert abs(native - expected) <= (0.02 if level == "O3" else 0.01)


def learn(level, loss_factor, lr, steps, device, **settings):
    """The training loss of a softmax classifier after some steps of gradient descent."""
    torch.manual_seed(0)
    images, labels, _, _ = digits.load_data(device)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).to(device)
    # Adding one number to every class's weights changes no prediction, only the gaps of fp16.
    model[1].weight.data += settings.pop("offset", 0)
    optimizer = torch.optim.SGD([model[1].weight], lr=lr / loss_factor)
    start(model, optimizer, level, **settings)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[:256] - images.mean(0)), labels[:256])
        backward(loss * loss_factor, optimizer)
        optimizer.step()
    return loss.item()


def test_fp16_without_loss_scaling_does_not_learn(device):
    run = functools.partial(learn, loss_factor=2**-20, lr=2.0, steps=50, device=device)
    fp32 = run("O0")
    assert fp32 < 0.3
    assert run("O2") == pytest.approx(fp32, rel=0.01)
    assert run("O2", loss_scale=1.0) > 2.2


def test_half_weights_without_masters_do_not_learn(device):
    run = functools.partial(learn, loss_factor=1, lr=0.02, steps=1000, device=device, offset=6)
    fp32 = run("O0")
    assert fp32 < 1
    assert run("O2") == pytest.approx(fp32, rel=0.01)
    assert run("O2", master_weights=False) > 2.2


@pytest.mark.long
def test_eight_bytes_per_parameter_follow_fp32_where_plain_o3_falls_behind(device):
    run = functools.partial(gpt.train, gpt.read_text(None), 200, 2e-4, device, progress=False)
    fp32 = run(opt_level="O0")
    assert run(opt_level="O3", half_dtype="bf16", stochastic_rounding=True) == pytest.approx(
        fp32, rel=0.01
    )
    assert run(opt_level="O3", half_dtype="bf16") > 1.01 * fp32


def run_example(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_the_gan_example_moves_towards_the_data(device):
    last = run_example("gan.py", "--steps", 400, "--device", device).stdout.splitlines()[-1]
    trained, untrained = map(float, re.findall(r"\d+\.\d+", last))
    assert trained < untrained / 4


def test_the_gpt_example_learns_a_file_in_any_encoding(tmp_path, device):
    (text := tmp_path / "tëxt.txt").write_text("Grüße aus Köln. " * 200, encoding="utf-16")
    result = run_example("gpt.py", "--text", text, "--steps", 80, "--device", device)
    assert float(re.search(r"held-out loss (\S+)", result.stdout)[1]) < 1.5
