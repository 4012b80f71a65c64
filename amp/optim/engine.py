"""The engine: all that amp keeps for one optimizer, and the verbs that every front door uses."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from amp.kernels import fp8_memos
from amp.kernels.apply import present
from amp.optim import checkpoint, fallback, masters, plain_backward, state
from amp.optim.apex_stash import ApexNames
from amp.optim.bystanders import Strays, known
from amp.optim.edits import is_as_read, mark_read
from amp.optim.fused import rule_for
from amp.optim.gradients import BUSY, SPENT, Gradients, Pass, Peers, Phase
from amp.optim.master_gradients import is_odd
from amp.optim.masters import Master, MasterKind, ensure_master
from amp.optim.model_hooks import attach_hooks
from amp.optim.rules import STOCK_RULES, Batch
from amp.optim.table import ParamTable, adopt
from amp.scaling import LossScaler
from amp.scaling.interludes import interlude
from amp.scaling.ledger import Ledger, StepRecord
from amp.scaling.statistics import StatisticsGuard
from amp.torch_internals.distributed import in_process_group
from amp.torch_internals.optimizers import has_step_hooks
from amp.torch_internals.tensors import is_sharded

# What the other packages may use of the modules behind the engine.
__all__ = ["Pass", "Peers", "is_as_read", "is_odd", "known", "mark_read", "rule_for"]

Observer = Callable[[StepRecord], None]


@dataclass(frozen=True, kw_only=True)
class StepOptions:
    """What a front door asks of an optimizer's step."""

    # What trainable half parameters get.
    masters: MasterKind = "full"
    # Whether a non-finite gradient skips the step. A dynamic scale always does.
    skips: bool = True
    fused: bool = True
    materialize_master_grads: bool = True
    max_grad_norm: float | None = None
    stochastic_rounding: bool = False
    optimizer_state: str | None = None  # a key of `state.NAMED`
    # Whether a plain backward adds up in fp32 too, in `.grad` itself where it can.
    sums_in_fp32: bool = False
    update_in_backward: bool = False

    @cached_property
    def needs_noise(self) -> bool:
        return self.stochastic_rounding or self.optimizer_state not in (None, "fp32")

    def state_format(self, own: state.StateFormat, fuses: bool) -> state.StateFormat:
        """For an optimizer that would keep the state of a half parameter in its `own` format."""
        if self.optimizer_state is not None:
            named = state.NAMED[self.optimizer_state]
            return replace(named, rounds_weights=self.stochastic_rounding)
        if self.stochastic_rounding:
            return state.BF16 if fuses else state.FP32
        return own if self.masters is None else state.FP32


