"""Makes a model own its masters, and speak fp32 in `state_dict` and `load_state_dict`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from amp.kernels.formats import HALF_DTYPES
from amp.kernels.rows import Rows, rows_of
from amp.optim.copies import Copies
from amp.optim.masters import (
    Master,
    MasterKind,
    ensure_master,
    lend,
    master_of,
    needs_master,
    reconcile,
)
from amp.torch_internals.casting import settle_hook_order
from amp.torch_internals.optimizers import find_hook, is_ordinary_forward
from amp.torch_internals.tensors import is_sharded


class Fp32State:
    """The hooks of one module with half tensors of its own."""

    copies: Copies | None = None  # the model's
    _given: list[int]

    def __init__(self) -> None:
        self.masters: list[Master] = []  # held so that they live, and are copied, with the module

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        if self.copies is not None:
            self._given = self.copies.check(self._given)
        full, copied = [], []
        for name, tensor in _own_tensors(module):
            saved = state.get(prefix + name)
            # With keep_vars=True the caller wants the tensor itself.
            if tensor.dtype in HALF_DTYPES and isinstance(saved, Tensor) and saved is not tensor:
                if (master := master_of(tensor)) is not None and not master.compact:
                    full.append((prefix + name, master))
                else:
                    copied.append(saved.float() if master is None else master.value())
                    state[prefix + name] = copied[-1]
        lend([master for _, master in full], may_be_kept=True)
        state.update((key, master.stored.detach()) for key, master in full)
        if self.copies is not None:
            self._given += map(self.copies.watch, copied)

    def before_load(
        self, module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
    ) -> None:
        if metadata.get("assign_to_params_buffers"):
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
    models: Sequence[nn.Module], dtypes: Mapping[nn.Parameter, torch.dtype], kind: MasterKind
) -> Iterator[None]:
    """Surrounds the conversion of `models` to `dtypes`, and keeps the bits that it drops."""
    exact: dict[Tensor, Tensor] = {}
    for weight, dtype in dtypes.items():
        if dtype == weight.dtype:
            continue
        if (master := master_of(weight)) is not None:
            exact[weight] = master.value().clone()
        elif kind and needs_master(weight, dtype):
            exact[weight] = weight.detach().float()
    yield
    held = []  # alive until the modules own them
    for weight, dtype in dtypes.items():
        value = exact.pop(weight, None)
        if kind and (needs_master(weight, dtype) or (dtype in HALF_DTYPES and value is not None)):
            held.append(ensure_master(weight, kind, value))
        elif value is not None:
            weight.data = value.to(dtype)
    for model in models:
        attach_hooks(model, keep=kind is not None)


def attach_hooks(model: nn.Module, keep: bool = True) -> None:
    """Or bring them up to date. With `keep`, the model holds on to the masters of its weights."""
    everything, copies = [], Copies()
    for module in model.modules():
        own = [tensor for _, tensor in _own_tensors(module) if not is_sharded(tensor)]
        halves = [tensor for tensor in own if tensor.dtype in HALF_DTYPES]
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
    hook = find_hook(model, AdoptWrites)
    if hook is None and everything:
        model.register_forward_pre_hook(hook := AdoptWrites(), prepend=True)
        settle_hook_order(model)
    if hook is not None:
        AdoptWrites.__init__(hook, list(dict.fromkeys(everything)))


def _own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(recurse=False, remove_duplicate=False)
    yield from module.named_buffers(recurse=False, remove_duplicate=False)
