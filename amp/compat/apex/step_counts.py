"""`group["step"]`, where Apex keeps the step count. Ours is in each parameter's state."""

from __future__ import annotations

from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from amp.kernels.apply import present
from amp.optim.rules import Batch, Rule
from amp.scaling import readback
from amp.torch_internals.tensors import version_of

States = dict[Tensor, Any]


class _Shown(int):
    """A count that we put into a group, as opposed to one that the script did."""


def _was_written(count: Any) -> bool:
    if not hasattr(count, "amp_shown"):
        return not (count is None or isinstance(count, _Shown))
    # A copy of the optimizer has another tensor, whose version says nothing.
    return count.amp_shown == id(count) and version_of(count) > 0


class CountsInGroup(Rule):
    always_tensor = False  # of shape [1]; else only where reading the count would wait

    def apply(self, states: States, group: Any, batch: Batch) -> None:
        self.take_write(states, group)
        self.update(states, group, batch._replace(states=list(map(states.get, batch.params))))
        self.show(states, group)

    def update(self, states: States, group: Any, batch: Batch) -> None:
        super().apply(states, group, batch)

    def show(self, states: States, group: Any) -> None:
        """Put the highest count of the group's parameters into it, without waiting for a GPU."""
        started = filter(None, map(states.get, group["params"]))
        if not (counts := present(list(map(methodcaller("get", "step"), started)))):
            return
        if len(set(map(Tensor.get_device, counts))) > 1:
            counts = [count.to(group["params"][0].device) for count in counts]
        count = torch.stack(counts).max()
        if readback.is_free_to_read(count) and not self.always_tensor:
            group["step"] = _Shown(count)
            return
        with torch.inference_mode(False):
            group["step"] = (count.reshape(1) if self.always_tensor else count).int()
        group["step"].amp_shown = id(group["step"])

    def take_write(self, states: States, group: Any) -> None:
        """A count that the script wrote, in place too, goes to every parameter."""
        if not _was_written(count := group.get("step")):
            return
        for param in group["params"]:
            step = torch.empty([], dtype=torch.float32, device=param.device)
            step.fill_(count.reshape(()) if isinstance(count, Tensor) else count)
            states.setdefault(param, {})["step"] = step
        self.show(states, group)
