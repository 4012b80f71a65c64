"""Weights that are packed, frozen, tied or wanted in fp32, and how each is saved."""

import copy
import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import amp
from amp.casting import plan_conversion
from tests.rig import assert_identical, backward, mlp, mlp_loss, start

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
RECIPES = {
    "O1": {"level": "O1"},
    "O2": {"level": "O2"},
    "compact": {"level": "O2", "half_dtype": "bf16", "master_weights": "compact"},
    "O3": {"level": "O3"},
    "auto": {"level": "auto", "half_dtype": "bf16"},
}
recipes = pytest.mark.parametrize("recipe", RECIPES)


def begin(model, recipe, **options):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.25)
    return start(
        model, optimizer, **RECIPES.get(recipe, {"level": recipe}), loss_scale=1, **options
    )


def half_of(recipe):
    return BF16 if RECIPES[recipe].get("half_dtype") == "bf16" else F16


def dtypes(tensors):
    return {name: t.dtype for name, t in dict(tensors).items() if t.is_floating_point()}


def test_importing_amp_imports_no_model_library():
    names = "transformers|diffusers|peft|accelerate|bitsandbytes|torchao"
    files = Path(amp.__file__).parent.rglob("*.py")
    files = [file for file in files if file.parent.name != "integrations"]  # imported on request
    pattern = re.compile(rf"^(from|import) ({names})\b", re.MULTILINE)
    assert len(files) > 50
    assert [file for file in files if pattern.search(file.read_text(encoding="utf-8"))] == []


# ---- packed weights ----


class Unknown(nn.Parameter):
    pass


class Bytes(nn.Module):
    """Sixteen int8 weights, stored as eight of what looks like bf16, and their scale."""

    def __init__(self):
        super().__init__()
        codes = torch.randint(-128, 128, (4, 4), dtype=torch.int8)
        self.weight = Unknown(codes.view(BF16), requires_grad=False)
        self.scale = nn.Parameter(torch.tensor(1e-9), requires_grad=False)

    def forward(self, x):
        return x @ (self.weight.view(torch.int8) * self.scale * 1e7).to(x.dtype)


@pytest.mark.parametrize("recipe", ["O0", *RECIPES])
def test_packed_bytes_and_their_scale_stay_as_they_are(recipe):
    model, x = nn.Sequential(nn.Linear(4, 4), Bytes()), torch.randn(3, 4)
    want, codes = model(x), model[1].weight.view(torch.int8).clone()
    begin(model, recipe, keep_fp32=["1"] if recipe == "O2" else [])
    torch.testing.assert_close(model(x).float(), want, rtol=0, atol=0.03)
    with amp.save_in_half(model, "fp16"):
        small = model.state_dict()
    for state in (small, model.state_dict(), dict(model.named_parameters())):
        assert torch.equal(state["1.weight"].view(torch.int8), codes)
        assert torch.equal(state["1.scale"], torch.tensor(1e-9))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_the_scale_of_8_bit_weights_is_not_cast(dtype):
    model = nn.Linear(2, 2)
    model.weight = nn.Parameter(torch.ones(2, 2).to(dtype), requires_grad=False)
    model.scale = nn.Parameter(torch.tensor(1e-9))
    begin(model, "O2")
    assert (model.weight.dtype, model.scale.dtype) == (dtype, F32)


@recipes
@pytest.mark.parametrize("wrap", [Unknown, lambda t: nn.Parameter(TwoTensor(t, t.clone()))])
def test_a_weight_of_an_unknown_class_computes_and_trains_in_its_own_dtype(recipe, wrap):
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    weight = model[0].weight = wrap(torch.full((1, 1), 1 + 2**-20))
    _, optimizer = begin(model, recipe)
    loss = model(torch.ones(1, 1)).sum()
    assert loss.item() == 1 + 2**-20
    backward(loss, optimizer)
    optimizer.step()
    assert optimizer.param_groups[0]["params"][0] is weight
    assert weight.item() == 0.75 + 2**-20


@pytest.mark.parametrize("recipe", ["O1", "O2", "auto"])
def test_a_trainable_half_weight_of_an_unknown_class_gets_a_warning_and_no_master(recipe):
    model = nn.Linear(1, 1, bias=False)
    weight = model.weight = Unknown(torch.ones(1, 1, dtype=BF16))
    with pytest.warns(UserWarning, match="class Unknown get no masters"):
        _, optimizer = begin(model, recipe)
    backward(model(torch.ones(1, 1)).sum(), optimizer)
    optimizer.step()
    assert "amp" not in optimizer.state_dict()
    assert (weight.item(), model.state_dict()["weight"].dtype) == (0.75, BF16)


# ---- state_dict ----


