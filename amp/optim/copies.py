"""Notices a write into a `state_dict` value that is only a copy of its weight."""

from __future__ import annotations

import warnings
import weakref
from itertools import count

from torch import Tensor

from amp.kernels.prints import differ, fingerprints
from amp.scaling import readback
from amp.torch_internals.tensors import version_of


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
