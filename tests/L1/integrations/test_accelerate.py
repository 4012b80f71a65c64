"""amp's Accelerator beside Accelerate's own in fp32. test_accelerate_ranks.py runs some on two."""

import functools
import itertools
import os
import pickle
from types import SimpleNamespace

import accelerate
import pytest
import torch
from accelerate.tracking import GeneralTracker
from accelerate.utils import AutocastKwargs, GradScalerKwargs
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import amp
from amp.integrations.accelerate import Accelerator
from amp.optim.gradients import Gradients
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations.hugging_face import assert_near, options, recipes, weights
from tests.rig import assert_identical, one_weight, output

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CLIPS = {
    "norm": lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 0.1),
    "value": lambda accelerator, model: accelerator.clip_grad_value_(model.parameters(), 0.01),
    "part": lambda accelerator, model: accelerator.clip_grad_norm_([*model.parameters()][2:], 0.1),
    "L1": lambda accelerator, model: accelerator.clip_grad_norm_(model.parameters(), 1, 1),
}


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated():
        yield


class Notebook(GeneralTracker):
    name, requires_logging_directory, tracker, main_process_only = "notebook", False, None, False

    def __init__(self):
        self.rows = []

    def log(self, values, step=None):
        self.rows.append(values)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


class Run:
    """Accelerate's usual loop, with two micro-batches a step. With no recipe it has no amp."""

    def __init__(self, recipe, clip="norm", make=torch.optim.SGD, sharded=False, **settings):
        hf.start_afresh()
        torch.manual_seed(0)
        kind = functools.partial(Accelerator, amp=recipe and options(recipe))
        self.notebook, self.clip, self.norms, self.skips = Notebook(), CLIPS[clip], [], []
        self.accelerator = (kind if recipe else accelerate.Accelerator)(
            cpu=hf.is_on_cpu(), gradient_accumulation_steps=2, log_with=self.notebook, **settings
        )
        self.accelerator.init_trackers("run")
        self.bare = model = mlp().to(self.accelerator.device)
        self.start = weights(model)
        for module in (model[0], model) if sharded else ():
            fully_shard(module)
        optimizer = make(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        prepared = self.accelerator.prepare(model, optimizer, scheduler)
        self.model, self.optimizer, self.scheduler = prepared

    def train(self, steps, spoiled=()):
        accelerator = self.accelerator
        for step, part in itertools.product(steps, range(2)):
            seed = 100 * accelerator.process_index + 2 * step + part
            data = torch.randn(6, 12, generator=torch.Generator().manual_seed(seed))
            x, y = data.to(accelerator.device).split([8, 4], dim=1)
            with accelerator.accumulate(self.model):
                loss = nn.functional.mse_loss(self.model(x), y)
                if step in spoiled and part == 0:
                    hf.spoil(loss)
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    self.norms.append(float(self.clip(accelerator, self.model) or 1))
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            if accelerator.sync_gradients:
                self.skips.append(accelerator.optimizer_step_was_skipped)
                accelerator.log({"step": step})
        return self

    @property
    def moved(self):
        return weights(self.bare) - self.start


@recipes()
@pytest.mark.parametrize("clip", CLIPS)
def test_accumulation_clipping_and_a_skip_follow_fp32(recipe, clip, **settings):
    expected = Run(None, clip).train([0, 2, 3])
    run = Run(recipe, clip, **settings).train(range(4), spoiled=[1])
    assert run.skips == [False, True, False, False]
    assert run.scheduler.get_last_lr() == expected.scheduler.get_last_lr()
    assert_near([run.norms[0], *run.norms[2:]], expected.norms, recipe)
    assert_near(run.moved, expected.moved, recipe)
    if run.accelerator.is_main_process:
        scales = [256, 128, 128, 128] if "fp16" in recipe else [1] * 4
        assert [row["amp/loss_scale"] for row in run.notebook.rows] == scales
        assert [row["amp/skipped_steps"] for row in run.notebook.rows] == [0, 1, 1, 1]


@recipes()
def test_a_checkpoint_resumes_bit_for_bit(recipe, tmp_path, **settings):
    whole = Run(recipe, make=torch.optim.AdamW, **settings).train(range(3), spoiled=[1])
    whole.accelerator.save_state(tmp_path)
    whole.accelerator.wait_for_everyone()
    whole.train(range(3, 6))
    resumed = Run(recipe, make=torch.optim.AdamW, **settings)
    resumed.accelerator.load_state(tmp_path)
    resumed.train(range(3, 6))
    assert_identical(resumed.moved, whole.moved)
    assert resumed.notebook.rows == whole.notebook.rows[3:]


def test_checkpoints_move_to_and_from_a_run_without_amp(tmp_path):
    plain = Run(None).train(range(2))
    plain.accelerator.save_state(tmp_path)
    torch.save(torch.amp.GradScaler("cpu", init_scale=32).state_dict(), tmp_path / "scaler.pt")
    run = Run("O2-fp16")
    run.accelerator.load_state(tmp_path)
    assert_identical(run.moved, plain.moved)
    assert run.train([2]).notebook.rows[0]["amp/loss_scale"] == 32
    run.accelerator.save_state(tmp_path / "ours")
    plain = Run(None)
    plain.accelerator.load_state(tmp_path / "ours")
    assert_identical(plain.moved, run.moved)


def test_a_newer_checkpoint_is_refused_before_anything_is_loaded(tmp_path):
    Run("O2-fp16").train([0]).accelerator.save_state(tmp_path)
    torch.save({"version": 2}, tmp_path / "amp.pt")
    run = Run("O2-fp16")
    with pytest.raises(ValueError, match=r"amp\.pt has format version 2"):
        run.accelerator.load_state(tmp_path)
    assert not run.moved.any()


class Counting(torch.optim.Optimizer):
    """An optimizer that amp has never heard of."""

    calls = 0

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            for param in group["params"]:
                param -= group["lr"] * param.grad


@recipes()
def test_any_optimizer_steps_once_and_not_on_a_skip(recipe):
    expected = Run(None, make=Counting).train([1, 2])
    run = Run(recipe, make=Counting).train(range(3), spoiled=[0])
    assert (run.optimizer.optimizer.calls, run.skips) == (2, [True, False, False])
    assert_near(run.moved, expected.moved, recipe)


@recipes("O2-fp16", "auto-bf16")
def test_the_usual_clip_is_left_to_the_update(recipe, monkeypatch):
    def refuse(*_, **__):
        pytest.fail("the gradients were rewritten")

    monkeypatch.setattr(Gradients, "expose_masters", refuse)
    monkeypatch.setattr(amp.kernels, "unscale", refuse)
    assert Run(recipe).train(range(2)).moved.any()


def two_models(accelerator, calls, joint):
    """Three steps of a pair of models, and a loss weight that is in neither."""
    torch.manual_seed(0)
    models = {"a": nn.Linear(8, 8), "b": mlp()}
    weight = torch.ones([], requires_grad=True)
    held = {name: list(model.parameters()) for name, model in models.items()}
    held = {"A": held["a"] + held["b"]} if joint else {"A": held["a"], "B": held["b"]}
    parts = {name: torch.optim.SGD(each, lr=0.1) for name, each in (held | {"W": [weight]}).items()}
    optimizers, start = list(parts), torch.cat([*map(weights, models.values()), torch.ones(1)])
    parts |= models
    for names in calls.split():
        prepared = accelerator.prepare(*(parts[name] for name in names))
        parts |= dict(zip(names, prepared if names[1:] else [prepared], strict=True))
    for _ in range(3):
        accelerator.backward(weight * parts["b"](parts["a"](torch.randn(6, 8))).square().mean())
        everything = [*parts["a"].parameters(), *parts["b"].parameters(), weight]
        accelerator.clip_grad_norm_(everything, 0.1)
        for name in optimizers:
            parts[name].step()
            parts[name].zero_grad()
    return torch.cat([*map(weights, models.values()), weight.detach()[None]]) - start


@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize("calls", ["aAbBW", "aA bB W", "W A B a b", "a b A B W", "abAW", "aA b W"])
def test_models_and_optimizers_come_in_any_order(recipe, calls):
    expected = two_models(accelerate.Accelerator(cpu=True), calls, "B" not in calls)
    moved = two_models(Accelerator(cpu=True, amp=options(recipe)), calls, "B" not in calls)
    assert_near(moved, expected, recipe)


def one_weight_each(accelerator, count):
    models = [one_weight() for _ in range(count)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.25) for model in models]
    return accelerator.prepare(*models, *optimizers)


