"""The `state_dict` values that are only copies: one for tied weights, and no write unnoticed."""

from __future__ import annotations

import warnings
import weakref
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from amp.kernels.prints import differ, fingerprints
from amp.scaling import readback
from amp.torch_internals.tensors import version_of

# By the id of a tensor: its latest copy, while that lives, and that one's key.
_latest: dict[int, tuple[weakref.ref[Tensor], str]] = {}


def put_once(state: dict[str, Any], key: str, tensor: Tensor, copy: Tensor) -> bool:
    """Put `copy` into `state`, unless that has one of `tensor` already. Then both keys share it."""
    reference, earlier_key = _latest.get(id(tensor), (None, key))
    earlier = None if reference is None else reference()
    is_here = state.get(earlier_key) is earlier
    # The values are compared because a dict that is filled twice holds those of two moments.
    if is_here and isinstance(earlier, Tensor) and (copy.is_meta or torch.equal(earlier, copy)):
        state[key] = earlier
        return False
    state[key] = copy
    _latest[id(tensor)] = weakref.ref(copy, partial(_latest.pop, id(tensor))), key
    return True


class Copies:
    """Those of one model. torch would keep such a write, so one that is lost gets a warning."""

    def __init__(self) -> None:
        self.watched: dict[int, tuple[Tensor, int, Tensor]] = {}
        self._keys, self._readback, self._warned = count(), readback.Readback(), False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Copies, ()

    def watch(self, copy: Tensor) -> int:
        """It is fingerprinted now and when it is dropped: torch does not count every write."""
        key = next(self._keys)
        if not (self._warned or copy.is_meta or copy.is_inference()) and type(copy) is Tensor:
            self.watched[key] = copy.detach(), version_of(copy), fingerprints([copy])[0]
            weakref.finalize(copy, self._dropped, key).atexit = False
        return key

    def check(self, keys: list[int]) -> list[int]:
        """Look at those of these copies that someone still holds, and return their keys."""
        held = {key: entry for key in keys if (entry := self.watched.get(key))}
        self._report(any(version_of(alias) != version for alias, version, _ in held.values()))
        return list(held)

    def _dropped(self, key: int) -> None:
        alias, version, before = self.watched.pop(key)
        if not (self._warned or readback.capturing(alias.device)):
            changed = differ(fingerprints([alias]), [before]) | (version_of(alias) != version)
            self._readback.post([changed], self._report)

    def _report(self, written: Tensor | bool) -> None:
        if written and not self._warned:
            self._warned = True
            warnings.warn(
                "A value of model.state_dict() was written to, but it is an fp32 copy of a half "
                "tensor, so the model has not changed. Use load_state_dict to change it, and "
                "amp.EMA for a moving average.",
                stacklevel=2,
            )
