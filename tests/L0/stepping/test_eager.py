"""What cannot be replayed is said once, and each call is still exactly one step."""

import contextlib
import gc
import inspect
import itertools
import queue
import random
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.stepping import replay
from amp.stepping.witness import Uncapturable, Witness
from tests.L0.optim.test_host_cost import Many, lines_of_amp
from tests.L0.stepping.twins import Run, assert_twins
from tests.rig import assert_identical, backward, everything, mlp, start

AUTO = {"graph": "auto"}


def item_in_the_forward(run, x, y):
    run.model[3].p *= 2  # the capture ends before this is undone
    (x + torch.rand_like(x)).sum().item()  # here
    run.model[3].p /= 2
    return run.step(x, y)


def item_in_the_backward(run, x, y):
    run.optimizer.zero_grad()
    loss = run.loss(x, y)
    loss.register_hook(lambda grad: grad * bool(grad))  # here
    backward(loss, run.optimizer)
    run.optimizer.step()


def item_before_the_update(run, x, y):
    run.optimizer.zero_grad()
    backward(run.loss(x, y), run.optimizer)
    backward(run.loss(x, y), run.optimizer, delay_overflow_check=True)
    norm = amp.clip_grad_norm_(run.optimizer, 0.1).item()  # here
    run.optimizer.step()
    return norm


def item_after_the_update(run, x, y):
    return run.step(x, y).item()  # here


def item_that_is_caught(run, x, y):
    with contextlib.suppress(Exception):
        y = y * x.max().item()  # here
    return run.step(x, y)


def boolean_index(run, x, y):
    return run.step(x, y + x[x > 0].mean())  # here


def wait_that_breaks_the_capture(run, x, y):
    loss = run.step(x, y)
    repr(loss)  # here
    return loss


def learning_rate_in_the_loss(run, x, y):
    return run.step(x, y * (1 + run.optimizer.param_groups[0]["lr"]))  # here


def other_parameter(run, x, y):
    run.optimizer.zero_grad()
    with amp.scale_loss(run.loss(x, y * run.other), run.optimizer) as scaled:
        scaled.backward()  # here
    run.optimizer.step()
    return run.other.grad.clone()


def seed_from_a_library(run, x, y):
    run.seed(0)
    return run.step(x + 1, y)  # here


def own_generator(run, x, y):
    noise = torch.rand([], device=run.device, generator=run.generator)  # here
    return run.step(x + noise, y)


def checkpoint_around_an_update(run, x, y):
    run.optimizer.zero_grad()
    loss = checkpoint(lambda x: run.model(x).float().mean(), x, use_reentrant=False)  # here
    run.average.update()
    backward(loss, run.optimizer)
    run.optimizer.step()


def uncounted_write(run, x, y):
    x.data.mul_(2)  # here
    return run.step(x, y), x


FAIL_IN_CAPTURE = {
    uncounted_write: "writes to one of its arguments",
    seed_from_a_library: "seeds torch's generator",
    own_generator: "Generator of its own",
    checkpoint_around_an_update: "checkpoint draws random numbers",
    item_in_the_forward: "reads a value",
    item_in_the_backward: "reads a value",
    item_before_the_update: "reads a value",
    item_after_the_update: "reads a value",
    item_that_is_caught: "reads a value",
    boolean_index: "shape of a result",
    wait_that_breaks_the_capture: "its capture failed",
    learning_rate_in_the_loss: "reads the learning rate",
    other_parameter: "a parameter that it does not update",
}


def five_steps(body, run, decorate, steps=5):
    run.other, run.count = nn.Parameter(torch.ones([], device=run.device)), 0
    run.numbers, run.carried = itertools.count(), [torch.zeros([], device=run.device)]
    run.schedule = torch.optim.lr_scheduler.StepLR(run.optimizer, 100)
    run.seed, run.generator = torch.manual_seed, torch.Generator(run.device)
    run.average = amp.EMA(run.model)
    random.seed(0)
    step = decorate(partial(body, run))
    return [step(*run.batch(index)) for index in range(steps)]