def test_a_model_that_comes_later_does_not_reset_the_scale():
    run = Run("O2-fp16").train(range(2), spoiled=[0])
    run.accelerator.prepare(mlp())
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 128, "unskipped": 1}


def test_a_generators_overflow_does_not_skip_its_critic():
    accelerator = Accelerator(cpu=True, amp=options("O2-fp16", num_losses=2))
    generator, critic, first, second = one_weight_each(accelerator, 2)
    accelerator.backward(critic(generator(torch.ones(1))).sum() * 1000, loss_id=1)
    first.step()
    second.zero_grad()
    accelerator.backward(output(critic))
    second.step()
    assert (first.step_was_skipped, second.step_was_skipped) == (True, False)
    assert (generator.weight.item(), critic.weight.item()) == (1, 0.75)
    assert [entry["loss_scale"] for entry in amp.state_dict().values()] == [256, 128]


def gan(accelerator, zeroes_models=True, spoiled=None, freezes=False):
    """A step of the critic and then one of the generator, three times. Gives how far they move."""
    torch.manual_seed(0)
    both = nn.Sequential(generator := nn.Linear(8, 8), critic := mlp())
    start, optimizers = weights(both), (torch.optim.SGD(m.parameters(), lr=0.1) for m in both)
    *_, for_generator, for_critic = accelerator.prepare(*both, *optimizers)
    for step, is_critics in itertools.product(range(3), (True, False)):
        model, optimizer = (critic, for_critic) if is_critics else (generator, for_generator)
        if freezes:
            both.requires_grad_(False)
            model.requires_grad_(True)
        (model if zeroes_models else optimizer).zero_grad()
        fake = generator(torch.randn(6, 8))
        loss = (critic(fake.detach()) - 1 if is_critics else critic(fake)).square().mean()
        if step == spoiled and not is_critics:
            if not isinstance(accelerator, Accelerator):
                continue
            hf.spoil(loss)
        accelerator.backward(loss)
        optimizer.step()
    return weights(both) - start