@recipes
@pytest.mark.parametrize(
    "clone", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_frozen_half_base_is_given_as_it_is(recipe, clone):
    half = half_of(recipe)
    model = nn.Sequential(nn.Linear(2, 2).to(half).requires_grad_(False), nn.Linear(2, 2))
    model.register_buffer("table", torch.ones(2, dtype=half))
    model = clone(begin(model, recipe)[0])
    state = model.state_dict()
    assert state["0.weight"].data_ptr() == model[0].weight.data_ptr()
    assert state["table"].data_ptr() == model.table.data_ptr()
    assert state["1.weight"].dtype == F32


def test_only_what_had_more_bits_or_has_a_master_is_given_in_fp32():
    model = nn.Sequential(nn.Linear(1, 1).bfloat16(), nn.Linear(1, 1)).requires_grad_(False)
    model[0].bias.requires_grad_()
    for _ in range(2):
        start(model, None, "O2")
        want = {"0.weight": F16, "0.bias": F32, "1.weight": F32, "1.bias": F32}
        assert dtypes(model.state_dict()) == want


def tied():
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    model[1].weight = model[0].weight
    return model


def file_size(state):
    torch.save(state, file := io.BytesIO())
    return file.tell()


@recipes
def test_tied_weights_are_saved_once(recipe):
    model, _ = begin(tied(), recipe)
    earlier = model.state_dict()
    assert 4 * 64**2 < file_size(model.state_dict()) == file_size(earlier) < 5 * 64**2
    with amp.save_in_half(model):
        assert 2 * 64**2 < file_size(model.state_dict()) < 3 * 64**2


def test_a_dict_that_is_filled_twice_has_the_values_of_both_moments():
    model, _ = begin(tied(), "O3")
    state = model.state_dict(prefix="before.")
    nn.init.ones_(model[0].weight)
    model.state_dict(destination=state, prefix="after.")
    assert [bool((value == 1).all()) for value in state.values()] == [False, False, True, True]


# ---- half checkpoints ----


@recipes
def test_a_half_checkpoint_has_the_rounded_weights_and_leaves_the_run_alone(recipe):
    model, optimizer = begin(mlp(), recipe, keep_fp32=["3"])
    backward(mlp_loss(model, 0), optimizer)
    optimizer.step()
    before, half = copy.deepcopy(model.state_dict()), half_of(recipe)
    with amp.save_in_half(model):
        state = model.state_dict()
    rounded = ("0.", "1.") if recipe == "O3" else ("0.",)
    for name, value in before.items():
        is_rounded = name.startswith(rounded) and value.is_floating_point()
        assert_identical(state[name], value.to(half) if is_rounded else value)
    assert_identical(model.state_dict(), before)
    mlp().load_state_dict(state)


def test_a_half_checkpoint_in_the_other_dtype_is_rounded_from_the_masters():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 1 + 2**-10)
    begin(model, "compact")
    with amp.save_in_half(model, F16):
        assert model.state_dict()["weight"].item() == 1 + 2**-10


def test_a_half_checkpoint_has_what_was_written_to_a_master():
    model, optimizer = begin(nn.Linear(1, 1, bias=False), "O2")
    with torch.no_grad(), amp.save_in_half(model):
        next(amp.master_params(optimizer)).fill_(5)
        assert model.state_dict()["weight"].item() == 5


def test_what_a_half_checkpoint_refuses():
    model = nn.Linear(1, 1)
    nn.init.constant_(model.weight, 1e5)
    with pytest.raises(ValueError, match="say which"), amp.save_in_half(model):
        pass
    with pytest.raises(ValueError, match="dtype must be"), amp.save_in_half(model, F32):
        pass
    with pytest.raises(TypeError, match="the model itself"), amp.save_in_half(model.state_dict()):
        pass
    with pytest.raises(OverflowError, match="weight has"), amp.save_in_half(model, "fp16"):
        model.state_dict()
    assert model.state_dict()["weight"].dtype == F32


# ---- what "auto" keeps unasked ----


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.frequency = nn.Parameter(torch.tensor([16.06]))

    def forward(self, t):
        return (t * self.frequency).sin()


def test_auto_keeps_a_frequency_but_no_bias_or_norm():
    model, t = nn.Sequential(Fourier(), nn.Linear(1, 1), nn.RMSNorm(1)), torch.tensor([100.0])
    want = model[0](t)
    begin(model, "auto")
    assert_identical(model[0](t), want)
    with amp.save_in_half(model):
        for tensors in (model.named_parameters(), model.state_dict()):
            assert list(dtypes(tensors).values()) == [F32, BF16, BF16, BF16]


# ---- a model's own request for fp32 ----


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.ones(2, 2))
        self.wo, self.two = nn.Linear(1, 1), nn.Linear(1, 1)
        self.gate = nn.Linear(1, 1, bias=False)
        nn.init.constant_(self.wo.weight, 1e5)


class LikeDiffusers(Block):
    _keep_in_fp32_modules = ("wo", "table")


class LikeTransformers(Block):
    _keep_in_fp32_modules = ("^wo",)
    _keep_in_fp32_modules_strict = ("gate.weight",)


@pytest.mark.parametrize("level", ["O1", "O2", "O3", "auto"])
@pytest.mark.parametrize(
    ("kind", "half", "want"),
    [
        (LikeDiffusers, F16, {"wo", "table"}),
        (LikeDiffusers, BF16, {"wo", "table"}),
        (LikeTransformers, F16, {"wo", "gate"}),
        (LikeTransformers, BF16, {"gate"}),
    ],
)
def test_what_a_model_asks_for_stays_fp32(level, kind, half, want):
    block = kind()
    start(nn.Sequential(block), None, level, half_dtype=half)
    computed = {name for name, m in block.named_children() if m(torch.ones(1)).dtype == F32}
    assert computed == want - {"table"}
    if level != "O1":
        assert {n.split(".")[0] for n, p in block.named_parameters() if p.dtype == F32} == want


# ---- what sharding cannot spare ----


def plan_sharded(model, dtype):
    options = {"keep_batchnorm_fp32": True, "output_dtype": None, "use_lists": False}
    return plan_conversion([model], dtype=dtype, cast_elsewhere={*model.parameters()}, **options)


def test_sharding_warns_of_a_request_and_refuses_to_cast_packed_bytes():
    with pytest.warns(UserWarning, match="asks for fp32 in table and 2 more"):
        assert set(plan_sharded(LikeDiffusers(), F16).dtypes.values()) == {F16}
    with pytest.raises(
        TypeError, match=r"Bytes\.weight is quantized and stored as torch\.bfloat16"
    ):
        plan_sharded(Bytes(), F16)
