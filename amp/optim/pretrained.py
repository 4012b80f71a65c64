"""Makes transformers' `save_pretrained` note the dtype of what it saves.

It notes `model.dtype`, and `from_pretrained` rounds to that. So fp32 masters would come back as
half weights.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

# Given a model, and the state that is saved in place of its own. None leaves the call alone.
DtypeOfFile = Callable[[nn.Module, Mapping[str, Any] | None], torch.dtype | None]


def base_class() -> Any:
    """That of transformers' models, without importing it where nobody has."""
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)


def follow(dtype_of_file: DtypeOfFile) -> None:
    """Once and for good, since a model's own hooks outlast `amp.reset` too."""
    base = base_class()
    if base is None or hasattr(base.save_pretrained, "amp_notes_dtype"):
        return
    save, signature = base.save_pretrained, inspect.signature(base.save_pretrained)

    @functools.wraps(save)
    def save_pretrained(model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        state = signature.bind_partial(model, *args, **kwargs).arguments.get("state_dict")
        dtype = dtype_of_file(model, state)
        if dtype is None:
            return save(model, *args, **kwargs)
        with _claiming(model, dtype):
            return save(model, *args, **kwargs)

    vars(save_pretrained)["amp_notes_dtype"] = True
    base.save_pretrained = save_pretrained


@contextmanager
def _claiming(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """`dtype` is a property, so only the class can override it."""
    kind: Any = type(model)
    own, usual = vars(kind).get("dtype"), kind.dtype
    kind.dtype = property(lambda each: dtype if each is model else usual.__get__(each))
    try:
        yield
    finally:
        if own is None:
            del kind.dtype
        else:
            kind.dtype = own
