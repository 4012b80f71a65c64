"""Random programs on two ranks: the replicas stay bit-identical, and follow plain fp32 torch.

Both ranks draw the same program from the seed. AMP_LONG_TESTS=1 tries many more.
"""

import contextlib
import copy
import os
import random
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

import amp
from tests.L1.distributed import doors, rig
from tests.rig import Dot

IS_LONG = bool(os.environ.get("AMP_LONG_TESTS"))
EVERY_DOOR = [*doors.INITIALIZED, "naive", *doors.ZERO]
RATE, DECAY = 0.25, 0.5
LOW_BITS = 2**-14  # which only a master can hold


class Sums(nn.Module):
    """Each gradient is made of the input alone. The first block is large enough to be a unit."""

    def __init__(self, scalar):
        super().__init__()
        self.blocks = nn.ModuleList([Dot(4096), Dot(4), Dot(4)])
        self.odd = nn.Parameter(torch.randint(-16, 16, () if scalar else (1,)) / 16)
        self.register_buffer("mask", torch.full([2], torch.finfo(torch.float16).min))

    def forward(self, x):
        sums = (block(x.repeat(1024 if block is self.blocks[0] else 1)) for block in self.blocks)
        return sum(sums) + (self.odd * x[0]).float().sum()


NAMES = ["blocks.0.weight", "blocks.1.weight", "blocks.2.weight", "odd"]


