"""One optimizer's gradients from one step to the next. docs/architecture.md draws the phases."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from itertools import compress, count, repeat
from operator import attrgetter, not_
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from amp import kernels
from amp.kernels import table as ops
from amp.kernels.apply import present
from amp.kernels.reference import plus
from amp.optim.edits import Edits, Gradient, mark_read, watch
from amp.optim.master_gradients import MasterGradients, Place, is_odd, true_sum
from amp.optim.table import ParamTable
from amp.optim.wide_gradients import WideGradients
from amp.scaling import LossScaler
from amp.scaling.clipping import PendingClip, apply_to, pending_clips
from amp.scaling.ledger import Debt, Ledger
from amp.scaling.stamps import Stamp
from amp.torch_internals.tensors import UNWATCHED, ignoring_subclasses, is_view, within, zero_each


class Phase(Enum):
    EMPTY = auto()  # no backward since the last step or zero_grad, as far as amp knows
    IN_BACKWARD = auto()  # `.grad` holds what this pass has made, and earlier sums are set aside
    SCALED = auto()  # `.grad` holds scaled sums: a pile, which the next pass adds to
    TRUE = auto()  # unscaled and added up
    MEASURED = auto()  # the same, and the ledger has the masters' part of the norm
    UPDATING = auto()  # inside `step`
    SHARED = auto()  # stepped, but another optimizer still needs some of the gradients


SPENT = (Phase.EMPTY, Phase.SHARED)
BUSY = (Phase.IN_BACKWARD, Phase.UPDATING)
_requires_grad = attrgetter("requires_grad")


@dataclass(eq=False)
class Pass:
    """A backward at one scale, or several that add to one pile."""

    scaler: LossScaler
    scale: Tensor | None  # a copy, whatever happens to the scaler; None stands for 1
    generation: int  # the scaler's, at that time
    named: bool  # the user passed this optimizer, so an overflow counts against the scale
    loss: Tensor | None = None
    taken: Collection[int] = ()  # rows that another optimizer looks after
    adopted: bool = False  # any gradient is part of the pile, even that of a later parameter
    before: Phase = Phase.EMPTY
    earlier: list[Any] | None = None  # each row's `.grad` from before, unless none had any
    stamp: Stamp | None = None  # of a pile, as its last pass has left it
    earlier_odd: Collection[int] = ()
    gave_back: bool = False  # the earlier sums are in `.grad`, and go with it if the pass fails

    def again(self) -> Pass:
        """For a bystander that rejoins the block."""
        return Pass(self.scaler, self.scale, self.generation, False, None, self.taken)


class Peers:
    """The other processes that train with an optimizer. amp.distributed has one for each engine.

    With peers, a scaler hears of its backward passes in `step`, not when `scale_loss` ends, so
    that the overflow flags and the norm can travel in one collective.
    """

    keeps_pile = False  # it holds sums that are not averaged yet, so nothing may unscale it

    def admit(self, param: Any) -> Any:
        """What a new group is to hold for `param`. It may raise, and nothing has changed then."""
        return param

    def catch_up(self) -> None:
        """Runs before amp looks at the gradients."""

    def next_backward(self, current: Pass, continues: bool) -> bool:
        """Whether it may average local sums from earlier passes, which must then be in `.grad`.

        It `continues` if it adds to gradients that were left scaled.
        """
        return False

    def average(self, params: list[Tensor]) -> None:
        """Their gradients, which are local sums that the next backward will not take."""

    def after_backward(self) -> None:
        """Runs while the gradients are still scaled."""

    def after_pass(self, failed: bool) -> None:
        """Runs once they are as the user will see them."""

    def after_exposure(self) -> None:
        """Runs when the masters' gradients have become tensors that the user can change."""

    def forget(self, weights: list[Tensor]) -> None:
        """`zero_grad` has cleared the gradients of these."""

    def check_norm(self, weights: list[Tensor]) -> None:
        """Raise if `agree` cannot give the true norm, which the user has asked for."""

    def agree(self, ledger: Ledger) -> None:
        """Make the flags the same on every rank, and `total` the global squared norm."""
        raise NotImplementedError


