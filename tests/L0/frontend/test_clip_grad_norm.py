"""`amp.clip_grad_norm_`, against torch's on fp32 gradients."""

import copy

import pytest
import torch
from torch import nn

import amp
from tests.L0.optim.test_no_waiting import waiting_forbidden
from tests.rig import START_AT_128, Dot, backward, imitate_gpu, start

COMPACT = {"half_dtype": "bf16", "master_weights": "compact", "loss_scale": 1.0}
RECIPES = [
    ("O1", {}),
    ("O2", {}),
    ("O2", {"fused": False}),
    ("O2", {"materialize_master_grads": False}),
    ("O2", COMPACT),
]
every_recipe = pytest.mark.parametrize(("level", "settings"), RECIPES)


def pair(level, settings, device="cpu", shared=False):
    """Two optimizers, whose gradients will have norms of 3 and 4."""
    model = nn.ModuleList(Dot(1, device) for _ in range(2))
    for layer in model:
        nn.init.zeros_(layer.weight)
    optimizers = [torch.optim.SGD((model if shared else m).parameters(), lr=1) for m in model]
    start(model, optimizers, level, **{"loss_scale": START_AT_128, **settings})
    x = torch.ones(1, device=device)
    return model, optimizers, lambda: model[0](x) * 3 + model[1](x) * 4


def weights(model):
    return pytest.approx([value.item() for value in model.state_dict().values()], abs=1e-5)


@pytest.mark.parametrize(("max_norm", "factor"), [(2.5, 0.5), (10, 1), (torch.inf, 1)])
@every_recipe
def test_several_optimizers_by_their_joint_norm(level, settings, max_norm, factor, device):
    model, optimizers, loss = pair(level, settings, device)
    backward(loss(), optimizers)
    assert amp.clip_grad_norm_(optimizers, max_norm) == 5
    for optimizer in optimizers:
        optimizer.step()
    assert weights(model) == [-3 * factor, -4 * factor]


@every_recipe
def test_a_weight_in_both_counts_once(level, settings):
    model, optimizers, loss = pair(level, settings, shared=True)
    backward(loss(), optimizers)
    assert amp.clip_grad_norm_(optimizers, 2.5) == 5
    optimizers[0].step()
    assert weights(model) == [-1.5, -2]


@pytest.mark.filterwarnings("ignore:.*finite")
@every_recipe
def test_an_overflow_in_one_skips_all(level, settings):
    model, optimizers, _ = pair(level, settings)
    for layer, optimizer, x in zip(model, optimizers, (1.0, torch.inf), strict=True):
        backward(layer(torch.tensor([x])), optimizer)
    assert not amp.clip_grad_norm_(optimizers, 1).isfinite()
    for optimizer in optimizers:
        optimizer.step()
    assert weights(model) == [0, 0]


@pytest.mark.parametrize("then", ["look", "backward", "clip", "zero_grad", "model.zero_grad"])
@every_recipe
def test_what_comes_after_it_sees_clipped_gradients(level, settings, then):
    model, optimizers, loss = pair(level, settings)
    backward(loss(), optimizers)
    amp.clip_grad_norm_(optimizers, 2.5)
    if then == "look":
        assert next(amp.master_params(optimizers[1])).grad.item() == pytest.approx(2)
    elif then == "clip":
        assert amp.clip_grad_norm_(optimizers, 10).item() == pytest.approx(2.5)
    else:
        for owner in {"backward": [], "zero_grad": optimizers, "model.zero_grad": [model]}[then]:
            owner.zero_grad()
        backward(loss(), optimizers)
    optimizers[1].step()
    expected = {"look": -2, "clip": -2, "backward": -6}.get(then, -4)
    assert weights(model) == [0, expected]


def test_it_does_not_carry_over_to_the_gradients_of_a_plain_backward():
    model, optimizers, loss = pair("O2", COMPACT)
    loss().backward()
    amp.clip_grad_norm_(optimizers, 2.5)
    model.zero_grad()
    loss().backward()
    optimizers[1].step()
    assert weights(model) == [0, -4]


def test_a_plain_backward_that_adds_to_them_afterwards_is_reported():
    _, optimizers, loss = pair("O1", {})
    backward(loss(), optimizers)
    amp.clip_grad_norm_(optimizers, 2.5)
    loss().backward()
    with pytest.warns(UserWarning, match="clipped too"):
        optimizers[1].step()