@recipes("O2-fp16", "auto-bf16")
@pytest.mark.parametrize("zeroes_models", [False, True])
def test_a_gan_loses_only_the_step_that_overflowed(recipe, zeroes_models):
    expected = gan(accelerate.Accelerator(cpu=True), zeroes_models, spoiled=1)
    moved = gan(Accelerator(cpu=True, amp=options(recipe)), zeroes_models, spoiled=1)
    assert_near(moved, expected, recipe)


def test_an_update_in_the_backward_must_know_its_optimizer():
    given = options("auto-bf16", update_in_backward=True)
    expected = gan(accelerate.Accelerator(cpu=True))
    assert_near(gan(Accelerator(cpu=True, amp=given), freezes=True), expected, "bf16")

    accelerator = Accelerator(cpu=True, amp=given)
    generator, critic, first, _ = one_weight_each(accelerator, 2)
    loss = critic(generator(torch.ones(1))).sum()
    with pytest.raises(RuntimeError, match=r"which of several optimizers.*amp\.scale_loss"):
        accelerator.backward(loss)
    with amp.scale_loss(loss, [first]) as scaled:
        scaled.backward()
    first.step()
    assert (generator.weight.item(), critic.weight.item()) == (0.75, 1)

    with pytest.raises(ValueError, match="gradient_accumulation_steps needs the gradients"):
        Accelerator(cpu=True, gradient_accumulation_steps=2, amp=given)


def test_fp8_gives_the_bits_of_a_plain_loop():
    def train(fp8, accelerates=False):
        hf.start_afresh()
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        given = options("auto-bf16", fp8=fp8, cast_model_outputs=torch.float32)
        if accelerates:
            accelerator = Accelerator(cpu=True, amp=given)
            model, optimizer = accelerator.prepare(model, optimizer)
        else:
            amp.initialize(model, optimizer, **given)
        for x in torch.randn(2, 4, 16):
            (accelerator.backward if accelerates else torch.Tensor.backward)(model(x).std())
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    fp8 = amp.Fp8(modules=[nn.Linear], emulate=True)
    assert_identical(expected := train(fp8), train(fp8, accelerates=True))
    assert not torch.equal(expected, train(False))


def test_an_optimizer_that_no_loss_reaches_leaves_the_scale_to_move_once_a_step():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3, amp=options("O2-fp16"))
    model, _, *optimizers = one_weight_each(accelerator, 2)
    scales = []
    for x in [1000, *[1] * 11]:
        with accelerator.accumulate(model):
            accelerator.backward(output(model, float(x)))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        scales.append(amp.state_dict()["loss_scaler0"]["loss_scale"])
    assert scales == [256] * 2 + [128] * 9 + [256]
    assert model.weight.item() == pytest.approx(0.25, abs=1e-3)


