"""A test that takes `ranks` runs, whole, in each of that many processes.

Starting them is what costs, so they serve one test after another until one fails. With a
`device` that is a GPU they use NCCL, and are no more than there are GPUs.
"""

import pytest
import torch

from tests.L1.distributed.pool import Pool

_pools = {}


@pytest.fixture
def ranks():
    """Two, unless the test is parametrized over it."""
    return 2


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    function = pyfuncitem.function
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    if "ranks" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    kind = arguments["ranks"], "gloo"
    if arguments.get("device") == torch.device("cuda"):
        arguments["ranks"] = min(arguments["ranks"], torch.cuda.device_count())
        kind = arguments["ranks"], "nccl"
    pool = _pools.pop(kind, None) or Pool(*kind)
    errors = pool.run(f"tests.L1.distributed.{pyfuncitem.path.stem}", function.__name__, arguments)
    if errors:
        pool.close()
        pytest.fail("\n".join(errors), pytrace=False)
    _pools[kind] = pool
    return True


@pytest.fixture(scope="session", autouse=True)
def _close_pools():
    yield
    while _pools:
        _pools.popitem()[1].close()
