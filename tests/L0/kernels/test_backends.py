"""Choosing a back end, and falling back from one."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from amp import kernels
from amp.kernels import backends, extensions, launch, selfcheck, table


def forget():
    for cached in (extensions.load, backends._choose, backends._fall_back):
        cached.cache_clear()
    backends._verdicts.clear()


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.delenv("AMP_BACKEND", raising=False)
    forget()
    yield
    monkeypatch.undo()
    forget()


@pytest.fixture
def gpu(monkeypatch):
    """A pretended GPU with a module, which counts its self-checks."""
    gpu = SimpleNamespace(checks=[], error=None, capturing=False)

    def verify(device):
        gpu.checks.append(str(device))
        if gpu.error:
            raise gpu.error

    monkeypatch.setattr(extensions, "load", lambda kind: extensions.Native(None, None))
    monkeypatch.setattr(selfcheck, "verify", verify)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: gpu.capturing)
    return gpu


def warnings_of(function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = {function() for _ in range(3)}
    return results, [str(warning.message) for warning in caught]


def test_the_fastest_is_the_default(device):
    assert kernels.backend(device) == kernels.available(device)[0] != "torch"
    assert kernels.available("cpu")[-2:] == ["scalar", "torch"]
    assert kernels.backend("meta") == "torch"


@pytest.mark.parametrize("name", kernels.available("cpu"))
def test_the_variable_forces_one(name, monkeypatch):
    monkeypatch.setenv("AMP_BACKEND", name)
    assert warnings_of(kernels.backend) == ({name}, [])


def test_the_variable_refuses_what_cannot_run(monkeypatch):
    monkeypatch.setenv("AMP_BACKEND", "sse")
    with pytest.raises(ValueError, match="use one of avx512"):
        kernels.backend()
    monkeypatch.setenv("AMP_BACKEND", "avx2" if "neon" in kernels.available() else "neon")
    with pytest.raises(RuntimeError, match="cannot run here"):
        kernels.l2norm([torch.ones(1)])


def test_forcing_nests_and_ends():
    default = kernels.backend()
    with backends.forced("scalar"):
        with backends.forced("torch"):
            assert kernels.backend() == "torch"
        assert kernels.backend() == "scalar"
    assert kernels.backend() == default


def test_without_a_module_the_reference_runs_and_says_so_once(monkeypatch):
    monkeypatch.setitem(sys.modules, "amp.kernels._cpu", None)
    results, messages = warnings_of(lambda: kernels.l2norm([torch.ones(4)]).total.item())
    assert results == {2}
    assert len(messages) == 1
    assert "C++17 compiler" in messages[0]
    assert kernels.available() == ["torch"]


def test_each_gpu_is_checked_once(gpu):
    for name in ("cuda:0", "cuda:1"):
        assert warnings_of(lambda name=name: kernels.backend(name)) == ({"cuda"}, [])
    assert gpu.checks == ["cuda:0", "cuda:1"]


def test_a_failed_self_check_falls_back_and_says_so_once(gpu):
    gpu.error = RuntimeError("adam was wrong")
    results, messages = warnings_of(lambda: kernels.backend("cuda:0"))
    assert (results, len(messages), len(gpu.checks)) == ({"torch"}, 1, 1)
    assert "adam was wrong" in messages[0]


def test_the_self_check_waits_until_a_capture_is_over(gpu):
    gpu.capturing = True
    results, messages = warnings_of(lambda: kernels.backend("cuda:0"))
    assert (results, len(messages), gpu.checks) == ({"torch"}, 1, [])
    gpu.capturing = False
    assert kernels.backend("cuda:0") == "cuda"
    gpu.capturing = True
    assert kernels.backend("cuda:0") == "cuda"


def test_the_self_check_passes_whatever_the_defaults(device):
    state = torch.get_rng_state()
    with torch.device("meta"), torch.inference_mode():
        selfcheck.verify(device)
    assert torch.equal(state, torch.get_rng_state())


def test_the_self_check_names_a_wrong_kernel(device, monkeypatch):
    run = launch.Runner.run

    def wrong(runner, plan, numbers, shared):
        is_sgd = numbers is selfcheck._NUMBERS[table.SGD]
        run(runner, plan, (numbers[0] * 1.1, *numbers[1:]) if is_sgd else numbers, shared)

    monkeypatch.setattr(launch.Runner, "run", wrong)
    with pytest.raises(RuntimeError, match="sgd gave a wrong `param"):
        selfcheck.verify(device)


def test_the_self_check_runs_the_kernels_without_sums_too(device, monkeypatch):
    run = launch.Runner.run

    def wrong(runner, plan, numbers, shared):
        spoils = numbers is selfcheck._NUMBERS[table.SGD] and "total" not in shared
        run(runner, plan, (numbers[0] * 1.1, *numbers[1:]) if spoils else numbers, shared)

    monkeypatch.setattr(launch.Runner, "run", wrong)
    with pytest.raises(RuntimeError, match="sgd gave a wrong `param"):
        selfcheck.verify(device)
