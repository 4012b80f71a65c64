"""8-bit state under each framework: it follows fp32, and resumes from the framework's own files."""

import pytest
import torch
import transformers
from torch import nn

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.transformers import Trainer
from tests.L1.integrations import hugging_face as hf
from tests.L1.integrations import lightning_rig as rig
from tests.L1.integrations.test_trainer import arguments
from tests.rig import assert_identical

EIGHT_BITS = {"optimizer_state": "8bit"}
BATCHES = rig.batches(2)


@pytest.fixture(autouse=True)
def _isolated():
    with hf.isolated(), rig.surroundings():
        yield


class Net(nn.Sequential):
    """Only the weight in the middle is large enough for codes."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__(nn.Linear(4, 65), nn.Tanh(), nn.Linear(65, 65), nn.Linear(65, 2))

    def forward(self, x, labels=None):
        output = super().forward(x)
        return output if labels is None else {"loss": (output.float() - labels).square().mean()}


def check(train):
    """`train(options, resumes)` saves halfway or starts there, and gives model and optimizer."""
    reference, _ = train(None, resumes=False)
    model, optimizer = train(EIGHT_BITS, resumes=False)
    rig.assert_trained_alike(model, reference, Net(), "bf16")
    held = [t for state in optimizer.state.values() for t in state.values() if t.numel() > 4096]
    assert [t.dtype for t in held] == [torch.uint8] * 2
    expected = hf.weights(model), optimizer.state_dict()["state"]
    model, optimizer = train(EIGHT_BITS, resumes=True)
    assert_identical((hf.weights(model), optimizer.state_dict()["state"]), expected)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.003, eps=0.01)


@hf.recipes("O2-fp16")
def test_accelerate(recipe, tmp_path):
    def train(options, resumes):
        hf.start_afresh()
        accelerator = Accelerator(cpu=True, amp=options and hf.options(recipe, **options))
        model = Net(seed=resumes)
        model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
        if resumes:
            accelerator.load_state(tmp_path, load_kwargs={"weights_only": True})
        for epoch in range(resumes, 2):
            for x, y, _ in BATCHES:
                accelerator.backward(model(x, y)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if options and epoch == 0:
                accelerator.save_state(tmp_path)
        return model, optimizer

    check(train)


@hf.recipes("auto-bf16")
def test_the_trainer(recipe, tmp_path):
    rows = [{"x": x, "labels": y} for x, y in zip(*BATCHES[0][:2], strict=True)]

    def train(options, resumes):
        saves = {"save_strategy": "steps" if options and not resumes else "no", "save_steps": 2}
        settings = {"optim": "adamw_torch_fused", "learning_rate": 0.003, "adam_epsilon": 0.01}
        given = Net(seed=resumes), arguments(tmp_path, **saves, **settings)
        if options:
            trainer = Trainer(*given, train_dataset=rows, amp=hf.options(recipe, **options))
        else:
            trainer = transformers.Trainer(*given, train_dataset=rows)
        trainer.train(str(tmp_path / "checkpoint-2") if resumes else None)
        return trainer.model, trainer.optimizer

    check(train)


@hf.recipes("auto-bf16")
def test_lightning(recipe, tmp_path):
    class Module(rig.Regression):
        def on_train_epoch_end(self):
            if self.current_epoch == 0:
                self.trainer.save_checkpoint(tmp_path / "a.ckpt")

    def train(options, resumes):
        amp.reset()
        module = Module(adamw)
        module.net = Net(seed=resumes)
        plugins = [rig.plugin(*recipe.split("-"), **options)] if options else []
        trainer = rig.trainer(*plugins, max_epochs=2, gradient_clip_val=0.5)
        path = tmp_path / "a.ckpt" if resumes else None
        trainer.fit(module, rig.loader(BATCHES), ckpt_path=path, weights_only=True)
        return module.net, trainer.optimizers[0]

    check(train)
