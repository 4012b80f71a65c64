"""Keeps a copy of the models' buffers, such as the statistics of batch norm."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from amp.kernels.apply import present
from amp.stepping import nests
from amp.torch_internals.optimizers import buffers_of
from amp.torch_internals.stepping import children_of
from amp.torch_internals.tensors import copy_each

_kind, _values = attrgetter("shape", "dtype", "device"), methodcaller("values")


class Buffers:
    """`save` runs no Python for each module or buffer, and makes one launch for each dtype."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self._models = list(models)
        self._children: list[Any] = []  # the tables of them, of every module
        self._members: list[Any] | None = None
        self._all_tables: list[Any] = []
        self._copies: list[dict[str, Any]] = []
        self._buffers: list[Tensor] = []
        self._kinds: list[Any] = []
        self._lists: list[tuple[list[Tensor], list[Tensor]]] = []  # buffers, and their spares

    def save(self) -> None:
        if _values_of(self._children) != self._members:
            modules = [module for model in self._models for module in model.modules()]
            self._children = list(map(children_of, modules))
            self._members = _values_of(self._children)
            self._all_tables = list(map(buffers_of, modules))
        self._tables = list(filter(None, self._all_tables))
        if not self._tables:
            self._copies, self._kinds, self._lists = [], [], []
            return
        self._copies = list(map(dict, self._tables))
        buffers = present(_values_of(self._copies))
        kinds = [*map(id, buffers), *map(_kind, buffers)]
        if kinds != self._kinds:
            self._buffers, self._kinds = buffers, kinds
            self._make_spares()
        with torch.no_grad():
            for live, spares in self._lists:
                copy_each(spares, live)

    def _make_spares(self) -> None:
        groups = defaultdict(list)
        for buffer in filter(_can_be_written, self._buffers):
            groups[buffer.dtype, buffer.device].append(buffer)
        self._lists = [(live, list(map(torch.empty_like, live))) for live in groups.values()]

    def put_back(self) -> None:
        for table, copy in zip(self._tables, self._copies, strict=True):
            for name, buffer in copy.items():
                table[name] = buffer  # a module may replace one by assignment
        with torch.no_grad():
            for live, spares in self._lists:
                for buffer, spare in zip(live, spares, strict=True):
                    if buffer.shape != spare.shape:  # as quantization's observers do it
                        buffer.resize_(spare.shape)
                    buffer.copy_(spare)


def _values_of(tables: list[Any]) -> list[Any]:
    return list(chain.from_iterable(map(_values, tables)))


def _can_be_written(buffer: Tensor) -> bool:
    if not nests.is_dense(buffer) or buffer.is_inference() or nn.parameter.is_lazy(buffer):
        return False
    return all(step or size < 2 for size, step in zip(buffer.shape, buffer.stride(), strict=True))
