"""AmpPrecision under Lightning's Fabric, in one process."""

import copy
import pickle

import lightning as L
import lightning_fabric
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR, LinearLR, SequentialLR

import amp
from tests.L1.integrations import lightning_rig as rig
from tests.L1.integrations.lightning_rig import (
    assert_trained_alike,
    batches,
    every_kind_of_master,
    every_recipe,
    fabric_loop,
    network,
    plugin,
    weights,
)

in_surroundings = rig.in_surroundings


def set_up(*plugins, optimizer=rig.sgd, seed=0, kind=L.Fabric, **options):
    fabric = kind(**{"accelerator": "cpu", "devices": 1, **options}, plugins=list(plugins))
    model = network(seed=seed)
    return fabric, *fabric.setup(model, optimizer(model.parameters()))


@every_recipe
@pytest.mark.parametrize(
    "clip", [{"max_norm": 0.5}, {"max_norm": 0.2, "norm_type": "inf"}, {"clip_val": 0.1}]
)
@pytest.mark.covering(2)
def test_accumulation_clipping_and_a_skip_agree_with_fp32(level, half, clip, device):
    data = [[tensor.to(device) for tensor in batch] for batch in batches(8, bad=[2])]
    reference = set_up(accelerator=device.type)
    expected = fabric_loop(*reference, data[:2] + data[4:], 2, **clip)
    run = set_up(plugin(level, half), accelerator=device.type)
    norms = fabric_loop(*run, data, 2, **clip)
    assert_trained_alike(run[1], reference[1], network(), half)
    if "max_norm" in clip:
        assert not norms.pop(1).isfinite()
        torch.testing.assert_close(
            torch.stack(norms).float(), torch.stack(expected), rtol=rig.TOLERANCE[half], atol=0
        )


@pytest.mark.parametrize(("period", "advances"), [(1, 3), (3, 2)])
def test_a_skip_holds_a_scheduler_only_if_it_is_per_step(period, advances):
    fabric, model = L.Fabric(accelerator="cpu", plugins=plugin("O2", "fp16")), network()
    scheduler = ExponentialLR(optimizer := rig.sgd(model.parameters()), 0.5)
    keys = scheduler.state_dict().keys()
    model, optimizer, scheduler = fabric.setup(model, optimizer, scheduler=scheduler)
    data = batches(6, bad=[0, 2, 5])
    for start in range(0, 6, period):
        fabric_loop(fabric, model, optimizer, data[start : start + period])
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1 * 0.5**advances
    assert scheduler.state_dict().keys() == keys
    twin = pickle.loads(pickle.dumps(scheduler))
    assert (type(twin), twin.last_epoch) == (ExponentialLR, advances)


@pytest.mark.parametrize("built", ["before setup", "after setup", "after a step"])
def test_a_skip_holds_schedulers_that_fabric_was_not_given(built):
    def schedule(optimizer):
        parts = [LinearLR(optimizer, 0.1, total_iters=2), ExponentialLR(optimizer, 0.5)]
        return SequentialLR(optimizer, parts, [2])

    fabric, model = L.Fabric(accelerator="cpu", plugins=plugin("O2", "fp16")), network()
    optimizer, plain = rig.sgd(model.parameters()), rig.sgd(network().parameters())
    scheduler = schedule(optimizer) if built == "before setup" else None
    model, optimizer = fabric.setup(model, optimizer)
    if built == "after a step":
        fabric_loop(fabric, model, optimizer, batches(1))
    scheduler, expected = scheduler or schedule(optimizer), schedule(plain)
    bad = [0, 2, 3, 6]
    for index, batch in enumerate(batches(8, bad=bad)):
        fabric_loop(fabric, model, optimizer, [batch])
        scheduler.step()
        if index not in bad:
            plain.step()
            expected.step()
        assert optimizer.param_groups[0]["lr"] == plain.param_groups[0]["lr"]
    assert type(expected) is SequentialLR


def test_an_overflow_that_nothing_skips_is_still_an_error():
    run = set_up(plugin("O2", "fp16", loss_scale=8))
    with pytest.raises(RuntimeError, match="non-finite"):
        fabric_loop(*run, batches(1, bad=[0]), max_norm=1)


@every_kind_of_master
@pytest.mark.parametrize("way", ["fabric.load", "by hand", "before setup"])
@pytest.mark.covering(1)
def test_save_and_load_resume_bit_for_bit(level, half, way, tmp_path):
    data, path = batches(9, bad=[1]), tmp_path / "a.ckpt"
    fabric, model, optimizer = set_up(first := plugin(level, half), optimizer=rig.adamw)
    fabric_loop(fabric, model, optimizer, data[:4])
    state = {"model": model, "optimizer": optimizer}
    fabric.save(path, {k: v.state_dict() for k, v in state.items()} if way == "by hand" else state)
    fabric_loop(fabric, model, optimizer, data[4:])
    expected = weights(model), first.state_dict()

    amp.reset()
    fabric = L.Fabric(accelerator="cpu", plugins=(second := plugin(level, half)))
    parts = (model := network(seed=1)), rig.adamw(model.parameters())
    state = dict(zip(state, parts if way == "before setup" else fabric.setup(*parts), strict=True))
    if way == "by hand":
        for name, saved in torch.load(path).items():
            state[name].load_state_dict(saved)
    else:
        assert fabric.load(path, state) == {}
    model, optimizer = fabric.setup(*parts) if way == "before setup" else state.values()
    fabric_loop(fabric, model, optimizer, data[4:])
    assert torch.equal(weights(model), expected[0])
    assert second.state_dict() == expected[1]


