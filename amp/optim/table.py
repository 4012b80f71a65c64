"""An optimizer's parameters, sorted once into the lists that the kernels take."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain, groupby
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from amp.kernels.apply import Launcher
from amp.kernels.formats import HALF_DTYPES
from amp.kernels.rows import rows_of
from amp.optim.masters import Master, MasterKind, ensure_master, master_of, needs_master
from amp.optim.state import StateFormat, all_states
from amp.torch_internals.tensors import ignoring_subclasses


class Columns(NamedTuple):
    """What an update needs to know of some parameters."""

    params: list[Tensor]  # as the optimizer holds them
    stored: list[Tensor]  # the same, as the kernels take them
    companions: list[Tensor | None]
    keys: list[int]  # positions in the optimizer's state_dict


class Part(NamedTuple):
    """The rows that one launch updates: of one group, and all or none with full masters."""

    group: int
    mastered: bool
    rows: slice
    columns: Columns


class ParamTable:
    """One row for each parameter: first those with full masters, then the other half ones.

    `rows` runs the loops over them. A table never changes: one that is not current is replaced.
    """

    def __init__(self, groups: Sequence[list[Tensor]], masters: Sequence[Master] = ()) -> None:
        """For parameters that `adopt` has been through, and the `masters` that it gave."""
        self._listed = list(chain.from_iterable(groups))
        self.group_sizes = list(map(len, groups))
        by_param = {id(master.param): master for master in masters}
        listed = enumerate(map(id, self._listed))
        self.master_at = {key: by_param[param] for key, param in listed if param in by_param}
        entries: dict[int, tuple[int, int, int]] = {}
        homes = (index for index, size in enumerate(self.group_sizes) for _ in range(size))
        for key, (group, param) in enumerate(zip(homes, self._listed, strict=True)):
            entries.setdefault(id(param), (self._rank(key), group, key))
        self.has_duplicates = len(entries) < len(self._listed)

        self.weights: list[Tensor] = []  # where autograd puts each row's gradient
        self.params: list[Tensor] = []
        self.parts: list[Part] = []
        for (rank, group), members in groupby(sorted(entries.values()), itemgetter(0, 1)):
            self._add_part(group, rank == 0, [key for *_, key in members])
        ranks = [rank for rank, *_ in entries.values()]
        self.mastered, self.halves = ranks.count(0), len(ranks) - ranks.count(2)
        self.masters: list[Master] = [
            self.master_at[key] for part in self.parts if part.mastered for key in part.columns.keys
        ]
        self.ids = frozenset(map(id, self.weights))
        devices = (weight.device for weight in self.weights)
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self.launch = Launcher(self.device)
        compact = [master for master in self.master_at.values() if master.compact]
        self.rows = rows_of(self.weights, self.params, self.masters + compact, self.mastered)
        frozen = [w for w in self.weights[self.mastered : self.halves] if not w.requires_grad]
        self.rows.expect(list(groups), frozen)

    def _rank(self, key: int) -> int:
        if key in self.master_at and not self.master_at[key].compact:
            return 0
        return 1 if self._listed[key].dtype in HALF_DTYPES else 2

    def _add_part(self, group: int, mastered: bool, keys: list[int]) -> None:
        columns, start = Columns([], [], [], keys), len(self.weights)
        for key in keys:
            param, master = self._listed[key], self.master_at.get(key)
            columns.params.append(param)
            columns.stored.append(param if master is None else master.stored)
            columns.companions.append(None if master is None else master.companion)
            self.weights.append(param if master is None else master.weight)
        self.params += columns.params
        self.parts.append(Part(group, mastered, slice(start, len(self.weights)), columns))

    def renumber(self, weights: Iterable[Tensor]) -> None:
        """Key the rows by their places among `weights`, for an optimizer that holds only some."""
        places = {id(weight): place for place, weight in enumerate(weights)}
        for part in self.parts:
            part.columns.keys[:] = [places[id(weight)] for weight in self.weights[part.rows]]

    def names(self, models: Sequence[nn.Module | None], rows: Sequence[int]) -> list[str]:
        """In the models' order. A weight of no known model goes by its place in the optimizer."""
        known: dict[int, str] = {}
        for index, model in enumerate(models):
            prefix = f"models[{index}]." if len(models) > 1 else ""
            for name, param in () if model is None else model.named_parameters():
                known.setdefault(id(param), prefix + name)
        for part in sorted(self.parts, key=attrgetter("group")):
            for key, weight in zip(part.columns.keys, self.weights[part.rows], strict=True):
                known.setdefault(id(weight), f"parameter {key}")
        wanted = {id(self.weights[row]) for row in rows}
        return [name for key, name in known.items() if key in wanted]


@ignoring_subclasses
def adopt(
    optimizer: Any, params: list[Tensor], kind: MasterKind, state_format: StateFormat
) -> list[Master]:
    """Give the half ones among a group's `params` masters, and swap those into the optimizer."""
    holders, masters = all_states(optimizer), []
    for position, given in enumerate(params):
        master = master_of(given)
        if master is None or master.weight is given:
            wanted = kind is not None and needs_master(given, given.dtype)
            master = ensure_master(given, kind) if wanted else None
        if master is not None:
            master.follow_weight()
            masters.append(master)
            params[position] = master.param  # in place: wrappers and LBFGS share this list
        param = params[position]
        for states in holders:
            if given is not param and given in states:
                states[param] = states.pop(given)
                if isinstance(states[param], dict):
                    state_format.to_fp32(states[param], param)
            if isinstance(state := states.get(param), dict):
                state_format.from_fp32(state, param)
    return masters
