"""CUDA graphs, imitated on a CPU.

A capture notes each torch op and each launch of amp's kernels, with the addresses and numbers of
that moment, and leaves all memory as it was. A replay runs those and no Python of the step. As on a
GPU, reading a value breaks the capture, and graphs that share a pool overwrite each other's memory.
"""

import contextlib
import weakref
from bisect import bisect_right, insort
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as tree
from torch.utils._python_dispatch import TorchDispatchMode

from amp.kernels import fp8_casts, fp8_memos, prints
from amp.kernels.apply import Launcher
from amp.kernels.arena import Slice, as_tensor
from amp.scaling import readback
from amp.stepping import cuda, reach
from amp.torch_internals.diagnostics import unseen_by_modes
from amp.torch_internals.stepping import borrowed
from amp.torch_internals.tensors import UNWATCHED
from tests.rig import imitate_gpu

aten = torch.ops.aten
LAUNCH, CAST, CAPTURING = Launcher.__call__, fp8_casts.write, cuda.Graphs.capturing


def as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage)


def tensors_in(*values):
    return [leaf for leaf in tree.tree_leaves(values) if isinstance(leaf, Tensor)]


class Stream:
    def __init__(self, device):
        self.device = device

    def wait_stream(self, other):
        assert other.device == self.device


class Pool:
    def __init__(self):
        self.storages, self.starts, self.floats = {}, [], []

    def add(self, tensor, is_constant=False):
        storage = tensor.untyped_storage()
        if storage.nbytes() and not self.owns(tensor):
            self.storages[storage.data_ptr()] = storage
            insort(self.starts, storage.data_ptr())
            # Rubbish in an index would crash the ops that a capture runs to learn their shapes.
            if not is_constant and (tensor.is_floating_point() or tensor.dtype is torch.uint8):
                self.floats.append(storage)

    def owns(self, tensor):
        address = tensor.untyped_storage().data_ptr()
        start = self.starts[place - 1] if (place := bisect_right(self.starts, address)) else None
        return start is not None and address < start + self.storages[start].nbytes()

    def spoil(self):
        for storage in self.floats:
            as_bytes(storage).fill_(255)


class Graph:
    def __init__(self):
        self.work, self.older, self.is_broken = [], [], False

    def capture_begin(self, pool, capture_error_mode):
        assert self.gpu.open is None
        self.pool, self.gpu.open, self.gpu.pool = pool, self, pool
        self.is_first, self.gpu.has_begun = not self.gpu.has_begun, True
        self.saved, self.random_state = {}, torch.get_rng_state()

    def capture_end(self):
        assert self.gpu.open is self
        self.gpu.open = None
        with unseen_by_modes():
            for storage, values in reversed(self.saved.values()):
                as_bytes(storage).copy_(values)
        self.older = [weakref.ref(storage) for storage, _ in self.saved.values()]
        self.saved = None
        torch.set_rng_state(self.random_state)
        if self.is_broken:
            raise RuntimeError("operation failed due to a previous error during capture")

    def reset(self):
        self.work = None

    def refuse(self):
        self.is_broken = True
        raise RuntimeError("operation not permitted when stream is capturing")

    def frozen(self, value):
        """Only the address is kept. Whoever owns the memory may free it."""
        if not isinstance(value := as_tensor(value), Tensor):
            return value
        storage = value.untyped_storage()
        if storage.nbytes() and not self.pool.owns(value) and id(storage) not in self.saved:
            self.saved[id(storage)] = storage, as_bytes(storage).clone()
        return borrowed(value)

    def freeze(self, values):
        with unseen_by_modes(), UNWATCHED():
            return tree.tree_map(self.frozen, values, is_leaf=lambda v: isinstance(v, Slice))

    def replay(self):
        assert self.gpu.open is None
        assert all(ref() is not None for ref in self.older), "the graph uses freed memory"
        if self.is_first:
            self.gpu.replays += 1
            self.pool.spoil()
        with torch.enable_grad(), torch._C._DisableAutocast():  # some ops ask, as an LSTM's
            for run, args, kwargs, outputs in self.work:
                results = tensors_in(run(*args, **kwargs))
                for place, output in outputs:
                    output.copy_(results[place])


class Recorder(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        graph, kwargs = self.gpu.open, kwargs or {}
        with UNWATCHED():
            if graph is None or torch.Tag.inplace_view in op.tags:
                return op(*args, **kwargs)
            if op is aten.lift_fresh.default:
                graph.pool.add(args[0], is_constant=True)
            is_mask = op is aten.index.Tensor and any(
                t.dtype is torch.bool for t in tensors_in(args[1])
            )
            if is_mask or op in (aten._local_scalar_dense.default, aten.nonzero.default):
                graph.refuse()
            given = {t.untyped_storage().data_ptr() for t in tensors_in(args, kwargs)}
            frozen = graph.freeze((args, kwargs))
            result = op(*args, **kwargs)
            made = enumerate(tensors_in(result))
            new = [(i, t) for i, t in made if t.untyped_storage().data_ptr() not in given]
            for _, tensor in new:
                graph.pool.add(tensor)
            if not (op.is_view or "empty" in op.name()):
                graph.work.append((op, *frozen, graph.freeze(new)))
            return result


class Gpu:
    """Takes the place of `torch.cuda` for as long as the `monkeypatch` lasts."""

    def __init__(self, monkeypatch):
        self.open = self.pool = None
        self.captures = self.replays = 0
        self.link = imitate_gpu(monkeypatch)
        self.link.arrived = True
        for name, value in {
            "CUDAGraph": type("CUDAGraph", (Graph,), {"gpu": self}),
            "Stream": Stream,
            "current_stream": Stream,
            "stream": contextlib.nullcontext,
            "graph_pool_handle": Pool,
            "memory_snapshot": list,
            "empty_cache": lambda: None,
            "synchronize": lambda device=None: self.open and self.open.refuse(),
            "is_current_stream_capturing": lambda: self.open is not None,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(reach, "_LIBRARIES", (*reach._LIBRARIES, __file__))
        monkeypatch.setattr(cuda, "has_graphs", lambda device: True)
        monkeypatch.setattr(cuda, "gc", SimpleNamespace(collect=lambda: None))  # it takes long
        monkeypatch.setattr(cuda, "stop_allocating_to", lambda pool, device: None)
        monkeypatch.setattr(cuda.Graphs, "owns", lambda _, tensor: self.pool.owns(tensor))
        monkeypatch.setattr(cuda.Graphs, "capturing", lambda graphs: self.capturing(graphs))
        monkeypatch.setattr(readback, "capturing", lambda device: self.open is not None)

    @contextlib.contextmanager
    def capturing(self, graphs):
        def noted(kernel):
            return lambda *a, **k: self.open.work.append((kernel, *self.open.freeze((a, k)), []))

        def read(*_, **__):
            self.open.refuse()

        self.captures, self.has_begun = self.captures + 1, False
        with contextlib.ExitStack() as stack:
            patch = stack.enter_context(pytest.MonkeyPatch.context()).setattr
            patch(Launcher, "__call__", noted(LAUNCH))
            patch(fp8_casts, "write", noted(CAST))
            patch(fp8_memos, "_is_captured", lambda x: self.open is not None)
            patch(Launcher, "tries", lambda *_: False)
            patch(prints, "unseen_by_modes", contextlib.nullcontext)
            for name in ("tolist", "numpy", "__repr__"):
                patch(Tensor, name, read)
            stack.callback(lambda: self.pool.spoil())
            with Recorder(self), CAPTURING(graphs):
                yield
