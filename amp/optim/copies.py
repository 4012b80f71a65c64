"""The `state_dict` values that are only copies: one for tied weights, and no write unnoticed."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterable
from functools import partial
from itertools import count
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels.prints import differ, fingerprints
from amp.scaling import readback
from amp.torch_internals.tensors import tensors_sharing, version_of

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


class _Watched(NamedTuple):
    alias: Tensor
    version: int
    before: Tensor  # its fingerprint
    users: int  # of its memory, when only the copy and the alias were


class Copies:
    """Those of one model. torch would keep such a write, so one that is lost gets a warning."""

    def __init__(self) -> None:
        self.watched: dict[int, _Watched] = {}
        self._escaped: list[_Watched] = []  # dropped, but their memory lives on, as in `.data`
        self._keys, self._readback, self._warned = count(), readback.Readback(), False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Copies, ()

    def watch(self, copy: Tensor) -> int:
        """It is fingerprinted now and when it is dropped: torch does not count every write."""
        key = next(self._keys)
        if not (self._warned or copy.is_meta or copy.is_inference()) and type(copy) is Tensor:
            alias, before = copy.detach(), fingerprints([copy])[0]
            self.watched[key] = _Watched(alias, version_of(copy), before, tensors_sharing(alias))
            weakref.finalize(copy, self._dropped, key).atexit = False
            readback.at_each_step(self, True)
        return key

    def check(self, keys: list[int]) -> list[int]:
        """Look at those of these copies that someone still holds, and return their keys."""
        held = {key: entry for key in keys if (entry := self.watched.get(key))}
        self._check_versions(list(held.values()))
        return list(held)

    def accept(self, keys: list[int], loaded: Iterable[Any], for_good: bool) -> None:
        """The writes to those of these copies that are `loaded` arrive: so far, or `for_good`."""
        dense = (value for value in loaded if type(value) is Tensor)
        addresses = {value.data_ptr() for value in dense if value.layout is torch.strided}
        for key in keys:
            if (entry := self.watched.get(key)) and entry.alias.data_ptr() in addresses:
                if for_good:
                    del self.watched[key]
                else:
                    now = version_of(entry.alias), fingerprints([entry.alias])[0]
                    self.watched[key] = _Watched(entry.alias, *now, entry.users)

    def deliver(self, wait: bool = False) -> None:
        readback.at_each_step(self, bool(self.watched) and not self._warned)
        self._check_versions(list(self.watched.values()))
        while self._escaped:
            self._compare(self._escaped.pop())

    def _check_versions(self, held: list[_Watched]) -> None:
        self._report(list(map(version_of, map(_alias, held))) != list(map(_version, held)))

    def _dropped(self, key: int) -> None:
        if (entry := self.watched.pop(key, None)) is None:
            return
        if tensors_sharing(entry.alias) > entry.users and not self._warned:
            self._escaped.append(entry)
        else:
            self._compare(entry)

    def _compare(self, entry: _Watched) -> None:
        alias, version, before, _ = entry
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


_alias, _version = attrgetter("alias"), attrgetter("version")
