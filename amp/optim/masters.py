"""The one master-weight store: a half weight's fp32 value, and who wins when both are written."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal
from weakref import WeakSet, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from amp.kernels import extensions, multi_tensor_apply, prints, table
from amp.kernels.apply import Launcher
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.packed import is_packed
from amp.scaling import readback
from amp.torch_internals.tensors import (
    UNWATCHED,
    base_of,
    ignoring_subclasses,
    instances_in,
    version_of,
)

MasterKind = Literal["full", "compact"] | None

# By the id of a weight or of its fp32 value. Models and optimizers own the masters, and a master
# owns both tensors, so an id here is never stale and nothing is kept alive.
_index: WeakValueDictionary[int, Master] = WeakValueDictionary()

_late = readback.Readback()

# torch's own attributes, from under those of MasterParameter.
_REAL_GRAD: Any = Tensor.grad
_REAL_DATA: Any = Tensor.data


class Master:
    """Full: `param` is the fp32 value and `companion` the weight.

    Compact: `param` is the bf16 weight and `companion` the int16 that completes it.
    """

    # The optimizer holds `param`. amp goes through `stored`, which has the same memory and version
    # counter, and notices nothing. csrc/python/rows.h reads these fields.
    __slots__ = (
        *("__weakref__", "weight", "param", "stored", "companion", "owners", "loan"),
        "may_be_kept",
        *("stored_seen", "weight_seen", "weight_agreed", "grad_seen", "grad_scaled"),
    )

    # Version counters: the master's and the weight's when amp last set them, the weight's when
    # the two last agreed, and that of the weight's gradient when amp read it.
    stored_seen: int
    weight_seen: int
    weight_agreed: int
    grad_seen: int | None

    def __init__(self, weight: Tensor, exact: Tensor | None, compact: bool = False) -> None:
        """Takes over `exact`, the fp32 value, if it is laid out like the weight.

        With none, the weight is not written: a backward may be waiting to read it.
        """
        if compact:
            self.__setstate__((weight, weight, torch.zeros_like(weight, dtype=torch.int16)))
        else:
            value = weight.detach().float() if exact is None else exact
            # Through .data, or it could share a version counter with the weight it came from.
            param = nn.Parameter(laid_out_like(weight, value).data)
            vars(param).update(vars(weight))  # tags that optimizers look for
            self.__setstate__((weight, param, weight))
        if exact is not None:
            self.assign(exact)

    def __getstate__(self) -> tuple[Tensor, Tensor, Tensor]:
        if not self.compact:
            reconcile([self])
        return self.weight, self.param, self.companion

    @ignoring_subclasses
    def __setstate__(self, state: tuple[Tensor, Tensor, Tensor]) -> None:
        self.weight, self.param, self.companion = state
        self.stored = self.param if self.compact else self.param.detach()
        self.owners: WeakSet[Any] = WeakSet()  # the optimizers' gradients that it is part of
        self.loan: Any = None
        self.grad_seen, self.grad_scaled, self.may_be_kept = None, False, False
        if not self.compact:
            self.param.__class__ = MasterParameter
            if self.param.requires_grad:
                self.param.register_hook(partial(_unscaled, id(self.param)))
        _index[id(self.weight)] = _index[id(self.param)] = self
        self.mark_set()

    @property
    def compact(self) -> bool:
        return self.param is self.weight

    @property
    def weight_was_written(self) -> bool:
        """Since the last step, as far as torch counts: `.data` writes show in the values only."""
        return version_of(self.weight) != self.weight_seen

    @property
    def weight_is_as_agreed(self) -> bool:
        return version_of(self.weight) in (self.weight_seen, self.weight_agreed)

    @property
    def was_written(self) -> bool:
        return version_of(self.stored) != self.stored_seen

    @property
    def may_be_written(self) -> bool:
        return self.was_written or self.loan is not None

    def value(self) -> Tensor:
        """The current fp32 value. That of a full master shares its memory, and may be written."""
        self.follow_weight()
        if not self.compact:
            lend([self], may_be_kept=True)
            return self.stored.detach()
        if self.weight.dtype != torch.bfloat16:  # the model was converted since
            return self.weight.detach().float()
        value = torch.empty_like(self.weight, dtype=torch.float32)
        multi_tensor_apply(table.READ_WEIGHTS, [[value], [self.stored], [self.companion]])
        return value

    def assign(self, value: Tensor) -> None:
        """Set master and weight."""
        self.follow_weight()
        value = value.detach().to(self.weight.device, torch.float32)
        if self.compact and self.weight.dtype != torch.bfloat16:  # the model was converted since
            self.weight.detach().copy_(value)
        else:
            multi_tensor_apply(table.WRITE_WEIGHTS, [[value], [self.stored], [self.companion]])
        self.mark_set()

    def follow_weight(self) -> None:
        """Catch up with `model.to(...)`."""
        own = self.companion if self.compact else self.stored
        if own.shape != self.weight.shape:
            fresh = torch.zeros_like(self.weight, dtype=own.dtype)
            moved = fresh if self.compact else fresh.copy_(self.weight.detach())
        elif (moved := laid_out_like(self.weight, own)) is own:
            return
        own.data, self.loan = moved, None
        if not self.compact:
            (grad,) = real_gradients([self.param])
            set_real_gradients([self.param], [None])
            ignoring_subclasses(_REAL_DATA.__set__)(self.param, moved)
            if grad is not None and grad.shape == moved.shape:
                set_real_gradients([self.param], [grad.to(moved.device)])

    @ignoring_subclasses
    def follow_param(self) -> None:
        """After someone may have given `param` other memory."""
        if not self.stored.is_set_to(self.param):
            self.stored.data = self.param
            increment_version(self.stored)

    def mark_set(self) -> None:
        self.stored_seen, self.loan = version_of(self.stored), None
        self.weight_seen = self.weight_agreed = version_of(self.weight)


def lend(masters: Sequence[Master], may_be_kept: bool = False) -> None:
    """Before someone may write these full masters. torch does not count every write, so the `loan`
    is the weight's fingerprint: for as long as that holds, the master is the later of the two.

    Memory that `may_be_kept` can be written at any time, and not only at once.
    """
    if masters:
        reconcile(masters)
        loans = prints.fingerprints([master.weight for master in masters]).unbind()
        for master, loan in zip(masters, loans, strict=True):
            master.loan, master.may_be_kept = loan, may_be_kept


def reconcile(masters: Sequence[Master]) -> bool:
    """Make full masters and their weights agree, and say whether torch saw a master written."""
    written = [master for master in masters if master.was_written]
    for master in masters:
        master.follow_weight()
    _copy(table.WRITE_WEIGHTS, [m for m in written if m.loan is None and m.weight_is_as_agreed])
    _end_loans([master for master in masters if master.loan is not None])
    _copy(table.READ_WEIGHTS, masters)
    increment_version([master.weight for master in written])
    for master in written:
        master.mark_set()
    for master in masters:
        master.weight_agreed, master.loan = version_of(master.weight), None
    return bool(written)


def _end_loans(masters: Sequence[Master]) -> None:
    if not masters:
        return
    weights = [master.weight for master in masters]
    now = prints.fingerprints(weights)
    changed = prints.differ(now, [master.loan for master in masters])
    if rows := [row for row, m in enumerate(masters) if m.may_be_kept and m.was_written]:
        rounded = [masters[row].stored.to(weights[row].dtype) for row in rows]
        disagree = prints.differ(prints.fingerprints(rounded), [now[row] for row in rows])
        _late.post([changed, disagree], partial(_warn_if_both_were_written, rows))
    sources = [master.stored if master.weight_is_as_agreed else None for master in masters]
    prints.copy_where(~changed, sources, weights)


def _warn_if_both_were_written(rows: list[int], changed: Tensor, disagree: Tensor) -> None:
    if (changed[rows] & disagree).any():
        warnings.warn(
            "A weight was written to, and so was its master, through .data or model.state_dict(). "
            "amp cannot tell which came last, and keeps the weight's value. Write to one of them.",
            stacklevel=2,
        )


def publish(masters: Sequence[Master]) -> None:
    """Round full masters into their weights, whatever those hold."""
    for master in masters:
        master.follow_param()
        master.follow_weight()
    _copy(table.WRITE_WEIGHTS, masters)
    increment_version([master.weight for master in masters])
    for master in masters:
        master.mark_set()


def _copy(op: table.Op, masters: Sequence[Master]) -> None:
    """To the weights, or from them where they are not the rounded masters."""
    if masters:
        stored, weights = [m.stored for m in masters], [m.weight for m in masters]
        lists = [stored, stored, weights] if op is table.READ_WEIGHTS else [stored, weights, None]
        Launcher(stored[0].device)(op, [*lists])


class MasterParameter(nn.Parameter):
    """A full master as its optimizer holds it. It tells amp before it is written or its gradient
    is used, so that a step which nobody looks into has nothing to check and no tensors to make.
    """

    @property
    def grad(self) -> Tensor | None:
        _expose_gradient(self, setting=False)
        return real_gradients([self])[0]

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _expose_gradient(self, setting=value is not None)
        set_real_gradients([self], [value])

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def data(self) -> Tensor:
        """Shares the version counter, where torch's has one of its own."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _REAL_DATA.__set__(self, value)

    def detach(self) -> Tensor:
        alias = super().detach()
        if torch.compiler.is_compiling():
            return alias
        if sys._getframe(1).f_code is nn.Parameter.__new__.__code__:  # which demands this class
            alias.__class__ = MasterParameter
        return alias

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # compiled code counts its writes
            with UNWATCHED():
                return func(*args, **kwargs)
        params = list(instances_in(cls, args, kwargs))
        first = (args or [*kwargs.values()])[:1] if _may_write(func) else ()
        lent = list(filter(None, map(master_of, instances_in(cls, first, {"": kwargs.get("out")}))))
        lend(lent, may_be_kept=getattr(func, "__name__", "") in _ESCAPES)
        try:
            for param in params:  # so that other subclasses among the arguments get their turn
                param.__class__ = nn.Parameter
            result = func(*args, **kwargs)
        finally:
            for param in params:
                param.__class__ = cls
            for master in lent:
                master.follow_param()
        viewed = {id(base_of(view)) for view in instances_in(Tensor, [result], {})}
        lend([_index[id(p)] for p in params if id(p) in viewed and id(p) in _index], True)
        return result


