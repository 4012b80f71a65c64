"""Random programs behind every front door, against the same programs in plain fp32 torch.

Whatever amp does must be right, or come with a warning. AMP_LONG_TESTS=1 tries many more.
"""

import copy
import io
import os
import warnings
from dataclasses import dataclass, field
from functools import partial

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

import amp
from amp.compat import colossal
from amp.compat.apex.fp16_optimizer import FP16_Optimizer
from amp.kernels import backends, rows
from tests.rig import Dot, imitate_gpu, interrupted, on_another_thread, start

LAYERS, OPTIMIZERS, RATE = 4, 2, 0.25
LOW_BITS = 2**-14  # which only a master can hold
SCHEDULE = {"initial_scale": 8, "growth_interval": 3, "max_scale": 64}
BF16 = {"half_dtype": "bf16"}


@dataclass
class Door:
    """`amp.initialize` with these arguments."""

    level: str
    options: dict = field(default_factory=dict)
    takes_any_backward = True

    @property
    def is_exact(self):
        return self.level != "O3"

    def open(self, model, optimizers):
        scale = (
            {} if "half_dtype" in self.options else {"loss_scale": amp.DynamicScale(8, 2, 0.5, 3)}
        )
        bounds = {"max_loss_scale": 64, "num_losses": 2}
        return start(model, optimizers, self.level, **{**scale, **bounds, **self.options})[1]

    def backward(self, loss, named, run, **options):
        with amp.scale_loss(loss, named, **options) as scaled:
            run(scaled.backward)

    def parts(self):
        return [amp]


@dataclass
class Wrapped:
    """A wrapper with a `backward` of its own, around the one optimizer of a half model."""

    wrap: object
    dtype: torch.dtype = torch.float16
    takes_any_backward, is_exact = False, True

    def open(self, model, optimizers):
        return [self.wrap(model.to(self.dtype), optimizers[0])]

    def backward(self, loss, named, run, **_):
        named[0].backward(loss)

    def parts(self):
        return []


def naive(model, optimizer):
    return amp.convert_to_naive_amp(nn.Sequential(model), optimizer, SCHEDULE)[1]


def mixed(precision, **schedule):
    return lambda _, inner: colossal.MixedPrecisionOptimizer(inner, precision, **schedule)


def apex_wrapper(_, optimizer):
    schedule = {"init_scale": 8, "scale_window": 3, "max_loss_scale": 64}
    return FP16_Optimizer(optimizer, 1, True, schedule, verbose=False)


DOORS = {
    "auto": Door("auto", BF16),
    "O0": Door("O0"),
    "O1": Door("O1"),
    "O1 bf16": Door("O1", BF16),
    "O2": Door("O2"),
    "O2 bf16": Door("O2", BF16),
    "O2 unfused": Door("O2", {"fused": False}),
    "lean": Door("O2", {"materialize_master_grads": False}),
    "lean bf16": Door("O2", {"materialize_master_grads": False, **BF16}),
    "compact": Door("O2", {"master_weights": "compact", **BF16}),
    "compact unfused": Door("O2", {"master_weights": "compact", "fused": False, **BF16}),
    "O3": Door("O3"),
    "O3 stochastic": Door("O3", {"stochastic_rounding": True, **BF16}),
    "naive": Wrapped(naive),
    "mixed fp16": Wrapped(mixed("fp16", **SCHEDULE)),
    "mixed bf16": Wrapped(mixed("bf16"), torch.bfloat16),
    "Apex's wrapper": Wrapped(apex_wrapper),
}

layers = st.integers(0, LAYERS - 1)
owners = st.integers(0, OPTIMIZERS - 1)
reaches = st.sets(layers, min_size=1).map(sorted)
inputs = st.integers(0, 3).map(lambda shift: torch.tensor([1.0, -0.5, 0.25, 0]).roll(shift))
ways_to_write = st.sampled_from(["load", "weight", "weight.data", "master", "uncounted"])
rarely = st.sampled_from([False] * 5 + [True])


def uncounted(tensor):
    return torch.from_dlpack(tensor.detach())


