"""Short runs through every front door, whose files a release has written to this folder.

To record a release, run `python -m tests.stored.record FOLDER` on a checkout of it. That writes
the runs which no folder has yet. Never record an old folder again.
Pickles name the classes in here, so those have to stay.
"""

import copy
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import nn

import amp
from amp.compat import colossal
from amp.compat.apex import fp16_optimizer, optimizers

BEFORE, AFTER, OVERFLOWS = range(4), range(4, 9), (1, 6)


class Elementwise(nn.Module):
    """No sum feeds a gradient and the statistics are exact, so every CPU gives the same bits."""

    def __init__(self):
        super().__init__()
        values = torch.arange(40.0).reshape(2, 20) / 37 - 0.4
        self.first, self.second = (nn.Parameter(row.clone()) for row in values)
        self.norm = nn.BatchNorm1d(20, momentum=0.5)

    def forward(self, x):
        self.norm(torch.stack([x, x + 2]))
        hidden = (self.first * x - self.second).float() * self.norm.weight + self.norm.bias
        return (hidden * hidden).sum() / 16


class Wide(nn.Module):
    """The same, with a tensor that is large enough for 8-bit moments."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.arange(4100.0).reshape(205, 20) / 4096 - 0.4)
        self.second = nn.Parameter(torch.arange(20.0) / 37)

    def forward(self, x):
        hidden = self.first.float() * x
        return ((hidden * hidden).sum() + (self.second.float() * x).sum()) / 16


class Product(nn.Module):
    """With one token, and scales that are powers of two, its gradient is exact in fp8."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(16, 16, bias=False)
        self.layer.weight.data = torch.arange(256.0).reshape(16, 16) / 251 - 0.4

    def forward(self, x):
        token = torch.cat([x[:15], x.new_full([1], 7 / 8)])
        return (self.layer(token).float() * torch.arange(1, 17) * 7 / 128).sum()


