"""The private parts of torch that `amp.train_step` needs."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _modules
from torch.utils._python_dispatch import TorchDispatchMode

from amp.torch_internals import optimizers

_C: Any = torch._C
_hook_tables = attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")

children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
weights_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
UNSAVED_BUFFERS = "_non_persistent_buffers_set"  # an attribute of every module

# Hooks that run around every module.
GLOBAL_MODULE_HOOKS = (
    _modules._global_forward_pre_hooks,
    _modules._global_forward_hooks,
    _modules._global_backward_pre_hooks,
    _modules._global_backward_hooks,
)


class OpListener(TorchDispatchMode):
    """Hears the ops of its thread and of their backward, and lets compiled code stay compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def written_by(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Those of its arguments that it writes to."""
    declared = op._schema.arguments if hasattr(op, "_schema") else ()
    given = dict(zip(map(attrgetter("name"), declared), args, strict=False), **kwargs)
    return [given.get(each.name) for each in declared if each.is_write]


def accumulating_leaf() -> Tensor | None:
    """The tensor whose `.grad` autograd is writing on this thread."""
    return getattr(_C._current_autograd_node(), "variable", None)


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return _C._autograd._get_sequence_nr()


def is_in_node_before(number: int) -> bool:
    """Whether this thread is in the backward of an older node."""
    node = _C._current_autograd_node()
    return node is not None and node._sequence_nr() < number


def gradient_hooks(tensors: list[Tensor]) -> list[int]:
    """The keys of them all."""
    tables = chain.from_iterable(map(_hook_tables, tensors))
    return list(chain.from_iterable(filter(None, tables)))


def has_users_step_hooks(optimizer: Any) -> bool:
    has_global = sum(map(len, optimizers._GLOBAL_HOOKS)) > optimizers.QuietHook.count
    return has_global or any(optimizers._own_hooks(optimizer))


def borrowed(tensor: Tensor) -> Tensor:
    """The same memory, in a tensor that does not keep the allocator from handing it out again."""
    owner, device = tensor.untyped_storage(), tensor.device
    memory = _C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    blank = torch.empty(0, dtype=tensor.dtype, device=device)
    return blank.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """After a capture that CUDA has broken off. Newer versions of torch have done it themselves."""
    with contextlib.suppress(RuntimeError):
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)  # only a graph whose capture has ended does that


def compiler_has_graphs() -> bool:
    """Each time that it warms one up or captures one, it frees all of cuBLAS's workspaces."""
    trees = sys.modules.get("torch._inductor.cudagraph_trees")
    return trees is not None and bool(getattr(trees.local, "tree_manager_containers", None))


def kernel_choices() -> tuple[Any, ...]:
    """The process's settings that decide which kernel an op runs."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    return (
        _C._get_fp32_precision_getter("cuda", "matmul"),
        _C._get_fp32_precision_getter("cuda", "conv"),
        cuda.matmul.allow_fp16_reduced_precision_reduction,
        cuda.matmul.allow_bf16_reduced_precision_reduction,
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
        torch.are_deterministic_algorithms_enabled(),
    )
