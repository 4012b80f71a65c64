"""The messages that every run gets, monitored or not."""

import pytest
import torch
from torch import nn

import amp

from .rig import Apply, backward, inflate, net, root_at_zero, start, train

pytestmark = pytest.mark.filterwarnings("error")


def only_warning(run):
    with pytest.warns(UserWarning, match="finite") as caught:
        run()
    assert len(caught) == 1
    return str(caught[0].message)


def one_weight(**settings):
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return start(model, lr=0.25, **settings)


def step(model, optimizer, *factors):
    optimizer.zero_grad()
    for factor in factors:
        backward(model(torch.ones(1)).sum() * factor, optimizer)
    optimizer.step()


def test_a_scale_that_finds_its_level_prints_and_never_warns(capsys):
    model, optimizer = one_weight(verbosity=1)
    capsys.readouterr()
    for _ in range(12):
        step(model, optimizer, 2**7)
    assert capsys.readouterr().out.splitlines() == [
        f"Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to {2.0**e}"
        for e in range(15, 7, -1)
    ]


def test_verbosity_zero_prints_nothing(capsys):
    step(*one_weight(), 1)
    assert capsys.readouterr().out == ""


def test_a_bad_forward_is_told_once_with_count_and_parameter(device):
    model = net()
    inflate(model.b)
    model, optimizer = start(model, device)
    message = only_warning(lambda: train(model, optimizer, 25))
    assert "already non-finite before scaling" in message
    assert "Steps skipped in a row: 1." in message
    assert "Non-finite gradients: first.weight" in message
    assert "keep_fp32" in message


def test_the_warning_points_at_the_users_step():
    with pytest.warns(UserWarning, match="before scaling") as caught:
        step(*one_weight(), torch.nan)
    assert caught[0].filename == __file__


def test_many_bad_losses_leave_a_scale_that_works():
    model, optimizer = one_weight()
    only_warning(lambda: [step(model, optimizer, torch.nan) for _ in range(200)])
    assert model.weight.item() == 1
    step(model, optimizer, 1)
    assert model.weight.item() == 0.75


def test_stuck_at_the_floor(device):
    model, optimizer = start(net(root=Apply(root_at_zero)), device, min_loss_scale=2**12)
    train(model, optimizer, 7)  # the fourth skip reaches the floor
    message = only_warning(lambda: train(model, optimizer, 10))
    assert "even at the lowest loss scale, 4096. Steps skipped in a row: 8." in message


def test_a_clean_step_ends_the_streak():
    model, optimizer = one_weight(min_loss_scale=2**8, max_loss_scale=2**8)
    for factor in ([2**10] * 4 + [1]) * 3:
        step(model, optimizer, factor)
        assert amp.last_step(optimizer).skipped == (factor > 1)


def test_bf16_does_not_talk_of_lowering_a_scale(capsys):
    model, optimizer = one_weight(half_dtype="bf16", verbosity=1)
    model.weight.register_hook(lambda grad: grad * torch.nan)
    capsys.readouterr()
    message = only_warning(lambda: [step(model, optimizer, 1) for _ in range(6)])
    assert "scale" not in message + capsys.readouterr().out
    assert model.weight.item() == 1


def test_a_static_scale_warns_that_nothing_was_skipped():
    model, optimizer = one_weight(loss_scale=2.0**20)
    message = only_warning(lambda: [step(model, optimizer, 1) for _ in range(3)])
    assert "never skips" in message
    assert "weight" in message


def test_a_bad_loss_in_an_early_micro_batch_counts():
    model, optimizer = one_weight(loss_scale=amp.DynamicScale(init_scale=8))
    assert "before scaling" in only_warning(lambda: step(model, optimizer, torch.nan, 1, 1))


def test_routine_overflows_of_early_micro_batches_are_not_hopeless():
    (model, optimizer), skips = one_weight(), []
    for _ in range(10):
        step(model, optimizer, 2**8, 2**-8)
        skips.append(amp.last_step(optimizer).skipped)
    assert skips == [True] * 9 + [False]


def test_on_a_gpu_it_comes_late_and_without_a_wait(late):
    model, optimizer = one_weight()
    step(model, optimizer, torch.nan)
    assert "before scaling" in only_warning(lambda: step(model, optimizer, 1))
    assert not any(event.waited for event in late)