class Program:
    def __init__(self, door, seed, folder):
        self.door, self.folder, self.random = door, folder, random.Random(f"{door} {seed}")
        self.has_blocks = door in doors.INITIALIZED
        self.is_rough = self.was_clipped = False  # a clipped sum may be rounded to half
        self.members = self.random.sample(NAMES, 2)
        torch.manual_seed(0)
        self.plain = Sums("fsdp" not in door)
        self.reference = self.sgd(self.plain)
        self.build(seed=dist.get_rank())
        self.average, self.plain_average = amp.EMA(self.run.model, DECAY), rig.values(self.plain)

    def sgd(self, model):
        groups = [{"params": [model.get_parameter(name)]} for name in self.members]
        return torch.optim.SGD(groups, lr=RATE, momentum=0.5)

    def build(self, seed):
        torch.manual_seed(seed)
        self.run = doors.Run(self.door, Sums("fsdp" not in self.door), self.sgd, growth_interval=3)
        self.params = dict(self.run.bare.named_parameters())
        self.plain.zero_grad()
        self.may_skip = self.is_averaged = self.is_local = self.was_delayed = False

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def inputs(self):
        """One for each rank."""
        shifts = (self.random.randrange(4) for _ in range(2))
        return [torch.tensor([1.0, -0.5, 0.25, 0]).roll(shift) for shift in shifts]

    # ---- gradients ----

    def one_pass(self, syncs, on_ranks=(0, 1)):
        inputs, options = self.inputs(), {}
        if self.chance(0.08):
            inputs[self.random.choice(on_ranks)][0], self.may_skip = torch.inf, True
        # With full masters, or after a delay or a clip, amp warns of a plain backward.
        is_plain = self.door not in ("ddp", "ddp lean") and self.has_blocks and self.chance(0.3)
        is_plain &= not (self.was_delayed or self.was_clipped)
        if self.has_blocks and not is_plain:
            self.was_delayed = self.chance(0.15)
            options = {"loss_id": self.random.randrange(2), "delay_unscale": self.was_delayed}
        for rank in on_ranks:
            (self.plain(inputs[rank]) / 2).backward()
        if dist.get_rank() in on_ranks:
            with contextlib.nullcontext() if syncs else self.run.no_sync():
                loss = self.run.model(inputs[dist.get_rank()])
                loss.backward() if is_plain else self.run.backward(loss, **options)
        self.is_averaged, self.is_local = syncs, not syncs
        self.is_rough |= self.was_clipped

    def backward(self):
        self.one_pass(syncs=True)

    def local_backward(self):
        self.one_pass(syncs=False)

    def uneven_micro_batches(self):
        if self.door in ("naive", "zero 1", "zero 2"):  # there the scale counts steps, not passes
            if self.door == "zero 1" and any(p.grad is not None for p in self.plain.parameters()):
                self.local_backward()  # after an averaged sum, no rank may go without one
            self.one_pass(syncs=False, on_ranks=[self.random.randrange(2)])
            self.one_pass(syncs=True)

    def zero_grad(self):
        way, set_to_none = self.random.randrange(3), self.chance(0.7)
        if way == 0:
            self.run.optimizer.zero_grad(set_to_none)
            self.reference.zero_grad()
        elif way == 1:
            self.run.model.zero_grad(set_to_none)
            self.plain.zero_grad()
        else:  # a parent knows only the `.grad` of the parameters that are on show
            self.run.backward(self.run.model(torch.zeros(4)))
            with self.run.no_sync():
                self.run.backward(self.run.model(torch.ones(4)))
            nn.Sequential(self.run.model).zero_grad(set_to_none)
            self.is_local = not set_to_none  # amp cannot tell its zeros from a local sum
            self.plain.zero_grad()
        self.is_averaged = False

    def finish_gradients(self):
        while not self.is_averaged:
            self.backward()

    def clip(self):
        self.finish_gradients()
        if not self.may_skip:
            self.is_rough |= self.was_clipped
            max_norm = self.random.choice([0.5, 1e3])
            norm = amp.clip_grad_norm_(self.run.optimizer, max_norm)
            params = list(map(self.plain.get_parameter, self.members))
            expected = nn.utils.clip_grad_norm_(params, max_norm)
            rig.assert_same_on_all_ranks(norm)
            self.expect(norm, expected)
            self.was_clipped = True
        if self.door == "naive":  # a backward would add scaled gradients to true ones
            self.step()

    def step(self):
        self.finish_gradients()
        self.run.optimizer.step()
        skipped = amp.last_step(self.run.optimizer).skipped
        grads = {name: param.grad for name, param in self.plain.named_parameters()}
        bad = {name for name, grad in grads.items() if not grad.isfinite().all()}
        assert bool(bad & {*self.members}) <= skipped <= self.may_skip
        if not skipped:
            self.reference.step()
        self.reference.zero_grad()
        self.run.optimizer.zero_grad()
        self.may_skip = bool(bad - {*self.members})
        self.is_averaged = self.was_clipped = False
        self.compare()

    # ---- parameters and weights ----

    def add_param_group(self):
        name = self.random.choice(NAMES)
        if name in self.members:
            return
        if self.door == "naive":  # it unscales only the gradients of its optimizer
            self.params[name].grad = self.plain.get_parameter(name).grad = None
            self.is_averaged = False
        try:
            self.run.optimizer.add_param_group({"params": [self.params[name]]})
        except RuntimeError as error:
            if not (self.door == "zero 1" and self.is_local and "not averaged" in str(error)):
                raise
            return
        self.members.append(name)
        self.reference.add_param_group({"params": [self.plain.get_parameter(name)]})

    def load_a_weight(self):
        name, value = self.random.choice(NAMES), self.random.choice([-2, 0.5, 3]) + LOW_BITS
        state = self.run.model.state_dict()
        (key,) = (key for key in state if key.endswith(name))
        self.run.model.load_state_dict({**state, key: torch.full_like(state[key], value)})
        self.plain.get_parameter(name).data.fill_(value)

    def save_and_load(self):
        self.step()
        run, sharded = self.run, self.chance(0.3)

        def parts():
            return self.run.model, self.run.optimizer, *[amp] * self.has_blocks

        if sharded:
            amp.save_sharded(self.folder, run.model, run.optimizer)
        saved = [] if sharded else copy.deepcopy([part.state_dict() for part in parts()])
        average = self.average.state_dict()
        self.build(seed=7 + dist.get_rank())
        if sharded:
            amp.load_sharded(self.folder, self.run.model, self.run.optimizer)
        for part, state in zip(parts(), saved, strict=False):
            part.load_state_dict(state)
        self.average = amp.EMA(self.run.model, DECAY)
        self.average.load_state_dict(average)

    def update_average(self):
        self.average.update()
        for name, value in rig.values(self.plain).items():
            self.plain_average[name].lerp_(value, 1 - DECAY)
        if self.chance():
            with self.average.applied():
                self.compare(self.plain_average)

    # ---- the comparison ----

    def expect(self, actual, expected):
        tolerance = 0.02 if self.is_rough else 1e-5
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)

    def evaluate(self):
        """What the forward computes with, which a `state_dict` does not show."""
        seen = {}

        def look(block, args):
            seen[f"blocks.{[*blocks].index(block)}.weight"] = block.weight.detach().float()

        blocks = self.run.bare.blocks
        hooks = [block.register_forward_pre_hook(look) for block in blocks]
        with torch.no_grad():
            self.run.model(torch.ones(4))
        for hook in hooks:
            hook.remove()
        return seen

    def compare(self, expected=None):
        expected = expected or rig.values(self.plain)
        live, values = self.evaluate(), self.run.values()
        torch.testing.assert_close(
            live, {name: expected[name] for name in live}, rtol=0.02, atol=0.02
        )
        self.expect(values, expected)
        scale = getattr(self.run.optimizer, "loss_scale", None)
        rig.assert_same_on_all_ranks([live, values, scale, amp.state_dict()])


RULES = [
    *[Program.backward, Program.local_backward, Program.step, Program.zero_grad] * 3,
    *[Program.clip, Program.add_param_group, Program.evaluate, Program.uneven_micro_batches] * 2,
    *[Program.load_a_weight, Program.save_and_load, Program.update_average, Program.compare],
]


@pytest.mark.parametrize("seed", range(40 if IS_LONG else 1))
@pytest.mark.parametrize("door", EVERY_DOOR if IS_LONG else [*doors.MAIN, "ddp auto"])
def test_programs(ranks, door, seed, tmp_path):
    warnings.filterwarnings("ignore", ".*(finite|did not come)")
    program, done = Program(door, seed, tmp_path), []
    try:
        for rule in [*program.random.choices(RULES, k=30), Program.step]:
            done.append(rule.__name__)
            rule(program)
    except Exception as error:
        raise AssertionError(f"The program was: {', '.join(done)}") from error