def repickled(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Program(RuleBasedStateMachine):
    def __init__(self, door):
        super().__init__()
        self.door, self.patches = door, pytest.MonkeyPatch()
        self.catcher = warnings.catch_warnings(record=True)
        self.caught = self.catcher.__enter__()
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".*(finite|did not come|loss scale of 1)")

    def teardown(self):
        self.catcher.__exit__()
        self.patches.undo()

    @initialize(machine=st.sampled_from(["cpu", "cpu", "gpu", "gpu", "no compiler"]))
    def begin(self, machine):
        self.run = on_another_thread if machine == "gpu" else lambda work: work()
        self.event = imitate_gpu(self.patches) if machine == "gpu" else None
        if machine == "no compiler":
            self.patches.setattr(rows, "_native", lambda: None)
            self.patches.setattr(backends, "requested", lambda: "torch")
        torch.manual_seed(0)
        self.count = OPTIMIZERS if self.door.takes_any_backward else 1
        self.members = [[index] for index in range(self.count)]
        self.build()
        self.plain = nn.ModuleList(Dot() for _ in range(LAYERS))
        self.plain.load_state_dict(self.model.state_dict())
        self.references = [self.sgd(self.plain, members) for members in self.members]
        self.forget_gradients()
        for index in range(self.count):
            self.write(index, "load", 1.0)

    def sgd(self, model, members):
        groups = [{"params": model[index].parameters()} for index in members]
        return torch.optim.SGD(groups, lr=RATE, momentum=0.5 if self.door.is_exact else 0)

    def build(self):
        amp.reset()
        self.model = nn.ModuleList(Dot() for _ in range(LAYERS))
        optimizers = [self.sgd(self.model, members) for members in self.members]
        self.optimizers = self.door.open(self.model, optimizers)

    def forget_gradients(self):
        self.plain.zero_grad()
        self.may_skip, self.is_rough = [False] * self.count, False

    def value(self, index):
        """The exact value of a weight."""
        weight = self.model[index].weight
        master = amp.optim.masters.master_of(weight)
        return weight.detach().float() if master is None else master.value().clone()

    def start_afresh(self):
        """What a user does after a warning or an interrupt."""
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none=True)
        self.model.zero_grad()
        self.plain.zero_grad()
        for optimizer, reference in zip(self.optimizers, self.references, strict=True):
            inner = amp.optim.engine.engine_of(optimizer).optimizer
            reference.load_state_dict(copy.deepcopy(inner.state_dict()))
        for index, layer in enumerate(self.plain):
            layer.weight.data = self.value(index)
        self.caught.clear()
        for optimizer in self.optimizers:  # or the next fault of this kind would be a silent one
            amp.optim.engine.engine_of(optimizer).gradients._edits.__init__()

    def loss(self, model, reach, x):
        if not self.door.takes_any_backward:  # such a door knows only its optimizer's parameters
            reach = sorted({self.members[0][index % len(self.members[0])] for index in reach})
        return sum(model[index](x.to(model[index].weight.dtype)) for index in reach)

    # ---- gradients ----

    @rule(reach=reaches, x=inputs, named=st.sets(owners, min_size=1), loss_id=st.integers(0, 1),
          bad=rarely, delay_unscale=rarely, delay_overflow_check=rarely)  # fmt: skip
    def backward(self, reach, x, named, bad, **options):
        x = x + torch.tensor([torch.inf if bad else 0, 0, 0, 0])
        bad |= len(named) > 1 and any(self.may_skip)  # the optimizers of a block skip together
        named = [self.optimizers[index % self.count] for index in sorted(named)]
        self.door.backward(self.loss(self.model, reach, x), named, self.run, **options)
        self.loss(self.plain, reach, x).backward()
        self.may_skip = [may or bad for may in self.may_skip]

    @precondition(lambda self: self.door.takes_any_backward)
    @rule(reach=reaches, x=inputs, bad=rarely)
    def plain_backward(self, reach, x, bad):
        x = x * (torch.nan if bad else 1)
        self.run(self.loss(self.model, reach, x).backward)
        self.loss(self.plain, reach, x).backward()
        self.may_skip = [may or bad for may in self.may_skip]

    @precondition(lambda self: self.door.takes_any_backward)
    @rule(reach=reaches, x=inputs, named=owners)
    def failing_block(self, reach, x, named):
        def run(backward):
            backward()
            raise MemoryError

        with pytest.raises(MemoryError):
            self.door.backward(self.loss(self.model, reach, x), self.optimizers[named], run)

    @rule(index=owners, through_model=st.booleans())
    def zero_grad(self, index, through_model):
        index %= self.count
        self.references[index].zero_grad()
        if not through_model:
            self.optimizers[index].zero_grad(set_to_none=True)
        for member in self.members[index] if through_model else ():
            self.model[member].zero_grad()

    @precondition(lambda self: self.door.is_exact and not any(self.may_skip))
    @rule(max_norm=st.sampled_from([0.5, 100.0]))
    def clip(self, max_norm):
        norm = amp.clip_grad_norm_(self.optimizers, max_norm)
        params = [self.plain[index].weight for members in self.members for index in members]
        expected = nn.utils.clip_grad_norm_(params, max_norm)
        self.expect(norm, expected, "the norm")
        self.is_rough |= bool(expected > max_norm)

    @precondition(lambda self: not any(self.may_skip))
    @rule(index=owners, factor=st.sampled_from([1, 2, torch.nan]))
    def edit_gradients(self, index, factor):
        index %= self.count
        params = amp.master_params(self.optimizers[index])
        for param, member in zip(params, self.members[index], strict=True):
            grad = self.plain[member].weight.grad
            assert self.is_excused() or (param.grad is None) == (grad is None)
            if grad is not None and param.grad is not None:
                if not self.is_close(param.grad, grad):  # a failed block is warned of at first use
                    amp.clip_grad_norm_(self.optimizers[index], torch.inf)
                self.expect(param.grad, grad, "a gradient")
                uncounted(param.grad).mul_(factor)
                grad.mul_(factor)
        self.may_skip[index] |= factor != factor

    @rule(index=owners, through_model=st.booleans())
    def step(self, index, through_model):
        index %= self.count
        optimizer, grads = self.optimizers[index], self.gradients_of(index)
        if not grads and not self.door.takes_any_backward:
            return
        optimizer.step()
        skipped = amp.last_step(optimizer).skipped
        is_bad = not all(grad.isfinite().all() for grad in grads)
        assert self.is_excused() or is_bad <= skipped <= self.may_skip[index]
        if not skipped:
            self.references[index].step()
        self.may_skip[index] = False
        self.zero_grad(index, through_model)
        strays = (layer.weight.grad for layer in self.plain if layer.weight.grad is not None)
        self.may_skip[index] = not all(grad.isfinite().all() for grad in strays)

    def gradients_of(self, index):
        grads = (self.plain[member].weight.grad for member in self.members[index])
        return [grad for grad in grads if grad is not None]

    @rule(reach=reaches, x=inputs, line=st.integers(0, 700))
    def interrupt(self, reach, x, line):
        def whole_step():
            self.door.backward(self.loss(self.model, reach, x), self.optimizers[:1], self.run)
            self.optimizers[0].step()

        if not any(self.may_skip):
            interrupted(whole_step, line)
            self.start_afresh()

    # ---- parameters and weights ----

    @rule(index=owners, member=layers)
    def add_param_group(self, index, member):
        if not any(member in members for members in self.members):
            index %= self.count
            self.members[index].append(member)
            self.optimizers[index].add_param_group({"params": self.model[member].parameters()})
            self.references[index].add_param_group({"params": self.plain[member].parameters()})
            self.may_skip[index] |= any(self.may_skip)

    @rule(member=layers, value=st.sampled_from([-2.0, 0.5, 3.0]), how=ways_to_write)
    def write(self, member, how, value):
        layer = self.model[member]
        master = amp.optim.masters.master_of(layer.weight)
        is_full = master is not None and not master.compact
        if how == "load":
            value += LOW_BITS * (master is not None and hasattr(self.model, "_amp_membership"))
            layer.load_state_dict({"weight": torch.full([4], value)})
        elif how.startswith("weight"):
            if master is not None and (master.compact or (layer.weight == value).any()):
                return  # such a write keeps the master's low bits
            (layer.weight.data if how == "weight.data" else layer.weight.detach()).fill_(value)
        elif is_full:
            value += LOW_BITS
            (master.param.data if how == "master" else uncounted(master.param)).fill_(value)
        else:
            return
        self.plain[member].weight.data.fill_(value)

    @rule(clone=st.sampled_from([copy.deepcopy, repickled]))
    def go_on_with_a_copy(self, clone):
        self.model.zero_grad()
        self.model, self.optimizers = clone((self.model, self.optimizers))
        self.forget_gradients()

    @rule(model_first=st.booleans())
    def save_and_load(self, model_first):
        def parts():
            return [self.model, *self.optimizers, *self.door.parts()][:: 1 if model_first else -1]

        saved = copy.deepcopy([part.state_dict() for part in parts()])
        self.build()
        for part, state in zip(parts(), saved, strict=True):
            part.load_state_dict(state)
        self.forget_gradients()

    # ---- the comparison ----

    def is_excused(self):
        """On a GPU a warning may still be on its way."""
        if self.event is not None:
            self.event.synchronize()
            for optimizer in self.optimizers:
                amp.optim.engine.engine_of(optimizer).gradients._edits._readback.deliver()
            self.event.arrived = False
        return bool(self.caught)

    def is_close(self, actual, expected):
        tolerance = 0.02 if self.is_rough or not self.door.is_exact else 1e-6
        return torch.allclose(actual.float(), expected, tolerance, tolerance)

    def expect(self, actual, expected, what):
        close = self.is_close(actual, expected)
        assert close or self.is_excused(), f"{what} is {actual}, not {expected}"

    @invariant()
    def follows_fp32(self):
        for index, layer in enumerate(self.plain):
            weight = self.model[index].weight.detach().float()
            if not torch.allclose(weight, layer.weight, 2**-7, 2**-7):  # a master may be ahead
                self.expect(self.value(index), layer.weight.detach(), f"weight {index}")
        if self.is_excused():
            self.start_afresh()

    @rule()
    def look_at_exact_values(self):
        for index, layer in enumerate(self.plain):
            self.expect(self.value(index), layer.weight.detach(), f"weight {index}")


@pytest.mark.parametrize("door", DOORS)
def test_programs(door):
    examples = 400 if os.environ.get("AMP_LONG_TESTS") else 12
    options = settings(max_examples=examples, stateful_step_count=40)
    run_state_machine_as_test(partial(Program, DOORS[door]), settings=options)
