"""What the tests of Accelerate and of the Trainer share. It works on one rank or several."""

import contextlib
import gc
import math
import os

import pytest
import torch
import torch.distributed as dist
from accelerate.state import AcceleratorState, GradientState

import amp

LONG = os.environ.get("AMP_LONG_TESTS") == "1"
SCALE = 256.0
RECIPES = [f"{level}-{half}" for level in ("O1", "O2", "auto") for half in ("fp16", "bf16")]
# How far a result may be from fp32's, relative to it.
TOLERANCE = {"fp16": 0.005, "bf16": 0.03}


def recipes(*usual):
    """All of them in a long run, or if none is named."""
    return pytest.mark.parametrize("recipe", usual if usual and not LONG else RECIPES)


def options(recipe, **more):
    """The scale grows every third step, so a run that has lost it or its count shows that."""
    level, half = recipe.split("-")
    scale = amp.DynamicScale(SCALE, growth_interval=3) if half == "fp16" else None
    return {"opt_level": level, "half_dtype": half, "loss_scale": scale, "verbosity": 0, **more}


def start_afresh():
    """As a new process would."""
    amp.reset()
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # where Accelerate notes a plugin
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@contextlib.contextmanager
def isolated():
    environment = dict(os.environ)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    gc.collect()
    gc.freeze()  # every train() collects garbage, which else takes longer than its steps
    start_afresh()
    try:
        yield
    finally:
        start_afresh()
        os.environ.clear()
        os.environ.update(environment)


def is_on_cpu():
    return not dist.is_initialized() or dist.get_backend() == "gloo"


def spoil(loss):
    """Its gradient overflows, and only on the last rank."""
    if not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1:
        loss.register_hook(lambda grad: grad * math.inf)


def weights(model):
    """The exact values of all that is saved, as one vector."""
    for module in model.modules():
        getattr(module, "reshard", lambda: None)()
    values = model.state_dict().values()
    whole = (value.full_tensor() if hasattr(value, "full_tensor") else value for value in values)
    return torch.cat([value.float().flatten().cpu() for value in whole])


def assert_near(actual, expected, recipe):
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape
    assert (actual - expected).norm() < TOLERANCE[recipe[-4:]] * expected.norm()