def test_a_batch_that_is_dropped_takes_its_skip_along():
    accelerator = Accelerator(cpu=True, amp=options("O2-fp16"))
    model, optimizer = one_weight_each(accelerator, 1)
    for x in (1000.0, 1.0):
        optimizer.zero_grad()
        accelerator.backward(output(model, x))
    optimizer.step()
    assert model.weight.item() == 0.75


@pytest.mark.parametrize("clips", [False, True])
def test_reading_a_scaled_gradient_gets_a_warning(clips):
    accelerator = Accelerator(cpu=True, amp=options("O2-fp16"))
    model, optimizer = one_weight_each(accelerator, 1)
    accelerator.backward(output(model))
    assert model.weight.grad.norm() == 256
    with pytest.warns(UserWarning, match=r"still scaled.*amp\.master_params"):
        accelerator.clip_grad_norm_(model.parameters(), 1) if clips else optimizer.step()


def test_an_accelerator_can_be_pickled():
    accelerator = Accelerator(cpu=True, amp=options("O2-fp16"))
    kept = one_weight_each(accelerator, 1)
    accelerator.free_memory(*kept)
    model, optimizer = one_weight_each(twin := pickle.loads(pickle.dumps(accelerator)), 1)
    twin.backward(output(model))
    optimizer.step()
    assert (model.weight.dtype, model.weight.item()) == (torch.float16, 0.75)


@recipes("O2-fp16", "auto-bf16")
def test_many_micro_batches_add_up_in_fp32(recipe):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=16, amp=options(recipe))
    model, optimizer = one_weight_each(accelerator, 1)
    for x in [16.0, *[2**-8] * 15]:  # in half, each of the small ones would round away
        with accelerator.accumulate(model):
            accelerator.backward(output(model, x))
            optimizer.step()
            optimizer.zero_grad()
    assert weights(model).item() == 1 - 0.25 * (1 + 15 * 2**-12)


def test_a_closure_runs_through_the_accelerator():
    accelerator, model = Accelerator(cpu=True, amp=options("O2-fp16")), one_weight()
    model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters()))

    def closure():
        optimizer.zero_grad()
        accelerator.backward(loss := (output(model) - 3).square())
        return loss

    optimizer.step(closure)
    assert (model.weight.item(), optimizer.step_was_skipped) == (3, False)


@recipes("O1-bf16", "O2-fp16", "auto-bf16")
def test_an_average_follows_the_masters_and_is_saved(recipe, tmp_path):
    run = Run(recipe)
    average, expected = amp.EMA(run.bare, decay=0.999), run.start.double()
    run.accelerator.register_for_checkpointing(average)
    for step in range(3):
        expected = expected.lerp(weights(run.train([step]).bare).double(), 0.001)
        average.update()
    run.accelerator.save_state(tmp_path)
    run = Run(recipe)
    run.accelerator.register_for_checkpointing(average := amp.EMA(run.bare))
    run.accelerator.load_state(tmp_path)
    with average.applied():
        torch.testing.assert_close(weights(run.bare), expected.float(), rtol=0, atol=1e-7)


def test_unscale_gradients_says_where_the_true_ones_are():
    accelerator = Accelerator(cpu=True, amp=options("O2-fp16"))
    model, optimizer = one_weight_each(accelerator, 1)
    accelerator.backward(output(model))
    with pytest.warns(UserWarning, match=r"amp\.master_params"):
        accelerator.unscale_gradients()
    assert [param.grad.item() for param in amp.master_params(optimizer)] == [1]


def test_outputs_are_fp32_and_a_block_can_turn_the_casts_off():
    accelerator = Accelerator(cpu=True, amp=options("O1-bf16"))
    model, x = accelerator.prepare(one_weight()), 1 + 2**-12
    assert model(torch.ones(1)).dtype == torch.float32
    with accelerator.autocast():
        assert output(model, x) == 1
    with accelerator.autocast(AutocastKwargs(enabled=False)):
        assert output(model, x) == x


@pytest.mark.parametrize("settings", [None, {"enabled": False}])
def test_without_amp_it_is_accelerates_own(settings):
    expected = two_models(accelerate.Accelerator(cpu=True), "aA bB W", joint=False)
    assert_identical(two_models(Accelerator(cpu=True, amp=settings), "aA bB W", False), expected)


