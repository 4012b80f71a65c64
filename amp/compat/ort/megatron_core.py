"""The optimizers of `megatron.core`."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor

from amp import kernels
from amp.compat.ort.gradients import MasterGradients, grads_of, new_flag, shrink, squared_norm
from amp.compat.ort.modifier import FP16OptimizerModifier
from amp.compat.ort.tensor_parallel import TensorParallel, is_split, ranks_of, spanning
from amp.kernels import table
from amp.torch_internals.tensors import is_sharded

# Our `prepare_grads` does the work of these, so they too must be the ones that we know.
_FOLDED_IN = (
    "_copy_model_grads_to_main_grads",
    "_collect_main_grad_data_for_unscaling",
    "_unscale_main_grads_and_check_for_nan",
)


class MegatronCoreModifier(FP16OptimizerModifier):
    """Unscaling, the overflow check, the norm and clipping.

    Megatron chooses the gradients that count in the norm, and the group that it spans. From 0.19
    on it clips some named parts of a model, its "grad norm groups", by norms of their own.
    """

    library = "megatron"
    replaces: ClassVar[Mapping[str, Sequence[str]]] = {
        "get_grad_norm": [""],
        "clip_grad_norm": ["clip_grad"],
        "prepare_grads": [""],
    }
    reads = (
        "config",
        "is_stub_optimizer",
        "get_parameters",
        "get_grad_stats_parallel_group",
    )

    def __init__(self, optimizer: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        self._given = TensorParallel.from_options(kwargs)
        self._memory = MasterGradients()

    def targets(self) -> Mapping[str, Sequence[str]]:
        optimizer = self.optimizer
        # The distributed optimizer copies shards of buckets, which only it knows.
        if getattr(optimizer, "grad_scaler", None) and hasattr(optimizer, "float16_groups"):
            return self.replaces
        return {name: lists for name, lists in self.replaces.items() if name != "prepare_grads"}

    def obstacle(self) -> str | None:
        if problem := super().obstacle():
            return problem
        for name in _FOLDED_IN if "prepare_grads" in self.targets() else ():
            if problem := self.mismatch(name, [""]):
                return problem
        if not (self._has_parts or hasattr(self.optimizer, "get_main_grads_for_grad_norm")):
            return "it has neither get_grads_for_grad_norm nor get_main_grads_for_grad_norm"
        if self._has_parts and (
            problem := self.mismatch("has_grad_norm_group", ["grad_norm_group"])
        ):
            return problem
        if any(is_sharded(p) or hasattr(p, "__fsdp_param__") for p in self._params()):
            return "its parameters are sharded by FSDP"
        if self._given is not None:
            own = _own_tensor_ranks()
            if len(own) > 1 and own != ranks_of(self._given.group()):
                return (
                    f"Megatron's tensor-parallel group has ranks {sorted(own)}, and that of "
                    "get_tensor_model_parallel_group has others"
                )
            clips_indexer = getattr(self.optimizer.config, "dsa_indexer_clip_grad", None)
            if len(own) == 1 and clips_indexer is not None:
                return "its norms for dsa_indexer_clip_grad would not span the group that you gave"
        return None

    # ---- unscaling ----

    @torch.no_grad()
    def prepare_grads(self) -> bool:
        """Copy to the main gradients, unscale and check in one pass; then update the scale."""
        optimizer = self.optimizer
        with self._timed("optimizer-copy-to-main-grad"):
            grads, outputs = self._scaled_and_main_grads()
        with self._timed("optimizer-unscale-and-check-inf"):
            found = self._unscale(grads, outputs)
        optimizer.grad_scaler.update(found)
        return found

    def _scaled_and_main_grads(self) -> tuple[list[Tensor], list[Tensor]]:
        """Each scaled gradient, and the main gradient that is to get its true value."""
        optimizer = self.optimizer
        halves, widened, in_place = [], [], []
        weights = chain.from_iterable(optimizer.float16_groups)
        mains = chain.from_iterable(optimizer.fp32_from_float16_groups)
        for weight, main in zip(weights, mains, strict=True):
            grad, weight.grad = getattr(weight, "main_grad", weight.grad), None
            if grad is not None and grad.dtype != torch.float32 and not grad.is_sparse:
                halves.append(grad)
                widened.append(main)
                continue
            if grad is not None:
                main.grad = grad.float()
            in_place.append(main)
        for param in chain.from_iterable(optimizer.fp32_from_fp32_groups):
            param.grad = getattr(param, "main_grad", param.grad)
            in_place.append(param)
        singles = grads_of(in_place)
        return halves + singles, self._memory.give(widened) + singles

    def _unscale(self, grads: list[Tensor], outputs: list[Tensor]) -> bool:
        found_inf, scale = self.optimizer.found_inf, self.optimizer.grad_scaler.scale
        found = new_flag(found_inf.device)
        lists = [grads, outputs, None]
        kernels.multi_tensor_apply(table.SCALE, lists, (1, 0), scale=scale.float(), found_inf=found)
        found_inf.copy_(found)
        for group in self._groups():
            dist.all_reduce(found_inf, dist.ReduceOp.MAX, group)
        return bool(found_inf)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        config = self.optimizer.config
        if config.timers is not None:
            config.timers(name, log_level=1).start(barrier=config.barrier_with_L1_time)
        yield
        if config.timers is not None:
            config.timers(name).stop()

    # ---- the norm ----

    def get_grad_norm(self) -> float:
        return self.norm_of(self.counted_grads())

    def clip_grad_norm(self, clip_grad: float) -> float:
        norm, params = self.get_grad_norm(), self._params()
        if not self._has_parts:
            shrink(self._grads(params), norm, clip_grad)
            return norm
        optimizer = self.optimizer
        optimizer.grad_norms_by_group = norms = {}
        if clip_grad > 0:
            names = sys.modules["megatron.core.optimizer.optimizer"].SEPARATE_GRAD_NORM_GROUPS
            # Under the same conditions as Megatron, since other ranks may run its collectives.
            for part in filter(optimizer.has_grad_norm_group, names if params else ()):
                norms[part] = self.norm_of(self.counted_grads(part))
            for part, own_norm in {None: norm, **norms}.items():
                members = [p for p in params if getattr(p, "grad_norm_group", None) == part]
                shrink(self._grads(members), own_norm, clip_grad)
        return norm

    @property
    def _has_parts(self) -> bool:
        return hasattr(self.optimizer, "get_grads_for_grad_norm")

    def counted_grads(self, part: str | None = None) -> list[Tensor]:
        if self._has_parts:
            grads = self.optimizer.get_grads_for_grad_norm(part)
        else:
            grads = self.optimizer.get_main_grads_for_grad_norm()
        if (given := self._unknown_to_megatron()) is None or given.rank() == 0:
            return grads
        split = set(map(id, self._grads(list(filter(is_split, self._params())))))
        return [grad for grad in grads if id(grad) in split]

    def norm_of(self, grads: list[Tensor]) -> float:
        total = squared_norm(grads, self.optimizer.get_loss_scale().device).reshape(1)
        for group in self._groups():
            dist.all_reduce(total, group=group)
        return math.sqrt(total.item())

    def _params(self) -> list[Tensor]:
        return self.optimizer.get_parameters()

    def _grads(self, params: list[Tensor]) -> list[Tensor]:
        config = self.optimizer.config
        apart = getattr(config, "use_precision_aware_optimizer_no_fp8_or_ds_fp8", False)
        grads = (getattr(param, "decoupled_grad" if apart else "grad", None) for param in params)
        return [grad for grad in grads if grad is not None]

    def _groups(self) -> list[Any]:
        own, given = self.optimizer.get_grad_stats_parallel_group(), self._unknown_to_megatron()
        return [own] if given is None else spanning(own, given.group())

    def _unknown_to_megatron(self) -> TensorParallel | None:
        """The caller's group, unless Megatron already counts duplicates once over the same."""
        return self._given if self._given and len(_own_tensor_ranks()) == 1 else None


