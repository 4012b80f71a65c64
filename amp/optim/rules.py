"""How each optimizer's groups and state map onto its kernel. The state is laid out as torch's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import compress, repeat
from operator import is_not, itemgetter, methodcaller, not_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from amp.kernels import table
from amp.kernels.apply import Launcher, rows_without
from amp.kernels.formats import sum_dtype
from amp.optim import coded
from amp.optim.state import AS_WEIGHTS, FP32, StateFormat
from amp.scaling import readback

Group = Mapping[str, Any]

_DECOUPLED = "decoupled_weight_decay"


class Batch(NamedTuple):
    """Parameters of one group, and what steers their update."""

    grads: list[Any]
    states: list[Any]  # each one's entry in the optimizer's state, or None
    params: list[Tensor]
    stored: list[Tensor]
    companions: list[Tensor | None]
    keys: list[int]
    launcher: Launcher
    state_format: StateFormat
    max_norm: float
    shared: dict[str, Tensor | None]  # tensors of the launch: scale, skip, sum_sq, rounding

    def where(self, wanted: Sequence[bool]) -> Batch:
        columns: Any = map(list, map(compress, self[:6], repeat(wanted)))
        return Batch._make((*columns, *self[6:]))

    def with_gradients(self) -> Batch:
        wanted = list(map(is_not, self.grads, repeat(None)))
        return self if all(wanted) else self.where(wanted)

    def new_sums(self) -> Tensor:
        device = self.stored[0].device
        return torch.zeros(len(self.params), 2, dtype=sum_dtype(device), device=device)

    def known_to_skip(self, wait: bool = False) -> bool:
        skip = self.shared.get("skip")
        return skip is not None and (wait or readback.is_free_to_read(skip)) and bool(skip)

    def launch(
        self,
        op: table.Op,
        group: Group,
        state: Sequence[list[Tensor] | None],
        decoupled: bool,
        numbers: Sequence[float],
        **more: Tensor | None,
    ) -> None:
        if isinstance(lr := group["lr"], Tensor) and not lr.is_cpu:
            more["lr"], lr = lr.detach().float(), 0.0
        sign = -1.0 if group.get("maximize") else 1.0
        numbers = (float(lr), group["weight_decay"], sign, self.max_norm, decoupled, *numbers)
        goes_by_key = self.shared.get("rounding") is not None or "norms" in self.shared
        keys = self._add_noise(more) if goes_by_key else None
        lists: list[Any] = [self.grads, self.stored, self.companions, *state]
        if not self.launcher.tries(op, lists, numbers, keys, shared := self.shared | more):
            self._bring_home(op, lists)
            self.launcher(op, lists, numbers, keys, **shared)

    def _add_noise(self, more: dict[str, Tensor | None]) -> list[int]:
        """Say what the step's rounding noise is for, and return the rows' keys."""
        more["state_rounding"] = self.shared["rounding"]
        if not self.state_format.rounds_weights:
            more["rounding"] = None
        return self.keys

    def _bring_home(self, op: table.Op, lists: list[Any]) -> None:
        """torch.optim leaves step counts on the CPU, and the kernel reads them on the device."""
        homes = list(map(Tensor.get_device, self.stored))
        for name, column in zip(op.columns[op.dense :], lists[op.dense :], strict=True):
            if list(map(Tensor.get_device, column)) != homes:
                for row, (state, weight) in enumerate(zip(self.states, self.stored, strict=True)):
                    column[row] = state[name] = column[row].to(weight.device)


class Rule:
    # Whether it needs the global norm even unclipped.
    needs_norm = False
    needs_whole_tensors = False  # it goes by each tensor's norm, which a shard does not have
    per_tensor: tuple[str, ...] = ("step",)
    moments: tuple[str, ...] = ()  # the state that its kernels can keep in a narrow format
    state_format = FP32  # for half parameters, unless the engine's options have another

    def supports(self, group: Group) -> bool:
        """False sends the step to the optimizer's own code."""
        numbers = (*group.get("betas", ()), group["weight_decay"], group.get("eps"))
        return not (group.get("differentiable") or any(map(isinstance, numbers, repeat(Tensor))))

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        raise NotImplementedError

    def split(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> tuple[Batch, Batch]:
        """In a coded format: the rows whose moments are codes, and the others."""
        assert batch.shared.get("rounding") is not None, "without noise, a moment would not decay"
        batch.state_format.check([group])
        takes_codes = batch.state_format.takes_codes(batch.stored)
        large = batch.where(takes_codes)
        if not set().union(*filter(None, large.states)).isdisjoint(self.moments):
            for param in filter(states.__contains__, large.params):  # someone has put floats there
                batch.state_format.from_fp32(states[param], param)
        return large, batch.where(list(map(not_, takes_codes)))

    def columns(
        self, states: dict[Tensor, Any], names: Sequence[str], batch: Batch, start: float = 0.0
    ) -> list[list[Tensor]] | None:
        """A list for each of two or more names, made on first use. None if that is skipped."""
        try:
            return list(map(list, zip(*map(itemgetter(*names), batch.states), strict=True)))
        except (KeyError, TypeError):
            if batch.known_to_skip():
                return None
            for name in names:
                lacking = batch.where([name not in states.get(p, ()) for p in batch.params])
                self._create(states, name, lacking, start)
            found = list(map(states.get, batch.params))
            return self.columns(states, names, batch._replace(states=found))

    def _create(
        self, states: dict[Tensor, Any], name: str, batch: Batch, start: float
    ) -> list[Tensor]:
        if name in self.per_tensor:
            values = [torch.zeros([], dtype=torch.float32, device=p.device) for p in batch.stored]
        elif name.endswith("_codes"):
            values = list(map(coded.zero_codes, batch.stored))
        elif name.endswith("_scales"):
            values = list(map(coded.zero_scales, batch.stored))
        else:
            values = batch.state_format.create(batch.stored, start)
        for param, value in zip(batch.params, values, strict=True):
            states.setdefault(param, {})[name] = value
        return values


def _averaging(group: Group, option: float = 0) -> tuple[float, ...]:
    corrects, averages = group.get("bias_correction", True), group.get("grad_averaging", True)
    return (*map(float, group["betas"]), group["eps"], corrects, averages, option)


class Adam(Rule):
    moments = ("exp_avg", "exp_avg_sq")

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        if batch.state_format.is_coded:
            large, batch = self.split(states, group, batch)
            self._coded(states, group, large)
        peak = ["max_exp_avg_sq"] if group.get("amsgrad") else []
        if columns := self.columns(states, ["step", *self.moments, *peak], batch):
            state = [*columns[1:3], columns[3] if peak else None, columns[0]]
            batch.launch(table.ADAM, group, state, group[_DECOUPLED], _averaging(group))

    def _coded(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        if state := self.columns(states, table.ADAM_CODED.columns[:2:-1], batch):  # codes last
            batch.launch(table.ADAM_CODED, group, state[::-1], group[_DECOUPLED], _averaging(group))


class Sgd(Rule):
    state_format = AS_WEIGHTS
    moments = ("momentum_buffer",)

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        if group["momentum"] == 0:
            self._launch(table.SGD, group, batch, [None], first_run=False)
            return
        if batch.state_format.is_coded:
            large, batch = self.split(states, group, batch)
            self._with_momentum(table.SGD_CODED, states, group, large)
        self._with_momentum(table.SGD, states, group, batch)

    def _with_momentum(
        self, op: table.Op, states: dict[Tensor, Any], group: Group, batch: Batch
    ) -> None:
        names = op.columns[3:]
        found = batch.states if all(batch.states) else [state or {} for state in batch.states]
        state = [list(map(methodcaller("get", name), found)) for name in names]
        if not rows_without(state[0]):
            self._launch(op, group, batch, state, first_run=False)
            return
        # After a skipped first step, a buffer of zeros is as good as none, but for dampening.
        if batch.known_to_skip(wait=group["dampening"] != 0):
            return
        old = [buffer is not None for buffer in state[0]]
        state = [list(compress(column, old)) for column in state]
        self._launch(op, group, batch.where(old), state, first_run=False)
        first = batch.where([not has_buffer for has_buffer in old])
        if group["dampening"] != 0 and (norms := batch.shared.get("norms")) is not None:
            first = first.where(norms[first.keys].isfinite().tolist())  # the others are left out
        state = [self._create(states, name, first, 0.0) for name in names[::-1]]  # codes last
        self._launch(op, group, first, state[::-1], first_run=True)

    def _launch(
        self, op: table.Op, group: Group, batch: Batch, state: Any, first_run: bool
    ) -> None:
        numbers = (float(group["momentum"]), group["dampening"], group["nesterov"], first_run)
        batch.launch(op, group, state, group.get("wd_after_momentum", False), numbers)


class Adagrad(Rule):
    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        start = group["initial_accumulator_value"]
        if columns := self.columns(states, ["step", "sum"], batch, start):
            numbers, decoupled = (group["eps"], group["lr_decay"]), group[_DECOUPLED]
            batch.launch(table.ADAGRAD, group, columns[::-1], decoupled, numbers)


class Lamb(Rule):
    needs_norm = needs_whole_tensors = True

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        if state := self.columns(states, ["exp_avg", "exp_avg_sq", "step"], batch):
            norms, decoupled = batch.new_sums(), group[_DECOUPLED]
            numbers = _averaging(group, group["max_grad_norm"] or 0)
            batch.launch(table.LAMB_MOMENTS, group, state, decoupled, numbers, sums=norms)
            numbers = _averaging(group, group["use_nvlamb"])
            batch.launch(table.LAMB_APPLY, group, state, decoupled, numbers, stats=norms)


class NovoGrad(Rule):
    needs_whole_tensors = True
    per_tensor = ("step", "exp_avg_sq")

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        if state := self.columns(states, ["exp_avg", "exp_avg_sq", "step"], batch):
            norms, scale = batch.new_sums(), batch.shared.get("scale")
            batch.launcher(table.SCALE, [batch.grads, None, None], (1, 0), scale=scale, sums=norms)
            numbers = _averaging(group, (group["norm_type"] != 2) + 2 * group["init_zero"])
            outside = not group["reg_inside_moment"]
            batch.launch(table.NOVOGRAD, group, state, outside, numbers, stats=norms)


class Stock(Rule):
    """For torch's own classes, which pay no heed to the keys that only Apex's have."""

    def apply(self, states: dict[Tensor, Any], group: Group, batch: Batch) -> None:
        super().apply(states, {**group, **_AS_IN_TORCH}, batch)


class StockAdam(Stock, Adam):
    pass


class StockSgd(Stock, Sgd):
    pass


_AS_IN_TORCH = {"bias_correction": True, "grad_averaging": True, "wd_after_momentum": False}

# Exact classes: a subclass may mean something else by its groups.
STOCK_RULES: dict[type, Rule] = {
    torch.optim.Adam: StockAdam(),
    torch.optim.AdamW: StockAdam(),
    torch.optim.SGD: StockSgd(),
}
