"""Work that must run in Python on every step, even when the step is replayed from CUDA graphs."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any


class _Thread(threading.local):
    # While `amp.train_step` captures: takes an interlude in place of running it.
    put_aside: Callable[..., None] | None = None


this_thread = _Thread()


def interlude(action: Callable[..., Any], *args: Any) -> Any:
    """Call `action` now, or during a capture have each replay call it at this point.

    It then gets the replay's values in the tensors among `args`, and must not keep those.
    """
    return action(*args) if this_thread.put_aside is None else this_thread.put_aside(action, *args)
