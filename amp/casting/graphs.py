"""Lets `torch.cuda.make_graphed_callables` take an initialized model.

It refuses a module that has hooks. So ours step aside for the capture, and afterwards run around
the graph, which therefore has to be captured on what they would hand it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any

import torch
from torch import Tensor, nn

from amp import kernels
from amp.casting import flags, hooks
from amp.casting.operands import Args
from amp.kernels.apply import present
from amp.torch_internals import casting as internals


def taking_hooks(make: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(make)
    def make_graphed_callables(callables: Any, sample_args: Any, *args: Any, **kwargs: Any) -> Any:
        several = isinstance(callables, tuple)
        listed = callables if several else (callables,)
        samples = list(sample_args if several else [sample_args])
        with contextlib.ExitStack() as stack:
            for index, module in enumerate(listed[: len(samples)]):
                if isinstance(module, nn.Module):
                    samples[index] = stack.enter_context(_ready(module, samples[index]))
            result = make(callables, tuple(samples) if several else samples[0], *args, **kwargs)
        follow(module for module in listed if isinstance(module, nn.Module))
        return result

    return make_graphed_callables


@contextlib.contextmanager
def _ready(module: nn.Module, sample: Args) -> Iterator[Args]:
    with contextlib.ExitStack() as stack:
        for hook in stack.enter_context(internals.without_forward_hooks(module, _is_ours)):
            if isinstance(owner := getattr(hook, "__self__", None), hooks.Hooks):
                sample = (owner.before(module, sample, {}) or (sample,))[0]
                owner.after(module, sample, None)
            if isinstance(owner, hooks.KeepFp32):
                stack.enter_context(_running_within(module, flags.disable_casts()))
            elif isinstance(owner, hooks.AutoForward):
                autocast = torch.autocast("cuda", owner.dtype, cache_enabled=False)
                stack.enter_context(_running_within(module, autocast))
        yield sample


def _is_ours(hook: object) -> bool:
    return type(getattr(hook, "__self__", hook)).__module__.startswith("amp.")


@contextlib.contextmanager
def _running_within(module: nn.Module, block: Callable[[Any], Any]) -> Iterator[None]:
    own = vars(module).get("forward")
    module.forward = forward = block(module.forward)
    try:
        yield
    finally:
        if vars(module).get("forward") is forward:  # the capture has failed
            del module.forward
            vars(module).update({"forward": own} if own else {})


def is_graphed(module: nn.Module) -> bool:
    return getattr(vars(module).get("forward"), "__qualname__", "").startswith(
        "make_graphed_callables."
    )


def follow(modules: Iterable[nn.Module]) -> None:
    """Autograd would keep a graph's own memory as `.grad`, which the next replay overwrites."""
    for module in filter(is_graphed, modules):
        if not hasattr(module.forward, "amp_copies_gradients"):
            module.forward = _copying_gradients(module.forward)


def _copying_gradients(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if (node := internals.graphed_node(output)) is not None:
            node.register_hook(_copies)
        return output

    vars(run)["amp_copies_gradients"] = True
    return run


def _copies(grads: tuple[Tensor | None, ...], _: Any) -> tuple[Tensor | None, ...]:
    originals = present(grads)
    if all(map(torch.is_floating_point, originals)) and not any(
        map(getattr, originals, repeat("is_sparse"))
    ):
        copies = list(map(torch.empty_like, originals))
        kernels.scale(originals, copies, 1)
    else:
        copies = list(map(Tensor.clone, originals))
    return tuple(map(dict(zip(map(id, originals), copies, strict=True)).get, map(id, grads)))