@pytest.mark.parametrize("body", FAIL_IN_CAPTURE, ids=lambda body: body.__name__)
def test_a_capture_that_fails_half_way(gpu, body):
    lines, first = inspect.getsourcelines(body)
    line = first + next(i for i, text in enumerate(lines) if text.endswith("# here\n"))
    with pytest.warns(UserWarning, match=FAIL_IN_CAPTURE[body]) as said:
        assert_twins(partial(five_steps, body), gpu.device, AUTO)
    (message,) = said
    assert f"{__file__}:{line})" in str(message.message)
    assert (gpu.captures, gpu.replays) == (1, 0)


def counts(run, x, y):
    run.count += 1
    return run.step(x, y * run.count)


def anneals(run, x, y):
    run.step(x, y * run.schedule.last_epoch)
    run.schedule.step()


def carries_a_tensor(run, x, y):
    run.carried[0] = run.step(x + run.carried[0], y)


def replaces_a_buffer(run, x, y):
    run.model[1].running_mean = run.model[1].running_mean + 1
    return run.step(x, y)


def never_clears(run, x, y):
    backward(run.loss(x, y), run.optimizer)
    run.optimizer.step()


def sets_the_rate(run, x, y):
    run.optimizer.param_groups[0]["lr"] = 0.01
    return run.step(x, y)


def writes_a_master(run, x, y):
    run.step(x, y)
    next(amp.master_params(run.optimizer)).data.clamp_(-0.1, 0.1)


OTHER_OBSTACLES = {
    "`Run.count` in Python": counts,
    "`Run.schedule.last_epoch` in Python": anneals,
    "carried` in Python": carries_a_tensor,
    "running_mean` in Python": replaces_a_buffer,
    "Python or NumPy": lambda run, x, y: run.step(x * random.random(), y),
    "draws from `.*numbers`": lambda run, x, y: run.step(x + next(run.numbers), y),
    "writes to one of its arguments": lambda run, x, y: run.step(x.mul_(2), y),
    "gradients from before the call": never_clears,
    "sets a value in optimizer.param_groups": sets_the_rate,
    "seeds torch's": lambda run, x, y: (torch.cuda.manual_seed(0), run.step(x, y)),
    "writes to a master": writes_a_master,
}


@pytest.mark.parametrize("reason", OTHER_OBSTACLES)
def test_python_that_a_replay_would_not_repeat(gpu, reason):
    program = partial(five_steps, OTHER_OBSTACLES[reason], steps=replay.PATIENCE + 3)
    with pytest.warns(UserWarning, match=reason) as said:
        assert_twins(program, gpu.device, AUTO)
    assert (len(said), gpu.replays) == (1, 0)


def test_a_state_that_is_carried_in_an_argument(gpu):
    def program(run, decorate):
        @decorate
        def step(state, x, y):
            state["last"] = run.step(x + state["last"], y)

        state = {"last": torch.zeros([], device=run.device)}
        return [step(state, *run.batch(index)) for index in range(4)], state

    with pytest.warns(UserWarning, match="writes to one of its arguments"):
        assert_twins(program, gpu.device, AUTO)


def test_an_optimizer_without_a_kernel(gpu):
    with pytest.warns(UserWarning, match=r"twins.py:\d+.*RMSprop steps through its own") as said:
        assert_twins(
            lambda run, decorate: five_steps(Run.step, run, decorate),
            gpu.device,
            AUTO,
            make=torch.optim.RMSprop,
        )
    assert (len(said), gpu.captures) == (1, 0)


def test_a_wrapper_around_the_optimizer(gpu):
    run = Run(gpu.device)
    wrapper = SimpleNamespace(optimizer=run.optimizer, param_groups=run.optimizer.param_groups)
    with pytest.raises(RuntimeError, match="SimpleNamespace wraps the optimizer"):
        amp.train_step(run.model, wrapper, graph=True)(run.step)(*run.batch(0))