extensions.PLAIN_TYPES.append(MasterParameter)

_ESCAPES = ("detach", "data_ptr", "untyped_storage", "storage", "numpy")


def _may_write(func: Any) -> bool:
    """Whether it may write its first argument, or hands out that one's memory."""
    name = getattr(func, "__name__", "")
    if name == "__set__":
        return func.__self__ is _REAL_DATA
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    return name in (*_ESCAPES, "__setitem__") or (in_place and name != "requires_grad_")


@ignoring_subclasses
def real_gradients(params: Sequence[Tensor]) -> list[Any]:
    return list(map(_REAL_GRAD.__get__, params))


@ignoring_subclasses
def set_real_gradients(params: Sequence[Tensor], grads: Sequence[Tensor | None]) -> None:
    list(map(_REAL_GRAD.__set__, params, grads))


def _expose_gradient(param: Tensor, setting: bool) -> None:
    master = _index.get(id(param))
    for owner in () if master is None else master.owners:
        owner.expose_masters(even_if_none=setting)


def _unscaled(key: int, grad: Tensor) -> Tensor:
    """A loss may use a master itself, as a weight penalty does."""
    owners = list(_index[key].owners) if key in _index else []
    for owner in owners:
        owner.expose_masters(even_if_none=True)
    scale = next((o.backward_scale for o in owners if o.backward_scale is not None), None)
    return grad if scale is None else grad / scale.to(grad.device)


