"""AmpPrecision under Lightning's Trainer, in one process."""

import copy
import gc
import pickle
import weakref
from importlib import metadata

import lightning as L
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
import transformers
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import grad_norm
from torch.optim.lr_scheduler import StepLR

import amp
from amp.integrations import _lightning_packages, lightning
from amp.integrations.lightning import AmpPrecision
from examples import lightning_digits
from tests.L1.integrations import lightning_rig as rig
from tests.L1.integrations.lightning_rig import (
    Regression,
    assert_trained_alike,
    batches,
    every_kind_of_master,
    every_recipe,
    fit,
    fit_both,
    loader,
    plugin,
    weights,
)

in_surroundings = rig.in_surroundings


@every_recipe
@pytest.mark.parametrize(("algorithm", "limit"), [("norm", 0.5), ("value", 0.1)])
@pytest.mark.covering(2)
def test_accumulation_clipping_and_a_skip_agree_with_fp32(level, half, algorithm, limit, device):
    data = batches(8, bad=[2])
    clip = {"gradient_clip_algorithm": algorithm, "gradient_clip_val": limit}
    options = {"accumulate_grad_batches": 2, "accelerator": device.type, **clip}
    # With the skipped step left out, the rates agree only if the scheduler was held.
    trained = fit_both(Regression(), data, plugin(level, half), data[:2] + data[4:], **options)
    assert_trained_alike(*trained, Regression(), half)
    assert trained[0].trainer.lr_scheduler_configs[0].scheduler.last_epoch == 3


@every_recipe
@pytest.mark.covering(1)
def test_hooks_and_the_logger_get_the_true_norm(level, half):
    notebook = rig.Notebook()
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.5, "log_every_n_steps": 1}
    model, reference = fit_both(
        rig.Watched(), batches(), plugin(level, half), logger=notebook, **options
    )
    expected = pytest.approx(reference.norms, rel=rig.TOLERANCE[half])
    assert model.norms == expected
    assert_trained_alike(model, reference, Regression(), half)
    assert list(notebook.column("amp/grad_norm").values()) == expected


@every_kind_of_master
@pytest.mark.parametrize("hook", ["on_after_backward", "configure_gradient_clipping"])
@pytest.mark.covering(1)
def test_a_hook_may_edit_the_gradients_of_the_modules_parameters(level, half, hook):
    def clip(self, *args, **kwargs):
        torch.nn.utils.clip_grad_norm_(self.parameters(), 0.3)
        self.net[0].bias.grad = None

    start = type("Edits", (Regression,), {hook: clip})()
    model, reference = fit_both(start, batches(), plugin(level, half))
    assert_trained_alike(model, reference, start, half)
    assert torch.equal(model.state_dict()["net.0.bias"], start.net[0].bias)
    assert model.net[0].weight.element_size() == (4 if level == "O1" else 2)


def test_no_scaled_gradient_is_read_in_silence():
    seen = []
    read = callbacks.LambdaCallback(
        on_train_batch_end=lambda _, module, *rest: seen.append(grad_norm(module, 2))
    )
    fit(Regression(), batches(2), plugin("O2", "fp16"), callbacks=read)
    assert seen == [{}, {}]
    with pytest.warns(UserWarning, match="still scaled.*on_before_optimizer_step"):
        fit(
            Regression(),
            batches(2),
            plugin("O2", "fp16"),
            callbacks=read,
            accumulate_grad_batches=2,
        )


def test_the_scale_and_the_skips_reach_the_logger():
    notebook = rig.Notebook()
    fit(
        Regression(),
        batches(4, bad=[1]),
        plugin("O2", "fp16"),
        logger=notebook,
        log_every_n_steps=1,
    )
    assert notebook.column("amp/loss_scale") == {0: 1024, 1: 512, 2: 512, 3: 512}
    assert notebook.column("amp/skipped_steps") == {0: 0, 1: 1, 2: 1, 3: 1}