def test_updates_in_the_backward_run_eagerly_and_are_not_repeated(gpu):
    program = partial(five_steps, Run.step)
    settings = {"update_in_backward": True, "half_dtype": "bf16"}
    with pytest.warns(UserWarning, match="update_in_backward=True updates where") as said:
        assert_twins(program, gpu.device, AUTO, **settings)
    assert (len(said), gpu.captures) == (1, 0)
    run = Run(gpu.device, **settings)
    for choice in ("retry", "cure"):
        with pytest.raises(ValueError, match=f"{choice}.*update_in_backward=True cannot undo"):
            amp.train_step(run.model, run.optimizer, on_overflow=choice)


def test_no_graph_outlives_the_compilers_first(gpu, monkeypatch):
    def program(run, decorate):
        trees = SimpleNamespace(local=SimpleNamespace(tree_manager_containers={}))
        monkeypatch.setitem(sys.modules, "torch._inductor.cudagraph_trees", trees)
        step, losses = decorate(run.step), []
        for index in range(5):
            trees.local.tree_manager_containers = {0: None} if index == 3 else {}
            losses.append(step(*run.batch(index)))
        return losses

    with pytest.warns(UserWarning, match="torch.compile has CUDA graphs too"):
        assert_twins(program, gpu.device, AUTO)
    assert (gpu.captures, gpu.replays) == (2, 2)


def test_a_step_hook_runs_on_every_step_for_as_long_as_it_is_there(gpu):
    def program(run, decorate):
        step, calls = decorate(run.step), []
        for index in range(8):
            if index == 4:
                handle = run.optimizer.register_step_post_hook(lambda *_: calls.append(1))
            step(*run.batch(index))
            if index == 5:
                handle.remove()
        return calls

    with pytest.warns(UserWarning, match="step hooks"):
        assert_twins(program, gpu.device, AUTO)
    assert (gpu.captures, gpu.replays) == (1, 4)


@pytest.mark.filterwarnings("ignore:amp.train_step runs")
@pytest.mark.parametrize("settings", [{}, {"level": "auto", "half_dtype": "bf16"}])
def test_accumulation_over_several_calls(gpu, settings):
    def program(run, decorate):
        @decorate
        def step(x, y, is_last):
            loss = run.loss(x, y)
            loss.backward() if settings else backward(loss, run.optimizer)
            if is_last:
                run.optimizer.step()
                run.optimizer.zero_grad()

        # At first every call steps, so that there is a graph when the sums begin.
        return [step(*run.batch(i), is_last=i < 4 or i % 2 == 1) for i in range(12)]

    assert_twins(program, gpu.device, AUTO, **settings)


def test_graph_true_raises_and_makes_no_step(gpu):
    def program(run, decorate):
        step = decorate(partial(item_after_the_update, run))
        step(*run.batch(0)), step(*run.batch(1))
        if hasattr(step, "__wrapped__"):
            for _ in range(2):
                with pytest.raises(RuntimeError, match=r"test_eager.py:\d+.*No step was made"):
                    step(*run.batch(2))
        return run.step(*run.batch(3))

    assert_twins(program, gpu.device)


def test_an_interrupt_in_a_capture_makes_no_step(gpu):
    def program(run, decorate):
        stops = queue.SimpleQueue()  # amp cannot look into it
        stops.put(KeyboardInterrupt)

        @decorate
        def step(x, y):
            loss = run.step(x, y)
            if torch.cuda.is_current_stream_capturing() and not stops.empty():
                raise stops.get()
            return loss

        losses = []
        while len(losses) < 5:
            with contextlib.suppress(KeyboardInterrupt):
                losses.append(step(*run.batch(len(losses))))
        return losses

    assert_twins(program, gpu.device)
    assert (gpu.captures, gpu.replays) == (2, 3)


