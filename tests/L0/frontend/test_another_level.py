"""A model goes through `initialize` again, while its earlier optimizer is still alive."""

import pytest
import torch

from tests.rig import one_weight, start, train_step

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RATE = 2**-13  # too small for a half weight of 1
BF16 = {"half_dtype": "bf16"}
FULL = [("O1", {}), ("O2", {}), ("O2", BF16)]
COMPACT = ("auto", BF16)
KEEPS_SMALL_UPDATES = [("O0", {}), *FULL, COMPACT]


def optimizer_at(recipe, model):
    level, options = recipe
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    return start(model, optimizer, level, loss_scale=1.0, **options)[1]


@pytest.mark.parametrize("first", KEEPS_SMALL_UPDATES, ids=str)
@pytest.mark.parametrize("second", KEEPS_SMALL_UPDATES, ids=str)
def test_the_new_optimizer_loses_no_update(first, second):
    model = one_weight()
    train_step(model, earlier := optimizer_at(first, model))
    optimizer = optimizer_at(second, model)
    optimizer.load_state_dict(earlier.state_dict())
    for _ in range(3):
        train_step(model, optimizer)
    assert model.state_dict()["weight"].item() == 1 - 4 * RATE


@pytest.mark.parametrize(
    ("first", "second"),
    [(("O0", {}), FULL[1]), *((full, COMPACT) for full in FULL), (COMPACT, FULL[2])],
    ids=str,
)
def test_the_earlier_one_warns_if_it_is_for_other_masters(first, second):
    model = one_weight()
    train_step(model, earlier := optimizer_at(first, model))
    optimizer_at(second, model)
    with pytest.warns(UserWarning, match="before a later amp.initialize"):
        train_step(model, earlier)


@pytest.mark.parametrize("first", FULL, ids=str)
@pytest.mark.parametrize("second", [("O0", {}), *FULL], ids=str)
def test_otherwise_it_goes_on(first, second):
    model = one_weight()
    train_step(model, earlier := optimizer_at(first, model))
    optimizer_at(second, model)
    train_step(model, earlier)
    assert model.state_dict()["weight"].item() == 1 - 2 * RATE
