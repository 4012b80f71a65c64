"""Several runs in one process. Each has the bits that it has alone."""

import functools
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import transformers

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.transformers import Trainer, TrainerMixin
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations import lightning_rig as rig
from tests.L1.integrations.test_trainer import ROWS, arguments, llama, logged, trained, trainer_for
from tests.rig import assert_identical, mlp


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated(), rig.surroundings():
        warnings.filterwarnings("ignore", "Earlier .* ends or changes O1's casts")  # for that call
        yield


def casts_are_on():
    return (torch.ones(2, 2) @ torch.ones(2, 2)).dtype is not torch.float32


def beside(recipe, folder, model):
    """A second Trainer, with no reset of the process."""
    with mock.patch.object(hf, "start_afresh"):
        return trainer_for(recipe, folder, lambda: model)


def dtypes_of(module):
    seen = set()
    module.register_forward_hook(lambda *call: seen.add(call[2].dtype))
    return seen


def test_the_casts_of_o1_last_as_long_as_each_call(tmp_path):
    trainer = trainer_for("O1-fp16", tmp_path, eval_strategy="steps", eval_steps=2)
    seen, loader = dtypes_of(trainer.model.lm_head), trainer.get_eval_dataloader()
    straight = functools.partial(trainer.evaluation_loop, loader, "Evaluation")
    predict = functools.partial(trainer.predict, ROWS[:2])
    for call in (straight, trainer.train, trainer.evaluate, predict, straight):
        call()
        assert not casts_are_on()
    assert seen == {torch.float16}


def test_a_model_that_the_constructor_prepares_leaves_no_casts_on(tmp_path):
    class WithReference(transformers.Trainer):
        def __init__(self, *args):
            super().__init__(*args)
            self.reference = self.accelerator.prepare_model(llama(), evaluation_mode=True)

    kind = type("Mixed", (TrainerMixin, WithReference), {})
    kind(llama(), arguments(tmp_path), amp=hf.options("O1-fp16"))
    assert not casts_are_on()


def test_nor_does_a_teacher_that_is_prepared_between_calls(tmp_path):
    trainer = trainer_for("O1-fp16", tmp_path, spoiled=[3])
    trainer.teacher = trainer.accelerator.prepare_model(llama(), evaluation_mode=True)
    trainer.train()
    assert not casts_are_on()
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == logged(trainer, "amp/loss_scale")[-1]


