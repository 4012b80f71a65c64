"""on_overflow="retry" loses no batch."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import amp
from tests.L0.stepping.twins import Run, assert_twins
from tests.rig import assert_identical, backward, one_weight, output, rig, scale, start

RETRY = {"on_overflow": "retry"}
pytestmark = pytest.mark.filterwarnings("ignore:.*non-finite")


def from_scale(value):
    return {"loss_scale": amp.DynamicScale(init_scale=value)}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.RMSprop])
def test_a_run_from_2_to_the_24_ends_where_one_from_the_right_scale_does(level, make, device):
    def train(first_scale, **options):
        run = Run(device, level, make, **from_scale(first_scale))
        schedule = torch.optim.lr_scheduler.StepLR(run.optimizer, 1, 0.9)
        average, own, losses = amp.EMA(run.model, 0.5), torch.Generator().manual_seed(1), []
        random.seed(0)

        def step(x, y):
            noise = torch.rand([], generator=own).item() + random.random()
            loss = run.step(x + noise, y)
            schedule.step(), average.update()
            return loss

        if options:
            step = amp.train_step(run.model, run.optimizer, graph=False, **options)(step)
        for index in range(4):
            losses.append(step(*run.batch(index, factor=1 if index else 10)))
            assert not amp.last_step(run.optimizer).skipped
        return losses, dict(average.state_dict()), run.state()

    retried = train(2**24, **RETRY)
    right = scale()
    assert right < 2**20
    assert_identical(retried, train(right))


def test_replays_are_repeated_like_eager_calls(gpu):
    def program(run, decorate):
        average, total = amp.EMA(run.model, 0.5), torch.zeros([], device=run.device)

        @decorate
        def step(x, y):
            total.add_(run.step(x, y))
            average.update()

        for index in range(6):
            step(*run.batch(index, factor=1e4 if index == 3 else 1))
            assert not amp.last_step(run.optimizer).skipped
        return total, dict(average.state_dict())

    assert_twins(program, gpu.device, {"graph": True, **RETRY}, twin={"graph": False, **RETRY})
    assert gpu.captures == 1
    assert gpu.replays > 6


def counted(model, optimizer, loss_of, **options):
    calls = []

    @amp.train_step(model, optimizer, **RETRY | options)
    def step():
        calls.append(scale())
        optimizer.zero_grad()
        backward(loss_of(model), optimizer)
        optimizer.step()

    return step, calls


def nan_gradient(model):
    return (output(model) * 0).sqrt()


def test_each_try_has_a_line_and_the_batch_is_used(capsys):
    model = one_weight()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
    amp.initialize(model, optimizer, opt_level="O2", **from_scale(2**17))
    step, calls = counted(model, optimizer, output)
    capsys.readouterr()
    with amp.monitor(model, optimizer) as monitor:
        step()
    assert (calls, model.weight.item()) == ([2**17, 2**16, 2**15], 0.75)
    assert capsys.readouterr().out.splitlines() == [
        f"Gradient overflow.  Repeating step, loss scaler 0 reducing loss scale to {value}"
        for value in (65536.0, 32768.0)
    ]
    assert "1 step, 0 skipped" in monitor.report()
    assert "No fault found" in monitor.report()


def test_it_gives_up_after_40_tries():
    model, optimizer = rig("O2", max_loss_scale=None, **from_scale(2.0**80))
    step, calls = counted(model, optimizer, output)
    step()
    assert (len(calls), amp.last_step(optimizer).skipped, model.weight.item()) == (40, True, 1)
    step()
    assert (calls[-1], model.weight.item()) == (2**15, 0.75)


@pytest.mark.parametrize(
    ("loss_of", "settings", "tries", "left_at"),
    [
        (partial(output, x=torch.nan), {}, [128], 64),
        (nan_gradient, {"half_dtype": "bf16", "loss_scale": None}, [1], 1),
        (nan_gradient, {"min_loss_scale": 128}, [128], 128),
        (partial(lambda model: output(model) * 600), {"min_loss_scale": 64}, [128, 64], 64),
    ],
)
def test_it_gives_up_at_once_where_no_scale_can_help(loss_of, settings, tries, left_at):
    model, optimizer = rig("O2", **settings)
    step, calls = counted(model, optimizer, loss_of)
    step()
    assert (calls, scale(), amp.last_step(optimizer).skipped) == (tries, left_at, len(tries) == 1)


def test_a_batch_that_no_scale_suits_does_not_ruin_the_scale():
    model, optimizer = rig("O2")
    step, calls = counted(model, optimizer, nan_gradient)
    with pytest.warns(UserWarning, match="not finite at any loss scale"):
        step()
    assert (calls[-1], scale(), model.weight.item()) == (2**-14, 64, 1)


def test_a_static_scale_is_warned_of():
    with pytest.warns(UserWarning, match="static loss scale cannot be lowered"):
        amp.train_step(*rig("O2", loss_scale=128), **RETRY)


def two_sides():
    models = [one_weight(), one_weight()]
    optimizers = [torch.optim.SGD(model.parameters(), lr=2**-12) for model in models]
    return start(models, optimizers, "O2", num_losses=2, **from_scale(128))


@pytest.mark.parametrize("listed", [slice(None), slice(1, None)])
def test_a_call_in_which_one_optimizer_has_updated_is_not_repeated(listed):
    models, optimizers = two_sides()

    @amp.train_step(models, optimizers[listed], **RETRY)
    def step():
        for index, factor in enumerate([1, 1024]):
            optimizers[index].zero_grad()
            backward(output(models[index]) * factor, optimizers[index], loss_id=index)
            optimizers[index].step()

    with pytest.warns(UserWarning, match="two sides of a GAN"):
        step()
    assert [model.state_dict()["weight"].item() for model in models] == [1 - 2**-12, 1]


@pytest.mark.filterwarnings("error")
def test_two_optimizers_of_one_loss_are_repeated_together():
    models, optimizers = two_sides()

    @amp.train_step(models, optimizers, **RETRY)
    def step():
        backward(output(models[0]) + output(models[1]) * 1024, optimizers)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    step()
    assert [model.state_dict()["weight"].item() for model in models] == [1 - 2**-12, 0.75]
    assert scale() == 32


def test_what_a_second_try_would_get_wrong_is_skipped():
    model, optimizer = rig("O2")

    @amp.train_step(model, optimizer, **RETRY)
    def step(x, factor):
        backward(model(x if factor == 1 else x.mul_(factor)).sum() * 1024, optimizer)
        optimizer.step()
        optimizer.zero_grad()

    with pytest.warns(UserWarning, match="written to one of its arguments"):
        step(torch.ones(1, 1), 2)
    backward(output(model), optimizer)
    with pytest.warns(UserWarning, match="gradients from before the call"):
        step(torch.ones(1, 1), 1)
    assert (model.weight.item(), scale()) == (1, 32)


def test_each_try_gets_the_batch_as_it_came():
    model, optimizer = rig("O2")

    @amp.train_step(model, optimizer, **RETRY)
    def step(batch):
        batch["x"] = batch["x"] * 2
        batch["more"].factor *= batch["sizes"].pop()
        backward(model(batch.pop("x")).sum() * batch["more"].factor, optimizer)
        optimizer.step()

    step(batch := {"x": torch.ones(1, 1), "sizes": [1, 512], "more": SimpleNamespace(factor=1)})
    assert (scale(), model.weight.item()) == (32, 1 - 1024 / 4)
    assert batch == {"sizes": [1], "more": SimpleNamespace(factor=512)}


def test_buffers_that_are_replaced_or_expanded():
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls = self.calls + 1
            return super().forward(x)

    model = Counting(1, 1)
    model.register_buffer("calls", torch.zeros([], dtype=torch.int64))
    model.register_buffer("constant", torch.ones(1).expand(3))
    start(model, optimizer := torch.optim.SGD(model.parameters()), "O2", **from_scale(2**17))
    step, calls = counted(model, optimizer, output)
    step(), step()
    assert (len(calls), model.calls) == (4, 2)


def test_a_later_call_draws_the_same_numbers_on_each_try():
    (model, optimizer), draws, factors = rig("O2"), [], [1, 1024]

    def loss_of(model):
        draws.append((random.random(), torch.rand([]).item()))
        return output(model) * factors[0]

    step, _ = counted(model, optimizer, loss_of)
    step(), factors.pop(0), step()
    assert draws[0] != draws[1] == draws[2] == draws[3]


def test_a_step_costs_one_wait(gpu, monkeypatch):
    run, waits, cpu = Run(gpu.device), [], torch.Tensor.cpu
    step = amp.train_step(run.model, run.optimizer, **RETRY)(run.step)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda t: waits.append(t.shape) or cpu(t))
    for index in range(4):
        step(*run.batch(index))
    assert len(waits) == 4
