"""Keeps the learning rate out of a capture."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any, NoReturn

from torch.optim.lr_scheduler import LRScheduler

from amp.scaling import interludes

_READS = "it reads the learning rate, which a replay would not follow. Read it outside the step"


class _Hidden:
    """Stands in a group for its learning rate."""

    def __init__(self, refuse: Callable[[str], NoReturn]) -> None:
        self._refuse = refuse

    def _read(self, *_: Any) -> NoReturn:
        self._refuse(_READS)

    __float__ = __bool__ = __format__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _read
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = _read
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rpow__ = _read


@contextmanager
def kept_outside(optimizers: Sequence[Any], refuse: Callable[[str], NoReturn]) -> Iterator[None]:
    """The `step` of torch's schedulers becomes an interlude, and any other use is refused."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    hidden = _Hidden(refuse)

    def step(scheduler: Any, own: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        interludes.interlude(lambda args, kwargs: own(scheduler, *args, **kwargs), args, kwargs)

    def get_last_lr(scheduler: Any, own: Callable[..., Any]) -> Any:
        return refuse(_READS) if interludes.this_thread.put_aside else own(scheduler)

    with ExitStack() as undo:
        for kind in set(_with_subclasses(LRScheduler)):
            for method in (step, get_last_lr):
                if (own := vars(kind).get(method.__name__)) is not None:
                    undo.callback(setattr, kind, method.__name__, own)
                    setattr(kind, method.__name__, partialmethod(method, own))
        for group in groups:
            undo.callback(group.update, dict(group))
            group["lr"] = hidden
        before = [list(map(id, group.values())) for group in groups]
        yield
        if before != [list(map(id, group.values())) for group in groups]:
            refuse("it sets a value in optimizer.param_groups. Set it outside the step")


def _with_subclasses(kind: Any) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _with_subclasses(subclass)
