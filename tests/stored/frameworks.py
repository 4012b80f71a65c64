"""Runs under the training frameworks. Each saves into `folder` half way, or `resumes` from there.

The Trainer's part of a checkpoint is the Accelerator's `amp.pt`.
"""

import lightning as L
import torch

import amp
from amp.integrations.accelerate import Accelerator
from amp.integrations.lightning import AmpPrecision
from tests.stored.runs import AFTER, BEFORE, OVERFLOWS, Elementwise, adamw, batch

OPTIONS = {"opt_level": "O2", "loss_scale": amp.DynamicScale(64, growth_interval=3), "verbosity": 0}


def loss_of(model, step):
    return model(batch(step)) * (torch.inf if step in OVERFLOWS else 1)


def loop(model, optimizer, backward, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(loss_of(model, step))
        optimizer.step()


def under_accelerate(folder, resumes):
    accelerator, model = Accelerator(cpu=True, amp=OPTIONS), Elementwise()
    model, optimizer = accelerator.prepare(model, adamw(model.parameters()))
    if resumes:
        accelerator.load_state(folder)
    else:
        loop(model, optimizer, accelerator.backward, BEFORE)
        accelerator.save_state(folder)
        (folder / "random_states_0.pkl").unlink()
    loop(model, optimizer, accelerator.backward, AFTER)
    return model.state_dict(), optimizer.state_dict(), accelerator._amp_run.state_dict()


def under_fabric(folder, resumes):
    plugin, model = AmpPrecision(**OPTIONS), Elementwise()
    fabric = L.Fabric(accelerator="cpu", plugins=plugin)
    model, optimizer = fabric.setup(model, adamw(model.parameters()))
    path, state = folder / "half-way.ckpt", {"model": model, "optimizer": optimizer}
    if resumes:
        fabric.load(path, state)
    else:
        loop(model, optimizer, fabric.backward, BEFORE)
        fabric.save(path, state)
    loop(model, optimizer, fabric.backward, AFTER)
    return model.state_dict(), optimizer.state_dict(), plugin.state_dict()


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = Elementwise()

    def training_step(self, _):
        return loss_of(lambda x: self.network(x.half()), self.global_step)

    def configure_optimizers(self):
        return adamw(self.parameters())


def under_lightning(folder, resumes):
    def fit(steps, **more):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
        trainer = L.Trainer(
            accelerator="cpu", plugins=plugin, max_steps=steps, enable_model_summary=False, **quiet
        )
        trainer.fit(Module(), [0], **more)
        return trainer

    plugin, path = AmpPrecision(**OPTIONS), folder / "half-way.ckpt"
    if not resumes:
        fit(BEFORE.stop).save_checkpoint(path)
        plugin = AmpPrecision(**OPTIONS)
    trainer = fit(AFTER.stop, ckpt_path=path if resumes else None)
    return trainer.model.state_dict(), trainer.optimizers[0].state_dict(), plugin.state_dict()


RUNS = {"accelerate": under_accelerate, "fabric": under_fabric, "lightning": under_lightning}
