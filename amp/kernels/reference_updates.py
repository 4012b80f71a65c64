"""The optimizers of the torch reference. csrc/ops/optimizers.h names their columns and numbers.

Each works out its numbers once for all rows, and then goes through the parts. Every product and
sum is an op of its own, because torch's `alpha=`, `lerp` and `addcmul` may round only once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from amp.kernels.formats import root
from amp.kernels.host import collapsed
from amp.kernels.reference import bundled, is_one, times
from amp.kernels.reference_batch import Batch
from amp.kernels.reference_parts import Row


class _Update:
    part: Row
    weight: Tensor

    def __init__(
        self,
        batch: Batch,
        lr: float,
        decay: float,
        factor: float,
        max_norm: float,
        decoupled: float,
    ) -> None:
        self.batch = batch
        self.lr: Any = batch.shared["lr"].reshape(()).to(batch.wide) if "lr" in batch.shared else lr
        self.decay, self.decoupled = decay, bool(decoupled)
        self.unscale = batch.inverse_scale()
        self.factor: Any = factor * batch.clip_factor(max_norm)

    def parts(self) -> Iterator[Row]:
        """Makes each part the current one, with its weight loaded."""
        pairs = self.batch.columns[1][0].is_complex()
        for part in self.batch.parts():
            if pairs:  # as in torch.optim: two independent real numbers
                part.tensors = [
                    torch.view_as_real(t.resolve_conj()) if t is not None and t.is_complex() else t
                    for t in part.tensors
                ]
            self.part, self.weight = part, part.load_weight()
            yield part

    def gradient(self, measure: bool = True) -> Tensor:
        """A tensor of our own, to be worked on in place."""
        grad = self.part.load(0).to_dense()
        if not is_one(self.unscale):
            grad = grad * self.unscale
        if measure:
            self.part.add_squares(grad)
        return grad * self.factor

    def add_decay(self, value: Tensor, applies: bool) -> Tensor:
        return value.add_(self.weight * self.decay) if applies and self.decay else value

    def decayed(self, column: int, factor: float) -> Tensor:
        """The start of a column's next value, which must then be stored."""
        return times(self.part.load(column).to_dense(), factor, self.part.room(column))

    def narrow(self, value: Any) -> Any:
        return value.to(self.batch.dtype) if isinstance(value, Tensor) else value

    def count(self, steps: Tensor) -> Tensor:
        return collapsed(steps).to(self.batch.wide)

    def advance(self, column: int) -> Tensor:
        steps = self.batch.load(column)
        return self.count(self.batch.store(column, steps + 1, steps))

    def descend(self, step: Tensor, lr: Any) -> None:
        step = step * self.part.spread(lr)
        self.part.store_weight(torch.sub(self.weight, step, out=self.part.room(1)))


