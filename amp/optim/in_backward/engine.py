"""The engine that updates inside the backward, and whose `step` only closes the books."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from amp.kernels import host
from amp.kernels import table as ops
from amp.optim import plain_backward
from amp.optim.engine import Engine
from amp.optim.gradients import Peers
from amp.optim.in_backward.last_uses import Graph, LastUses
from amp.optim.in_backward.limits import OMIT, ONE_PROCESS, check_optimizer
from amp.optim.in_backward.routing import watch
from amp.optim.in_backward.shares import Shares
from amp.optim.in_backward.sweep import Sweep
from amp.optim.in_backward.tripwires import GRADIENTS_ARE_GONE, GuardedGradients
from amp.optim.table import ParamTable
from amp.scaling.ledger import StepRecord
from amp.scaling.readback import Readback
from amp.torch_internals.tensors import version_of

# In the first group, because torch's loader keeps that when it runs before amp.initialize.
_SHARES = "amp_shares"


class InBackwardEngine(Engine):
    """A step whose gradients came another way, such as by assignment, is an ordinary one."""

    gradients_kind = GuardedGradients
    gradients: GuardedGradients

    def _start(self) -> None:
        super()._start()
        vars(self).setdefault("shares", Shares())
        self._settings: list[Any] | None = None  # those that this step's backward has used
        self._was_cut_short = False
        self._laid_out: ParamTable | None = None
        self._readback = Readback()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "shares": self.shares}

    def serve(self, optimizer: Any) -> None:
        super().serve(optimizer)
        self._take_shares()

    def enlist(self) -> None:
        super().enlist()
        plain_backward.watch.start()  # first, so that it runs inside ours
        watch.start()

    @property
    def has_updated(self) -> bool:
        return self._settings is not None

    # ---- the backward ----

    def check_backward(self) -> None:
        """Raise unless this backward can make the whole update."""
        if self._was_cut_short:
            raise RuntimeError(_CUT_SHORT)
        if self.has_updated or self.refresh().are_held:  # type: ignore[attr-defined]
            raise RuntimeError(
                "With update_in_backward=True a step has one backward, and this is a second: the "
                "weights are updated already, or have gradients. Nothing was changed. Call "
                "optimizer.step() and zero_grad() in between, or add the losses up. "
                f"{OMIT} to accumulate gradients."
            )
        if (current := self.current_pass) is not None and current.scaler.schedule is not None:
            raise RuntimeError(f"A later amp.initialize has made the loss scale dynamic. {OMIT}.")
        check_optimizer(self.optimizer)

    @contextmanager
    def updating(self, roots: Sequence[Any], graph: Graph) -> Iterator[None]:
        table, current = self.gradients.table, self.current_pass
        if self.expects_scale and current is None:
            self.warn_of_missing_scale()
        self._prepare(table, roots)
        self.adopt_writes()
        update = partial(self._update_bucket, None if current is None else current.scale)
        sweep = Sweep(table, self._uses.ready_at_once(graph), update)
        try:
            with sweep.running():
                yield
        finally:
            self._uses.late.update(map(id, sweep.too_early))
        self._uses.learn(graph, sweep.arrivals)
        if sweep.updated:
            self.gradients.spent = list(sweep.updated.values())
            self._conclude()
        self._was_cut_short = False
        if sweep.too_early:
            self._warn_of_late_use(sweep)

    def _prepare(self, table: ParamTable, roots: Sequence[Any]) -> None:
        if table is not self._laid_out:
            self._laid_out, self._uses = table, LastUses(table.weights)
            self._keys = [key for part in table.parts for key in part.columns.keys]
            self._by_key = sorted(range(len(self._keys)), key=self._keys.__getitem__)
            self._by_row = host.integers(self._keys, table.device)
        weights = map(table.weights.__getitem__, self._by_key)
        self.shares.deal([w.numel() * w.requires_grad for w in weights], table.device)
        self._sums = torch.zeros_like(self.gradients.ledger.sums)  # in the optimizer's order
        self._skip = torch.zeros_like(self.gradients.ledger.overflow)
        for loss in (root for root in roots if isinstance(root, Tensor) and root.numel() == 1):
            self._skip |= loss.detach().isfinite().logical_not().reshape(1).to(table.device)

    def _update_bucket(self, scale: Tensor | None, grads: list[Any]) -> None:
        if not self.has_updated:
            self._settings, self._was_cut_short = _settings_of(self.optimizer), True
        in_order = list(map(grads.__getitem__, self._by_key))
        launch = self.gradients.table.launch
        launch(ops.SCALE, [in_order, None, None], (1, 0), scale=scale, sums=self._sums)
        norms = self._sums[:, 0] / self.shares.squares  # which max_norm then bounds
        shared = {"skip": self._skip, "norms": norms, "rounding": self.rounding_state()}
        self.update_rows(grads, (scale, scale), self.max_norm, shared)

    def _conclude(self) -> None:
        ledger = self.gradients.ledger
        self.shares.follow(self._sums[:, 0], self._skip)
        if (rounding := self.rounding_state()) is not None:
            rounding[1:].add_(self._skip == 0)
        if self.current_pass is not None:
            ledger.found |= self._skip  # so that the loss gets the blame
        ledger.overflow |= self._skip

    def _warn_of_late_use(self, sweep: Sweep) -> None:
        table = self.gradients.table
        ids = set(map(id, sweep.too_early))
        names = table.names(self.models, [r for r, w in enumerate(table.weights) if id(w) in ids])
        table.rows.clear(len(table.weights))
        warnings.warn(
            f"The backward used {', '.join(names[:5])} again after its update, so some gradients "
            "of this step come from the new value or are lost. From now on such a weight is "
            "updated last. A recomputed block does this if it detaches a weight, or if it is "
            "reentrant and uses one more often than in earlier steps.",
            stacklevel=2,
        )

    # ---- what cannot be done any more by the time it is asked for ----

    @Engine.peers.setter  # type: ignore[attr-defined]
    def peers(self, peers: Peers | None) -> None:
        if peers is not None:
            raise RuntimeError(ONE_PROCESS)

    def expose(self) -> None:
        if self.has_updated:
            raise RuntimeError(GRADIENTS_ARE_GONE)
        super().expose()

    def measure(self, alone: bool = False) -> tuple[Tensor, Tensor]:
        if not self.has_updated:
            return super().measure(alone)
        return self._sums[:, 0].sum(), self.overflow

    def shrink(self, divisor: Tensor | None, overflow: Tensor) -> None:
        if not self.has_updated:
            super().shrink(divisor, overflow)

    def has_clipped(self, max_norm: float) -> bool:
        if self.has_updated and not math.isinf(max_norm) and not 0 < self.max_norm <= max_norm:
            raise RuntimeError(GRADIENTS_ARE_GONE)
        return self.has_updated

    def clip(self, max_norm: float) -> None:
        if not self.has_clipped(max_norm):
            super().clip(max_norm)

    # ---- the end of the step ----

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if any(value is not None for value in (*args, *kwargs.values())):
            raise RuntimeError(
                "With update_in_backward=True, step() takes no closure or other argument. Call the "
                "closure yourself, and then step()."
            )
        if self._was_cut_short:
            raise RuntimeError(_CUT_SHORT)
        return super().step()

    def _judge_and_update(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.has_updated:
            return super()._judge_and_update(optimizer, *args, **kwargs)
        gradients, ledger = self.gradients, self.gradients.ledger
        gradients.disarm()
        if gradients.are_held:
            raise RuntimeError(GRADIENTS_ARE_GONE)
        if self._settings != _settings_of(optimizer):
            warnings.warn(
                "The optimizer's options changed between the backward and step(). With "
                "update_in_backward=True the backward makes the update, so they count from the "
                "next one. Set them before the backward.",
                stacklevel=4,
            )
        if gradients.table is self._laid_out:
            torch.index_select(self._sums, 0, self._by_row, out=ledger.sums)
        ledger.total.copy_(self._sums[:, 0].sum())
        self._settings = None
        self.close_books(gradients, ledger)
        return None

    def _finish(self) -> None:
        super()._finish()
        self._readback.post([self.last.memory], partial(_report_left_out, self.last))

    def zero_grad(self, set_to_none: bool = True, masters_only: bool = False) -> None:
        gradients, had_updated = self.gradients, self.has_updated
        gradients.disarm()
        self._settings, self._was_cut_short = None, False
        super().zero_grad()  # zeros would pass for those of a first backward
        if had_updated:
            gradients.forget_verdict()
            warnings.warn(
                "zero_grad() came between a backward and its step(). With update_in_backward=True "
                "that backward has updated weights already, and this does not undo it.",
                stacklevel=4,
            )

    # ---- checkpoints ----

    def state_dict(self, own: Any) -> Any:
        own["param_groups"][0][_SHARES] = self.shares.squares.tolist()
        return super().state_dict(own)

    def load_state_dict(self, saved: Any, load_own: Callable[[Any], Any]) -> Any:
        result = super().load_state_dict(saved, load_own)
        self.shares.load(())
        self._take_shares()
        if self._was_cut_short:
            self._settings = None
            self.zero_grad()
        return result

    def _take_shares(self) -> None:
        groups = getattr(self.optimizer, "param_groups", None)
        if groups and (saved := groups[0].pop(_SHARES, None)):
            self.shares.load(saved)


_CUT_SHORT = (
    "A backward raised after it had updated some of the weights, which update_in_backward=True "
    "cannot undo. Load a checkpoint, or call optimizer.zero_grad() to go on from these weights."
)


def _settings_of(optimizer: Any) -> list[Any]:
    groups = optimizer.param_groups
    values = (value for group in groups for name, value in group.items() if name in _OPTIONS)
    return [(id(v), version_of(v)) if isinstance(v, Tensor) else v for v in values]


_OPTIONS = ("lr", "betas", "eps", "weight_decay", "momentum")


def _report_left_out(record: StepRecord, copy: Tensor) -> None:
    seen = StepRecord(copy, record.contents, record.names)
    if not (seen.skipped or math.isfinite(seen.grad_norm)):
        names = seen.overflowed
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        warnings.warn(
            f"The gradients of {', '.join(names[:5])}{more} were not finite, so those were left "
            "as they were. With update_in_backward=True the other weights are still updated.",
            stacklevel=2,
        )
