"""Apex's DistributedDataParallel, on torch's.

torch averages the one backward that follows a forward of the wrapper. Apex averages every
backward that reaches the parameters, so what torch's buckets have not carried is sent at its end.
"""

# No postponed annotations: torch compares those of a communication hook with its own classes.

import inspect
import warnings
import weakref
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from amp.compat.apex.collectives import through_flat_buffers
from amp.torch_internals.apex import after_this_backward

__all__ = ["DistributedDataParallel"]

_requires_grad = attrgetter("requires_grad")
_TorchDDP = nn.parallel.DistributedDataParallel
# Apex leaves buffers alone. torch 2.13 renamed the option.
_SYNC_BUFFERS = next(
    name
    for name in ("forward_sync_buffers", "broadcast_buffers")
    if name in inspect.signature(_TorchDDP).parameters
)


@dataclass
class _Average:
    """How one buffer is reduced."""

    in_fp32: bool
    predivide: float
    by_world_size: bool

    def start(self, buffer: Tensor) -> torch.futures.Future[Tensor]:
        wire = buffer.float() if self.in_fp32 and buffer.element_size() < 4 else buffer
        if self.predivide != 1:
            wire.div_(self.predivide)

        def finish(summed: torch.futures.Future[Any]) -> Tensor:
            summed.wait()  # raises if the collective failed
            if self.by_world_size:
                wire.div_(dist.get_world_size() / self.predivide)
            return buffer if wire is buffer else buffer.copy_(wire)

        return dist.all_reduce(wire, async_op=True).get_future().then(finish)


@dataclass
class _Backward:
    # Positions of the parameters with a gradient that no other rank has seen.
    unsent: set[int] = field(default_factory=set)
    went_through_buckets: bool = False


@dataclass
class _FirstIteration:
    """torch's buckets suit a loop with one forward, and one backward that reaches everything."""

    forwards: int = 0
    backwards: int = 0  # a reentrant checkpoint adds one
    reached: int = 0


