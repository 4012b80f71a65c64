"""These tests drive the casting layer directly, with no optimizer or loss scaler."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import amp
from amp import casting
from amp.casting import hooks


@pytest.fixture(autouse=True)
def _plain_torch():
    yield
    casting.reset()


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def half(request):
    return request.param


@pytest.fixture
def start():
    """start(level, model=None, ...) sets up casting as amp.initialize does."""

    def start(level, model=None, *, half=torch.float16, keep_fp32=(), widen="auto", **options):
        model = nn.Identity() if model is None else model
        dtype = {"O0": torch.float32, "O1": None}.get(level, half)
        casting.plan_conversion(
            [model],
            dtype=dtype,
            keep_batchnorm_fp32=level == "O2",
            keep_fp32=keep_fp32,
            output_dtype=dtype and torch.float32,
            use_lists=level == "O1",
        ).apply()
        if level == "O0":
            casting.stop_lists()
        else:
            devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
            casting.activate(
                half_dtype=half,
                use_lists=level == "O1",
                widen=widen,
                device_types=devices,
                **options,
            )
        return model

    return start


class Caller(nn.Module):
    def forward(self, function, args, kwargs):
        return function(*args, **kwargs)


@pytest.fixture
def at_level(start):
    """at_level(level, half) gives a decorator for functions. At "auto" they run inside a model."""

    def at_level(level, half):
        if level != "auto":
            start(level, half=half)
            return lambda function: function
        model = Caller()
        hooks.AutoForward(half).attach(model)
        start("O2", half=half, auto=True)
        return lambda function: lambda *args, **kwargs: model(function, args, kwargs)

    return at_level


@pytest.fixture
def lines_of_amp():
    """lines_of_amp(work) counts the Python lines of amp that `work()` runs."""
    root = str(Path(amp.__file__).parent)

    def count(work):
        lines = []

        def trace(frame, event, _):
            if not frame.f_code.co_filename.startswith(root):
                return None
            if event == "line":
                lines.append(frame.f_lineno)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            work()
        finally:
            sys.settrace(previous)
        return len(lines)

    return count