def visited_by(trainer, visit):
    class Visit(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            visit()

    trainer.add_callback(Visit())
    return trainer


@pytest.mark.parametrize("recipe", ["O1-fp16", "O2-fp16", "auto-bf16"])
def test_a_callback_may_evaluate_the_model_through_another_trainer(recipe, tmp_path):
    def run(is_alone):
        def visit():
            if not is_alone:
                beside(recipe, tmp_path, trainer.model).evaluate()

        trainer = visited_by(trainer_for(recipe, tmp_path, spoiled=[0]), visit)
        return trained(trainer)["moved"], logged(trainer, "amp/loss_scale")

    assert_identical(run(False), run(True))


def test_another_level_on_the_same_weights_is_refused_where_it_would_do_harm(tmp_path):
    trainer = trainer_for("O2-fp16", tmp_path)
    other = beside("auto-bf16", tmp_path, trainer.model)
    with pytest.raises(ValueError, match="Another Trainer is training these weights"):
        visited_by(trainer, other.evaluate).train()
    assert trainer.model.dtype is torch.float16
    other.evaluate()
    with pytest.raises(RuntimeError, match="Build a new optimizer"):
        trainer.train()


def visitor(trainer, **options):
    return Trainer(trainer.model, trainer.args, eval_dataset=ROWS[:2], amp=options)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("spelled", [{}, {"half_dtype": torch.float16}, {"loss_scale": 4.0}])
def test_a_visitor_needs_only_to_convert_alike(level, spelled, tmp_path):
    def run(is_alone):
        trainer = trainer_for(f"{level}-fp16", tmp_path, spoiled=[0])
        if not is_alone:
            visited_by(trainer, lambda: visitor(trainer, opt_level=level, **spelled).evaluate())
        return trained(trainer)["moved"], logged(trainer, "amp/loss_scale")

    assert_identical(run(False), run(True))


def test_a_visitor_that_keeps_other_modules_in_fp32_is_refused(tmp_path):
    trainer = trainer_for("O2-fp16", tmp_path)
    other = visitor(trainer, opt_level="O2", keep_fp32=["model.layers.0.mlp"])
    with pytest.raises(ValueError, match="Another Trainer is training these weights"):
        visited_by(trainer, other.evaluate).train()


@pytest.mark.parametrize(("own", "other"), [("O2-fp16", "auto"), ("auto-bf16", "O2")])
def test_after_another_level_a_new_optimizer_resumes(own, other, tmp_path):
    trainer = trainer_for(own, tmp_path, save_strategy="steps", save_steps=2)
    trainer.train()
    expected, checkpoint = hf.weights(trainer.model), str(tmp_path / "checkpoint-2")
    visitor(trainer, opt_level=other, half_dtype="bf16").evaluate()
    with pytest.raises(RuntimeError, match="Build a new optimizer"):
        trainer.train(checkpoint)
    trainer.optimizer = trainer.lr_scheduler = None
    trainer.train(checkpoint)
    assert_identical(hf.weights(trainer.model), expected)


def loop_visited_by(level, folder):
    """Yields the scale after each step of a loop at O1, whose model a Trainer evaluates."""
    trainer, ids = trainer_for("O1-fp16", folder), ROWS[0]["input_ids"][None]
    model, optimizer = trainer.model, torch.optim.SGD(trainer.model.parameters())
    amp.initialize(model, optimizer, loss_scale=amp.DynamicScale(4, growth_interval=1))
    for _ in range(3):
        with amp.scale_loss(model(ids, labels=ids).loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        yield amp.state_dict()["loss_scaler0"]["loss_scale"]
        visitor(trainer, opt_level=level).evaluate()


def test_a_loop_keeps_its_scale_when_a_trainer_evaluates_its_model(tmp_path):
    assert list(loop_visited_by("O1", tmp_path)) == [8, 16, 32]
    assert casts_are_on()


def test_and_is_warned_if_that_is_at_another_level(tmp_path):
    with pytest.warns(UserWarning, match="set its model up in another way"):
        list(loop_visited_by("O2", tmp_path))


@pytest.mark.parametrize("when", ["between calls", "in a callback"])
@pytest.mark.parametrize(
    ("own", "other"), [("O1-fp16", "auto-bf16"), ("auto-fp16", "O1-bf16"), ("O1-bf16", "O1-bf16")]
)
def test_another_trainer_changes_nothing(own, other, when, tmp_path):
    def run(is_alone):
        trainer = trainer_for(own, tmp_path, spoiled=[0])
        second = beside(other, tmp_path, llama())
        visit = (lambda: None) if is_alone else second.evaluate
        if when == "in a callback":
            visited_by(trainer, visit)
        visit(), trainer.evaluate(), visit()
        results = {"moved": trained(trainer)["moved"], "scale": dict(amp.state_dict())}
        visit()
        assert not casts_are_on()
        return results | {"logits": trainer.model(ROWS[0]["input_ids"][None]).logits}

    assert_identical(run(False), run(True))


def test_a_trainer_takes_its_model_back(tmp_path):
    def run(lends):
        trainer = trainer_for("O1-fp16", tmp_path)
        trainer.evaluate()
        if lends:
            Trainer(trainer.model, trainer.args, amp={"opt_level": "O0"}).evaluate(ROWS[:2])
        return trained(trainer) | {"scale": dict(amp.state_dict())}

    assert_identical(run(True), run(False))


def test_a_loop_keeps_its_scale_and_casts_around_the_trainers_that_it_calls(tmp_path):
    second = trainer_for("auto-bf16", tmp_path)
    accelerator, model = Accelerator(cpu=True, amp=hf.options("O1-fp16")), mlp()
    accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    seen, scalers = dtypes_of(model[0]), amp._amp_state.loss_scalers
    probe = rig.trainer(rig.plugin("O2", "bf16"))
    module = type("Probe", (rig.Steps, L.LightningModule), {})()
    loader = rig.loader(rig.batches(1))
    for call in (second.evaluate, functools.partial(probe.validate, module, loader)):
        call()
        model(torch.ones(2, 8))
        assert amp._amp_state.loss_scalers is scalers
    assert seen == {torch.float16}
