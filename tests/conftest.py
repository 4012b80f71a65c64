import contextlib
import gc
import importlib.util
import itertools
import os
import random
import re

import pytest
import torch

import amp

# A GPU machine may have only torch and pytest.
with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


def pytest_ignore_collect(collection_path):
    """Beside a GPU, leave out the test files whose packages are missing."""
    if not torch.cuda.is_available() or collection_path.suffix != ".py":
        return None
    text = collection_path.read_text(encoding="utf-8")
    needs = set(re.findall(r"^(?:from|import) (\w+)", text, re.MULTILINE))
    if re.search(r"^from examples import .*digits", text, re.MULTILINE):
        needs.add("sklearn")
    if "tests.L1.architectures" in text:
        needs |= {"diffusers", "transformers"}
    if re.search(r"^from tests.stored import frameworks", text, re.MULTILINE):
        needs |= {"accelerate", "lightning"}
    optional = {"hypothesis", "numpy", "sklearn", "transformers"}
    optional |= {"bitsandbytes", "diffusers", "peft", "safetensors", "torchao"}
    optional |= {"accelerate", "datasets", "lightning", "pytorch_lightning", "trl"}
    return any(not importlib.util.find_spec(name) for name in needs & optional) or None


def pytest_collection_modifyitems(config, items):
    """Of a test marked `covering(n)`, keep cases in which every n parameter values meet once.

    Of one marked `long`, keep none. AMP_LONG_TESTS=1 keeps everything, and so does a GPU.
    """
    if os.environ.get("AMP_LONG_TESTS") or torch.cuda.is_available():
        return
    marked = [item for item in items if item.get_closest_marker("covering")]
    seen, spare = set(), {item for item in items if item.get_closest_marker("long")}
    for item in random.Random(0).sample(marked, len(marked)):
        values = [(name, id(value)) for name, value in item.callspec.params.items()]
        meetings = itertools.combinations(values, *item.get_closest_marker("covering").args)
        if fresh := {(item.function, meeting) for meeting in meetings} - seen:
            seen |= fresh
        else:
            spare.add(item)
    config.hook.pytest_deselected(items=list(spare))
    items[:] = [item for item in items if item not in spare]


def pytest_collection_finish():
    gc.freeze()  # or each collection walks all that the frameworks have imported


if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers fill the cores already, and threads that wait for each other then spin.
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def _fresh_amp():
    torch.manual_seed(0)
    yield
    amp.reset()
    left_on = list(filter(torch.is_autocast_enabled, ("cpu", "cuda")))
    for device in left_on:  # or later tests would get the blame
        torch.set_autocast_enabled(device, False)
    assert not left_on
