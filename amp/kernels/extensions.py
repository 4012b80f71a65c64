"""The compiled modules, where they were built."""

from __future__ import annotations

import functools
import importlib
from typing import Any, NamedTuple

import torch

from amp.torch_internals.direct import tensor_offset

# Classes whose memory holds their values. The native kernels refuse any other.
PLAIN_TYPES: list[type] = [torch.Tensor, torch.nn.Parameter]


class Native(NamedTuple):
    module: Any
    reader: Any


@functools.cache
def load(device_type: str) -> Native | str:
    """The extension for a kind of device, or the reason why there is none."""
    try:
        module = importlib.import_module(f"amp.kernels._{device_type}")
        exchange = torch.Tensor.__dlpack_c_exchange_api__
        return Native(module, module.TensorReader(exchange, PLAIN_TYPES, tensor_offset()))
    except ModuleNotFoundError:
        tool = "a C++17 compiler" if device_type == "cpu" else "nvcc"
        return f"they were not built; reinstall amp-torch with {tool} on PATH"
    except (ImportError, AttributeError, RuntimeError) as error:
        return f"they did not load ({error}); reinstall amp-torch"


def native(device_type: str) -> Native:
    found = load(device_type)
    if isinstance(found, str):
        raise RuntimeError(f"no native {device_type} kernels: {found}")
    return found


def available(device: torch.device | str = "cpu") -> list[str]:
    """The back ends that are built for a device, fastest first."""
    kind = torch.device(device).type
    if kind not in ("cpu", "cuda") or isinstance(load(kind), str):
        return ["torch"]
    return [*(native(kind).module.backends() if kind == "cpu" else ["cuda"]), "torch"]