class MegatronChainModifier(FP16OptimizerModifier):
    """`ChainedOptimizer`, which `get_megatron_optimizer` returns: its members and their norm."""

    library = "megatron"
    replaces: ClassVar[Mapping[str, Sequence[str]]] = {
        "get_grad_norm": [""],
        "_get_grad_norm_for_group": ["grad_norm_group"],
    }
    reads = ("chained_optimizers", "grads_states_parallel_group_is_shared")

    def __init__(self, optimizer: Any, **kwargs: Any) -> None:
        super().__init__(optimizer, **kwargs)
        members = getattr(optimizer, "chained_optimizers", ())
        self._members = [MegatronCoreModifier(member, **kwargs) for member in members]

    def targets(self) -> Mapping[str, Sequence[str]]:
        has_parts = hasattr(self.optimizer, "has_grad_norm_group")
        return self.replaces if has_parts else {"get_grad_norm": self.replaces["get_grad_norm"]}

    def obstacle(self) -> str | None:
        # The layer-wise chain, for one, is Megatron's own and sums its norm over other ranks.
        if problem := super().obstacle():
            return problem
        family = type(self.optimizer).__mro__
        for name in self.targets():
            if next(k for k in family if name in vars(k)).__name__ != "ChainedOptimizer":
                return f"it has a {name} of its own"
        for member in self._unmodified():
            if problem := member.obstacle():
                return f"in its {type(member.optimizer).__name__}, {problem}"
        return None

    def override_function(self) -> None:
        super().override_function()
        for member in self._unmodified():
            member.override_function()
            vars(member.optimizer)["_amp_modified_with"] = self.options

    def get_grad_norm(self) -> float:
        return self._get_grad_norm_for_group(None)

    def _get_grad_norm_for_group(self, grad_norm_group: str | None) -> float:
        members = self._members
        grads = [member.counted_grads(grad_norm_group) for member in members]
        if len(members) > 1 and self.optimizer.grads_states_parallel_group_is_shared():
            return members[0].norm_of(list(chain.from_iterable(grads)))
        return math.hypot(*map(MegatronCoreModifier.norm_of, members, grads))

    def _unmodified(self) -> list[MegatronCoreModifier]:
        return [m for m in self._members if "_amp_modified_with" not in vars(m.optimizer)]


def _own_tensor_ranks() -> set[int]:
    state: Any = sys.modules["megatron.core.parallel_state"]
    group = state.get_tensor_model_parallel_group(check_initialized=False)
    return {dist.get_rank()} if group is None else ranks_of(group)