@pytest.mark.parametrize(
    ("work", "reason"),
    [
        (lambda x, host: x * host, "reads a tensor on cpu"),
        (lambda x, host: torch.rand([]) < 0.1, "random numbers on the CPU"),
        (lambda x, host: torch.arange(3).to(x.device), "copies between"),
        (lambda x, host: x.cpu(), "copies between"),
        (lambda x, host: x.nonzero(), "shape of a result"),
        (lambda x, host: x * torch.tensor(2.0).sqrt().item() * torch.ones([]), None),
        (lambda x, host: x[x.long()].__setitem__(0, 1.0), None),
    ],
)
def test_what_a_capture_may_do_on_the_cpu(work, reason):
    x, host = torch.ones(3, device="meta"), torch.ones([])
    refused = pytest.raises(Uncapturable, match=reason) if reason else contextlib.nullcontext()
    with refused, Witness(x.device, lambda tensor: True, ()) as witness:
        work(x, host)
    assert (witness.refusal is None) == (reason is None)


# ---- with no GPU ----

CPU = torch.device("cpu")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("on_overflow", ["skip", "retry", "cure"])
def test_on_a_cpu_it_is_the_same_step_in_silence(on_overflow, capsys):
    assert_twins(partial(five_steps, item_after_the_update), CPU, {"on_overflow": on_overflow})
    assert capsys.readouterr().out == ""


def test_graph_true_raises_on_a_cpu():
    run = Run(CPU)
    before = everything(run.model, run.optimizer)
    with pytest.raises(RuntimeError, match="has no CUDA graphs"):
        amp.train_step(run.model, run.optimizer, graph=True)(run.step)(*run.batch(0))
    assert_identical(everything(run.model, run.optimizer), before)


def test_a_method_its_name_and_a_detached_result():
    run = Run(CPU)

    class Trainer:
        @amp.train_step(run.model, run.optimizer)
        def step(self, x, y):
            run.step(x, y)
            return self, {"loss": run.loss(x, y)}

    owner, result = (trainer := Trainer()).step(*run.batch(0))
    assert (owner, result["loss"].requires_grad, trainer.step.__name__) == (trainer, False, "step")


def test_with_amp_disabled_it_is_plain_torch():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    amp.initialize(model, optimizer, enabled=False)
    assert amp.train_step(model, optimizer, on_overflow="cure")(lambda x: x + 1)(1) == 2


def test_bad_arguments():
    run = Run(CPU)
    model, optimizer = run.model, run.optimizer
    step = amp.train_step(model, optimizer)(run.step)
    for error, text, call in [
        (TypeError, "Write @amp.train_step", lambda: amp.train_step(run.step)),
        (TypeError, "Write @amp.train_step", lambda: amp.train_step(optimizer, model)),
        (TypeError, "Write @amp.train_step", lambda: amp.train_step(model, [])),
        (ValueError, "graph must be", lambda: amp.train_step(model, optimizer, graph="yes")),
        (ValueError, "on_overflow must", lambda: amp.train_step(model, optimizer, False, "fix")),
        (ValueError, "no parameter of the models", lambda: amp.train_step(mlp(), optimizer)),
        (
            RuntimeError,
            "not initialized",
            lambda: amp.train_step(model, torch.optim.SGD(mlp().parameters())),
        ),
        (
            RuntimeError,
            "from another",
            lambda: amp.train_step(model, optimizer)(step)(*run.batch(0)),
        ),
    ]:
        with pytest.raises(error, match=text):
            call()


@pytest.mark.parametrize("on_overflow", ["skip", "cure"])
def test_a_replay_runs_no_python_for_each_tensor(gpu, on_overflow):
    def lines(tensors):
        amp.reset()
        model = Many(tensors).to(gpu.device)
        optimizer = torch.optim.AdamW(model.parameters())
        start(model, optimizer, "O2", loss_scale=amp.DynamicScale(init_scale=8))

        @amp.train_step(model, optimizer, True, on_overflow)
        def step(x):
            optimizer.zero_grad()
            backward(model(x), optimizer)
            optimizer.step()

        call = partial(step, torch.ones(4, device=gpu.device))
        for _ in range(4):
            call()
        return lines_of_amp(call)

    assert lines(4) == lines(12)


def test_the_function_alone_keeps_the_model_alive(gpu):
    run = Run(gpu.device)
    step = amp.train_step(run.model, run.optimizer, True, "cure")(run.step)
    for index in range(5):
        step(*run.batch(index))
    model = weakref.ref(run.model)
    del run, step
    gc.collect()
    assert model() is None
