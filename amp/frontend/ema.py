"""`EMA`: a moving average of a model."""

from __future__ import annotations

import warnings
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from itertools import starmap
from typing import Any

import torch
from torch import Tensor, nn

from amp.distributed.owners import owners_of
from amp.distributed.tensors import part, whole
from amp.distributed.zero import zero_model_in
from amp.kernels import rows, table
from amp.kernels.apply import Launcher
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.packed import is_packed
from amp.optim.masters import laid_out_like, master_of
from amp.optim.model_hooks import AdoptWrites
from amp.scaling.interludes import interlude
from amp.scaling.schedule import checked_number
from amp.torch_internals.optimizers import never_compiled
from amp.torch_internals.tensors import is_sharded, local, version_of


class EMA:
    """An exponential moving average of a model's trainable weights and float buffers, in fp32.

    It starts from their present values, and follows the master of a weight that has one. Frozen
    weights and integer buffers take no memory: the averaged model has the live ones. Under ZeRO,
    every rank must call `applied` and `state_dict`.
    """

    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"amp.EMA takes the model itself, not a {type(model).__name__}.")
        self.model, self.decay = model, decay
        self._averages: dict[str, Tensor] = {}
        self._own: dict[str, Tensor] | None = None  # the model's values, while it has ours
        self._plan: _Plan | None = None
        self._follow()

    @property
    def decay(self) -> float:
        """The share of the average that an update keeps. It may be changed, as for a warm-up."""
        return self._decay

    @decay.setter
    def decay(self, value: float) -> None:
        if not 0 <= (decay := checked_number("decay", value)) <= 1:
            raise ValueError(f"decay must be from 0 to 1, such as 0.999, not {value!r}.")
        self._decay = decay

    @never_compiled
    def update(self) -> None:
        """Move the average towards the model, in one pass. Call it after `optimizer.step()`."""
        interlude(self._update)

    def _update(self) -> None:
        self._check_not_applied("update()")
        if self._plan is None or not self._plan.is_current(self.model):
            self._plan = _Plan(self._follow(), self._averages, self.model)
        self._plan.run(1 - self._decay)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Give the model the averages, and afterwards its own values back, bit for bit."""
        self._check_not_applied("applied()")
        live = self._ask_owners()
        own = {name: _exact(tensor).clone() for name, tensor in live.items()}
        try:
            self._own = own
            _write(live, self._averages)
            versions = _weight_versions(live)
            yield self.model
            was_trained = versions != _weight_versions(live)
            self._give_back()
        except BaseException:  # also one that has cut `_give_back` short
            self._give_back()
            raise
        if was_trained:
            warnings.warn(
                "The weights were changed inside `with average.applied()`, and that is now undone. "
                "Train outside the block.",
                stacklevel=3,
            )

    def _give_back(self) -> None:
        if self._own is not None:
            _write(self._follow(), self._own)
            self._own = None

    def state_dict(self) -> dict[str, Any]:
        """The averaged model's, so the model can load it too."""
        by_tensor = {id(live): self._averages[name] for name, live in self._ask_owners().items()}
        state = self.model.state_dict(keep_vars=True)
        gathers = any(map(zero_model_in, self.model.modules()))  # as its own state_dict does
        for name, value in state.items():
            if isinstance(value, Tensor):
                value = by_tensor.get(id(value), value).detach()
                state[name] = whole(value) if gathers else value
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the averages from the `state_dict` of an average, or of a model."""
        self._check_not_applied("load_state_dict()")
        self._follow()
        for name, average in self._averages.items():
            saved = state_dict.get(name)
            if not isinstance(saved, Tensor) or saved.shape != average.shape:
                raise ValueError(
                    f"The state has no tensor {name!r} of shape {list(average.shape)}. Pass the "
                    "state_dict() of an average of the same model; nothing was loaded."
                )
        self._follow(also=set(self._averaged_though_frozen(state_dict)))
        with torch.no_grad():
            for name, average in self._averages.items():
                saved = state_dict[name]
                average.copy_(part(saved, average) if is_sharded(average) else whole(saved))

    def _averaged_though_frozen(self, state_dict: Mapping[str, Any]) -> Iterator[str]:
        """A script may load first, and only then unfreeze what the saved run was training."""
        for name, weight in self.model.state_dict(keep_vars=True).items():
            saved = state_dict.get(name)
            is_frozen = isinstance(weight, nn.Parameter) and not weight.requires_grad
            if not (is_frozen and isinstance(saved, Tensor)) or is_packed(weight):
                continue
            if saved.shape == weight.shape and saved.dtype not in HALF_DTYPES:
                saved = part(saved, weight) if is_sharded(weight) else whole(saved)
                own = _exact(weight)  # half if it has no master, and then a file may have more bits
                if not torch.equal(saved.to(own.device, own.dtype), own):
                    yield name

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_plan": None}

    @torch.inference_mode(False)
    def _follow(self, also: Container[str] = ()) -> dict[str, Tensor]:
        """The tensors that are averaged. Starts the averages of new ones, and moves the others."""
        found: dict[int, tuple[str, Tensor]] = {}
        buffers = set(map(id, self.model.buffers()))
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not isinstance(tensor, Tensor):
                continue
            moves = tensor.requires_grad or id(tensor) in buffers or name in self._averages
            moves |= name in also
            if moves and (tensor.is_floating_point() or tensor.is_complex()) and _is_dense(tensor):
                found.setdefault(id(tensor), (name, tensor))
        live, earlier, averages = dict(found.values()), self._averages, {}
        for name, tensor in live.items():
            if (average := earlier.get(name)) is None or average.shape != tensor.shape:
                wide = torch.promote_types(tensor.dtype, torch.float32)
                average = _exact(tensor).to(wide, copy=True)
            elif is_sharded(tensor):  # perhaps only since the last call
                average = part(average, tensor)
            averages[name] = laid_out_like(tensor, average)
        self._averages, self._plan = averages, None
        return live

    def _ask_owners(self) -> dict[str, Tensor]:
        """`_follow`, for a reader. At ZeRO level 1 the other ranks have averaged half weights."""
        live = self._follow()
        for peers in owners_of(live.values()):
            for name in (name for name, weight in live.items() if weight in peers.owner):
                self._averages[name].copy_(peers.from_owner(live[name], self._averages[name]))
        return live

    def _check_not_applied(self, call: str) -> None:
        if self._own is not None:
            raise RuntimeError(
                f"{call} was called inside `with average.applied()`, where the model holds the "
                "average itself. Move it below the block."
            )


class _Plan:
    """The lists of one update, for as long as the model keeps its tensors."""

    def __init__(
        self, live: dict[str, Tensor], averages: dict[str, Tensor], model: nn.Module
    ) -> None:
        tensors, found = list(live.values()), list(map(master_of, live.values()))
        # An optimizer that is prepared later may give these masters.
        halves = (t for t in tensors if t.requires_grad and t.dtype in HALF_DTYPES)
        self._bare = [weight for weight in halves if master_of(weight) is None]
        self._lists: list[Any] = [
            [local(average) for average in averages.values()],
            [local(t) if m is None else m.stored for t, m in zip(tensors, found, strict=True)],
            [master and master.companion for master in found],
        ]
        self._adopt_writes = AdoptWrites([m for m in found if m is not None and not m.compact])
        self._rows, self._trainable = rows.rows_of(tensors, tensors), rows.trainable([model])
        self._launch = Launcher(tensors[0].device if tensors else torch.device("cpu"))
        # A module may replace a buffer by assignment.
        wanted = set(map(id, tensors))
        owned = ((m, name, b) for m in model.modules() for name, b in m.named_buffers("", False))
        self._homes = [(module, name) for module, name, buffer in owned if id(buffer) in wanted]
        self._buffers, self._modules = self._buffer_ids(), list(model.modules())

    def _buffer_ids(self) -> list[int]:
        return list(map(id, starmap(getattr, self._homes)))

    def is_current(self, model: nn.Module) -> bool:
        return (
            self._trainable == rows.trainable([model])
            and self._modules == list(model.modules())
            and self._buffers == self._buffer_ids()
            and not self._rows.moved()
            and not any(map(master_of, self._bare))
        )

    def run(self, share: float) -> None:
        self._adopt_writes.now()
        self._launch(table.AVERAGE, [*self._lists], (share,))


def _is_dense(tensor: Tensor) -> bool:
    """A sparse or expanded buffer is a constant, and could not be written."""
    if tensor.layout is not torch.strided:
        return False
    return all(step or size < 2 for size, step in zip(tensor.shape, tensor.stride(), strict=True))


def _exact(tensor: Tensor) -> Tensor:
    master = master_of(tensor)
    return tensor.detach() if master is None else master.value()


@torch.no_grad()
def _write(live: dict[str, Tensor], values: dict[str, Tensor]) -> None:
    for name in live.keys() & values.keys():
        master = master_of(live[name])
        (live[name].copy_ if master is None else master.assign)(values[name])
    for peers in owners_of(live.values()):
        peers.note_masters()  # every rank has written its weights too


def _weight_versions(live: dict[str, Tensor]) -> list[int]:
    return [version_of(tensor) for tensor in live.values() if tensor.requires_grad]
