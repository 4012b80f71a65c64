"""The `FP16_Optimizer` class of Megatron-LM 1."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from amp import kernels
from amp.compat.ort.gradients import any_not_finite, grads_of, shrink
from amp.compat.ort.modifier import FP16OptimizerModifier
from amp.compat.ort.tensor_parallel import TensorParallel, is_split, spanning
from amp.torch_internals.distributed import in_process_group


class LegacyMegatronLMModifier(FP16OptimizerModifier):
    """The overflow check and clipping. Groups that the caller leaves out are Megatron's own."""

    library = "megatron"
    replaces: ClassVar[Mapping[str, Sequence[str]]] = {
        "_check_overflow": [""],
        "clip_master_grads": ["max_norm, norm_type=2"],
    }
    reads = ("optimizer", "overflow", "fp16_groups", "fp32_from_fp32_groups")

    def __init__(self, optimizer: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        self._given = TensorParallel.from_options(kwargs)

    def _check_overflow(self) -> bool:
        optimizer = self.optimizer
        params = [p for g in (*optimizer.fp16_groups, *optimizer.fp32_from_fp32_groups) for p in g]
        found = any_not_finite(grads_of(params), _device(params))
        # If nobody says which ranks share the model, every rank is the safe answer.
        for group in self._parallel()[1] or ([None] if in_process_group() else []):
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
        optimizer.overflow = bool(found)
        return optimizer.overflow

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> float:
        """The norm before clipping, or -1 after an overflow."""
        if self.optimizer.overflow:
            return -1
        params = [p for group in self.optimizer.optimizer.param_groups for p in group["params"]]
        rank, groups = self._parallel()
        counted = grads_of(param for param in params if rank == 0 or is_split(param))
        norm = _norm(counted, float(norm_type), groups, _device(params))
        shrink(grads_of(params), norm, float(max_norm))
        return norm

    def _parallel(self) -> tuple[int, list[Any]]:
        """This rank among those that duplicate parameters, and the groups that share the model."""
        if not in_process_group():
            return 0, []
        mpu: Any = sys.modules.get("megatron.mpu")
        if self._given is not None:
            rank, group = self._given.rank(), self._given.group()
            return rank, [group] if mpu is None else spanning(mpu.get_model_parallel_group(), group)
        if mpu is None:
            return 0, []
        get_rank = getattr(mpu, "get_tensor_model_parallel_rank", None)
        return (get_rank or mpu.get_model_parallel_rank)(), [mpu.get_model_parallel_group()]


def _norm(grads: list[Tensor], order: float, groups: list[Any], device: torch.device) -> float:
    if order == math.inf:
        # A maximum over ranks may drop a NaN, but not an inf.
        total = kernels.max_norm(grads).total.nan_to_num(math.inf, math.inf)
    elif order == 2:
        total = kernels.l2norm(grads).total.square()
    else:
        powers = (torch.linalg.vector_norm(g, order).double().to(device) ** order for g in grads)
        total = sum(powers, torch.zeros([], dtype=torch.float64, device=device))
    total = total.to(device)
    for group in groups:
        dist.all_reduce(total, dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, group)
    return total.item() if order == math.inf else total.item() ** (1 / order)


def _device(params: Sequence[Tensor]) -> torch.device:
    return params[0].device if params else torch.device("cpu")