class Gradients:
    def __init__(self, table: ParamTable, lean: bool = False, widens: bool = False) -> None:
        """If it `widens`, a half weight with no full master gets an fp32 `.grad` to add to."""
        self.table, self.lean, self._may_widen = table, lean, widens
        self.phase = Phase.EMPTY
        self.current: Any = None  # the Pass, while IN_BACKWARD or SCALED
        self.ledger = Ledger(table.launch, table.weights, table.mastered)
        self.peers: Peers | None = None
        self.sharers: WeakSet[Gradients] = WeakSet()  # of optimizers with a parameter in common
        self.is_spoiled = False  # a failed backward may have added to the earlier sums in place
        self.outlasts_step = False  # the optimizer's own `step` has put the update off
        self.saw_block = False  # since the last step
        self.was_shown = False  # their norm, to the user
        self.clip: PendingClip | None = None
        self._edits = Edits()
        self._unflagged = False  # holds sums whose overflow would not have set the step's flag
        self.wide = WideGradients()
        self._own_rows()

    def _own_rows(self) -> None:
        self.sums = MasterGradients(self.table, self.lean)
        self._wide_sums: dict[int, Tensor] = {}  # behind the half gradients that have no master
        for master in self.table.masters:
            master.owners.add(self)
        watch(self.table)

    def replace_table(self, build: Callable[[], ParamTable]) -> None:
        """Between passes. The masters carry their gradients over."""
        for master in self.table.masters:
            master.follow_weight()
        if self.phase is Phase.SCALED and not self.current.adopted:
            self.flush()
        self.expose_masters()
        was_exposed, self.table = self.sums.place is Place.EXPOSED, build()
        self._own_rows()
        self.ledger.lay_out(self.table.launch, self.table.weights, self.table.mastered)
        if was_exposed:
            self.sums.expose([])
        self.distrust()

    # ---- around a backward pass ----

    def make_room_to_add(self) -> bool:
        """Before a plain backward. Says whether only a pass can keep it from adding in half."""
        table = self.table
        if self.phase in BUSY:
            return False
        grads = table.rows.gradients()[0]
        if not present(grads):
            if self.was_shown or self.is_spoiled:
                self._notice_all_were_dropped()
        elif table.mastered or self.peers is not None or self.phase is Phase.SCALED:
            return bool(present(grads[: table.halves]))
        else:
            self.clip_now()
            self.wide.widen(table.weights[: table.halves])
        return False

    def _notice_all_were_dropped(self) -> None:
        """Through the model. Peers and masters may still hold sums."""
        if self.was_shown:
            self.forget_verdict()
        if self.peers is None and not present(self.sums.column([])):
            self.is_spoiled = False

    def begin(self, current: Pass) -> None:
        if self.peers is not None:
            self.peers.catch_up()
            self.was_shown = False  # what this pass finds, the other ranks have yet to hear
        if self.clip is not None:
            self.clip_now()
        pile = self.current if self.phase is Phase.SCALED else None
        if pile is None:
            self._notice_changes(current.taken)
        elif self.sharers or (pile.scaler, pile.generation) != (current.scaler, current.generation):
            self.flush()
            pile = None
        else:
            self._notice_changes(in_pile=True)
            current.named |= pile.named
            current.scale, current.adopted = pile.scale, pile.adopted
        if pile is None:
            self._look_at_earlier(current)
        current.before, self.current = self.phase, current
        self.phase, self.saw_block = Phase.IN_BACKWARD, True
        if current.earlier is not None:
            # A sharer has begun already, and what it has left in `.grad` is to be added to.
            theirs = list(map(self.table.weights.__getitem__, current.taken))
            kept = list(map(getattr, theirs, repeat("grad")))
            self.table.rows.clear(self._set_aside)
            list(map(setattr, theirs, repeat("grad"), kept))
        if self.peers is not None and self.peers.next_backward(current, pile is not None):
            self._hand_back(masters_too=True)

    def _look_at_earlier(self, current: Pass) -> None:
        grads, absent, current.earlier_odd = self.table.rows.gradients()
        if current.named or self.peers or len(absent) == len(grads):
            self.sums.widen(grads)
        if len(absent) == len(grads):
            if self.was_shown or self.is_spoiled:
                self._notice_all_were_dropped()
            return
        mastered = self.table.mastered
        if self._widens(current):
            self.wide.widen(self.table.weights[mastered : self.table.halves])
            grads = self.table.rows.gradients()[0]
        # A bystander's half gradients are kept, since the backward may not reach it at all.
        if current.named:
            grads[:mastered] = [None] * mastered
        # A view may be of a DDP bucket, which this backward overwrites.
        stop = self._set_aside_in(current)
        if any(map(is_view, present(plain := grads[mastered:stop]))):
            grads[mastered:stop] = [g.clone() if g is not None and is_view(g) else g for g in plain]
        current.earlier = grads

    @property
    def _set_aside(self) -> int:
        return self._set_aside_in(self.current)

    def _set_aside_in(self, current: Pass) -> int:
        """The rows before this. With nothing to unscale, autograd may as well add fp32 in place."""
        if current.scale is not None:
            return len(self.table.weights)
        return self.table.mastered if self._widens(current) else self.table.halves

    def _widens(self, current: Pass) -> bool:
        """DDP takes a gradient only in its weight's dtype."""
        return self._may_widen and current.scale is None and self.peers is None

    @ignoring_subclasses
    def _hand_back(self, masters_too: bool) -> None:
        """Give the sums so far back to autograd, at this pass's scale."""
        current, table = self.current, self.table
        totals, current.earlier = current.earlier or [None] * len(table.weights), None
        self.sums.widen(totals)
        totals[: table.mastered] = [None] * table.mastered
        if masters_too and self.sums.place is not Place.NOWHERE:
            self.sums.expose([])
            totals[: table.mastered] = self.sums.column([])
            # A master that is frozen takes nothing from this pass, so it keeps its sum.
            trains = list(map(_requires_grad, table.params[: table.mastered]))
            frozen = list(compress(count(), map(not_, trains)))
            self.sums.drop(set(compress(count(), trains)).difference(current.taken))
            for row in frozen:
                totals[row] = None
            if self.peers is not None:
                self.peers.average(
                    [table.params[r] for r in frozen if table.weights[r].requires_grad]
                )
        current.gave_back = bool(present(totals))
        for row, total in enumerate(totals[: self._set_aside]) if current.gave_back else ():
            if total is not None and row not in current.taken:
                weight, scale = table.weights[row], current.scale
                scaled = total if scale is None else total * scale.to(total.device)
                scaled = scaled if weight.grad is None else plus(scaled, weight.grad)
                weight.grad = scaled.to(weight.dtype)

    def leave_scaled(self) -> None:
        if self.current.earlier is not None:
            self._hand_back(masters_too=False)
        if self.sums.place is not Place.NOWHERE:
            self.table.rows.mark_read(Tensor, Gradient, True)
            self._fill_halves(scaled=True)
        if self.current.scale is not None and not self.current.adopted:
            self.current.stamp = Stamp(self.table.rows.gradients()[0])
        self.current.loss, self.phase = None, Phase.SCALED

    def end(self) -> None:
        """Unscale, and add to the earlier gradients. A named pass reports to `ledger.found`."""
        current, table = self.current, self.table
        grads, absent, odd = table.rows.gradients()
        for row in current.taken:
            grads[row] = None
        if not current.named and not self._has_work(grads):
            self._put_back()
            return
        measured = current.named and not self._unflagged
        if table.mastered:
            measured &= self._unscale_masters(grads[: table.mastered], absent, odd)
        if table.mastered < len(grads):
            self._unscale_plain(grads, absent, odd)
        self._unflagged |= not current.named
        self.phase, self.current = Phase.MEASURED if measured else Phase.TRUE, None

    def _unscale_masters(self, halves: list[Any], absent: list[int], odd: list[int]) -> bool:
        """Says whether the ledger has the sums of them all."""
        current, sums = self.current, self.sums
        if sums.place is Place.HALF or self.sharers:  # a bystander that was reached after all
            (sums.expose if self.sharers else sums.widen)(current.earlier or [])
        self.table.rows.mark_read(Tensor, Gradient, current.scale is not None)
        ledger = self.ledger if current.named else None
        whole = sums.add(halves, odd and [r for r in odd if r < len(halves)], current.scale, ledger)
        if absent:
            self._fill_halves(current.scale is not None)
        return whole

    def _has_work(self, grads: list[Any]) -> bool:
        """Whether the backward gave any gradient that is not yet true, summed and in place."""
        return bool(present(grads[: self._set_aside]))

    def _unscale_plain(self, grads: list[Any], absent: list[int], odd: list[int]) -> None:
        current, table, carries = self.current, self.table, None
        found = self.ledger.found if current.named else None
        if odd or current.earlier:
            halves = range(table.mastered, min(table.halves, self._set_aside))
            rows = {*odd, *absent, *current.earlier_odd, *halves}
            carries = self._add_irregular(grads, sorted(rows), found)
        else:
            self._wide_sums.clear()
        fresh = grads[table.mastered :]
        lists = [fresh, None if current.scale is None else fresh, carries]
        table.launch(ops.SCALE, [*lists], (1, 0), scale=current.scale, found_inf=found)

    @ignoring_subclasses
    def _add_irregular(self, grads: list[Any], rows: list[int], found: Tensor | None) -> list[Any]:
        """Take out of `grads` those `rows` that cannot be added in place. Returns the carries."""
        current, table = self.current, self.table
        carries = (current.earlier or [])[: self._set_aside]
        carries += [None] * (len(grads) - len(carries))
        done, narrow = [], []
        for row in rows[bisect_left(rows, table.mastered) :]:
            weight, grad, earlier = table.weights[row], grads[row], carries[row]
            if grad is None:
                if earlier is not None and row not in current.taken:
                    weight.grad = earlier
            elif is_odd(grad) or is_odd(earlier):
                weight.grad, grads[row] = true_sum(grad, current.scale, earlier), None
                done.append(weight.grad)
            elif earlier is None:
                self._wide_sums.pop(row, None)
            elif row < table.halves and earlier.dtype is grad.dtype is weight.dtype:
                narrow.append(row)
        table.launch(ops.SCALE, [done, None, None], (1, 0), found_inf=found)
        if narrow:
            self._add_in_fp32(narrow, grads, carries, found)
        return carries[table.mastered :]

    def _add_in_fp32(
        self, rows: list[int], grads: list[Any], earlier: list[Any], found: Tensor | None
    ) -> None:
        """A half gradient with no master shows its rounded sum. As with weights, an edit wins."""
        launch, wide = self.table.launch, self._wide_sums
        wide.update({row: earlier[row].float() for row in rows if row not in wide})
        sums, halves = [wide[row] for row in rows], [grads[row] for row in rows]
        launch(ops.READ_WEIGHTS, [sums, sums, [earlier[row] for row in rows]])
        launch(ops.SCALE, [halves, sums, sums], (1, 0), scale=self.current.scale, found_inf=found)
        launch(ops.SCALE, [sums, halves, None], (1, 0))
        for row in rows:
            grads[row] = None

    @ignoring_subclasses
    def _fill_halves(self, scaled: bool) -> None:
        """A master with a gradient has a half one too, or `model.zero_grad()` would go unseen."""
        halves, absent, _ = self.table.rows.gradients()
        sums = self.sums.column(halves)
        for row in absent:
            if row < len(sums) and (total := sums[row]) is not None:
                weight = self.table.weights[row]
                like = total if is_odd(total) else weight
                weight.grad = torch.zeros_like(like, dtype=weight.dtype)
                mark_read(self.table.masters[row], scaled)

    def close_pass(self) -> None:
        """When a block is over. A pass that has not ended by then has failed."""
        if failed := self.phase is Phase.IN_BACKWARD:
            self._abandon()
        if self.peers is not None:
            self.peers.after_pass(failed)

    def _abandon(self) -> None:
        """Drop what a failed backward left, and put the earlier gradients back."""
        in_place = (self.current.earlier or [])[self._set_aside :]
        self.is_spoiled |= self.current.before is Phase.SCALED or bool(present(in_place))
        self.is_spoiled |= self.current.gave_back
        if self.current.before is Phase.SCALED:
            self.leave_scaled()
            return
        self.ledger.found.zero_()
        self._put_back(failed=True)
        if self.sums.place is not Place.HALF:
            self.table.rows.clear(self.table.mastered)
            self.table.rows.mark_read(Tensor, Gradient, True)
            self._fill_halves(scaled=True)

    @ignoring_subclasses
    def _put_back(self, failed: bool = False) -> None:
        current, weights = self.current, self.table.weights
        stop = len(weights) if failed else self._set_aside
        earlier = current.earlier or [None] * len(weights)
        if current.taken:
            earlier = [w.grad if r in current.taken else earlier[r] for r, w in enumerate(weights)]
        if failed or current.earlier:
            list(map(setattr, weights[:stop], repeat("grad"), earlier))
        self.phase = Phase.TRUE if current.before is Phase.SCALED else current.before
        self.current = None

    def adopt(self, current: Pass) -> None:
        """Take whatever `.grad` holds, now and until the next step, for a pile."""
        self.clip_now()
        self.current, self.phase, current.adopted = current, Phase.SCALED, True

    def flush(self) -> None:
        """Unscale a pile, and owe its scaler the outcome."""
        if self.phase is Phase.SCALED and not (self.peers and self.peers.keeps_pile):
            self._notice_changes(in_pile=True)
            self.current.before = Phase.SCALED
            self.end_alone()

    def end_alone(self) -> None:
        """End a pass that no block answers for."""
        current = self.current
        self.end()
        if current.named:
            debt = Debt(current.scaler, 0, current.scaler.manual_updates)
            self.ledger.note(current.scaler, None, debt, skips=True)

    def put_off_check(self) -> None:
        self.phase, self._unflagged = Phase.TRUE, True

    # ---- what the user may have done in between ----

    def _notice_changes(self, taken: Collection[int] = (), in_pile: bool = False) -> None:
        """Follow `model.zero_grad()`, and take in a backward that ran without scale_loss."""
        if in_pile and self.current.stamp is not None:
            self._edits.check_pile(self.current.stamp, self.table.rows.gradients()[0])
        if not self.table.mastered or (in_pile and self.sums.place is Place.NOWHERE):
            return
        cleared, changed = self.table.rows.touched(Gradient)
        # When EMPTY, any gradient that a master has was put there by hand.
        if cleared and self.phase is not Phase.EMPTY:
            self.sums.drop(rows := set(cleared).difference(taken))
            masters = map(self.table.masters.__getitem__, rows)
            list(map(setattr, masters, repeat("grad_seen"), repeat(None)))
            self.distrust()
        if changed and (changed := [row for row in changed if row not in taken]):
            self.distrust()
            if self.clip is not None:  # a plain backward may have added to them
                self.clip_now()
            if unread := self._edits.sort_out(self.sums, changed, in_pile, self.ledger.overflow):
                self._add_unscaled(unread)

    def _add_unscaled(self, rows: list[int]) -> None:
        halves, _, odd = self.table.rows.gradients()
        fresh: list[Any] = [None] * self.table.mastered
        for row in rows:
            fresh[row], halves[row] = halves[row], None
            mark_read(self.table.masters[row], scaled=False)
        self.sums.widen(halves)
        self.sums.add(fresh, [row for row in odd if row in rows], None)
        if present(halves[: len(fresh)]):  # the others are spent, and must not pass for sums
            self.sums.widen(fresh)
        self.phase, self._unflagged = Phase.TRUE, True

    def distrust(self) -> None:
        if self.phase is Phase.MEASURED:
            self.phase = Phase.TRUE

    @property
    def backward_scale(self) -> Tensor | None:
        return self.current.scale if self.phase is Phase.IN_BACKWARD else None

    def expose_masters(self, even_if_none: bool = False) -> None:
        """Put the true gradients into the masters' `.grad`, where the user may change them."""
        if self.clip is not None and self.phase is not Phase.UPDATING:
            self.clip_now()
        if self.sums.place is Place.EXPOSED:
            return
        if self.phase in (Phase.TRUE, Phase.MEASURED):
            self._notice_changes()
        if even_if_none or self.sums.place is not Place.NOWHERE:
            running = self.phase is Phase.IN_BACKWARD
            halves = self.current.earlier if running else self.table.rows.gradients()[0]
            self.sums.expose(halves or [])
            if self.peers is not None:
                self.peers.after_exposure()

    def reachable(self) -> list[Any]:
        """The true gradients that are tensors which the user may hold."""
        grads = self.table.rows.gradients()[0]
        sums = self.sums.column([]) if self.sums.place is Place.EXPOSED else []
        return sums + grads[self.table.mastered :]

    def clip_later(self, divisor: Tensor) -> None:
        self.clip = PendingClip(divisor, present(self.reachable()), self.clip_now)
        if not self.clip.can_watch:
            self.clip_now()

    def clip_now(self) -> None:
        """Apply the pending clip, because the gradients are needed before the update."""
        if (clip := self.clip) is None:
            return
        self.clip, grads = None, []
        grads += clip.end(self.reachable())
        if self.sums.place in (Place.HALF, Place.HIDDEN):
            halves = self.table.rows.gradients()[0]
            seen = (master.grad_seen is not None for master in self.table.masters)
            self.sums.expose([g if was else None for g, was in zip(halves, seen, strict=False)])
            grads += present(self.sums.column([]))
        if grads:
            kernels.unscale(grads, grads, clip.divisor)

    # ---- for the step ----

    def settle(self) -> None:
        """Leave every gradient true."""
        if self.peers is not None:
            self.peers.catch_up()
        if self.phase is Phase.SCALED or self.sharers:
            for gradients in (self, *self.sharers):
                gradients.flush()
        if len(pending_clips) > (self.clip is not None):
            apply_to(self.reachable(), but=self.clip)
        if self.clip is not None and not self.clip.stamp.holds_for(self.reachable()):
            self.clip_now()
        self._notice_changes(in_pile=self.phase is Phase.SCALED)  # one that the peers keep

    def measure(self) -> tuple[list[Any], bool]:
        """Check and sum up what the user could reach. Returns all, and whether any is sparse."""
        table, ledger, sums = self.table, self.ledger, self.sums
        only_sums = table.mastered == len(table.weights) and sums.place is not Place.HALF
        grads, _, odd = ([], [], []) if only_sums else table.rows.gradients()
        grads[: table.mastered] = column = sums.column(grads)
        shared: dict[str, Any] = {"total": ledger.total, "found_inf": ledger.overflow}
        if self.phase is not Phase.MEASURED or sums.place is not Place.HIDDEN:
            own = ledger.start_sums() | shared
            if table.mastered:
                table.launch(ops.SCALE, [column, None, None], (1, 0), scale=sums.scale, **own)
        if plain := grads[table.mastered :]:
            table.launch(ops.SCALE, [plain, None, None], (1, 0), sums=ledger.other_sums, **shared)
        self.distrust()
        suspects = grads if odd or sums.place is Place.EXPOSED else ()
        return grads, any(map(getattr, suspects, repeat("is_sparse"), repeat(False)))

    def has_unscaled_backward(self) -> bool:
        """For a step with no block before it. Zeros do not count, and finding that out waits."""
        if self.phase in (Phase.TRUE, Phase.MEASURED) and self.table.mastered:
            return True
        grads = present(self.table.rows.gradients()[0][self.table.mastered :])
        return bool(grads) and bool(kernels.max_norm(grads).total != 0)

    def keep_measurement(self) -> None:
        """After a `measure` that was not the step's, spare the step a second one of the masters."""
        if self.phase is Phase.TRUE and self.table.mastered:
            self.ledger.total.copy_(self.ledger.master_sums[:, 0].sum())
            self.phase = Phase.MEASURED

    def resume(self, saw_block: bool = False) -> None:
        """Leave a step that has not used the gradients up, as for a closure's backward."""
        self.ledger.clear()
        self.phase, self.saw_block, self._unflagged = Phase.TRUE, saw_block, True

    def end_step(self) -> None:
        if self.outlasts_step:
            self.outlasts_step = False
            self.resume(saw_block=True)
            return
        waiting = self.sharers and [o for o in self.sharers if o.phase not in SPENT]
        if waiting:
            needed = frozenset[int]().union(*(other.table.ids for other in waiting))
            weights = enumerate(self.table.weights[: self.table.mastered])
            self.sums.drop([row for row, weight in weights if id(weight) not in needed])
        else:
            self.sums.clear()
        self.ledger.clear()
        self.saw_block = self.is_spoiled = self.was_shown = self.wide.has_views = False
        if self.clip is not None:  # the update has left `.grad` as it was
            self.clip.watch(True)
        self.phase, self._unflagged = Phase.SHARED if waiting else Phase.EMPTY, bool(waiting)

    def forget_verdict(self) -> None:
        """The scalers still hear of it."""
        self.ledger.pay_all()
        self.ledger.clear()
        self.distrust()
        self.was_shown = False

    def zero(self, set_to_none: bool, masters_only: bool) -> None:
        """A skip that is due stays so, as in Apex, unless the user has been told of it."""
        if self.was_shown:
            self.forget_verdict()
        rows, stop = self.table.rows, self.table.mastered if masters_only else len(self.table.ids)
        self.sums.clear()
        if set_to_none:
            rows.clear(stop)
        elif grads := present(rows.gradients()[0][:stop]):
            zero_each(within(UNWATCHED(), list, map(Tensor.detach, grads)))
        rows.mark_read(Tensor, Gradient, False)
        self._wide_sums.clear()
        self._unflagged = self.is_spoiled = False
        if (clip := self.clip) is not None:
            self.clip = None
            if held := clip.end(clip.stamp.living() if set_to_none else []):  # by the user
                kernels.unscale(held, held, clip.divisor)
        if self.peers is not None:
            self.peers.forget(self.table.weights)
        if self.phase is Phase.IN_BACKWARD:
            self.current.earlier, self.current.before = None, Phase.EMPTY
        elif self.phase is not Phase.UPDATING:
            self.phase, self.current = Phase.EMPTY, None