class Loud(nn.Module):
    """Its forward overflows in fp16."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.arange(20.0) / 8)

    def forward(self, x):
        return (self.weight * x * 2**8 * 2**8 / 2**8 / 2**8).float().square().sum() / 16


class SignDescent(torch.optim.Optimizer):
    """An optimizer without a kernel."""

    def __init__(self, params):
        super().__init__(params, {"lr": 2**-7})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                mean = self.state[param].setdefault("mean", torch.zeros_like(param))
                mean.mul_(0.5).add_(param.grad)
                param.sub_(mean.sign() * group["lr"])


def batch(number):
    return (torch.arange(20.0) * (number + 1) % 7 - 3) / 4


@dataclass
class Run:
    model: nn.Module
    optimizer: object
    door: str  # what runs its backward: "amp", "optimizer" or "loss"
    options: dict = field(default_factory=dict)
    passes: int = 2
    cures: bool = False  # only before the checkpoint, which then has to bring the cure along

    def train(self, steps, rank=0):
        step = self.step
        if self.cures and steps is BEFORE:
            step = amp.train_step(self.model, self.optimizer, False, "cure")(step)
        for number in steps:
            step(number, rank)

    def step(self, number, rank):
        self.optimizer.zero_grad()
        for part in range(self.passes):
            x = batch(number + part + rank).to(**self.options)
            overflows = number in OVERFLOWS and self.door != "loss"
            self.backward(self.model(x) * (torch.inf if overflows else 1))
        self.optimizer.step()

    def backward(self, loss):
        if self.door == "amp":
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
        else:
            self.optimizer.backward(loss) if self.door == "optimizer" else loss.backward()

    def parts(self):
        parts = {"model": self.model, "optimizer": self.optimizer}
        return parts | {"amp": amp} if self.door == "amp" else parts

    def state(self):
        return copy.deepcopy({name: part.state_dict() for name, part in self.parts().items()})

    def load(self, state):
        for name, part in self.parts().items():
            part.load_state_dict(state[name])


adamw = partial(torch.optim.AdamW, lr=0.01)
sgd = partial(torch.optim.SGD, lr=2**-4, momentum=0.5)
SCHEDULE = {"initial_scale": 64, "growth_interval": 2}


def initialized(level, make=adamw, **settings):
    model = Elementwise()
    groups = [{"params": [model.first, model.norm.bias]}]
    optimizer = make([*groups, {"params": [model.norm.weight, model.second], "lr": 2**-6}])
    if "half_dtype" not in settings:
        settings["loss_scale"] = amp.DynamicScale(64, growth_interval=3, hysteresis=2)
    amp.initialize(model, optimizer, opt_level=level, verbosity=0, **settings)
    return Run(model, optimizer, "amp")


def wide(level, make=adamw, **settings):
    model = Wide()
    options = {"opt_level": level, "max_grad_norm": 0.5, "verbosity": 0, **BF16, **settings}
    passes = 1 if settings.get("update_in_backward") else 2
    return Run(*amp.initialize(model, make(model.parameters()), **options), "amp", passes=passes)


def around(build, cures=False, **settings):
    model = nn.Sequential(build())
    options = {"opt_level": "O2", "loss_scale": amp.DynamicScale(64), "verbosity": 0, **settings}
    return Run(*amp.initialize(model, sgd(model.parameters()), **options), "amp", cures=cures)


def naive():
    model = Elementwise()
    config = {**SCHEDULE, "clip_grad_norm": 0.5}
    return Run(*amp.convert_to_naive_amp(model, adamw(model.parameters()), config), "optimizer")


def cast_by_hand(dtype, wrap, door="optimizer"):
    model = Elementwise().to(dtype)
    return Run(model, wrap(model.parameters()), door, {"dtype": dtype})


def mixed(precision, **settings):
    return lambda params: colossal.MixedPrecisionOptimizer(adamw(params), precision, **settings)


def apex_wrapper(params):
    schedule = {"init_scale": 64, "scale_window": 3}
    return fp16_optimizer.FP16_Optimizer(adamw(params), 1, True, schedule, verbose=False)


def zero(level, build=Elementwise, **more):
    model = build()
    config = {**SCHEDULE, "clip_grad_norm": 0.5, "compute_dtype": torch.float16, **more}
    return Run(*amp.convert_to_zero(model, adamw(model.parameters()), level, config), "optimizer")


BF16 = {"half_dtype": "bf16"}
ONE_PROCESS = {
    "O0": partial(initialized, "O0"),
    "O1": partial(initialized, "O1", max_grad_norm=0.5),
    "O2": partial(initialized, "O2", max_grad_norm=0.5),
    "O2-kept": partial(initialized, "O2", sgd, keep_fp32=["norm"], fused=False),
    "O2-lean": partial(initialized, "O2", sgd, materialize_master_grads=False),
    "O2-own-step": partial(initialized, "O2", SignDescent),
    "O2-compact": partial(initialized, "O2", master_weights="compact", **BF16),
    "O2-adagrad": partial(initialized, "O2", amp.optim.FusedAdagrad),
    "O2-lamb": partial(initialized, "O2", optimizers.FusedLAMB),
    "O2-novograd": partial(initialized, "O2", amp.optim.FusedNovoGrad, **BF16),
    "O3": partial(initialized, "O3", sgd),
    "O3-stochastic": partial(initialized, "O3", stochastic_rounding=True, **BF16),
    "naive": naive,
    "mixed-fp16": partial(cast_by_hand, torch.float16, mixed("fp16", max_norm=0.5, **SCHEDULE)),
    "mixed-bf16": partial(cast_by_hand, torch.bfloat16, mixed("bf16")),
    "apex-wrapper": partial(cast_by_hand, torch.float16, apex_wrapper),
    "apex-adam": partial(
        cast_by_hand, torch.float16, partial(optimizers.FusedAdam, master_weights=True), "loss"
    ),
    "auto": partial(initialized, "auto", **BF16),
    "auto-8bit": partial(wide, "auto", optimizer_state="8bit"),
    "O2-bf16-state": partial(wide, "O2", sgd, optimizer_state="bf16"),
    "O3-8bit-in-backward": partial(
        wide, "O3", stochastic_rounding=True, optimizer_state="8bit", update_in_backward=True
    ),
    "O2-fp8": lambda: around(Product, fp8=amp.Fp8(nn.Linear, emulate=True)),
    "O2-cured": partial(around, Loud, cures=True),
}
TWO_RANKS = {f"zero-{level}": partial(zero, level) for level in (1, 2, 3)}
TWO_RANKS["zero-2-8bit"] = partial(zero, 2, Wide, optimizer_state="8bit")


def folder_of(name):
    """That of the release which first had this run, or None."""
    files = Path(__file__).parent.glob("v*/*.pt")
    return next((file.parent for file in files if file.stem in (name, f"{name}-0")), None)


def assert_same(actual, expected, path="state"):
    """Bit for bit. A later release may save more than `expected` has."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_same(actual[key], value, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}[{index}]")
    elif isinstance(expected, torch.Tensor):
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype), path
        assert actual.double().tolist() == expected.double().tolist(), path
    else:
        assert actual == expected, path
