"""Moments in 8 bits, outside the kernels.

In an optimizer's state, `exp_avg` is the two tensors `exp_avg_codes` and `exp_avg_scales`, of this
rank's part. In a checkpoint it is one `Coded`, under its own name. Where a state has both forms,
as after an interrupt, the plain name counts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import codes as coding
from amp.kernels.formats import Stream
from amp.torch_internals import stand_ins
from amp.torch_internals.tensors import ignoring_subclasses, local

# The state that can be coded, and whether it has a sign.
SIGNED = {"exp_avg": True, "exp_avg_sq": False, "momentum_buffer": True}

Block = tuple[tuple[int, ...], Sequence[int]]  # offsets and shape
Index = tuple[slice, ...]


def overlap(one: Block, other: Block) -> tuple[Index, Index] | None:
    """What two blocks of a tensor share, as an index into each."""
    in_one, in_other = [], []
    for begin, size, start, length in zip(*one, *other, strict=True):
        low, high = max(begin, start), min(begin + size, start + length)
        if low >= high:
            return None
        in_one.append(slice(low - begin, high - begin))
        in_other.append(slice(low - start, high - start))
    return tuple(in_one), tuple(in_other)


class Piece(NamedTuple):
    """A block of a tensor: all of it, or one rank's shard."""

    offsets: tuple[int, ...]
    codes: Tensor
    scales: Tensor

    @property
    def block(self) -> Block:
        return self.offsets, self.codes.shape

    def changed_by(self, change: Callable[[Tensor], Tensor]) -> Piece:
        return Piece(self.offsets, change(self.codes), change(self.scales))


