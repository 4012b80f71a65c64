"""Tiny LightningModules and Fabric loops. The reference is Lightning's own fp32 run of each."""

import contextlib
import copy
import logging
import os
import warnings
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import grad_norm
from torch import nn

import amp
from amp.integrations.lightning import AmpPrecision

RECIPES = [(level, half) for level in ("O1", "O2", "auto") for half in ("fp16", "bf16")]
# As a share of the distance that training has moved the weights.
TOLERANCE = {"fp16": 0.005, "bf16": 0.03}
LONG = bool(os.environ.get("AMP_LONG_TESTS"))
every_recipe = pytest.mark.parametrize(("level", "half"), RECIPES)
# No masters, full ones and compact ones.
every_kind_of_master = pytest.mark.parametrize(
    ("level", "half"), RECIPES if LONG else [("O1", "bf16"), ("O2", "fp16"), ("auto", "bf16")]
)
# amp's warnings may point at Lightning's lines, so Lightning's own are known by their words.
ADVICE = (
    ".*(val_dataloader|many workers|logging interval|returned `None`|LeafSpec|GPU available"
    "|but have no logger|Checkpoint directory|Failed to compute suggestion|SWA is currently)"
)


@contextlib.contextmanager
def surroundings():
    """Other warnings fail. Lightning's search for installed callbacks is slow."""
    no_search = mock.patch("lightning.fabric.utilities.registry.entry_points", return_value=[])
    with warnings.catch_warnings(), no_search:
        warnings.simplefilter("error", UserWarning)
        warnings.filterwarnings("ignore", ADVICE)
        yield


@pytest.fixture(autouse=True)
def in_surroundings():
    with surroundings():
        yield


logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)


def plugin(level, half, **options):
    if half == "fp16":
        options.setdefault("loss_scale", amp.DynamicScale(init_scale=1024, growth_interval=5))
    return AmpPrecision(opt_level=level, half_dtype=half, verbosity=0, **options)


def batches(count=6, seed=0, bad=()):
    """Inputs, targets, and a factor for the gradient, which is inf in the `bad` ones."""
    random = torch.Generator().manual_seed(seed)
    draw = lambda width: torch.randn(8, width, generator=random)  # noqa: E731
    return [
        (draw(4), draw(2) + 1, torch.tensor(torch.inf if index in bad else 1.0))
        for index in range(count)
    ]


def network(inputs=4, outputs=2, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))


def with_gradient_times(loss, factor):
    loss = loss.clone()
    loss.register_hook(lambda grad: grad * factor)
    return loss


def weights(model):
    return torch.cat([value.detach().cpu().flatten() for value in model.state_dict().values()])


def assert_trained_alike(model, reference, start, half):
    moved = (weights(reference) - weights(start)).norm()
    assert moved > 0.01
    assert (weights(model) - weights(reference)).norm() < TOLERANCE[half] * moved


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.5)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01)


class Uncopyable:
    def __deepcopy__(self, memo):
        raise AssertionError("The optimizer's state was copied")


class Lionish(torch.optim.Optimizer):
    """As third parties write them, but with a smooth sign, so that runs can be compared."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                state = self.state[param]
                mean = state.setdefault("mean", torch.zeros_like(param))
                state["trap"] = Uncopyable()
                param.sub_(mean.lerp_(param.grad, 0.5).tanh(), alpha=group["lr"])
        return loss


class Steps:
    """It has no `forward`, so the steps call its part directly."""

    def __init__(self, optimizer=sgd, seed=0):
        super().__init__()
        self.net, self.make_optimizer, self.calls = network(seed=seed), optimizer, 0

    def training_step(self, batch):
        self.calls += 1
        x, y, factor = batch
        return with_gradient_times(F.mse_loss(self.net(x), y), factor)

    def validation_step(self, batch):
        self.log("loss", F.mse_loss(self.net(batch[0]), batch[1]), batch_size=8)

    def test_step(self, batch):
        self.validation_step(batch)

    def predict_step(self, batch):
        return self.net(batch[0])

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Regression(Steps, L.LightningModule):
    pass


class Watched(Regression):
    def __init__(self):
        super().__init__()
        self.norms = []

    def on_before_optimizer_step(self, optimizer):
        self.norms.append(float(grad_norm(self, 2)["grad_2.0_norm_total"]))


class Gan(L.LightningModule):
    """Toggled, it clears gradients after each step, so any that leak to the other side count."""

    def __init__(self, toggles, bad_side=None):
        super().__init__()
        self.automatic_optimization, self.toggles, self.bad_side = False, toggles, bad_side
        self.generator, self.critic = network(4, 2), network(2, 1, seed=1)

    def losses(self, x, y):
        yield lambda: F.softplus(-self.critic(self.generator(x))).mean()
        fake = lambda: self.generator(x) if self.toggles else self.generator(x).detach()  # noqa: E731
        yield lambda: (F.softplus(self.critic(fake())) + F.softplus(-self.critic(y))).mean()

    def training_step(self, batch):
        x, y, factor = batch
        for side, loss in enumerate(self.losses(x, y)):
            optimizer, is_bad = self.optimizers()[side], side == self.bad_side and factor.isinf()
            if is_bad and not isinstance(self.trainer.precision_plugin, AmpPrecision):
                continue
            self.toggle_optimizer(optimizer) if self.toggles else optimizer.zero_grad()
            self.manual_backward(with_gradient_times(loss(), factor if is_bad else 1))
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            if self.toggles:
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return sgd(self.generator.parameters()), Lionish(self.critic.parameters())


class Notebook(Logger):
    name, version = "notebook", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass

    def column(self, name):
        return {step: metrics[name] for step, metrics in self.rows if name in metrics}


def trainer(*plugins, kind=L.Trainer, **options):
    quiet = dict.fromkeys(("enable_progress_bar", "enable_model_summary", "logger"), False)
    usual = {"accelerator": "cpu", "devices": 1, "max_epochs": 1, "enable_checkpointing": False}
    return kind(plugins=list(plugins), **{**quiet, **usual, "num_sanity_val_steps": 0, **options})


def loader(data):
    return torch.utils.data.DataLoader(data, batch_size=None)


def fit(model, data, *plugins, ckpt_path=None, **options):
    (fitter := trainer(*plugins, **options)).fit(model, loader(data), ckpt_path=ckpt_path)
    return fitter


def fit_both(start, data, precision, reference_data=None, **options):
    """Copies of `start`: one that amp has trained, and one that Lightning has in fp32."""
    model, reference = copy.deepcopy(start), copy.deepcopy(start)
    fit(reference, data if reference_data is None else reference_data, **options)
    fit(model, data, precision, **options)
    return model, reference


def fabric_loop(fabric, model, optimizer, data, accumulates=1, **clip):
    """Returns the norms that clipping gave."""
    norms = []
    for index, (x, y, factor) in enumerate(data, 1):
        with fabric.no_backward_sync(model, enabled=bool(index % accumulates)):
            fabric.backward(with_gradient_times(F.mse_loss(model(x), y), factor) / accumulates)
        if not index % accumulates:
            norms += [fabric.clip_gradients(model, optimizer, **clip)] if clip else []
            optimizer.step()
            optimizer.zero_grad()
    return norms
