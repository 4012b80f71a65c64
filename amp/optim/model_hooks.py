"""Makes a model own its masters, and speak fp32 in `state_dict` and `load_state_dict`."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from amp.kernels.formats import HALF_DTYPES
from amp.kernels.packed import is_packed
from amp.kernels.rows import Rows, rows_of
from amp.optim import pretrained
from amp.optim.bystanders import known
from amp.optim.copies import Copies, put_once
from amp.optim.masters import (
    Master,
    MasterKind,
    can_have_master,
    ensure_master,
    lend,
    master_of,
    needs_master,
    reconcile,
)
from amp.torch_internals.casting import settle_hook_order
from amp.torch_internals.optimizers import find_hook, is_ordinary_forward
from amp.torch_internals.tensors import is_sharded

# By the id of a tensor, the dtype that an open `amp.save_in_half` block gives it.
saved_as: dict[int, torch.dtype] = {}


class Fp32State:
    """The hooks of one module with half tensors of its own."""

    copies: Copies | None = None  # the model's
    # The names of the tensors that amp has cast down. None, from an old pickle, stands for all.
    narrowed: set[str] | None = None
    _given: list[int]

    def __init__(self) -> None:
        self.masters: list[Master] = []  # held so that they live, and are copied, with the module
        self.narrowed = set()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        follow_save_pretrained()
        known.welcome(None)  # a part of a model, or an old one, has no policy to tell of

    def widens(self, name: str, tensor: Tensor) -> bool:
        """Whether `state_dict` gives fp32 for this tensor of the module."""
        if tensor.dtype not in HALF_DTYPES or id(tensor) in saved_as or is_packed(tensor):
            return False
        return self.narrowed is None or name in self.narrowed or master_of(tensor) is not None

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if self.copies is not None:
            self._given = self.copies.check(self._given)
        full = []
        for name, tensor in own_tensors(module):
            saved = state.get(key := prefix + name)
            # With keep_vars=True the caller wants the tensor itself.
            if not (self.widens(name, tensor) and isinstance(saved, Tensor)) or saved is tensor:
                continue
            if (master := master_of(tensor)) is not None and not master.compact:
                full.append((key, master))
                continue
            copy = saved.float() if master is None else master.value()
            if put_once(state, key, tensor, copy) and self.copies is not None:
                self._given.append(self.copies.watch(copy))
        lend([master for _, master in full], may_be_kept=True)
        state.update((key, master.stored.detach()) for key, master in full)

    def before_load(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        assigns = bool(metadata.get("assign_to_params_buffers"))
        if self.copies is not None and self._given:
            loaded = (state.get(prefix + name) for name, _ in own_tensors(module))
            self.copies.accept(self._given, loaded, for_good=assigns)
        if assigns:
            return
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            master, saved = master_of(weight), state.get(prefix + name)
            if master is None or not isinstance(saved, Tensor) or saved.shape != weight.shape:
                continue
            # A half value says nothing about the low bits: it wins only where it differs.
            if master.compact or saved.dtype != weight.dtype or saved.dtype not in HALF_DTYPES:
                master.assign(saved)
                state[prefix + name] = weight.detach()  # torch has made `state` its own copy

    def after_load(self, *_: Any) -> None:
        reconcile([master for master in self.masters if not master.compact])


class AdoptWrites:
    """Runs before a model's forward, so that it sees what was written to its masters."""

    _rows: Rows | None = None

    def __init__(self, masters: Sequence[Master] = ()) -> None:
        self.masters, self._rows = list(masters), None

    def __getstate__(self) -> dict[str, Any]:
        return {"masters": self.masters}

    def __call__(self, module: nn.Module, args: Any) -> None:
        if is_ordinary_forward(module):
            self.now()

    def now(self) -> None:
        if self._rows is None:
            weights = [master.weight for master in self.masters]
            self._rows = rows_of(weights, weights, self.masters, len(weights))
        if written := self._rows.written():
            reconcile(written)


