"""Runs an op on a given back end, and hands the rows that it cannot take to the reference."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, compress, count, repeat
from operator import eq, is_not
from typing import Any

import torch
from torch import Tensor

from amp.kernels import extensions, reference, validation
from amp.kernels.arena import Slice, as_tensor
from amp.kernels.op import Op
from amp.torch_internals.tensors import ignoring_subclasses, local, uncounted_writes

Column = Sequence[Any] | None
Keys = Sequence[int] | None

OUTPUTS = ("sums", "total", "found_inf", "histogram")


class Runner:
    """The native kernels of one device."""

    def __init__(self, device: torch.device, backend: str) -> None:
        self._device, self._backend, self._index = device, backend, device.index or 0
        self._module, self._reader = extensions.native(device.type)
        # Outgrown ones stay, since a captured graph may still use them.
        self._scratch: list[Tensor] = []

    def attempt(self) -> Callable[..., bool]:
        """A function that runs an op if that takes nothing but these kernels, and says whether."""
        if self._backend == "cuda":
            return self._attempt
        return partial(self._module.launch, self._reader, self._backend, torch.get_num_threads)

    def _attempt(self, name: str, lists: Any, numbers: Any, keys: Keys, shared: Any) -> bool:
        if suffices := (plan := self.plan(name, lists, keys)).suffices(shared):
            self.run(plan, numbers, shared)
        return suffices

    def plan(self, name: str, lists: list[Column], keys: Keys) -> Any:
        """Reads the tensors, and changes nothing."""
        return self._module.Plan(self._reader, name, self._index, lists, keys)

    def run(self, plan: Any, numbers: Sequence[float], shared: Mapping[str, Any]) -> None:
        if self._backend != "cuda":
            plan.run(numbers, shared, self._backend, torch.get_num_threads())
            return
        with torch.cuda.device(self._device):
            if not self._scratch or self._scratch[-1].numel() < plan.scratch_doubles:
                # From torch's allocator, which keeps it safe for this stream and for capture.
                size = 2 * plan.scratch_doubles + 1
                self._scratch.append(torch.empty(size, dtype=torch.float64, device=self._device))
            stream = torch.cuda.current_stream(self._device).cuda_stream
            plan.run(numbers, shared, self._scratch[-1], stream)


@ignoring_subclasses
def run_anywhere(
    backend_of: Callable[[torch.device], str],
    op: Op,
    lists: list[Column],
    numbers: Sequence[float],
    keys: Keys,
    shared: Mapping[str, Tensor | None],
) -> None:
    """The general case: several devices, and rows that only the reference takes.

    Nothing is written until every row has been checked.
    """
    first: Sequence[Any] = lists[0] or ()
    left = list(compress(count(), map(is_not, first, repeat(None))))
    jobs = []
    while left:
        if not isinstance(first[left[0]], Tensor | Slice):
            validation.check_row(op, lists, left[0])
        device = local(first[left[0]]).device
        runner = plan = None
        if (backend := backend_of(device)) != "torch":
            runner = Runner(device, backend)
            plan = runner.plan(op.name, lists, keys)
            if plan.overlap:
                validation.refuse_overlap(op, *plan.overlap)
            left = sorted(set(left).intersection(plan.refused))
        column = _unwrapped(first, left)
        homes = map(getattr, map(column.__getitem__, left), repeat("device"), repeat(None))
        rows = list(compress(left, map(eq, homes, repeat(device))))
        left = sorted(set(left).difference(rows))
        tensors = [column and _unwrapped(column, rows) for column in lists]
        jobs.append((device, runner, plan, validation.check_rows(op, tensors, rows)))

    # An input that is also an output, such as skip=found_inf, must look the same to every row.
    outputs = {id(shared.get(name)) for name in OUTPUTS}
    given = {
        name: tensor.clone() if name not in OUTPUTS and id(tensor) in outputs else tensor
        for name, tensor in shared.items()
        if tensor is not None
    }
    for device, runner, plan, groups in jobs:
        # Shared tensors visit the device, and those that were written go home again.
        here = {name: t if t.device == device else t.to(device) for name, t in given.items()}
        if runner is not None:
            runner.run(plan, numbers, here)
        written = (group.columns[column] or () for group in groups for column in op.written)
        with uncounted_writes(chain.from_iterable(written)):  # as the native kernels' are
            reference.run(op, groups, numbers, keys, here)
        for name in OUTPUTS:
            if name in given and here[name] is not given[name]:
                given[name].copy_(here[name])


def _unwrapped(column: Sequence[Any], rows: Sequence[int]) -> Sequence[Any]:
    """With tensors in the place of the slices and shards in these rows."""
    if {type(None), *extensions.PLAIN_TYPES}.issuperset(map(type, column)):
        return column
    column = list(column)
    for row in rows:
        value = as_tensor(column[row])
        column[row] = value if value is None else local(value)
    return column
