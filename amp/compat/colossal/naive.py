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
from amp.optim.model_hooks import keeping_masters


class NaiveAMPModel(nn.Module):
    """Converts `model` in place, norm layers and buffers included, and holds it as `.model`.

    With `sync_buffer`, floating-point buffers are averaged over the group `parallel_mode` before
    each training forward and the first one after `eval()`. Gradients are not reduced.
    """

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
        self._buffers_may_differ = True
        casting.ensure_repairs(torch.float16, {param.device.type for param in conversion.dtypes})

    def train(self, mode: bool = True) -> NaiveAMPModel:
        self._buffers_may_differ = True
        return super().train(mode)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.sync_buffer and (self.training or self._buffers_may_differ):
            self._average_buffers()
            self._buffers_may_differ = False
        args, kwargs = casting.cast_floats((args, kwargs), torch.float16, only=torch.float32)
        output = self.model(*args, **kwargs)
        if self.output_to_fp32:
            return casting.cast_floats(output, torch.float32, only=torch.float16)
        return output

    def _average_buffers(self) -> None:
        group = resolve_group(self.parallel_mode)
        if group is None:
            return
        # Through .data: the backward of an earlier micro-batch may have saved these tensors.
        buffers = [buffer.data for buffer in self.model.buffers() if buffer.is_floating_point()]
        if not buffers:
            return
        # In fp32: a sum over ranks overflows fp16 long before the mean does.
        flat = torch.cat([buffer.reshape(-1).to(buffers[0].device) for buffer in buffers]).float()
        dist.all_reduce(flat, group=group)
        flat /= dist.get_world_size(group)
        for buffer, mean in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
            buffer.copy_(mean.view(buffer.shape))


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
