"""Functions inside libtorch that amp's native wrappers call by address, without linking it."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data._utils import worker

# torch's codes for two device types. They are part of its file formats.
CPU, CUDA = 0, 1

_SYMBOLS = {
    # torch's stable C interface.
    "dtype": "aoti_torch_get_dtype",
    "device": "aoti_torch_get_device_type",
    "layout": "aoti_torch_get_layout",
    "rank": "aoti_torch_get_dim",
    "length": "aoti_torch_get_size",
    "size": "aoti_torch_get_numel",
    # A C++ name spells out the parameters, so a torch that changes them no longer has it.
    "has_function_mode": "_ZN2at4impl27torch_function_mode_enabledEv",
    "autocast_enabled": "_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE",
    "set_autocast_enabled": "_ZN2at8autocast20set_autocast_enabledEN3c1010DeviceTypeEb",
    "autocast_dtype": "_ZN2at8autocast18get_autocast_dtypeEN3c1010DeviceTypeE",
    "autocast_caches": "_ZN2at8autocast25is_autocast_cache_enabledEv",
    "includes_key": "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
}


@dataclass(frozen=True)
class DirectApi:
    """What csrc/casting/torch.h reads."""

    addresses: dict[str, int]
    # Where a tensor's Python object holds the C++ tensor.
    tensor_offset: int
    strided: int
    # fp32, fp16, bf16 and fp64: the dtype, torch's code for it, and the method that casts to it.
    floats: tuple[tuple[torch.dtype, int, Callable[..., Tensor]], ...]
    # The namespace and the name of the variable behind get_worker_info.
    worker: tuple[dict[str, Any], str]
    # The dispatch keys that a thread includes under a dispatch mode, export, and vmap and its kind.
    watcher_keys: tuple[int, ...]
    tensor_type: type = Tensor
    parameter_type: type = nn.Parameter
    dtype_type: type = torch.dtype


@functools.cache
def _library() -> ctypes.CDLL:
    """It is loaded already, and leads to the libraries that it depends on."""
    return ctypes.CDLL(torch._C.__file__)


def _code(name: str) -> int:
    return _library()[f"aoti_torch_{name}"]()


def find() -> DirectApi | None:
    """None if this torch, or this system, lacks any part of it."""
    base: Any = torch._C.TensorBase
    casts = {
        "float32": base.float,
        "float16": base.half,
        "bfloat16": base.bfloat16,
        "float64": base.double,
    }
    keys = "Python", "PreDispatch", "FuncTorchDynamicLayerFrontMode"
    if not tensor_offset():
        return None
    try:
        return DirectApi(
            addresses={
                name: ctypes.cast(_library()[symbol], ctypes.c_void_p).value or 0
                for name, symbol in _SYMBOLS.items()
            },
            tensor_offset=tensor_offset(),
            strided=_code("layout_strided"),
            floats=tuple((getattr(torch, n), _code(f"dtype_{n}"), c) for n, c in casts.items()),
            worker=(vars(worker), "_worker_info"),
            watcher_keys=tuple(int(getattr(torch._C.DispatchKey, key)) for key in keys),
        )
    except (OSError, AttributeError):
        return None


def tensor_offset() -> int:
    """A C++ tensor is one pointer, whose value Python can see. 0 if it is not there."""
    tensor = torch.empty(0, device="cpu")
    word = ctypes.sizeof(ctypes.c_size_t)
    words = (ctypes.c_size_t * (torch._C.TensorBase.__basicsize__ // word)).from_address(id(tensor))
    return next((i * word for i, value in enumerate(words) if value == tensor._cdata), 0)