@every_kind_of_master
def test_a_checkpoint_resumes_bit_for_bit(level, half, tmp_path):
    data, path, options = batches(4, bad=[1]), tmp_path / "a.ckpt", {"gradient_clip_val": 0.5}
    whole = fit(Regression(rig.adamw), data, plugin(level, half), max_epochs=3, **options)
    first = fit(Regression(rig.adamw), data, plugin(level, half), **options)
    amp.reset()
    first.save_checkpoint(path)
    other = Regression(rig.adamw, seed=1)
    resumed = fit(other, data, plugin(level, half), ckpt_path=path, max_epochs=3, **options)
    assert torch.equal(weights(other), weights(whole.lightning_module))
    assert resumed.precision_plugin.state_dict() == whole.precision_plugin.state_dict()
    assert resumed.precision_plugin.state_dict()["skipped_steps"] == 3
    loaded = Regression.load_from_checkpoint(path, weights_only=True)
    assert loaded.net[0].weight.dtype == torch.float32
    assert torch.equal(weights(loaded), weights(first.lightning_module))


def test_a_newer_state_is_refused():
    with pytest.raises(ValueError, match="format version 2"):
        AmpPrecision().load_state_dict({"version": 2})


@every_kind_of_master
def test_evaluation_before_and_after_two_fits(level, half):
    def results(*plugins):
        model, trainer, data = Regression(), rig.trainer(*plugins), loader(batches(3))
        found = [trainer.validate(model, data, verbose=False)[0]["loss"]]
        assert torch.equal(weights(model), weights(Regression()))
        trainer.fit(model, data, data)
        found += [trainer.test(model, data, verbose=False)[0]["loss"]]
        trainer.fit_loop.max_epochs, earlier = 2, trainer.optimizers[0]
        trainer.fit(model, data)
        assert trainer.optimizers[0] is not earlier
        return model, found, torch.cat(trainer.predict(model, data)).float()

    reference, expected, predicted = results()
    model, found, outputs = results(precision := plugin(level, half))
    assert_trained_alike(model, reference, Regression(), half)
    assert found == pytest.approx(expected, rel=rig.TOLERANCE[half])
    assert 0 < (outputs - predicted).norm() < rig.TOLERANCE[half] * predicted.norm()
    assert precision.state_dict()["amp"]["loss_scaler0"]["loss_scale"] == 2048 ** (half == "fp16")
    assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32


@every_recipe
@pytest.mark.covering(1)
def test_parts_compute_in_half_and_the_loss_in_fp32(level, half):
    class Dtypes(L.LightningModule):
        def configure_model(self):
            self.net = rig.network()
            self.net[0].register_forward_hook(lambda *call: seen.append(call[-1].dtype))

        def validation_step(self, batch):
            seen.append(F.cross_entropy(self.net(batch[0]), batch[1].argmax(1)).dtype)

    seen = []
    rig.trainer(plugin(level, half)).validate(Dtypes(), loader(batches(1)), verbose=False)
    assert seen == [{"fp16": torch.float16, "bf16": torch.bfloat16}[half], torch.float32]


@every_kind_of_master
def test_any_optimizer_skips_with_no_copy_and_no_second_run(level, half):
    data, start = batches(8, bad=[2, 5]), Regression(rig.Lionish)
    clean = data[:2] + data[6:]
    trained = fit_both(start, data, plugin(level, half), clean, accumulate_grad_batches=2)
    assert_trained_alike(*trained, start, half)
    assert trained[0].calls == 8


def lbfgs(params):
    return torch.optim.LBFGS(params, lr=0.2, max_iter=2, history_size=1)


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_lbfgs_gets_its_closure(level):
    start = Regression(lbfgs)
    model, reference = fit_both(start, batches(1), plugin(level, "fp16"))
    assert_trained_alike(model, reference, start, "bf16")  # it divides differences of gradients
    assert model.calls == reference.calls == 2


def test_lbfgs_skips_an_overflow_from_an_accumulated_batch():
    model = Regression(lbfgs)
    fit(model, batches(2, bad=[0]), plugin("O2", "fp16"), accumulate_grad_batches=2)
    assert torch.equal(weights(model), weights(Regression()))


@every_kind_of_master
@pytest.mark.parametrize(("toggles", "bad_side"), [(True, 0), (False, 0), (False, 1)])
@pytest.mark.covering(1)
def test_a_gan_skips_only_the_side_that_overflowed(level, half, toggles, bad_side):
    start = rig.Gan(toggles, bad_side)
    model, reference = fit_both(start, batches(4, bad=[1]), plugin(level, half))
    assert_trained_alike(model.generator, reference.generator, start.generator, half)
    assert_trained_alike(model.critic, reference.critic, start.critic, half)
    assert model.trainer.precision_plugin.state_dict()["skipped_steps"] == 1
    assert all(weight.requires_grad for weight in model.parameters())
    assert "toggle_optimizer" not in vars(model)


