"""multi_tensor_apply: one call for any number of tensors, on whatever devices they live."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, compress, count, repeat
from operator import is_, is_not
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from amp.kernels import backends, validation
from amp.kernels.launch import OUTPUTS, Column, Keys, Runner, run_anywhere
from amp.kernels.op import Op
from amp.torch_internals.tensors import local


class Launcher:
    """Runs ops whose rows are mostly on one device, for callers that know their arguments fit.

    Unlike `multi_tensor_apply`, it moves no version counter, takes a `Slice` for a tensor, and
    leaves out each row that has None in the first list. It keeps the back end that it began with.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, backend = device, backends.backend(device)
        self.is_native = backend != "torch"
        self._attempt = Runner(device, backend).attempt() if self.is_native else None

    def tries(self, op: Op, lists: list[Column], numbers: Any, keys: Keys, shared: Any) -> bool:
        """Run `op` only if the native kernels take every row, and say whether they did."""
        return self._attempt is not None and self._attempt(op.name, lists, numbers, keys, shared)

    def __call__(
        self,
        op: Op,
        lists: list[Column],
        numbers: Sequence[float] = (),
        keys: Keys = None,
        **shared: Tensor | None,
    ) -> None:
        if not (self._attempt and self._attempt(op.name, lists, numbers, keys, shared)):
            run_anywhere(backends.backend, op, lists, numbers, keys, shared)


def multi_tensor_apply(
    op: Op,
    lists: Sequence[Sequence[Tensor | None] | None],
    numbers: Sequence[float] = (),
    keys: Keys = None,
    **shared: Tensor | None,
) -> None:
    """Run `op` on each row of `lists`, a row being the i-th tensor of every list.

    `shared` are the small tensors that `Launch` in csrc/launch.h describes, and `keys` name the
    rows' streams of rounding noise. Nothing is written until every row has been checked.
    """
    first = validation.check_lengths(op, lists)
    if not first:
        return
    for row in rows_without(first):
        validation.check_row(op, lists, row)
    given = {name: tensor for name, tensor in shared.items() if tensor is not None}
    validation.check_numbers(op, numbers, keys, len(first))
    validation.check_shared(op, given, len(first))
    launch = Launcher(local(first[0]).device)
    has_noise = "rounding" in given or "state_rounding" in given
    launch(op, list(lists), numbers, keys if has_noise else None, **given)
    written = chain.from_iterable(lists[column] or () for column in op.written)
    increment_version(present([*written, *map(given.get, OUTPUTS)]))


# Both run at C's speed, where `None in column` would compare the tensors' elements.


def rows_without(column: Sequence[Any]) -> list[int]:
    """Where it has None."""
    return list(compress(count(), map(is_, column, repeat(None))))


def present(column: Sequence[Any]) -> list[Any]:
    """All but each None."""
    return list(compress(column, map(is_not, column, repeat(None))))