def test_the_logger_hears_of_each_change():
    notebook = rig.Notebook()
    run = set_up(plugin("O2", "fp16"), loggers=notebook, kind=lightning_fabric.Fabric)
    fabric_loop(*run, batches(4, bad=[2]))
    assert notebook.column("amp/loss_scale") == {0: 1024, 2: 512}
    assert notebook.column("amp/skipped_steps") == {0: 0, 2: 1}


@every_kind_of_master
def test_models_and_optimizers_that_are_set_up_one_by_one(level, half):
    def train(*plugins):
        fabric = L.Fabric(accelerator="cpu", plugins=list(plugins))
        first, second = (fabric.setup_module(part) for part in (network(4, 3), network(3, 2)))
        gain = nn.Parameter(torch.ones([]))
        optimizers = fabric.setup_optimizers(
            rig.sgd(first.parameters()), rig.Lionish(second.parameters()), rig.sgd([gain])
        )
        for x, y, _ in batches(3):
            fabric.backward(F.mse_loss(gain * second(first(x)), y))
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        copy.deepcopy(first)(x)
        return nn.ModuleList([first.module, second.module]), gain.item()

    reference, expected = train()
    model, gain = train(plugin(level, half))
    assert_trained_alike(model, reference, nn.ModuleList([network(4, 3), network(3, 2)]), half)
    assert gain - 1 == pytest.approx(expected - 1, rel=rig.TOLERANCE[half])


def test_a_model_that_is_set_up_later_leaves_the_scale_alone():
    fabric, *_ = run = set_up(plugin("O2", "fp16"))
    fabric_loop(*run, batches(1, bad=[0]))
    fabric.setup(network(seed=1))
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 512


@pytest.mark.parametrize("level", ["O1", "O2", "auto"])
def test_an_update_in_the_backward(level):
    fabric_loop(*(reference := set_up()), batches(3))
    run = set_up(plugin(level, "bf16", update_in_backward=True, max_grad_norm=99))
    norms = fabric_loop(*run, batches(3), max_norm=99)
    assert_trained_alike(run[1], reference[1], network(), "bf16")
    assert norms[-1] == pytest.approx(amp.last_step(run[2]).grad_norm)
    with pytest.raises(RuntimeError, match=r"cannot be clipped.*max_grad_norm"):
        fabric_loop(*run, batches(1), max_norm=1)
    with pytest.raises(RuntimeError, match="to accumulate gradients"):
        fabric_loop(*run, batches(1))


def test_an_optimizer_before_any_model_is_refused():
    fabric = L.Fabric(accelerator="cpu", plugins=plugin("O2", "fp16"))
    optimizer = fabric.setup_optimizers(rig.sgd((model := network()).parameters()))
    with pytest.raises(RuntimeError, match=r"fabric\.setup\(model, optimizer\)"):
        fabric_loop(fabric, fabric.setup_module(model), optimizer, batches(1))


class Sam(torch.optim.SGD):
    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        climbs = [0.5 * param.grad for param in params]
        with torch.no_grad():
            torch._foreach_add_(params, climbs)
        closure()
        with torch.no_grad():
            torch._foreach_sub_(params, climbs)
        torch.optim.SGD.step(self)


@every_kind_of_master
@pytest.mark.parametrize("make", [rig.Lionish, lambda params: Sam(params, 0.1)])
@pytest.mark.covering(1)
def test_closures(level, half, make):
    def train(*plugins):
        fabric, model, optimizer = set_up(*plugins, optimizer=make)
        for x, y, _ in batches(3):

            def closure(x=x, y=y):
                optimizer.zero_grad()
                fabric.backward(F.mse_loss(model(x), y))

            if isinstance(optimizer, Sam):
                closure()
            optimizer.step(closure)
        return model

    reference = train()
    assert_trained_alike(train(plugin(level, half)), reference, network(), half)


def test_each_loss_may_have_its_own_scale():
    fabric, model, optimizer = set_up(plugin("O2", "fp16", num_losses=2))
    fabric.backward(rig.with_gradient_times(model(torch.ones(4)).sum(), torch.inf), loss_id=1)
    optimizer.step()
    assert amp.last_step(optimizer).skipped
    assert [state["loss_scale"] for state in amp.state_dict().values()] == [1024, 512]


def test_reading_a_scaled_gradient_gets_a_warning():
    fabric, model, optimizer = set_up(plugin("auto", "fp16"))
    fabric.backward(model(torch.ones(4)).sum())
    L.pytorch.utilities.grad_norm(model, 2)
    with pytest.warns(UserWarning, match=r"still scaled.*amp\.master_params"):
        optimizer.step()


def test_a_cure_counts_from_the_first_forward_after_a_load(tmp_path):
    def step():
        fabric.backward(model(x).mean() * 1e-4)
        optimizer.step()

    x = torch.full([1, 4], 4.0)
    fabric, model, optimizer = set_up(plugin("O2", "fp16"))
    nn.init.constant_(model.module[0].weight, 2**14)
    amp.train_step(model, optimizer, False, "cure")(step)()
    fabric.save(tmp_path / "state", {"model": model, "optimizer": optimizer})
    amp.reset()
    fabric, model, optimizer = set_up(plugin("O2", "fp16"))
    fabric.load(tmp_path / "state", {"model": model, "optimizer": optimizer})
    outputs = []
    model.module[0].register_forward_hook(lambda *call: outputs.append(call[2]))
    model(x)
    assert outputs[0].isfinite().all()