def test_a_side_that_is_toggled_off_builds_no_graph():
    model, seen = rig.Gan(toggles=True), []
    model.generator.register_forward_hook(lambda *call: seen.append(call[-1].requires_grad))
    fit(model, batches(1), plugin("O2", "fp16"))
    assert seen == [True, False]


@every_kind_of_master
def test_a_step_that_returns_none(level, half):
    class Sometimes(Regression):
        def training_step(self, batch, index):
            return None if index in (1, 2, 4, 5) else super().training_step(batch)

    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}
    trained = fit_both(Sometimes(), batches(8), plugin(level, half), **options)
    assert_trained_alike(*trained, Regression(), half)


@every_kind_of_master
def test_the_tuner_leaves_no_trace(level, half, tmp_path):
    class Tunable(Regression):
        batch_size, validation_step = 2, L.LightningModule.validation_step

        def train_dataloader(self):
            return torch.utils.data.DataLoader(batches(4), self.batch_size, collate_fn=first)

    def first(samples):
        return samples[0]

    trainer = rig.trainer(plugin(level, half), default_root_dir=tmp_path, max_epochs=2)
    tuner, model, untuned = Tuner(trainer), Tunable(), Regression()
    found = tuner.lr_find(model, num_training=4, update_attr=False)
    assert len(found.results["lr"]) == 4
    tuner.scale_batch_size(model, max_trials=2, steps_per_trial=1)
    trainer.fit(model)
    expected = fit(untuned, list(model.train_dataloader()), plugin(level, half), max_epochs=2)
    assert torch.equal(weights(model), weights(untuned))
    assert trainer.precision_plugin.state_dict() == expected.precision_plugin.state_dict()


@every_kind_of_master
def test_a_callback_may_replace_the_optimizer(level, half):
    def replace(trainer, module):
        earlier.extend(trainer.optimizers)
        trainer.strategy.setup_optimizers(trainer)

    earlier, replacing = [], callbacks.LambdaCallback(on_train_epoch_start=replace)
    options = {"callbacks": replacing, "max_epochs": 2, "gradient_clip_val": 0.5}
    trained = fit_both(Regression(), batches(2), plugin(level, half), **options)
    assert_trained_alike(*trained, Regression(), half)


@every_kind_of_master
def test_a_language_model_learns_to_count_and_generates(level, half):
    class Counter(L.LightningModule):
        def __init__(self):
            super().__init__()
            sizes = {"vocab_size": 8, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 1}
            special = {"bos_token_id": None, "eos_token_id": None}
            self.net = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **special))

        def training_step(self, ids):
            return F.cross_entropy(self.net(ids).logits[0], (ids[0] + 1) % 8)

        def predict_step(self, ids):
            return self.net.generate(ids[:, :2], max_new_tokens=4, pad_token_id=7)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.03)

    model, data = Counter(), [torch.arange(8)[None]]
    (found,) = fit(model, data * 15, plugin(level, half)).predict(model, loader(data))
    assert found.tolist() == [[0, 1, 2, 3, 4, 5]]


@every_kind_of_master
def test_batch_norm_statistics_outlast_a_forward_that_overflows(level, half):
    start = Regression()
    start.net.insert(1, torch.nn.BatchNorm1d(8))
    data = batches(4)
    spoiled = [*data[:2], (data[0][0] * torch.inf, *data[0][1:]), *data[2:]]
    with pytest.warns(UserWarning, match="loss was already non-finite"):
        model, reference = fit_both(start, spoiled, plugin(level, half), data)
    assert model.net[1].num_batches_tracked == 4
    assert_trained_alike(model, reference, start, half)


def test_under_manual_optimization_a_scheduler_is_held_if_each_step_calls_it():
    class Scheduled(rig.Gan):
        def training_step(self, batch):
            super().training_step(batch)
            for scheduler in self.lr_schedulers()[:2]:
                scheduler.step()

        def on_train_epoch_end(self):
            self.lr_schedulers()[2].step()

        def configure_optimizers(self):
            first, second = super().configure_optimizers()
            return [first, second], [StepLR(each, 9) for each in (first, second, first)]

    fit(model := Scheduled(True, bad_side=0), batches(4, bad=[1, 3]), plugin("O2", "fp16"))
    assert [each.last_epoch for each in model.lr_schedulers()] == [2, 4, 1]


