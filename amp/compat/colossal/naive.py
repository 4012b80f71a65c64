"""`NaiveAMPModel`: a whole module in fp16, with fp32 at its edges."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from amp import casting, kernels
from amp.casting.hooks import CastInputs
from amp.compat.colossal.config import checked_flag
from amp.compat.colossal.parallel import ParallelMode, check_group, resolve_group
from amp.distributed import ddp
from amp.distributed.groups import average_values
from amp.optim.model_hooks import keeping_masters
from amp.torch_internals.distributed import running_ddp


class NaiveAMPModel(nn.Module):
    """Converts `model` in place, norm layers and buffers included, and holds it as `.model`.

    With `sync_buffer`, floating-point buffers are averaged over the group `parallel_mode` before
    each training forward and the first one after `eval()`, unless the forward before it ran under
    `no_sync`. Gradients are not reduced.
    """

    _buffers_may_differ = _ranks_are_in_step = True

    def __init__(
        self,
        model: nn.Module,
        output_to_fp32: bool = True,
        parallel_mode: ParallelMode | dist.ProcessGroup | None = ParallelMode.DATA,
        sync_buffer: bool = True,
    ) -> None:
        super().__init__()
        check_group("parallel_mode", parallel_mode)
        self.output_to_fp32 = checked_flag("output_to_fp32", output_to_fp32)
        self.sync_buffer = checked_flag("sync_buffer", sync_buffer)
        self.parallel_mode: Any = parallel_mode
        conversion = plan_half(model)

        with torch.inference_mode(False), keeping_masters([model], conversion.dtypes, "full"):
            conversion.apply()
        self.model = model
        self.training = model.training
        ddp.watch.start()  # DDP sends the half weights, and the masters have to follow
        casting.ensure_repairs(torch.float16, {param.device.type for param in conversion.dtypes})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        ddp.watch.start()

    def train(self, mode: bool = True) -> NaiveAMPModel:
        self._buffers_may_differ = True
        self._ranks_are_in_step |= mode != self.training
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        wrapper = running_ddp()
        self._sync_buffers(syncs=wrapper is None or wrapper.require_backward_grad_sync)
        args, kwargs = casting.cast_floats((args, kwargs), torch.float16, only=torch.float32)
        output = self.model(*args, **kwargs)
        if self.output_to_fp32:
            return casting.cast_floats(output, torch.float32, only=torch.float16)
        return output

    def _sync_buffers(self, syncs: bool) -> None:
        """Ranks may differ in how many passes they run under `no_sync`, so only the first sends."""
        is_due = self.sync_buffer and (self.training or self._buffers_may_differ)
        if is_due and self._ranks_are_in_step:
            if (group := resolve_group(self.parallel_mode)) is not None:
                # Through .data: the backward of an earlier micro-batch may have saved these.
                buffers = [b.data for b in self.model.buffers() if b.is_floating_point()]
                average_values(buffers, group)
            self._buffers_may_differ = False
        self._buffers_may_differ |= self.training
        self._ranks_are_in_step = syncs


def plan_half(model: nn.Module) -> casting.Conversion:
    """Raise unless `NaiveAMPModel` can take `model`. Nothing is changed."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    for module in model.modules():
        if isinstance(module, NaiveAMPModel):
            raise RuntimeError("This model is already a NaiveAMPModel. Convert each model once.")
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise RuntimeError(
                f"The model is already inside {type(module).__name__}. Convert the bare model "
                "first, and wrap what you get back."
            )
    half = torch.float16
    plan = casting.plan_conversion(
        [model],
        dtype=half,
        keep_batchnorm_fp32=False,
        output_dtype=None,
        use_lists=False,
    )
    for device in {param.device for param in plan.dtypes}:
        kernels.backend(device)  # may warn, and a warning can be an error
    return replace(
        plan,
        # An fp32 buffer would promote activations, and the next pipeline stage expects fp16.
        buffer_dtypes=dict.fromkeys(plan.buffer_dtypes, half),
        new_hooks=[entry for entry in plan.new_hooks if not isinstance(entry[1], CastInputs)],
    )
