import pytest
import torch

from amp.kernels import backends, host

NO_SHORTCUTS = "torch_without_shortcuts"  # the path that the reference takes on a GPU


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc):
    """A test that asks for `backend` runs on each back end of each device."""
    if "backend" in metafunc.fixturenames:
        devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        pairs = [(device, name) for device in devices for name in backends.available(device)]
        pairs.append(("cpu", NO_SHORTCUTS))
        # Only a mark can replace the parameters of the `device` fixture.
        mark = pytest.mark.parametrize(("device", "backend"), pairs, indirect=True)
        metafunc.definition.add_marker(mark)


@pytest.fixture
def no_shortcuts(monkeypatch):
    monkeypatch.setattr(host, "is_host", lambda device: False)


@pytest.fixture
def backend(request, device):
    name = request.param
    if name == NO_SHORTCUTS:
        request.getfixturevalue("no_shortcuts")
        name = "torch"
    with backends.forced(name):
        yield name