@pytest.mark.parametrize(("level", "half"), [("O1", "bf16"), ("O2", "fp16"), ("auto", "bf16")])
def test_an_update_in_the_backward_agrees_with_fp32(level, half):
    options = {"update_in_backward": True, "loss_scale": 128 if half == "fp16" else None}
    trained = fit_both(Regression(), batches(3), plugin(level, half, **options))
    assert_trained_alike(*trained, Regression(), half)

    # Each tensor is clipped to its share, so the reference is amp in a plain loop.
    fit(model := Regression(), batches(3), plugin(level, half, **options), gradient_clip_val=0.1)
    (optimizer,), (config,) = (reference := Regression()).configure_optimizers()
    options |= {"opt_level": level, "half_dtype": half, "max_grad_norm": 0.1}
    amp.reset()
    amp.initialize(reference.net, optimizer, cast_model_inputs=False, verbosity=0, **options)
    for batch in batches(3):
        with amp.scale_loss(reference.training_step(batch), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        config["scheduler"].step()
    assert_trained_alike(model, reference, Regression(), half)


def in_backward(level="auto"):
    return plugin(level, "bf16", update_in_backward=True)


@pytest.mark.parametrize("level", ["O2", "auto"])
def test_an_update_in_the_backward_of_a_gan_needs_toggles(level):
    class Plain(rig.Gan):
        def clip_gradients(self, *args):
            pass

        def configure_optimizers(self):
            return rig.sgd(self.generator.parameters()), rig.sgd(self.critic.parameters())

    assert_trained_alike(
        *fit_both(Plain(True), batches(3), in_backward(level)), Plain(True), "bf16"
    )
    with pytest.raises(RuntimeError, match=r"which of several optimizers.*toggle_optimizer"):
        fit(model := Plain(False), batches(1), in_backward(level))
    assert torch.equal(weights(model), weights(Plain(False)))


@pytest.mark.parametrize("level", ["O2", "auto"])
def test_a_hook_cannot_read_gradients_that_the_backward_has_used_up(level):
    with pytest.raises(RuntimeError, match="has used the gradients"):
        fit(rig.Watched(), batches(1), in_backward(level))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("accumulate_grad_batches", {"accumulate_grad_batches": 2}),
        ("Scheduler", {"callbacks": callbacks.GradientAccumulationScheduler({1: 2})}),
        ("algorithm='value'", {"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}),
        ("configure_gradient_clipping", {}),
    ],
)
def test_what_needs_gradients_after_the_backward_is_refused_at_set_up(name, options):
    hooks = {} if options else {name: lambda *args, **kwargs: None}
    model = type("Module", (Regression,), hooks)()
    with pytest.raises(ValueError, match=f"{name} needs .* omit update_in_backward"):
        fit(model, batches(2), in_backward(), **options)
    assert model.net[0].weight.dtype == torch.float32


def test_fp8_gives_the_bits_of_a_plain_loop():
    def module():
        made, sizes = Regression(), [(4, 16), (16, 16), (16, 2)]
        made.net = torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))
        return made

    def plain_loop(fp8):
        amp.reset()
        (optimizer,), (config,) = (reference := module()).configure_optimizers()
        amp.initialize(
            reference, optimizer, opt_level="O1", half_dtype="bf16", verbosity=0, fp8=fp8
        )
        for batch in batches(2):
            optimizer.zero_grad()
            reference.training_step(batch).backward()
            optimizer.step()
            config["scheduler"].step()
        return weights(reference)

    fp8 = amp.Fp8(["net.1"], emulate=True)
    fit(model := module(), batches(2), plugin("O1", "bf16", fp8=fp8))
    assert torch.equal(weights(model), plain_loop(fp8))
    assert not torch.equal(weights(model), plain_loop(False))


def test_the_other_package_trains_and_clips_too():
    start = type("Old", (rig.Steps, pytorch_lightning.LightningModule), {})()
    options = {"kind": pytorch_lightning.Trainer, "gradient_clip_val": 0.3}
    trained = fit_both(start, batches(), plugin("O2", "fp16"), **options)
    assert_trained_alike(*trained, start, "fp16")


