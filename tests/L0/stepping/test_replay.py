"""A replayed step gives the bits of an eager one, whatever happens between the calls."""

import copy
import dataclasses
from collections import UserDict, namedtuple
from contextvars import ContextVar
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

import amp
from amp.stepping import replay
from amp.torch_internals.tensors import version_of
from tests.L0.stepping.twins import Run, assert_twins
from tests.rig import assert_identical, backward, everything, start

BF16 = {"half_dtype": "bf16"}
RECIPES = {
    "O0": {"level": "O0", "loss_scale": 1},
    "O1": {"level": "O1"},
    "O2": {"max_grad_norm": 0.5},
    "lean": {"materialize_master_grads": False},
    "auto": {"level": "auto", **BF16},
    "auto fp16": {"level": "auto", "half_dtype": "fp16", "max_loss_scale": 2**10},
    "stochastic": {"level": "O3", "stochastic_rounding": True, **BF16},
    "sgd": {"make": partial(torch.optim.SGD, lr=0.01, momentum=0.9)},
    "lamb": {"make": amp.optim.FusedLAMB},
    "adagrad": {"make": partial(amp.optim.FusedAdagrad, lr_decay=0.1)},
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_two_shapes_a_scheduler_an_evaluation_and_overflows(gpu, recipe):
    def program(run, decorate):
        step, seen = decorate(run.step), []
        schedule = lr_scheduler.CosineAnnealingLR(run.optimizer, 20)
        for index in range(12):
            factor = 1e4 if index in (6, 7) else 1
            loss = step(*run.batch(index, 6 + index % 2, factor))
            schedule.step()
            seen.append((loss, amp.last_step(run.optimizer)))
            if index == 8:
                with torch.no_grad():
                    run.model.eval()(run.batch(0)[0])
                run.model.train()
        return [(loss, record.skipped, record.grad_norm) for loss, record in seen]

    assert_twins(program, gpu.device, **RECIPES[recipe])
    assert (gpu.captures, gpu.replays) == (2, 8)


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("recipe", ["O2", "sgd"])
def test_a_scheduler_that_moves_betas_and_an_average_that_warms_up(gpu, recipe, inside):
    def program(run, decorate):
        schedule = lr_scheduler.OneCycleLR(run.optimizer, 0.05, total_steps=10)
        average = amp.EMA(run.model)

        @decorate
        def step(x, y):
            run.step(x, y)
            if inside:
                schedule.step(), average.update()

        for index in range(7):
            average.decay = index / 10
            step(*run.batch(index))
            if not inside:
                schedule.step(), average.update()
        return dict(average.state_dict()), schedule.last_epoch, schedule.get_last_lr()

    assert_twins(program, gpu.device, **RECIPES[recipe])
    assert (gpu.captures, gpu.replays) == (1, 5)


def load_all(run):
    for owner, state in zip((run.model, run.optimizer, amp), run.saved, strict=True):
        owner.load_state_dict(copy.deepcopy(state))


def add_group(run):
    run.model[4].bias.requires_grad_(True)
    run.optimizer.add_param_group({"params": [run.model[4].bias], "lr": 0.1})


def move(tensor):
    tensor.data = tensor.data.clone()


def first_master(run):
    return next(amp.master_params(run.optimizer))


# What the graph follows, and what takes a new one.
FOLLOWED = {
    "loaded state": load_all,
    "weight decay": lambda run: run.optimizer.param_groups[0].update(weight_decay=0.5, eps=0.1),
    "written master": lambda run: first_master(run).data.mul_(0.5),
    "written weight": lambda run: run.model[0].weight.data.mul_(0.5),
    "written buffer": lambda run: run.model[1].running_var.fill_(3),
    "written constant": lambda run: run.target.add_(1),
    "cleared state": lambda run: run.optimizer.state.clear(),
    "new seed": lambda run: torch.manual_seed(5),
    "an eager step": lambda run: run.step(*run.batch(99)),
    "an equal number": lambda run: setattr(run.model[3], "p", float("0.2")),
}
CAPTURED_AGAIN = {
    "new group": add_group,
    "frozen parameter": lambda run: run.model[0].weight.requires_grad_(False),
    "eval mode": lambda run: run.model.eval(),
    "dropout": lambda run: setattr(run.model[3], "p", 0.5),
    "moved weight": lambda run: move(run.model[0].weight),
    "moved buffer": lambda run: move(run.model[1].running_mean),
    "moved constant": lambda run: move(run.target),
    "new buffer": lambda run: setattr(run.model[1], "running_var", run.model[1].running_var * 2),
    "new module": lambda run: run.model.__setitem__(2, nn.Tanh()),
    "new hook": lambda run: run.model[0].register_forward_hook(lambda m, a, out: out * 2),
    "gradient hook": lambda run: run.model[0].weight.register_hook(lambda grad: grad * 0),
    "new constant": lambda run: setattr(run, "target", run.target + 1),
    "number": lambda run: setattr(run, "weight", 0.25),
    "hidden constant": lambda run: run.hidden.set(run.hidden.get() + 1),
    "schedule of the scale": lambda run: setattr(amp._amp_state.loss_scalers[0], "floor", 2048),
}


@pytest.mark.parametrize("change", [*FOLLOWED, *CAPTURED_AGAIN])
def test_no_stale_graph_is_replayed(gpu, change):
    def program(run, decorate):
        run.model[4].bias.requires_grad_(False)
        run.target, run.weight = torch.zeros(4, device=run.device), 1.0
        run.hidden = ContextVar("amp cannot look into it")
        run.hidden.set(torch.zeros([], device=run.device))
        step = decorate(lambda x, y: run.step(x, y * run.weight + run.target + run.hidden.get()))
        losses = [step(*run.batch(0))]
        run.saved = [copy.deepcopy(each.state_dict()) for each in (run.model, run.optimizer, amp)]
        for index in range(1, 8):
            if index == 4:
                (FOLLOWED | CAPTURED_AGAIN)[change](run)
            losses.append(step(*run.batch(index)))
        return losses

    assert_twins(program, gpu.device, make=lambda ps: torch.optim.AdamW(list(ps)[:-1], lr=0.01))
    assert gpu.captures == (1 if change in FOLLOWED else 2)
    assert gpu.replays == 6 if change in FOLLOWED else gpu.replays >= 4


def clip_with_amp(run, x, y):
    run.optimizer.zero_grad()
    backward(run.loss(x, y), run.optimizer)
    norm = amp.clip_grad_norm_(run.optimizer, 0.3)
    run.optimizer.step()
    return norm


def clip_with_torch(run, x, y):
    backward(run.loss(x, y), run.optimizer)
    norm = nn.utils.clip_grad_norm_(amp.master_params(run.optimizer), 0.3)
    run.optimizer.step()
    run.optimizer.zero_grad()
    return norm


def accumulate(run, x, y):
    run.model.zero_grad()
    backward(run.loss(x, y), run.optimizer, delay_unscale=True)
    backward(run.loss(-x, y), run.optimizer)
    backward(run.loss(x, -y), run.optimizer)
    run.optimizer.step()


def two_steps_and_a_clamp(run, x, y):
    first = run.step(x, y)
    with torch.no_grad():
        run.model[0].weight.clamp_(-0.2, 0.2)
    return first, run.step(-x, y)


def recompute(run, x, y):
    run.optimizer.zero_grad()
    backward(checkpoint(run.model, x, use_reentrant=False).float().square().mean(), run.optimizer)
    run.optimizer.step()


def plain_backward(run, x, y):
    run.optimizer.zero_grad()
    run.loss(x, y).backward()
    run.loss(-x, y).backward()
    run.optimizer.step()


def adversarial(run, x, y):
    (slope,) = torch.autograd.grad(run.loss(x.requires_grad_(), y), x)
    return run.step(x.detach() + slope.sign() / 8, y)


BODIES = [clip_with_amp, clip_with_torch, accumulate, two_steps_and_a_clamp]


@pytest.mark.parametrize(
    ("body", "recipe"),
    [
        *((body, r) for body in BODIES for r in ("O1", "O2", "auto")),
        (plain_backward, "auto"),
        (adversarial, "O2"),
    ],
)
def test_kinds_of_step(gpu, body, recipe):
    def program(run, decorate):
        step = decorate(partial(body, run))
        return [step(*run.batch(index)) for index in range(5)]

    assert_twins(program, gpu.device, **RECIPES[recipe])
    assert (gpu.captures, gpu.replays) == (1, 3)


def test_recomputation(gpu):
    def program(run, decorate):
        run.model[3].p = 0  # the stand-in cannot record that the generator is put back
        step = decorate(partial(recompute, run))
        return [step(*run.batch(index)) for index in range(5)]

    assert_twins(program, gpu.device)
    assert gpu.replays == 3


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Batch:
    pairs: list
    factor: float


def test_nested_arguments_and_results_that_are_the_callers(gpu):
    def program(run, decorate):
        @decorate
        def step(batch, *, extra):
            (pair,) = batch.pairs
            loss = run.step(pair.x + extra["shift"], pair.y * batch.factor)
            return {"loss": loss, "more": [Pair(pair.x, 3)]}

        results = []
        for index in range(10):
            batch = Batch([Pair(*run.batch(index))], factor=1.0 + index % 2)
            results.append(step(batch, extra=UserDict(shift=batch.pairs[0].x * 2)))
        assert type(results[-1]["more"][0]) is Pair
        return results

    assert_twins(program, gpu.device)
    assert (gpu.captures, gpu.replays) == (2, 6)


def test_python_does_not_run_but_version_counters_move(gpu, capsys):
    run = Run(gpu.device)
    teacher = nn.Parameter(torch.zeros(16, 8, device=gpu.device), requires_grad=False)

    @amp.train_step(run.model, run.optimizer)
    def step(x, y):
        print("called")
        run.step(x, y)
        teacher.lerp_(run.model[0].weight.detach().float(), 0.1)

    tensors = [run.model[0].weight, run.model[1].num_batches_tracked, teacher]
    for index in range(6):
        before = [*map(version_of, tensors), amp._amp_state.loss_scalers[0].generation]
        step(*run.batch(index))
        after = [*map(version_of, tensors), amp._amp_state.loss_scalers[0].generation]
        assert all(map(int.__gt__, after, before))
    assert capsys.readouterr().out.count("called") == 3
    assert all(param.grad is None for param in run.model.parameters())


def test_signatures_beyond_the_limit_run_eagerly(gpu, monkeypatch):
    monkeypatch.setattr(replay, "MAX_SIGNATURES", 2)

    def program(run, decorate):
        step = decorate(run.step)
        return [step(*run.batch(index, 4 + index % 3)) for index in range(12)]

    with pytest.warns(UserWarning, match="keeps graphs for 2 input signatures") as said:
        assert_twins(program, gpu.device, {"graph": "auto"})
    assert (len(said), gpu.captures, gpu.replays) == (1, 2, 4)


@pytest.mark.filterwarnings("ignore:The loss was already non-finite")
def test_messages_the_monitor_and_the_batch_norm_guard(gpu, capsys):
    texts = []

    def program(run, decorate):
        run.optimizer._amp_stash.reporter._verbose = True
        step = decorate(run.step)
        with amp.monitor(run.model, run.optimizer, every=6) as monitor:
            for index in range(14):
                x, y = run.batch(index, factor=1e4 if index == 7 else 1)
                step(x * (torch.inf if index == 9 else 1), y).item()
        amp.scaling.readback.deliver_all(wait=True)
        texts.append((capsys.readouterr().out, monitor.report()))
        return monitor.scalars()

    assert_twins(program, gpu.device)
    assert texts[0] == texts[1]
    assert texts[1][0].count("Skipping step") == 2
    assert (gpu.captures, gpu.replays) == (1, 5)  # seven are watched, and two come first


def test_each_side_of_a_gan_has_its_own_graph(gpu):
    def train(decorate):
        amp.reset()
        torch.manual_seed(0)
        maker, critic = models = [nn.Linear(4, n, device=gpu.device) for n in (4, 1)]
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        start(models, optimizers, "O2", num_losses=2, max_loss_scale=256)

        def side(index, x):
            critic.requires_grad_(index == 1)
            optimizers[index].zero_grad()
            fake = maker(torch.randn_like(x))
            loss = (
                critic(fake.detach()).mean() - critic(x).mean() if index else -critic(fake).mean()
            )
            backward(loss, optimizers[index], loss_id=index)
            optimizers[index].step()
            critic.requires_grad_(True)

        steps = [decorate(models, o)(partial(side, i)) for i, o in enumerate(optimizers)]
        for _ in range(5):
            for step in steps:
                step(torch.randn(3, 4, device=gpu.device))
        return list(map(everything, models, optimizers))

    assert_identical(train(partial(amp.train_step, graph=True)), train(lambda *_: lambda f: f))
    assert (gpu.captures, gpu.replays) == (2, 6)
