"""Makes gloo as particular as NCCL, in every process of a pool.

A collective takes only contiguous tensors. amp's own must also be on the group's device, which is
`WIRE` here: a tensor is there once it was moved there. Objects travel through the current device.
"""

import contextlib
import functools
import sys

import torch
import torch.distributed as dist

from amp.distributed import groups

WIRE = torch.device("cpu", 1)
current_index = None


def is_on_the_wire(tensor):
    memory = tensor._values() if tensor.is_sparse else tensor
    return getattr(memory.untyped_storage(), "is_on_the_wire", False)


def install():
    groups.device_for = lambda group, preferred: WIRE
    torch.accelerator.device_index = _device_index
    torch.Tensor.to = _marking(torch.Tensor.to)
    for name in ("all_reduce", "broadcast", "all_to_all_single"):
        setattr(dist, name, _for_tensors(getattr(dist, name)))
    for name in ("all_gather_object", "gather_object", "scatter_object_list"):
        setattr(dist, name, _for_objects(getattr(dist, name)))


@contextlib.contextmanager
def _device_index(index):
    global current_index
    before, current_index = current_index, index
    try:
        yield
    finally:
        current_index = before


def _marking(to):
    def move(tensor, *args, **kwargs):
        if not (args and isinstance(args[0], torch.device) and args[0] == WIRE):
            return to(tensor, *args, **kwargs)
        moved = to(tensor, "cpu", *args[1:], **{**kwargs, "copy": True})
        (moved._values() if moved.is_sparse else moved).untyped_storage().is_on_the_wire = True
        return moved

    return move


def _callers():
    frame = sys._getframe(2)
    while frame is not None:
        if not (name := frame.f_globals.get("__name__", "")).startswith("unittest"):
            yield name
        frame = frame.f_back


def _for_tensors(collective):
    @functools.wraps(collective)
    def strict(*args, **kwargs):
        is_amps = next(_callers()).startswith(("amp.distributed", "amp.compat.colossal"))
        for tensor in (value for value in (*args, *kwargs.values()) if torch.is_tensor(value)):
            if not (tensor.is_sparse or tensor.is_contiguous()):
                raise ValueError("Tensors must be contiguous")
            if is_amps and not is_on_the_wire(tensor):
                raise RuntimeError("The tensor was not moved to the group's device")
        return collective(*args, **kwargs)

    return strict


def _for_objects(collective):
    @functools.wraps(collective)
    def strict(*args, **kwargs):
        if current_index != WIRE.index and any(name.startswith("amp.") for name in _callers()):
            raise RuntimeError("An object would travel through GPU 0")
        return collective(*args, **kwargs)

    return strict
