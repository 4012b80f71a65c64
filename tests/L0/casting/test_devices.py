"""The ops that only a CPU gets wrong are wrapped once a model is there, and not before."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp import casting
from amp.casting import lists, patching
from amp.compat.colossal.naive import NaiveAMPModel

BF16 = torch.bfloat16
ORIGINALS = {
    (owner, attribute): getattr(owner, attribute)
    for name in lists.REPAIRED_ONLY_ON_CPU
    for _, owner, attribute in patching._places(name)
}


def wrapped():
    return {name for (owner, name), op in ORIGINALS.items() if getattr(owner, name) is not op}


def start_on_a_gpu(model, level="O2"):
    """Converts the model where it is, and tells amp that it is on a GPU."""
    options = {"keep_batchnorm_fp32": False, "output_dtype": None, "use_lists": level == "O1"}
    casting.plan_conversion([model], dtype=None if level == "O1" else BF16, **options).apply()
    casting.activate(half_dtype=BF16, use_lists=level == "O1", widen="auto", device_types=["cuda"])
    return model


def gradient_of_a_frequent_token(embedding, call):
    """512. torch's CPU kernel stops at 256."""
    call(torch.zeros(512, dtype=torch.long)).float().sum().backward()
    return embedding.weight.grad.item()


def test_a_model_elsewhere_gets_none():
    model = start_on_a_gpu(nn.Linear(1, 1, device="meta"))
    model.to("meta")(torch.ones(1, device="meta"))
    nn.Linear(1, 1).cpu()
    assert wrapped() == set()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_forward_on_the_cpu_brings_them(level):
    model = pickle.loads(pickle.dumps(start_on_a_gpu(nn.Embedding(1, 1, dtype=BF16), level)))
    assert "embedding" not in wrapped()
    tag = torch.compiler.config.cache_key_tag
    assert gradient_of_a_frequent_token(model, model) == 512
    assert wrapped() == set(lists.REPAIRED_ONLY_ON_CPU)
    assert torch.compiler.config.cache_key_tag != tag
    assert torch.is_autocast_enabled("cuda") == (level == "O1")


def test_a_part_that_moves_by_itself_brings_them():
    move = nn.Module._apply
    model = start_on_a_gpu(nn.Sequential(nn.Linear(1, 1), nn.Embedding(1, 1)).to("meta"))
    model[1].to_empty(device="cpu")
    assert gradient_of_a_frequent_token(model[1], model[1]) == 512
    casting.reset()
    assert wrapped() == set()
    assert nn.Module._apply is move


def test_another_thread_can_bring_them_and_o1_stays_at_home():
    model = start_on_a_gpu(nn.Embedding(1, 1, dtype=BF16), "O1")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(gradient_of_a_frequent_token, model, model).result() == 512
    casting.reset()
    assert not torch.is_autocast_enabled("cuda")
    assert wrapped() == set()


def test_they_stay_for_an_earlier_model(start):
    start("O2")
    start_on_a_gpu(nn.Linear(1, 1, device="meta"))
    assert wrapped() == set(lists.REPAIRED_ONLY_ON_CPU)


@pytest.mark.parametrize("earlier", [None, "O1", "O2"])
@pytest.mark.parametrize(("devices", "brought"), [([], True), (["cpu"], True), (["cuda"], False)])
def test_other_front_doors_ask_for_them(earlier, devices, brought):
    if earlier:
        start_on_a_gpu(nn.Identity(), earlier)
    casting.ensure_repairs(BF16, devices)
    assert ("embedding" in wrapped()) is brought
    assert casting.lists_active() is (earlier == "O1")


def test_a_colossal_model_on_the_cpu_has_them():
    model = NaiveAMPModel(nn.AvgPool3d(1))
    assert model(torch.ones(1, 1, 1, 1)).item() == 1


def test_a_registration_stays_on_top_of_a_repair():
    casting.register_function(F, "avg_pool3d", "none")
    model = start_on_a_gpu(nn.Linear(1, 1), "O1")
    registered = F.avg_pool3d
    model(torch.ones(1))
    assert F.avg_pool3d is registered
    assert F.avg_pool3d(torch.ones(1, 1, 1, 1, dtype=BF16), 1).item() == 1
