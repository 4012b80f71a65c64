"""The stream, the memory pool and the graphs of one decorated function."""

from __future__ import annotations

import gc
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from amp.torch_internals.stepping import stop_allocating_to

# Graphs whose capture CUDA broke off. torch 2.11's allocators may still point at them.
_broken: list[Any] = []


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


class Graphs:
    """They are dropped all together: freeing one also frees cuBLAS's workspace for their stream."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # One for eager calls and captures, since autograd remembers where a weight was first used.
        self._stream = torch.cuda.Stream(device)
        self._tick = torch.zeros([], device=device)
        self._open: Any = None
        self._edges: list[int] = []
        self._graphs: list[Any] = []
        self.clear()

    def clear(self) -> None:
        """Now, though a traceback may hold one: its late end would harm those that follow it."""
        graphs, self._graphs = self._graphs, []
        for graph in graphs:
            graph.reset()
        if graphs:
            gc.collect()  # an eager step needs the memory that a failed capture's frames hold
        self._pool = torch.cuda.graph_pool_handle()  # torch cannot use an emptied one again

    @contextmanager
    def on_own_stream(self) -> Iterator[None]:
        outer = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(outer)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Around any number of `begin` and `end`. It leaves no capture open."""
        torch.cuda.synchronize(self.device)
        gc.collect()  # a graph that was freed in the middle of the capture would break it
        torch.cuda.empty_cache()
        older = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != self._pool]
        self._edges = sorted(s["address"] + end for s in older for end in (0, s["total_size"]))
        with self.on_own_stream():
            try:
                yield
            finally:
                if self._open is not None:
                    self._give_up()

    def owns(self, tensor: Tensor) -> bool:
        """During a capture: whether its memory is the pool's, or was there before."""
        address = tensor.untyped_storage().data_ptr()
        return tensor.device == self.device and bisect_right(self._edges, address) % 2 == 0

    def begin(self) -> None:
        graph = torch.cuda.CUDAGraph()
        # thread_local: a DataLoader's pinning thread may call CUDA meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        self._open = graph
        self._tick.zero_()  # torch warns of an empty graph

    def end(self) -> Callable[[], None]:
        """Returns the function that replays what was captured since `begin`."""
        graph, self._open = self._open, None
        try:
            graph.capture_end()
        except RuntimeError:
            self._repair(graph)
            raise
        self._graphs.append(graph)
        return graph.replay

    def _give_up(self) -> None:
        try:
            self.end()
        except RuntimeError:
            return  # the error that broke the capture is on its way already

    def _repair(self, graph: Any) -> None:
        """torch 2.11 leaves its allocator and its generator in the capture that failed."""
        _broken.append(graph)
        stop_allocating_to(self._pool, self.device)
        self._pool = torch.cuda.graph_pool_handle()
        self.begin()  # only the end of a whole capture frees the generator
        whole, self._open = self._open, None
        whole.capture_end()
        self._graphs.append(whole)