class Engine(ApexNames):
    """The optimizer owns it, as `_amp_stash`. docs/architecture.md follows a step through it."""

    # Its gradients should come through a block, until it has said so. A string is what to say.
    expects_scale: bool | str = False
    has_looked_around = False
    gradients_kind = Gradients
    # Sees `last` between the verdict and the update, and may raise to call the step off.
    referee: Callable[[Engine], None] | None = None
    shares: Any = None  # of `max_grad_norm`, for an update inside the backward

    def __init__(
        self,
        optimizer: Any,
        options: StepOptions,
        models: Sequence[nn.Module] = (),
        without_casts: Callable[[], AbstractContextManager[Any]] = nullcontext,
        reporter: Observer | None = None,
    ) -> None:
        self.options, self.without_casts, self.reporter = options, without_casts, reporter
        self.rule: Any = rule_for(optimizer)
        self.own_step: Callable[..., Any] | None = None  # a `step` that was set on the instance
        self.guards = list(filter(None, map(StatisticsGuard.of, models if options.skips else ())))
        self.expects_dynamic_scale = False
        self.is_listed = False
        self.rounding: Tensor | None = None  # seed and count of stochastic steps
        self._held: dict[Master, None] = {}
        self._start()
        self._models = list(map(weakref.ref, models))
        for model in models:
            known.add_model(model, known.policy_of(model))
        self.serve(optimizer)

    def _start(self) -> None:
        """The part that does not travel with a copy."""
        self.observers: list[Observer] = []  # called after each step, before gradients are cleared
        self.last: Any = None  # the StepRecord of the latest step
        self.bound_step: Callable[[], Any] | None = None
        self.strays = Strays()
        self.thread, self.was_named = threading.get_ident(), False
        self.repairs: list[Callable[[], object]] = []  # what an interrupted step has left undone
        self.before_use: Any = None  # a front door's WeakMethod, run before gradients are read
        self._models = []
        self._limit: float | None = None
        self._gradients: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LASTING}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)
        self._start()
        if self.is_listed:
            self.enlist()

    def serve(self, optimizer: Any) -> None:
        self._optimizer: Any = weakref.ref(optimizer)
        if rule := STOCK_RULES.get(getattr(optimizer, "_amp_original", object)):
            self.rule = rule  # an older pickle has the rule of Apex's class

    def enlist(self) -> None:
        """Let every scaled backward look after this optimizer's gradients, and its copies'."""
        known.engines[id(self)], self.is_listed = self, True
        if self.options.sums_in_fp32:
            plain_backward.watch.start()

    def retire(self) -> None:
        """Undo `enlist`, so that it shares no gradients with a successor that has its weights."""
        known.engines.pop(id(self), None)

    def claim(self, thread: int) -> None:
        """For a backward on this thread, after which those on other threads leave it alone."""
        self.thread, self.was_named, known.engines[id(self)] = thread, True, self

    # ---- what it has ----

    @property
    def optimizer(self) -> Any:
        """None once it is gone."""
        return self._optimizer() if "_optimizer" in vars(self) else None

    @property
    def models(self) -> list[nn.Module]:
        return present(list(map(weakref.ref.__call__, self._models)))

    @property
    def gradients(self) -> Gradients:
        """As of the last `refresh`."""
        return self._gradients or self.refresh()

    @property
    def table(self) -> ParamTable:
        """For the parameters that the optimizer has now."""
        return self.refresh().table

    @property
    def peers(self) -> Peers | None:
        return self.gradients.peers

    @peers.setter
    def peers(self, peers: Peers | None) -> None:
        self.gradients.peers = peers

    @property
    def current_pass(self) -> Pass | None:
        """The backward that is running."""
        return self.gradients.current if self.gradients.phase is Phase.IN_BACKWARD else None

    @property
    def is_scaled(self) -> bool:
        return self.gradients.phase is Phase.SCALED

    @property
    def awaits_step(self) -> bool:
        return self.gradients.phase not in SPENT

    @property
    def has_full_masters(self) -> bool:
        return bool(self.gradients.table.mastered)

    @property
    def is_frozen(self) -> bool:
        return not any(map(attrgetter("requires_grad"), self.table.weights))

    @property
    def has_gradients(self) -> bool:
        """Whether any of the model's weights has one, even a spent one."""
        return bool(present(self.table.rows.gradients()[0]))

    @property
    def halves_were_used(self) -> bool:
        """A half gradient behind a full master turns into a plain tensor when someone uses it."""
        table = self.gradients.table
        halves = table.rows.gradients()[0][: table.mastered] if table.mastered else ()
        return Tensor in map(type, halves)

    @property
    def skips(self) -> bool:
        return self.options.skips or self.gradients.ledger.dynamic

    @property
    def overflow(self) -> Tensor:
        """A copy of the flag that the next step will see, as far as it is known."""
        return self.gradients.ledger.overflow.clone()

    @property
    def max_norm(self) -> float:
        """Of the next step; 0 for none."""
        return self._limit or self.options.max_grad_norm or 0.0

    @property
    def fuses(self) -> bool:
        return self.options.fused and self.rule is not None and self.own_step is None

    def refresh(self) -> Gradients:
        """Follow new parameters and a model that has moved, but not in the middle of a pass."""
        rows = (gradients := self._gradients or self._begin()).table.rows
        if not (gradients.phase in BUSY or rows.is_current(self._optimizer().param_groups)):
            self.strays.flush()
            gradients.replace_table(self._build_table)
        return gradients

    def _begin(self) -> Gradients:
        lean = not self.options.materialize_master_grads
        self._gradients = self.gradients_kind(self._build_table(), lean, self.options.sums_in_fp32)
        if not self._models:  # a copy finds those of its models again
            models, ids = [*known.models.values(), *known.named_models.values()], self.table.ids
            own = (model for model in models if not ids.isdisjoint(map(id, model.parameters())))
            self._models = list(map(weakref.ref, own))
        return self._gradients

    def adopt(self, params: list[Tensor]) -> list[Master]:
        """Give a group's half parameters their masters."""
        own = state.AS_WEIGHTS if self.rule is None else self.rule.state_format
        self.state_format = self.options.state_format(own, self.fuses)
        with torch.inference_mode(False):
            return adopt(self.optimizer, params, self.options.masters, self.state_format)

    def _build_table(self) -> ParamTable:
        groups = [group["params"] for group in self.optimizer.param_groups]
        held = [master for params in groups for master in self.adopt(params)]
        old = self._gradients and self._gradients.table.master_at.values()
        if old is not None and not set(old).issuperset(held):
            for model in self.models:
                attach_hooks(model)
        self._held = dict.fromkeys(held)
        return ParamTable(groups, held)

    def hold(self, params: list[Tensor]) -> None:
        """For a new group. The table follows when it is next needed."""
        claims_them = self.before_use is not None and (self.is_scaled or not self.awaits_step)
        if not claims_them:
            known.warn_if_left_scaled(params)
        for param in params:
            known.unclaimed.pop(id(param), None)
        self._held.update(dict.fromkeys(self.adopt(params)))

    def holds(self, master: Master) -> bool:
        listed = (param for group in self.optimizer.param_groups for param in group["params"])
        return master in self._held and any(param is master.param for param in listed)

    # ---- between backward and step; `begin` and `end` are ScaledBackward's ----

    def look_around(self, loss: Tensor) -> None:
        """Note the parameters that nothing will unscale. Once, since it walks the whole graph."""
        if not self.has_looked_around and self.peers is None:
            known.look_for_unclaimed(loss)
        self.has_looked_around = True

    def adopt_scaled(self, scaler: LossScaler, divisor: float | None = None) -> None:
        """Take what is in `.grad` by the next step as scaled, however it gets there.

        The first call after a step fixes the scale: the scaler's, unless a `divisor` replaces it.
        """
        gradients = self.refresh()
        device = gradients.table.device
        if not self.awaits_step:
            scaler.follow(device)
            scale = None if scaler.is_unit else scaler.scale.clone()
            gradients.adopt(Pass(scaler, scale, scaler.generation, named=True))
        if divisor is not None and self.is_scaled:
            scale = torch.full([], divisor, dtype=torch.float32, device=device)
            gradients.current.scale = None if divisor == 1 else scale

    def own_strays(self, but: frozenset[int]) -> list[Gradients]:
        """The `others` of a pass: its models' parameters that it lacks, `but` for these ids."""
        return self.strays.find(self, self.models, [self.table.ids, but])

    def expose(self) -> None:
        """Give the optimizer's parameters true gradients, and the masters their current values."""
        gradients = self.refresh()
        if gradients.phase not in BUSY:
            # With none yet, a front door must still be able to claim those that come later.
            if self.awaits_step or present(gradients.table.rows.gradients()[0]):
                self._settled()
            gradients.expose_masters()
            masters.reconcile(gradients.table.rows.outdated())

    def adopt_writes(self) -> bool:
        """Carry writes to masters over to the weights, and say whether torch counted any."""
        return bool(written := self._gradients.table.rows.written()) and masters.reconcile(written)

    def measure(self, alone: bool = False) -> tuple[Tensor, Tensor]:
        """The squared norm of the gradients and the overflow flag: of all ranks, or `alone`."""
        gradients = self._settled()
        if gradients.peers is not None and not alone:
            gradients.peers.check_norm(gradients.table.weights)
        if gradients.is_spoiled:
            self._warn_of_doubtful_gradients()
        if gradients.clip is not None:
            gradients.clip_now()
        gradients.measure()
        if gradients.peers is not None and not alone:
            gradients.peers.agree(gradients.ledger)
        found = gradients.ledger.total.clone(), self.overflow
        gradients.keep_measurement()
        return found

    def _settled(self) -> Gradients:
        if self.before_use is not None and (claim := self.before_use()) is not None:
            claim()
        self.refresh().settle()
        return self._gradients

    def shrink(self, divisor: Tensor | None, overflow: Tensor) -> None:
        """After `measure`: have the update divide the gradients, and skip if `overflow` is set."""
        gradients, device = self._gradients, self._gradients.table.device
        gradients.ledger.overflow |= overflow.to(device)
        gradients.was_shown = True
        if divisor is not None:
            gradients.clip_later(divisor.to(device))

    @property
    def can_shrink(self) -> bool:
        """Not if its update has begun, or another optimizer will read the same gradients."""
        others = (e for e in known.engines.values() if e is not self and e.optimizer is not None)
        ids = self.gradients.table.ids
        is_shared = any(not ids.isdisjoint(other.gradients.table.ids) for other in others)
        return not (is_shared or self.gradients.sharers or self.gradients.phase is Phase.UPDATING)

    def clip(self, max_norm: float) -> None:
        """Have the next step clip to this norm, or to a lower one that is set already."""
        self._limit = min(max_norm, self.max_norm or max_norm)

    def has_clipped(self, max_norm: float) -> bool:
        """Whether an update has come first, and kept to this norm. It raises if one has not."""
        return False

    def overrule(self, skip: bool) -> None:
        """For a front door that has judged these gradients, and told its scaler, by itself."""
        gradients = self.refresh()
        gradients.flush()
        for debt in gradients.ledger.debts.values():
            debt.paid = True
        if skip:
            gradients.ledger.overflow.fill_(1)
            gradients.ledger.flags[:, 0].fill_(1)

    def discard(self) -> None:
        """Forget a due skip, for a loop that repeats the batch. The scalers still hear of it."""
        self.gradients.forget_verdict()

    def drop_gradients(self) -> None:
        """Those of the model's weights, for a front door where they do not outlive a step."""
        table = self.gradients.table
        table.rows.clear(len(table.weights))

    def zero_grad(self, set_to_none: bool = True, masters_only: bool = False) -> None:
        gradients = self.refresh()
        if self.adopt_writes():
            fallback.warn_of_update_outside_step(self)
        gradients.zero(set_to_none, masters_only)

    # ---- the step ----

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Update from the true gradients, unless they overflowed."""
        gradients, loss = self.refresh(), None
        if gradients.phase is Phase.IN_BACKWARD:
            return self._step_inside_block(gradients, args, kwargs)
        if args or kwargs:
            loss, args, kwargs = fallback.call_simple_closure(self, args, kwargs)
            gradients = self.refresh()
        gradients.settle()
        optimizer, work = self._optimizer(), self._judge_and_update
        if has_step_hooks(optimizer):
            if gradients.lean:  # or a hook would edit gradients that are still scaled
                gradients.expose_masters()
            work = torch.optim.Optimizer.profile_hook_step(self._after_hooks)
        try:
            result = work(optimizer, *args, **kwargs)
            self._finish()
        except BaseException:
            self._recover()
            raise
        return result if loss is None else loss

    def _recover(self) -> None:
        """Leave the gradients for another try, or for `zero_grad`."""
        while self.repairs:
            self.repairs.pop()()
        if self._gradients.phase is Phase.UPDATING:
            self._gradients.resume(saw_block=True)
        if self._gradients.clip is not None:
            self._gradients.clip.watch(True)

    def _step_inside_block(self, gradients: Gradients, args: Any, kwargs: Any) -> Any:
        outer = gradients.current
        if outer.named or gradients.sharers:
            raise RuntimeError(
                "optimizer.step() was called inside `with amp.scale_loss(...)`, where gradients "
                "are still scaled. Move it below the block."
            )
        gradients.end()  # the block is another optimizer's
        try:
            return self.step(*args, **kwargs)
        finally:
            self.refresh().begin(outer.again())

    def _after_hooks(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self.refresh().settle()
        return self._judge_and_update(optimizer, *args, **kwargs)

    def _judge_and_update(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        fuses = self.fuses and not (args or kwargs or self._gradients.table.has_duplicates)
        if not (fuses and all(map(self.rule.supports, optimizer.param_groups))):
            return fallback.step(self, args, kwargs)
        grads, has_sparse = self.judge()
        return fallback.update(self, (), {}) if has_sparse else self.update(grads)

    def judge(self) -> tuple[list[Any], bool]:
        """Settle whether the gradients are finite and what their norm is, and tell the scalers."""
        gradients, ledger = self._gradients, self._gradients.ledger
        if gradients.clip is not None:
            gradients.clip.watch(False)
        if gradients.is_spoiled or (self.expects_scale and not gradients.saw_block):
            self._warn_of_doubtful_gradients()
        measured = gradients.measure()
        if gradients.peers is not None:
            gradients.peers.agree(ledger)
        self.close_books(gradients, ledger)
        return measured

    def close_books(self, gradients: Gradients, ledger: Ledger) -> None:
        gradients.phase, names = Phase.UPDATING, partial(_names, gradients.table, self._models)
        self.last = ledger.close(self.options.skips or ledger.dynamic, names)
        if self.referee is not None:
            self.referee(self)

    def _warn_of_doubtful_gradients(self) -> None:
        if self._gradients.is_spoiled:
            self._gradients.is_spoiled = False
            warnings.warn(
                "An amp.scale_loss block raised while autograd was adding to earlier gradients in "
                "place, so these may hold part of that backward. After an error, call "
                "optimizer.zero_grad() and start the step again.",
                stacklevel=6,
            )
        elif self._gradients.has_unscaled_backward():
            self.warn_of_missing_scale()

    def warn_of_missing_scale(self) -> None:
        own_words, self.expects_scale = self.expects_scale, False
        usual = (
            "These fp16 gradients did not come through amp.scale_loss, so no loss scale has "
            "kept the small ones from rounding to 0. Write `with amp.scale_loss(loss, "
            "optimizer) as scaled: scaled.backward()`, or use half_dtype='bf16'."
        )
        warnings.warn(own_words if isinstance(own_words, str) else usual, stacklevel=7)

    def update(self, grads: list[Any]) -> None:
        """Unscale, clip, update and write the half weights in one pass. The kernel does a skip."""
        self.adopt_writes()
        gradients = self._gradients
        skip = gradients.ledger.overflow if self.last.contents.skips else None
        scales: Any
        scales, sum_sq = (None, gradients.sums.scale), gradients.ledger.total
        if gradients.clip is not None:
            scales, sum_sq = gradients.clip.folded_into(scales), gradients.clip.after(sum_sq)
        shared = {"skip": skip, "sum_sq": sum_sq}
        interlude(self._launch_update, grads, scales, self.max_norm, shared)

    def _launch_update(self, grads: list[Any], scales: Any, max_norm: float, shared: Any) -> None:
        """A replayed step calls this too, when all that is known of its gradients is given here."""
        rounding = self.rounding_state() if self.options.needs_noise else None
        self.update_rows(grads, scales, max_norm, {"rounding": rounding, **shared})
        if rounding is not None:
            rounding[1:].add_(1 if shared["skip"] is None else shared["skip"] == 0)

    def update_rows(self, grads: list[Any], scales: Any, max_norm: float, shared: Any) -> None:
        """Those with a gradient. `scales` has one for the plain rows, and one for the others."""
        table, optimizer = self._gradients.table, self._optimizer()
        states, common = table.rows.states(optimizer.state), (table.launch, self.state_format)
        increment_version(list(compress(table.weights, map(is_not, grads, repeat(None)))))
        table.rows.mark_updated()
        for group, mastered, rows, columns in table.parts:
            own = {"scale": scales[mastered], **shared}
            batch = Batch._make((grads[rows], states[rows], *columns, *common, max_norm, own))
            if (batch := batch.with_gradients()).params:
                self.rule.apply(optimizer.state, optimizer.param_groups[group], batch)

    def _finish(self) -> None:
        record, self._limit = self.last, None
        fp8_memos.drop_all()
        for guard in self.guards if record.contents.skips else ():
            guard.after_step(record.is_known_clean)
        try:
            interlude(self._tell_observers)
        finally:  # an observer's warning may be an error
            self._gradients.end_step()

    def _tell_observers(self) -> None:
        for observer in filter(None, (self.reporter, *self.observers)):
            observer(self.last)

    def rounding_state(self) -> Tensor | None:
        """Seed and count for stochastic rounding.

        The seed is torch's. In a process group it is 0, since ranks that were seeded apart must
        still round their replicas alike.
        """
        if not self.options.needs_noise:
            return None
        device = self.gradients.table.device
        if self.rounding is None:
            self.rounding = torch.zeros(2, dtype=torch.int64, device=device)
            self.rounding[0].fill_(0 if in_process_group() else torch.initial_seed() % 2**63)
        self.rounding = self.rounding.to(device)
        return self.rounding

    def resume_rounding(self, saved: Sequence[int] | None) -> None:
        if saved and self.options.needs_noise:
            self.rounding = torch.tensor(saved, dtype=torch.int64, device="cpu")

    # ---- checkpoints ----

    def state_dict(self, own: Any) -> Any:
        """The optimizer's `own` state, with amp's part added."""
        if isinstance(own, dict):
            if self.state_format.is_coded:
                checkpoint.join_codes(own, self.optimizer)
            checkpoint.add_masters(own, {k: m.value() for k, m in self._masters_by_key().items()})
            checkpoint.add_rounding(own, self.rounding_state())
        return own

    def _masters_by_key(self) -> dict[int, Master]:
        """Those of frozen weights too, which the table may lack."""
        table = self.refresh().table  # which gives a weight that has just thawed its master
        if self.options.masters is None:
            return table.master_at
        params = (param for group in self.optimizer.param_groups for param in group["params"])
        return {k: m for k, m in enumerate(map(masters.master_of, params)) if m is not None}

    def give_masters(self, weights: Iterable[Tensor]) -> list[Master]:
        """To those that are frozen now, but had been trained when a checkpoint was saved."""
        if (kind := self.options.masters) is None:
            return []
        bare = (w for w in weights if not (masters.master_of(w) or is_sharded(w)))
        with torch.inference_mode(False):
            new = [ensure_master(w, kind) for w in bare if masters.can_have_master(w, w.dtype)]
        self._held.update(dict.fromkeys(new))
        for model in self.models if new else ():
            attach_hooks(model)
        return new

    def load_state_dict(self, saved: Any, load_own: Callable[[Any], Any]) -> Any:
        """Check all of `saved`, let the optimizer load its part, and then load the masters."""
        self.refresh()
        optimizer, per_tensor = self.optimizer, self.rule.per_tensor if self.rule else ()
        load = partial(checkpoint.load_state, optimizer, load_own, self.state_format, per_tensor)
        result = checkpoint.load(optimizer, saved, load, self.give_masters)
        self.resume_rounding(checkpoint.take_rounding(self.optimizer))
        return result


_LASTING = (
    *("options", "without_casts", "reporter", "rule", "own_step", "guards"),
    *("expects_scale", "expects_dynamic_scale", "is_listed", "rounding", "_held"),
)


def _names(table: ParamTable, models: list[Any], rows: Sequence[int]) -> list[str]:
    return table.names([model() for model in models], rows)


def engine_of(optimizer: Any) -> Engine | None:
    """That of the optimizer itself, or of the prepared one that it wraps, as LARC does."""
    for _ in range(8):
        if isinstance(engine := getattr(optimizer, "__dict__", {}).get("_amp_stash"), Engine):
            return engine
        optimizer = getattr(optimizer, "optim", None) or getattr(optimizer, "optimizer", None)
    return None