class DistributedDataParallel(_TorchDDP):
    """Call `amp.initialize` first, and wrap the model that it returns.

    Sending overlaps with backward from the second iteration on, if the first had one forward, and
    one backward through every parameter. `delay_allreduce=True` never overlaps, and so takes a
    loop that changes.
    """

    averages_every_backward = True  # read by amp.distributed, which would do so otherwise

    def __init__(
        self,
        module: nn.Module,
        message_size: float = 10000000,
        delay_allreduce: bool = False,
        shared_param: bool | None = None,
        allreduce_trigger_params: Any = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Any = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is gone, as in Apex. Pass delay_allreduce=True instead.")
        predivide = gradient_average_split_factor or gradient_predivide_factor
        if not (message_size > 0 and predivide > 0):
            raise ValueError("message_size and gradient_predivide_factor must be above 0.")
        _warn_of_no_effect(
            allreduce_trigger_params=allreduce_trigger_params is not None,
            retain_allreduce_buffers=retain_allreduce_buffers,
            num_allreduce_streams=num_allreduce_streams != 1,
            allreduce_communicators=allreduce_communicators is not None,
            prof=prof,
        )
        width = min((param.element_size() for param in module.parameters()), default=4)
        options: dict[str, Any] = {
            _SYNC_BUFFERS: False,
            "bucket_cap_mb": message_size * width / 2**20,
        }
        super().__init__(module, **options)
        self.delay_allreduce = bool(delay_allreduce)
        self._average = _Average(allreduce_always_fp32, predivide, gradient_average)
        self._listen()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._listen()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_comm_hooks": []}

    def _listen(self) -> None:
        self._backward = _Backward()
        self._first = None if self.delay_allreduce else _FirstIteration()
        self._buckets_wait = False
        self._trained: list[nn.Parameter] = []
        self._frozen = list(self.module.parameters())
        # Python cannot collect a cycle through torch's hooks.
        self.register_comm_hook(weakref.ref(self), _send_bucket)
        self._watch_trainable()

    def _watch_trainable(self) -> None:
        for param in filter(_requires_grad, self._frozen):
            hook = partial(_note_gradient, weakref.ref(self), len(self._trained))
            param.register_post_accumulate_grad_hook(hook)
            self._trained.append(param)
        self._frozen = [param for param in self._frozen if not param.requires_grad]

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if any(map(_requires_grad, self._frozen)):  # torch's buckets have no room for it
            self._watch_trainable()
            self._first, self.delay_allreduce = None, True
        sends = torch.is_grad_enabled() and self.require_backward_grad_sync
        if self._first is not None and sends:
            self._follow_first_iteration(self._first)
        if self.delay_allreduce or self._first is not None:
            self.require_forward_param_sync = False  # torch's sign that its buckets are waiting
            return self.module(*inputs, **kwargs)
        self._buckets_wait |= sends
        return super().forward(*inputs, **kwargs)

    def _follow_first_iteration(self, first: _FirstIteration) -> None:
        if not first.backwards:
            first.forwards += 1
            return
        is_odd = first != _FirstIteration(forwards=1, backwards=1, reached=len(self._trained))
        anywhere = torch.tensor([is_odd], dtype=torch.int32, device=self.device)
        dist.all_reduce(anywhere)
        self._first, self.delay_allreduce = None, bool(anywhere)

    def disable_allreduce(self) -> None:
        self.require_backward_grad_sync = False

    def enable_allreduce(self) -> None:
        self.require_backward_grad_sync = True

    def _send_the_rest(self) -> None:
        if self._buckets_wait:
            raise RuntimeError(
                "This backward has not reached every parameter, as that of the first iteration "
                "did. For a loop that changes, pass delay_allreduce=True."
            )
        unsent = self._backward.unsent
        if not (unsent and self.require_backward_grad_sync):
            return
        if self._first is not None:
            self._first.backwards += 1
        if not self._backward.went_through_buckets:
            params = self._used_on_any_rank(unsent)
            for param in params:
                if param.grad is None:
                    param.grad = torch.zeros_like(param)
            grads: list[Any] = [param.grad for param in params]
            through_flat_buffers(grads, lambda flat: self._average.start(flat).wait())
        self._backward = _Backward()

    def _used_on_any_rank(self, here: set[int]) -> list[nn.Parameter]:
        marks = [i in here and param.grad is not None for i, param in enumerate(self._trained)]
        used = torch.tensor(marks, dtype=torch.int32).to(self.device, non_blocking=True)
        dist.all_reduce(used)
        if all(marks):  # the answer is known, so the host need not wait for it
            return self._trained
        return [param for param, count in zip(self._trained, used.tolist(), strict=True) if count]


def _note_gradient(reference: Any, index: int, param: Tensor) -> None:
    if (wrapper := reference()) is not None:
        wrapper._backward.unsent.add(index)
        if wrapper._first is not None and wrapper.require_backward_grad_sync:
            wrapper._first.reached += 1
        # The first of these does the work. A flag would stay set after a backward that raised.
        after_this_backward(wrapper._send_the_rest)


def _send_bucket(reference: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    wrapper, buffer = reference(), bucket.buffer()
    wrapper._buckets_wait = not bucket.is_last()
    if wrapper.require_backward_grad_sync:
        wrapper._backward.went_through_buckets = True
        return wrapper._average.start(buffer)
    # disable_allreduce() came between forward and backward.
    unchanged: Any = torch.futures.Future(devices=None if buffer.is_cpu else [buffer.device])
    unchanged.set_result(buffer)
    return unchanged


def _warn_of_no_effect(**given: bool) -> None:
    if names := [name for name, is_given in given.items() if is_given]:
        warnings.warn(
            f"No effect: {', '.join(names)}. torch's DistributedDataParallel manages the buckets "
            "and streams here, and torch.profiler shows them.",
            stacklevel=3,
        )