EDITS = {
    "in place": lambda param: param.grad.add_(1),
    "data": lambda param: param.grad.data.add_(1),
    "replaced": lambda param: setattr(param, "grad", param.grad + 1),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("in_a_hook", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@every_recipe
def test_an_edit_afterwards_works_on_the_clipped_gradient(level, settings, edit, in_a_hook):
    model, optimizers, loss = pair(level, settings)
    (param,) = optimizers[1].param_groups[0]["params"]
    backward(loss(), optimizers)
    amp.clip_grad_norm_(optimizers, 2.5)
    if in_a_hook:
        optimizers[1].register_step_pre_hook(lambda *_: [EDITS[edit](param), None][1])
    else:
        EDITS[edit](param)
    optimizers[1].step()
    assert weights(model) == [0, -3]


@pytest.mark.parametrize("then", ["look", "step", "backward"])
@pytest.mark.parametrize(("level", "settings"), [RECIPES[0], RECIPES[4]])
def test_a_grad_that_outlasts_the_step_is_clipped(level, settings, then):
    model, optimizers, loss = pair(level, settings)
    backward(loss(), optimizers)
    amp.clip_grad_norm_(optimizers, 2.5)
    optimizers[1].step()
    if then == "look":
        assert model[1].weight.grad.item() == pytest.approx(2)
    elif then == "backward":
        backward(loss(), optimizers)
    optimizers[1].step()
    assert weights(model) == [0, -8 if then == "backward" else -4]


@every_recipe
def test_inside_an_optimizers_own_step(level, settings):
    class Clipping(torch.optim.SGD):
        def step(self):
            amp.clip_grad_norm_(self, 1)
            super().step()

    model = Dot(1)
    nn.init.zeros_(model.weight)
    optimizer = Clipping(model.parameters(), lr=1)
    start(model, optimizer, level, **{"loss_scale": START_AT_128, **settings})
    backward(model(torch.ones(1)) * 8, optimizer)
    optimizer.step()
    assert weights(model) == [-1]


@every_recipe
def test_an_optimizer_that_shares_a_weight_gets_it_clipped_too(level, settings):
    model, optimizers, loss = pair(level, settings, shared=True)
    backward(loss(), optimizers)
    assert amp.clip_grad_norm_(optimizers[1], 2.5) == 5
    optimizers[0].step()
    assert weights(model) == [-1.5, -2]


@pytest.mark.filterwarnings("ignore:.*finite")
@every_recipe
def test_a_batch_that_the_user_drops_for_its_norm_costs_no_other(level, settings):
    model, optimizers, loss = pair(level, settings)
    backward(loss() * torch.nan, optimizers[1])
    assert amp.clip_grad_norm_(optimizers[1], 10).isnan()
    optimizers[1].zero_grad()
    backward(loss(), optimizers[1])
    optimizers[1].step()
    assert weights(model) == [0, -4]


@pytest.mark.parametrize("make", [torch.optim.AdamW, amp.optim.FusedLAMB, amp.optim.FusedNovoGrad])
def test_beside_an_optimizers_own_clipping(make):
    model = nn.ModuleList(Dot(8) for _ in range(2))
    plain = copy.deepcopy(model)
    ours, theirs = ([make(m.parameters(), lr=0.1) for m in each] for each in (model, plain))
    start(model, ours, "O2", loss_scale=8.0, max_grad_norm=1.5)
    for step in range(4):
        x = (torch.randn(8) * (step + 1)).half().float()
        backward(model[0](x) + model[1](x / 4), ours)
        (plain[0](x) + plain[1](x / 4)).backward()
        torch.testing.assert_close(
            amp.clip_grad_norm_(ours, 2), nn.utils.clip_grad_norm_(plain.parameters(), 2)
        )
        for layer in plain:
            nn.utils.clip_grad_norm_(layer.parameters(), 1.5)
        for optimizer in (*ours, *theirs):
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("level", "settings"), RECIPES[:2] + RECIPES[3:])
def test_it_never_waits(level, settings, device, monkeypatch):
    imitate_gpu(monkeypatch)
    model, optimizers, loss = pair(level, settings, device)
    with waiting_forbidden(device):
        backward(loss(), optimizers)
        amp.clip_grad_norm_(optimizers, 2.5)
        optimizers[1].step()
    assert weights(model) == [0, -2]


def test_with_amp_disabled_it_is_torchs():
    model, optimizers, loss = pair("O2", {"enabled": "False"})
    backward(loss(), optimizers)
    assert amp.clip_grad_norm_(optimizers, 2.5) == 5
    assert model[1].weight.grad.item() == pytest.approx(2)


def test_bad_calls():
    model, optimizers, loss = pair("O2", {})
    with pytest.raises(TypeError, match="not parameters"):
        amp.clip_grad_norm_(model.parameters(), 1)
    with pytest.raises(ValueError, match="above 0"):
        amp.clip_grad_norm_(optimizers, 0)
    with pytest.raises(RuntimeError, match="prepare_optimizer"):
        amp.clip_grad_norm_(torch.optim.SGD(Dot().parameters()), 1)
    with amp.scale_loss(loss(), optimizers), pytest.raises(RuntimeError, match="below the block"):
        amp.clip_grad_norm_(optimizers, 1)