def fsdp(version, **settings):
    return accelerate.FullyShardedDataParallelPlugin(fsdp_version=version, **settings)


@pytest.mark.parametrize(
    ("given", "environment", "advice"),
    [
        ({"mixed_precision": "bf16"}, {}, "mixed_precision='no'"),
        ({}, {"ACCELERATE_MIXED_PRECISION": "fp16"}, "mixed_precision='no'"),
        ({"deepspeed_plugin": object()}, {}, "Remove deepspeed_plugin"),
        ({}, {"ACCELERATE_USE_DEEPSPEED": "true"}, "ACCELERATE_USE_DEEPSPEED"),
        ({"megatron_lm_plugin": object()}, {}, "Remove megatron_lm_plugin"),
        ({"fsdp_plugin": fsdp(1)}, {}, "fsdp_version=2"),
        ({}, {"ACCELERATE_USE_FSDP": "true"}, "fsdp_version=2"),
        (
            {"fsdp_plugin": fsdp(2, mixed_precision_policy=MixedPrecisionPolicy(torch.bfloat16))},
            {},
            "Remove param_dtype",
        ),
        ({"kwargs_handlers": [GradScalerKwargs()]}, {}, "amp.DynamicScale"),
    ],
)
def test_what_cannot_run_beside_amp_is_refused_and_leaves_no_trace(given, environment, advice):
    os.environ.update(environment)
    with pytest.raises(ValueError, match=advice):
        Accelerator(cpu=True, amp={}, **given)
    for name in environment:
        del os.environ[name]
    assert Accelerator(cpu=True, amp={}).mixed_precision == "no"


def test_an_earlier_accelerators_mixed_precision_is_refused():
    accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    with pytest.raises(ValueError, match="mixed_precision='no'"):
        Accelerator(cpu=True, amp={})


def test_tensor_parallelism_is_refused(monkeypatch):
    config = SimpleNamespace(tp_enabled=True)
    monkeypatch.setattr(accelerate.Accelerator, "__init__", lambda self: None)
    monkeypatch.setattr(Accelerator, "distributed_type", "MULTI_GPU")
    monkeypatch.setattr(Accelerator, "parallelism_config", config)
    with pytest.raises(ValueError, match="tp_size"):
        Accelerator(amp={})


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="must be a dict"):
        Accelerator(amp="O2")
    with pytest.raises(TypeError, match="unexpected keyword argument 'level'"):
        Accelerator(amp={"level": "O2"})
    accelerator, model = Accelerator(cpu=True, amp=options("O2-fp16")), one_weight()
    with pytest.raises(ValueError, match="Lomo updates during backward"):
        accelerator.prepare(model, type("Lomo", (Counting,), {})(model.parameters(), lr=1))
    assert model.weight.dtype == torch.float32
    with pytest.raises(RuntimeError, match=r"accelerator\.prepare\(model, optimizer\)"):
        accelerator.backward(output(model))


def test_a_run_without_amp_hears_of_casts_that_are_still_on():
    Run("O1-fp16")
    with pytest.warns(UserWarning, match="left O1's casts on"):
        Accelerator(cpu=hf.is_on_cpu())


@pytest.mark.parametrize("second_comes_first", [False, True])
def test_a_cure_resumes_beside_a_model_from_another_prepare(second_comes_first, tmp_path):
    def build(*freed):
        hf.start_afresh()
        accelerator, model = Accelerator(cpu=True, amp=options("O2-fp16")), mlp()
        list(map(accelerator.prepare, freed))
        accelerator.free_memory()
        nn.init.constant_(model[0].weight, 2**14)
        return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters()))

    def step():
        optimizer.zero_grad()
        accelerator.backward(model(torch.ones(1, 8)).mean())
        optimizer.step()

    earlier_fold = mlp()
    accelerator, model, optimizer = build(earlier_fold)
    calls = [amp.train_step(model, optimizer, False, "cure")(step)]
    calls.insert(not second_comes_first, functools.partial(accelerator.prepare, nn.Linear(1, 1)))
    for call in calls:
        call()
    accelerator.save_state(tmp_path)
    accelerator, model, optimizer = build()
    accelerator.prepare(nn.Linear(1, 1))
    accelerator.load_state(tmp_path)
    assert model[0](torch.ones(1, 8).half()).isfinite().all()