@contextmanager
def keeping_masters(
    models: Sequence[nn.Module],
    dtypes: Mapping[nn.Parameter, torch.dtype],
    kind: MasterKind,
    optimizers: Sequence[Any] = (),
) -> Iterator[None]:
    """Surrounds the conversion of `models` to `dtypes`, and keeps the bits that it drops.

    A frozen weight keeps them if one of `optimizers` has trained it, since it may thaw.
    """
    stepped = {w for each in optimizers for w, own in getattr(each, "state", {}).items() if own}
    exact: dict[Tensor, Tensor] = {}
    if kind:
        _warn_of_packed([w for w, dtype in dtypes.items() if dtype in HALF_DTYPES])
    for weight, dtype in dtypes.items():
        if dtype == weight.dtype:
            continue
        if (master := master_of(weight)) is not None:
            exact[weight] = master.value().clone()
        elif kind and (can_have_master if weight in stepped else needs_master)(weight, dtype):
            exact[weight] = weight.detach().float()
    tensors = [t for model in models for t in (*model.parameters(), *model.buffers())]
    wide = {id(tensor) for tensor in tensors if tensor.dtype not in HALF_DTYPES}
    yield
    held = []  # alive until the modules own them
    for weight, dtype in dtypes.items():
        value = exact.pop(weight, None)
        if kind and (needs_master(weight, dtype) or (dtype in HALF_DTYPES and value is not None)):
            held.append(ensure_master(weight, kind, value))
        elif value is not None:
            weight.data = value.to(dtype)
    for model in models:
        attach_hooks(model, keep=kind is not None, were_wide=wide)


def _warn_of_packed(halves: Sequence[Tensor]) -> None:
    if kinds := {type(w).__name__ for w in halves if w.requires_grad and is_packed(w)}:
        warnings.warn(
            f"Trainable half weights of class {' and '.join(sorted(kinds))} get no masters, since "
            "amp does not know how that stores its values. Small updates to them are lost: make "
            "them fp32, or plain nn.Parameters.",
            stacklevel=5,
        )


def attach_hooks(model: nn.Module, keep: bool = True, were_wide: Container[int] = ()) -> None:
    """Or bring them up to date. With `keep`, the model holds on to the masters of its weights.

    `were_wide` has the ids of the tensors that had more than 16 bits until now.
    """
    follow_save_pretrained()
    everything, copies = [], Copies()
    for module in model.modules():
        own = [(name, tensor) for name, tensor in own_tensors(module) if not is_sharded(tensor)]
        halves = [tensor for _, tensor in own if tensor.dtype in HALF_DTYPES]
        hook = find_hook(module, Fp32State)
        if hook is None and halves and not isinstance(module, torch.jit.ScriptModule):
            hook = Fp32State()
            module.register_state_dict_post_hook(hook)
            module.register_load_state_dict_pre_hook(hook.before_load)
            module.register_load_state_dict_post_hook(hook.after_load)
        masters = [m for m in map(master_of, halves) if m is not None and keep]
        everything += [master for master in masters if not master.compact]
        if hook is not None:
            hook.masters, hook.copies, hook._given = masters, copies, []
        if hook is not None and hook.narrowed is not None:
            hook.narrowed |= {name for name, tensor in own if id(tensor) in were_wide}
            hook.narrowed &= {name for name, tensor in own if tensor.dtype in HALF_DTYPES}
    hook = find_hook(model, AdoptWrites)
    if hook is None and everything:
        model.register_forward_pre_hook(hook := AdoptWrites(), prepend=True)
        settle_hook_order(model)
    if hook is not None:
        AdoptWrites.__init__(hook, list(dict.fromkeys(everything)))


def follow_save_pretrained() -> None:
    pretrained.follow(_dtype_of_file)


def _dtype_of_file(model: nn.Module, state: Mapping[str, Any] | None) -> torch.dtype | None:
    """The dtype in which `state`, or else the model's own, loads unrounded. None if not amp's."""
    hooked = [(m, hook) for m in model.modules() if (hook := find_hook(m, Fp32State)) is not None]
    asked = {saved_as[id(weight)] for weight in model.parameters() if id(weight) in saved_as}
    if state is not None:
        weights = (
            name
            for name, weight in model.named_parameters()
            if saved_as.get(id(weight), weight.dtype) in HALF_DTYPES and not is_packed(weight)
        )
        given = {state[name].dtype for name in weights if name in state and (hooked or asked)}
        return reduce(torch.promote_types, given) if given else None
    if asked:
        return asked.pop()
    widened = (hook.widens(*named) for module, hook in hooked for named in own_tensors(module))
    return torch.float32 if any(widened) else None


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
