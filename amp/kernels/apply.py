"""multi_tensor_apply: one call for any number of tensors, on whatever devices they live."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from amp.kernels import backends, reference, validation
from amp.kernels.groups import Group
from amp.kernels.table import Op
from amp.torch_internals.tensors import local

Column = Sequence[Tensor | None] | None

_OUTPUTS = ("sums", "total", "found_inf", "histogram")


def multi_tensor_apply(
    op: Op,
    lists: Sequence[Column],
    numbers: Sequence[float] = (),
    keys: Sequence[int] | None = None,
    **shared: Tensor | None,
) -> None:
    """Run `op` on each row of `lists`, a row being the i-th tensor of every list.

    `shared` are the small tensors that `Launch` in csrc/launch.h describes, and `keys` name the
    rows' streams of rounding noise. Nothing is written until every row has been checked.
    """
    lists = list(lists)
    first = validation.check_lengths(op, lists)
    if not first:
        return
    given = {name: tensor for name, tensor in shared.items() if tensor is not None}
    validation.check_numbers(op, numbers, keys, len(first))
    validation.check_shared(op, given, len(first))
    if "rounding" not in given:
        keys = None
    plan = _plan(op, first[0].device, lists, keys)
    if plan is not None and not plan.refused:
        _count_writes(op, lists, given)  # now, while planning has the tensors in cache
        _run(op, first[0].device, plan, (), numbers, keys, given)
    else:
        _apply_mixed(op, lists, numbers, keys, given)
        _count_writes(op, lists, given)


def _count_writes(op: Op, lists: list[Column], shared: dict[str, Tensor]) -> None:
    written = [t for column in op.written for t in lists[column] or () if t is not None]
    increment_version(written + [shared[name] for name in _OUTPUTS if name in shared])


def _plan(op: Op, device: torch.device, lists: list[Column], keys: Sequence[int] | None) -> Any:
    if backends.backend(device) == "torch":
        return None
    module, reader = backends.native(device.type)
    plan = module.Plan(reader, op.name, device.index or 0, lists, len(lists[0] or ()), keys)
    if plan.overlap:
        validation.refuse_overlap(op, *plan.overlap)
    return plan


def _apply_mixed(
    op: Op,
    lists: list[Column],
    numbers: Sequence[float],
    keys: Sequence[int] | None,
    shared: dict[str, Tensor],
) -> None:
    """The general case: several devices, shards, and rows that only the reference takes."""
    lists = [column and [t if t is None else local(t) for t in column] for column in lists]
    rows_on: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(validation.check_lengths(op, lists)):
        if not isinstance(tensor, Tensor):
            validation.check_row(op, lists, index)
        rows_on.setdefault(tensor.device, []).append(index)

    jobs = []
    for device, rows in rows_on.items():
        plan = _plan(op, device, lists, keys)
        left = rows if plan is None else sorted(set(rows).intersection(plan.refused))
        jobs.append((device, plan, validation.check_rows(op, lists, left)))

    # An input that is also an output, such as skip=found_inf, must look the same to every row.
    outputs = {id(shared[name]) for name in _OUTPUTS if name in shared}
    shared = {
        name: tensor.clone() if name not in _OUTPUTS and id(tensor) in outputs else tensor
        for name, tensor in shared.items()
    }
    for device, plan, groups in jobs:
        _run(op, device, plan, groups, numbers, keys, shared)


def _run(
    op: Op,
    device: torch.device,
    plan: Any,
    groups: Sequence[Group],
    numbers: Sequence[float],
    keys: Sequence[int] | None,
    shared: dict[str, Tensor],
) -> None:
    # Shared tensors visit the device, and those that were written go home again.
    here = {name: t if t.device == device else t.to(device) for name, t in shared.items()}
    if plan is not None:
        _launch(plan, device, numbers, here)
    reference.run(op, groups, numbers, keys, here)
    for name in _OUTPUTS:
        if name in shared and here[name] is not shared[name]:
            shared[name].copy_(here[name])


def _launch(
    plan: Any, device: torch.device, numbers: Sequence[float], shared: dict[str, Tensor]
) -> None:
    if device.type == "cpu":
        plan.run(numbers, shared, backends.backend(device), torch.get_num_threads())
        return
    with torch.cuda.device(device):
        scratch = None
        if not shared.keys().isdisjoint(("sums", "total", "found_inf")):
            # From torch's allocator, which keeps it safe for this stream and for graph capture.
            scratch = torch.empty(plan.scratch_doubles, dtype=torch.float64, device=device)
        plan.run(numbers, shared, scratch, torch.cuda.current_stream(device).cuda_stream)
