"""`group["step"]`, where Apex keeps the step count. Ours is in each parameter's state."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from amp.optim.rules import Batch, Rule
from amp.scaling import readback


class _Shown(int):
    """A count that we put into a group, as opposed to one that the script did."""


def show(states: dict[Tensor, Any], group: Any) -> None:
    """Put the highest count of the group's parameters into it, without waiting for a GPU."""
    counts = [
        state["step"] for param in group["params"] if "step" in (state := states.get(param, ()))
    ]
    if not counts:
        return
    if len({count.device for count in counts}) > 1:
        counts = [count.to(group["params"][0].device) for count in counts]
    count = torch.stack(counts).max()
    if readback.is_free_to_read(count):
        group["step"] = _Shown(count)
    else:
        group["step"] = count.int()
        group["step"].amp_shown = True


def take_write(states: dict[Tensor, Any], group: Any) -> None:
    """A count that the script wrote goes to every parameter."""
    count = group.get("step")
    if count is None or isinstance(count, _Shown) or hasattr(count, "amp_shown"):
        return
    for param in group["params"]:
        step = torch.full([], float(count), dtype=torch.float32, device=param.device)
        states.setdefault(param, {})["step"] = step
    show(states, group)


class CountsInGroup(Rule):
    def apply(self, states: dict[Tensor, Any], group: Any, batch: Batch) -> None:
        take_write(states, group)
        self.update(states, group, batch._replace(states=list(map(states.get, batch.params))))
        show(states, group)

    def update(self, states: dict[Tensor, Any], group: Any, batch: Batch) -> None:
        super().apply(states, group, batch)