@pytest.mark.parametrize("options", [{"max_grad_norm": 0.3}, {"opt_level": "O0"}, {"enabled": 0}])
def test_arguments_reach_initialize(options):
    model, reference = Regression(), Regression()
    fit(reference, batches(), gradient_clip_val=0.3)
    precision = AmpPrecision(**{"opt_level": "auto", "verbosity": 0, **options})
    fit(model, batches(), precision, gradient_clip_val=None if "max_grad_norm" in options else 0.3)
    assert_trained_alike(model, reference, Regression(), "bf16")
    assert precision.precision == ("bf16-true" if "max_grad_norm" in options else "32-true")


def test_a_write_to_the_masters_reaches_the_next_step():
    def halve(trainer, module, *rest):
        for value in module.state_dict().values():
            value.mul_(0.5)

    halving = callbacks.LambdaCallback(on_train_batch_end=halve)
    trained = fit_both(Regression(), batches(3), plugin("O2", "fp16"), callbacks=halving)
    assert_trained_alike(*trained, Regression(), "fp16")


@pytest.mark.parametrize(
    "make", [callbacks.EMAWeightAveraging, lambda: callbacks.StochasticWeightAveraging(0.1, 1)]
)
def test_weight_averaging_is_right_at_o1_and_refused_on_half_weights(make):
    model, reference = Regression(), Regression()
    with pytest.raises(ValueError, match=r"amp\.EMA.*opt_level='O1'"):
        fit(model, batches(3), plugin("auto", "bf16"), callbacks=make())
    assert model.net[0].weight.dtype == torch.float32
    fit(reference, batches(3), callbacks=make(), max_epochs=3)
    fit(model, batches(3), plugin("O1", "fp16"), callbacks=make(), max_epochs=3)
    assert_trained_alike(model, reference, Regression(), "fp16")


def test_finetuning_callbacks_work_unless_the_optimizer_holds_masters():
    class Thaw(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net[0], optimizer, 0.1)

    class Head(Regression):
        def configure_optimizers(self):
            return rig.sgd(self.net[2].parameters())

    model, reference = Head(), Head()
    fit(reference, batches(3), callbacks=Thaw(), max_epochs=2)
    fit(model, batches(3), plugin("auto", "bf16"), callbacks=Thaw(), max_epochs=2)
    assert_trained_alike(model, reference, Head(), "bf16")
    with pytest.raises(ValueError, match=r"Thaw .* opt_level='auto' in bf16"):
        fit(Head(), batches(3), plugin("O2", "bf16"), callbacks=Thaw())


def test_another_precision_or_a_sharding_strategy_is_refused():
    with pytest.raises(ValueError, match=r"precision=bf16-mixed.*AmpPrecision\(\).*Choose one"):
        rig.trainer(AmpPrecision(), precision="bf16-mixed")
    with pytest.raises(TypeError, match=r"FSDP strategy.*AmpPrecision\(\)"):
        strategies.FSDPStrategy().precision_plugin = AmpPrecision()
    for kind in (strategies.DeepSpeedStrategy, strategies.ModelParallelStrategy):
        model, precision = Regression(), AmpPrecision()
        model.trainer = trainer = rig.trainer(precision)
        trainer._accelerator_connector.strategy = object.__new__(kind)  # a real one needs a GPU
        with pytest.raises(ValueError, match=f"{kind.__name__}. Pass strategy='ddp'"):
            precision.convert_module(model)
    with pytest.raises(TypeError, match="opt_levle"):
        AmpPrecision(opt_levle="O2")


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda package: "2.1.0")
    with pytest.raises(ImportError, match=r"lightning 2.6 or later.*amp-torch\[lightning\]"):
        _lightning_packages._installed()


def test_the_plugin_is_copied_with_its_scale_and_keeps_no_model_alive():
    model, precision = Regression(), plugin("O2", "fp16")
    fit(model, batches(2, bad=[0]), precision)
    for twin in (pickle.loads(pickle.dumps(precision)), copy.deepcopy(precision)):
        assert twin.state_dict()["amp"]["loss_scaler0"]["loss_scale"] == 512
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_the_example():
    assert lightning_digits.main(["--epochs", "2"]) > 0.85


def test_the_public_surface():
    assert lightning.__all__ == ["AmpPrecision"]
    assert {name for name in dir(AmpPrecision()) if name[0] != "_"} <= {
        *dir(L.pytorch.plugins.Precision)
    }