class _Averaging(_Update):
    def __init__(self, batch: Batch, *numbers: float) -> None:
        super().__init__(batch, *numbers[:5])
        self.beta1, self.beta2, self.eps, self.corrects, averages, self.option = numbers[5:]
        self.fresh1 = 1 - self.beta1 if averages else 1.0

    def boosts(self, step: Tensor) -> tuple[Any, Any]:
        if not self.corrects:
            return 1.0, 1.0
        first, second = 1 - torch.pow(self.beta1, step), 1 - torch.pow(self.beta2, step)
        return self.narrow(1 / first), self.narrow(1 / second.sqrt())

    def average(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Uses up `grad`."""
        square = self.decayed(4, self.beta2).add_((grad * (1 - self.beta2)).mul_(grad))
        mean = self.decayed(3, self.beta1).add_(grad.mul_(self.fresh1))
        self.part.write(3, mean, noise_slice=1)
        self.part.write(4, square, noise_slice=2)
        return mean, square

    def direction(self, mean: Tensor, square: Tensor, boosts: tuple[Any, Any]) -> Tensor:
        divisor = root(square).mul_(self.part.spread(boosts[1])).add_(self.eps)
        return (mean * self.part.spread(boosts[0])).div_(divisor)


@bundled
def adam(batch: Batch, *numbers: float) -> None:
    op = _Averaging(batch, *numbers)
    boosts = op.boosts(op.advance(len(batch.columns) - 1))
    lr, shrink = op.narrow(op.lr), op.narrow(1 - op.lr * op.decay)
    for part in op.parts():
        mean, square = op.average(op.add_decay(op.gradient(), not op.decoupled))
        if batch.dense > 5 and part.has(5):
            peak = part.load(5)
            square = torch.where(peak > square, peak, square)
            part.write(5, square, noise_slice=2)
        if op.decoupled and not is_one(shrink):
            op.weight = times(op.weight, shrink, part.room(1))
        op.descend(op.direction(mean, square, boosts), lr)


@bundled
def sgd(batch: Batch, *numbers: float) -> None:
    op = _Update(batch, *numbers[:5])
    momentum, dampening, nesterov, first_run = numbers[5:]
    lr = op.narrow(op.lr)
    for part in op.parts():
        step = buffer = op.add_decay(op.gradient(), not op.decoupled)
        if part.has(3):
            if not first_run:
                fresh = step * (1 - dampening) if dampening else step
                buffer = op.decayed(3, momentum).add_(fresh)
            buffer = part.store(3, buffer, noise_slice=1)
            step = step.add_(buffer * momentum) if nesterov else buffer
        if op.decoupled and op.decay:
            step = step + op.weight * op.decay  # not in place: it may be the stored buffer
        op.descend(step, lr)


# The parts decode and encode 8-bit state, so the formulas are the same.


@bundled
def adam_coded(batch: Batch, *numbers: float) -> None:
    adam(batch, *numbers)


@bundled
def sgd_coded(batch: Batch, *numbers: float) -> None:
    sgd(batch, *numbers)


@bundled
def adagrad(batch: Batch, *numbers: float) -> None:
    op = _Update(batch, *numbers[:5])
    eps, lr_decay = numbers[5:]
    lr = op.narrow(op.lr / (1 + (op.advance(4) - 1) * lr_decay))
    for part in op.parts():
        grad = op.add_decay(op.gradient(), not op.decoupled)
        total = (grad * grad).add_(part.load(3))
        part.write(3, total, noise_slice=1)
        op.descend(op.add_decay(grad.div_(root(total).add_(eps)), op.decoupled), lr)


@bundled
def lamb_moments(batch: Batch, *numbers: float) -> None:
    op = _Averaging(batch, *numbers)
    boosts = op.boosts(op.advance(5))
    if "sum_sq" in batch.shared and op.option > 0:
        op.factor = op.factor * (op.option / (batch.norm() * abs(op.factor))).clamp(max=1).float()
    for part in op.parts():
        op.weight = op.weight.clone()  # only an input here, so a moment may be its memory
        mean, square = op.average(op.add_decay(op.gradient(measure=False), not op.decoupled))
        part.add_squares(op.weight)
        part.add_squares(op.add_decay(op.direction(mean, square, boosts), op.decoupled), slot=1)


@bundled
def lamb_apply(batch: Batch, *numbers: float) -> None:
    op = _Averaging(batch, *numbers)
    if op.decay or op.option:
        weight, update = batch.own_rows("stats").unbind(1)
        op.lr = op.lr * torch.where((weight != 0) & (update != 0), (weight / update).sqrt(), 1)
    boosts, lr = op.boosts(op.count(batch.load(5))), op.narrow(op.lr)
    for part in op.parts():
        update = op.direction(part.load(3), part.load(4), boosts)
        op.descend(op.add_decay(update, op.decoupled), lr)


@bundled
def novograd(batch: Batch, *numbers: float) -> None:
    op = _Averaging(batch, *numbers)
    infinity_norm, start_at_zero = int(op.option) & 1, int(op.option) & 2
    step, stats, before = op.advance(5), batch.own_rows("stats"), batch.load(4)
    norm = (stats[:, 1] if infinity_norm else stats[:, 0].sqrt()) * abs(op.factor)
    old = before.to(batch.wide)
    if not start_at_zero:
        old = torch.where(step == 1, norm, old)
    power = 1 if infinity_norm else 2
    running = (op.beta2 * old**power + (1 - op.beta2) * norm**power) ** (1 / power)

    boost1, boost2 = op.boosts(step)
    divisors = op.narrow(batch.store(4, running, before)) * boost2 + op.eps
    lr = op.narrow(op.lr)
    for part in op.parts():
        grad, divisor = op.gradient(), part.spread(divisors)
        fresh = grad if op.decoupled else op.add_decay(grad.div_(divisor), True)
        mean = (part.load(3) * op.beta1).add_(fresh.mul_(op.fresh1))
        part.write(3, mean, noise_slice=1)
        update = mean.mul_(part.spread(boost1))
        op.descend(op.add_decay(update.div_(divisor) if op.decoupled else update, op.decoupled), lr)