class _Decoding(Tensor):
    """An 8-bit moment, or a view of one. It has no memory of its own."""

    moment: Coded

    __torch_function__ = stand_ins.NO_TORCH_FUNCTION

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Coded({self.float()!r})"

    def _changed_by(self, change: Callable[[Tensor], Tensor]) -> _Decoding:
        raise NotImplementedError

    def _part_of(self, whole: Tensor) -> Tensor:
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def float(self) -> Tensor:
        return self.clone()

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """Any dtype gives a plain tensor, which is how torch's own optimizers come to load it."""
        decodes = any(isinstance(x, torch.dtype | Tensor) for x in (*args, *kwargs.values()))
        return Tensor.to(self.float() if decodes else self, *args, **kwargs)

    def share_memory_(self) -> Any:
        self._changed_by(Tensor.share_memory_)
        return self

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self, kwargs, aten = args[0], kwargs or {}, torch.ops.aten
        device, is_fp32 = kwargs.get("device"), kwargs.get("dtype") in (None, torch.float32)
        if op in (aten.detach.default, aten.alias.default):
            return self._changed_by(Tensor.detach)
        if op in (aten.clone.default, stand_ins.CONVERT) and is_fp32 and isinstance(self, Coded):
            return self._changed_by(lambda t: t.to(device, copy=True))
        if op is aten.new_empty.default and is_fp32 and tuple(args[1]) == self.shape:
            # torch's async_save makes its copy so, and then sets that one's attributes.
            return self._changed_by(lambda t: torch.empty_like(t, device=device))
        if op is aten.view.dtype:
            raise TypeError("An 8-bit moment has no fp32 bits to view. Call .float() first.")
        if op.is_view and (result := op.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # in inference mode, ops that may copy come whole, such as `to`
        if op.is_view:
            outline = self._part_of(torch.empty(self.moment.shape, device="meta"))
            views = op(outline, *args[1:], **kwargs)
            return stand_ins.map_only(Tensor, partial(_View, self.moment), views)
        return _on_values(op, args, kwargs)


class Coded(_Decoding):
    """Reads as fp32, and is kept and saved in 8 bits. docs/checkpoints.md gives the format."""

    signed: bool
    pieces: list[Piece]

    def __new__(cls, shape: Sequence[int], signed: bool, pieces: Iterable[Any]) -> Coded:
        pieces = list(map(Piece._make, pieces))
        for offsets, codes, scales in pieces:
            found = codes.dtype, scales.dtype, len(offsets), scales.shape
            if found != (torch.uint8, torch.uint8, len(shape), (coding.groups_in(codes.numel()),)):
                raise ValueError(
                    f"The codes and scales of an 8-bit moment of shape {tuple(shape)} do not fit "
                    "together. Restore the checkpoint from a copy."
                )
        device = pieces[0].codes.device if pieces else torch.device("cpu")
        self = stand_ins.without_memory(cls, torch.empty(shape, device="meta"), device)
        self.signed, self.pieces = signed, pieces
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Coded, (tuple(self.shape), self.signed, list(map(tuple, self.pieces)))

    def __deepcopy__(self, memo: Any) -> Coded:
        return self._changed_by(Tensor.clone)

    @property
    def moment(self) -> Coded:  # type: ignore[override]
        return self

    def _changed_by(self, change: Callable[[Tensor], Tensor]) -> Coded:
        return Coded(self.shape, self.signed, [piece.changed_by(change) for piece in self.pieces])

    def float(self) -> Tensor:
        return self._block((0,) * self.dim(), self.shape, torch.float32)

    @ignoring_subclasses
    def values_for(self, param: Tensor, dtype: torch.dtype) -> Tensor:
        """Laid out and sharded like `param`."""
        values = torch.empty_like(param, dtype=dtype, requires_grad=False)
        local(values).copy_(self._block(stand_ins.offsets_of(param), local(param).shape, dtype))
        return values

    def _block(self, offsets: tuple[int, ...], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if piece := self.piece_at(offsets, shape):
            return coding.unpack(piece.codes, piece.scales, self.signed, dtype)
        values, filled = torch.empty(shape, dtype=dtype, device=self.device), 0
        for piece in self.pieces:
            if shared := overlap(piece.block, (offsets, shape)):
                decoded = coding.unpack(piece.codes, piece.scales, self.signed, dtype)
                filled += values[shared[1]].copy_(decoded[shared[0]]).numel()
        if filled != values.numel():
            raise ValueError(
                f"The pieces of an 8-bit moment of shape {tuple(self.shape)} do not add up to it. "
                "Restore the checkpoint from a copy."
            )
        return values

    def piece_at(self, offsets: tuple[int, ...], shape: Sequence[int]) -> Piece | None:
        return next((p for p in self.pieces if p.block == (offsets, shape)), None)

    def _assign(self, values: Tensor) -> None:
        for piece in self.pieces:
            if shared := overlap(piece.block, ((0,) * self.dim(), self.shape)):
                coding.pack(values[shared[1]], piece.codes, piece.scales, self.signed)


class _View(_Decoding):
    """With one, torch's tools cut a moment into shards, or fill it from them."""

    def __new__(cls, moment: Coded, like: Tensor) -> _View:
        self = stand_ins.without_memory(cls, like, moment.device)
        self.moment = moment
        return self

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.float().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.float()

    def _changed_by(self, change: Callable[[Tensor], Tensor]) -> _View:
        return _View(self.moment._changed_by(change), self)


def _on_values(op: Any, args: Any, kwargs: Any) -> Any:
    """Run `op` on decoded values, and encode those that it writes to."""
    wholes: dict[int, Tensor] = {}
    parts: dict[int, Tensor] = {}

    def decoded(each: _Decoding) -> Tensor:
        if id(each.moment) not in wholes:
            wholes[id(each.moment)] = each.moment.float().contiguous()
        return parts.setdefault(id(each), each._part_of(wholes[id(each.moment)]))

    plain = stand_ins.map_only(_Decoding, decoded, (args, kwargs))
    result = stand_ins.finished(op, op(*plain[0], **plain[1]))
    for target in stand_ins.written_by(op, args, kwargs):
        if isinstance(target, _Decoding):
            target.moment._assign(wholes[id(target.moment)])
            result = target if result is parts[id(target)] else result
    return result


torch.serialization.add_safe_globals([Coded])


def parts_of(name: str) -> tuple[str, str]:
    return f"{name}_codes", f"{name}_scales"


def zero_codes(param: Tensor) -> Tensor:
    return torch.zeros_like(local(param), dtype=torch.uint8)


def zero_scales(param: Tensor) -> Tensor:
    """Make these first: codes count as soon as they are in a state."""
    size = coding.groups_in(local(param).numel())
    return torch.zeros(size, dtype=torch.uint8, device=param.device)


def joined(state: Mapping[str, Any], param: Tensor) -> dict[str, Any]:
    """A parameter's `state` as a checkpoint has it. The memory is shared."""
    shown = dict(state)
    for name, signed in SIGNED.items():
        codes, scales = map(state.get, parts_of(name))
        if codes is None or codes.shape != local(param).shape:  # which a step refuses
            continue
        drop_codes(shown, name)
        if shown.get(name) is None:
            shown[name] = Coded(param.shape, signed, [(stand_ins.offsets_of(param), codes, scales)])
    return shown


def drop_codes(state: dict[str, Any], name: str) -> None:
    for part in parts_of(name):
        state.pop(part, None)


def store(
    state: dict[str, Any], name: str, value: Tensor, param: Tensor, noise: Stream | None = None
) -> None:
    """Put `value` into `state` as codes that are laid out like `param`."""
    like, piece = torch.empty_like(local(param), device="meta"), None
    if isinstance(value, Coded):
        piece = value.piece_at(stand_ins.offsets_of(param), like.shape)
    if piece is not None and piece.codes.stride() == like.stride():
        parts = piece.codes.to(param.device), piece.scales.to(param.device)
    else:
        plain = value.values_for(param, torch.bfloat16) if isinstance(value, Coded) else value
        parts = zero_codes(param), zero_scales(param)
        coding.pack(local(plain).to_dense(), *parts, SIGNED[name], noise)
    state.update(zip(parts_of(name), parts, strict=True))
    state.pop(name, None)
