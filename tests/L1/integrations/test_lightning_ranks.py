"""AmpPrecision with DDP. Each `check_` function runs, whole, in two processes."""

import gc

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabric_strategies
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import strategies

import amp
from tests.L1.distributed.pool import LOOPBACK, Pool
from tests.L1.integrations import lightning_rig as rig
from tests.L1.integrations.lightning_rig import (
    RECIPES,
    Regression,
    assert_trained_alike,
    batches,
    fit,
    plugin,
    weights,
)


@pytest.fixture(scope="module")
def pool():
    yield (pool := Pool(2))
    pool.close()


# Each recipe is in some check, and `make test-long` has it in all.
CHECKS = {
    "trainer": [("O1", "fp16"), ("O2", "fp16"), ("auto", "bf16")],
    "resume": [("auto", "fp16")],
    "gan": [("auto", "bf16")],
    "accumulating_gan": [("O2", "fp16")],
    "fabric": [("O1", "bf16"), ("O2", "bf16"), ("auto", "fp16")],
    "update_in_backward": [("auto", "bf16")],
}


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks(pool, check, tmp_path):
    arguments = {"check": check, "folder": tmp_path}
    errors = pool.run("tests.L1.integrations.test_lightning_ranks", "run", arguments)
    assert not errors, "\n".join(errors)


def run(check, folder):
    gc.freeze()  # amp.initialize searches the collector's objects for a DDP
    for level, half in RECIPES if rig.LONG else CHECKS[check]:
        with rig.surroundings():
            globals()[f"check_{check}"](level, half, folder)
        amp.reset()


class Started(LightningEnvironment):
    """The pool has made the processes and their group."""

    creates_processes_externally, main_port = True, 0

    def local_rank(self):
        return dist.get_rank()


def ddp(package=strategies, **options):
    return {"devices": 2, "strategy": package.DDPStrategy(cluster_environment=Started(), **options)}


def own_batches(count, bad):
    """Only rank 1 overflows."""
    return batches(count, dist.get_rank(), bad if dist.get_rank() else ())


def own_fit(model, data, *plugins, unused=False, **options):
    options |= ddp(find_unused_parameters=unused)
    return fit(model, data, *plugins, use_distributed_sampler=False, **options)


def assert_ranks_agree(model):
    dist.all_gather_object(found := [None, None], weights(model))
    assert torch.equal(*found)


def check_trainer(level, half, folder):
    data, options = (
        own_batches(8, bad=[2]),
        {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5},
    )
    own_fit(reference := rig.Watched(), data[:2] + data[4:], **options)
    trainer = own_fit(model := rig.Watched(), data, plugin(level, half), **options)
    assert_trained_alike(model, reference, Regression(), half)
    assert_ranks_agree(model)
    assert model.norms[:1] + model.norms[2:] == pytest.approx(reference.norms, rig.TOLERANCE[half])
    assert trainer.precision_plugin.state_dict()["skipped_steps"] == 1


def check_resume(level, half, folder):
    """The ranks start from different weights, and clip by value."""
    data, path = own_batches(3, bad=[1]), folder / f"{level}-{half}.ckpt"
    options = {"gradient_clip_val": 0.1, "gradient_clip_algorithm": "value"}
    models = [Regression(rig.adamw, seed=dist.get_rank()) for _ in range(3)]
    whole = own_fit(models[0], data, plugin(level, half), max_epochs=2, **options)
    own_fit(models[1], data, plugin(level, half), **options).save_checkpoint(path)
    resumed = own_fit(models[2], data, plugin(level, half), max_epochs=2, ckpt_path=path, **options)
    assert torch.equal(weights(models[2]), weights(models[0]))
    assert_ranks_agree(models[2])
    assert resumed.precision_plugin.state_dict() == whole.precision_plugin.state_dict()


def check_gan(level, half, folder):
    data = own_batches(3, bad=[1])
    for toggles in (True, False):
        model, reference = rig.Gan(toggles, bad_side=1), rig.Gan(toggles, bad_side=1)
        own_fit(reference, batches(3, dist.get_rank(), bad=[1]), unused=True)
        own_fit(model, data, plugin(level, half), unused=True)
        assert_trained_alike(model, reference, rig.Gan(toggles), half)
        assert_ranks_agree(model)


class AccumulatingGan(rig.Gan):
    def training_step(self, batch, index):
        x, y, factor = batch
        for side, loss in enumerate(self.losses(x, y)):
            optimizer = self.optimizers()[side]
            is_left_out = side == 1 and index < 2 and self.bad_side is None
            with optimizer.toggle_model(sync_grad=index % 2):
                self.manual_backward(rig.with_gradient_times(loss(), factor if side else 1))
                if index % 2 and not is_left_out:
                    optimizer.step()
                if index % 2:
                    optimizer.zero_grad()


def check_accumulating_gan(level, half, folder):
    """One rank's critic overflows under no_sync, and the generator's passes come in between."""
    model, reference = AccumulatingGan(True, bad_side=1), AccumulatingGan(True)
    own_fit(reference, own_batches(6, bad=[]), unused=True)
    own_fit(model, own_batches(6, bad=[0]), plugin(level, half), unused=True)
    assert_trained_alike(model, reference, rig.Gan(True), half)
    assert_ranks_agree(model)


def check_fabric(level, half, folder):
    def train(data, *plugins):
        fabric = L.Fabric(accelerator="cpu", plugins=list(plugins), **ddp(fabric_strategies))
        fabric.launch()
        model = rig.network(seed=dist.get_rank())
        model, optimizer = fabric.setup(model, rig.Lionish(model.parameters()))
        return model, rig.fabric_loop(fabric, model, optimizer, data, 2, max_norm=0.5)

    data = own_batches(8, bad=[2])
    reference, expected = train(data[:2] + data[4:])
    model, norms = train(data, plugin(level, half))
    assert_trained_alike(model, reference, rig.network(), half)
    assert_ranks_agree(model)
    assert not norms.pop(1).isfinite()
    torch.testing.assert_close(norms, expected, rtol=rig.TOLERANCE[half], atol=0)


def check_update_in_backward(level, half, folder):
    model, precision = Regression(), plugin(level, half, update_in_backward=True)
    with pytest.raises(ValueError, match=r"DDPStrategy needs .* devices=1"):
        own_fit(model, batches(1), precision)
    fabric = L.Fabric(accelerator="cpu", plugins=precision, **ddp(fabric_strategies))
    fabric.launch()
    with pytest.raises(ValueError, match=r"DDPStrategy needs .* devices=1"):
        fabric.setup(model.net)
    assert model.net[0].weight.dtype == torch.float32


@pytest.mark.long
def test_ddp_spawn(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    # Both ranks get every batch, so one process in fp32 is the reference.
    spawn = {"strategy": "ddp_spawn", "devices": 2, "use_distributed_sampler": False}
    fit(reference := Regression(), batches(), gradient_clip_val=0.5)
    fit(model := Regression(), batches(), plugin("O2", "fp16"), gradient_clip_val=0.5, **spawn)
    assert_trained_alike(model, reference, Regression(), "fp16")