def laid_out_like(model: Tensor, tensor: Tensor) -> Tensor:
    """`tensor` on the device and with the strides of `model`; itself if it has them."""
    if tensor.device == model.device and (tensor.is_sparse or tensor.stride() == model.stride()):
        return tensor
    if tensor.is_sparse:
        return tensor.to(model.device)
    moved = torch.empty_like(model, dtype=tensor.dtype, requires_grad=False)
    if moved.device == tensor.device and moved.stride() == tensor.stride():
        return tensor  # `model` has gaps, and this is the closest dense layout
    return moved.copy_(tensor.detach())


def master_of(tensor: Tensor) -> Master | None:
    """The master of a model weight, or the one that an optimizer's parameter is the value of."""
    return _index.get(id(tensor))


def exact_value(weight: Tensor) -> Tensor | None:
    """The fp32 value of a weight that has a master, for reading."""
    return None if (master := master_of(weight)) is None else master.value()


def weight_of(param: Tensor) -> Tensor:
    """The model's parameter that an optimizer's parameter stands for."""
    master = master_of(param)
    return param if master is None else master.weight


def can_have_master(weight: Tensor, dtype: torch.dtype) -> bool:
    return dtype in HALF_DTYPES and not (weight.is_inference() or is_packed(weight))


def needs_master(weight: Tensor, dtype: torch.dtype) -> bool:
    return weight.requires_grad and can_have_master(weight, dtype)


def ensure_master(weight: Tensor, kind: MasterKind, exact: Tensor | None = None) -> Master:
    compact = kind == "compact" and weight.dtype == torch.bfloat16
    master = master_of(weight)
    if master is not None and master.compact == compact:
        if exact is not None:
            master.assign(exact)
        return master
    if exact is None and master is not None:
        exact = master.value().clone()
    return Master(weight, exact, compact)
