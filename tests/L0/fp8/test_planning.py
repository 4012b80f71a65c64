"""Which layers are taken, and what the user is told."""

import copy
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import amp
from amp.casting.fp8 import devices, layers, planning
from amp.kernels import backends
from tests.L0.fp8.rig import Gated, start
from tests.rig import assert_identical

EMULATED = amp.Fp8(emulate=True)


def taken(model):
    forwards = layers.forwards_of(model.modules())
    return [name for name, module in model.named_modules() if module in forwards]


def named(**modules):
    return nn.ModuleDict(OrderedDict(modules))


@pytest.fixture
def as_if_fp8(monkeypatch):
    """The CPU passes for a GPU with fp8, on which Gated's layers gain from 8 tokens on."""
    monkeypatch.setattr(devices, "has_fp8", lambda device: True)
    monkeypatch.setattr(planning, "LEAST_WORK", 8 * 32 * 48)
    monkeypatch.setattr(planning, "LEAST_WORK_PER_ELEMENT", 1)


@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "gains"),
    [
        (4096, 768, 3072, False),
        (4096, 2048, 2048, False),
        (16384, 1024, 4096, False),
        (4096, 2048, 8192, False),
        (8192, 4096, 4096, True),
        (16384, 2048, 8192, True),
        (8192, 4096, 14336, True),
        (16384, 8192, 8192, True),
        # Enough work, but the casts would move more memory than the products save time.
        (2**24, 128, 128, False),
        (512, 16384, 16384, False),
    ],
)
def test_the_filter_takes_the_sizes_that_gained_on_an_h100(tokens, inputs, outputs, gains):
    assert (tokens >= (planning.least_tokens(inputs, outputs) or torch.inf)) == gains


@pytest.mark.usefixtures("as_if_fp8")
def test_each_call_goes_by_its_tokens_unless_the_layer_was_named(products):
    for option, tokens, count in [(True, 7, 0), (True, 8, 3), (amp.Fp8("left"), 1, 1)]:
        products.clear()
        start(Gated(), fp8=option)(torch.randn(1, tokens, 32))
        assert len(products) == count


@pytest.mark.usefixtures("as_if_fp8")
def test_without_the_native_kernels_nothing_would_gain(products):
    model = start(Gated(), fp8=True)
    with backends.forced("torch"), pytest.warns(UserWarning, match="native kernels"):
        model(torch.randn(8, 32))
    assert products == []


def test_heads_routers_and_embeddings_are_left_and_it_prints_what_it_took(capsys):
    def block():
        return named(
            gate=nn.Linear(32, 16),
            experts=named(gate=nn.Linear(32, 64), odd=nn.Linear(64, 30)),
            attention=nn.MultiheadAttention(32, 2),
            exact=nn.Linear(32, 32),
        )

    model = named(
        words=nn.Embedding(48, 32),
        patch_embed=nn.Linear(16, 32),
        tied=nn.Linear(32, 48),
        blocks=nn.ModuleList([block(), block()]),
        lm_head=nn.Linear(32, 16),
        project=nn.Linear(32, 48),
    )
    model.tied.weight = model.words.weight
    start(model, fp8=EMULATED, keep_fp32=["*.exact"], verbosity=1)
    assert taken(model) == ["blocks.0.experts.gate", "blocks.1.experts.gate"]
    assert capsys.readouterr().out.splitlines()[1:] == [
        "amp: emulated fp8 takes 2 of 14 linear layers.",
        "  patch_embed, 16 -> 32: not taken, an embedding",
        "  tied, 32 -> 48: not taken, a head",
        "  blocks.*.gate (2), 32 -> 16: not taken, a router",
        "  blocks.*.experts.gate (2), 32 -> 64: fp8",
        "  blocks.*.experts.odd (2), 64 -> 30: not taken, sizes are not multiples of 16",
        "  blocks.*.attention.out_proj (2), 32 -> 32: not taken, nn.MultiheadAttention does not "
        "call it",
        "  blocks.*.exact (2), 32 -> 32: not taken, kept in fp32",
        "  lm_head, 32 -> 16: not taken, a head",
        "  project, 32 -> 48: not taken, a head",
    ]


def test_the_last_layer_is_a_head_only_where_something_says_so():
    class Declaring(Gated):
        def get_output_embeddings(self):
            return self.right

    inner = [f"classifier.0.{name}" for name in ("left", "right", "down")]
    for model, names in [
        (nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16), nn.Softmax(-1)), ["0"]),
        (named(body=nn.Linear(16, 16), output=nn.Linear(16, 16)), ["body"]),
        (nn.Sequential(Gated()), ["0.left", "0.right", "0.down"]),
        (named(classifier=nn.Sequential(Gated()), score=nn.Linear(16, 16)), inner),
        (Declaring(), ["left", "down"]),
        (nn.Linear(16, 16), [""]),
    ]:
        assert taken(start(model, fp8=EMULATED)) == names


def test_modules_selects_as_keep_fp32_does():
    model = named(a=Gated(), b=Gated(), head=nn.Linear(32, 16))
    for modules, names in [
        ("*.down", ["a.down", "b.down"]),
        ([model.head, "a"], ["a.left", "a.down", "head"]),
        (iter([Gated]), ["a.left", "a.down", "b.left", "b.down"]),
    ]:
        start(model, fp8=amp.Fp8(modules, emulate=True), keep_fp32="*.right")
        assert taken(model) == names


class Own(nn.Linear):
    def forward(self, x):
        return -super().forward(x)


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"fp8": amp.Fp8("nothing")}, ValueError, "'nothing' selects no module"),
        ({"fp8": amp.Fp8(["good", "norm"])}, ValueError, "'norm' selects no nn.Linear"),
        ({"fp8": amp.Fp8("own")}, ValueError, "own: has a forward of its own"),
        ({"fp8": amp.Fp8("*")}, ValueError, "odd has 32 inputs and 10 outputs"),
        ({"fp8": amp.Fp8("good"), "keep_fp32": "good"}, ValueError, "good: kept in fp32"),
        ({"fp8": EMULATED, "keep_fp32": "good"}, ValueError, "no layer to take"),
        ({"fp8": amp.Fp8([])}, ValueError, "is empty"),
        ({"fp8": amp.Fp8([3])}, TypeError, "not a int"),
        ({"fp8": "e4m3"}, TypeError, "fp8 must be"),
        ({"fp8": amp.Fp8}, TypeError, "fp8 must be"),
        ({"fp8": True, "level": "O0"}, ValueError, "this run has none"),
    ],
)
def test_a_bad_choice_is_named_and_changes_nothing(settings, error, words):
    model = named(good=nn.Linear(32, 32), odd=nn.Linear(32, 10), norm=nn.LayerNorm(32))
    model["own"] = Own(32, 32)
    with pytest.raises(error, match=words):
        start(model, **settings)
    assert (taken(model), model.good.weight.dtype) == ([], torch.float32)


@pytest.mark.parametrize("options", [{"modules": 3}, {"emulate": "no"}])
def test_bad_options(options):
    with pytest.raises(TypeError, match=next(iter(options))):
        amp.Fp8(**options)


@pytest.mark.parametrize("option", [True, amp.Fp8("left")])
def test_a_device_without_fp8_warns_once_and_stays_in_half(option, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    model, x = Gated(), torch.randn(5, 32)
    want = start(copy.deepcopy(model), fp8=False)(x)
    with pytest.warns(UserWarning, match="cpu has no fp8") as caught:
        outputs = start(model, fp8=option)(x), model(x)
    assert len(caught) == 1
    assert_identical(outputs, (want, want))


def test_a_model_on_the_cpu_may_yet_move_to_a_gpu(monkeypatch, products):
    model, x = Gated(), torch.randn(5, 32)
    with monkeypatch.context() as patch, warnings.catch_warnings():
        patch.setattr(torch.cuda, "device_count", lambda: 1)
        warnings.simplefilter("error")
        start(model, None, "O2", fp8=amp.Fp8(nn.Linear))
    with pytest.warns(UserWarning, match="cpu has no fp8") as caught:
        model(x), model(x)
    assert (len(caught), products) == (1, [])
    monkeypatch.setattr(devices, "has_fp8", lambda device: True)
    model(x)
    assert len(products) == 3


def test_a_model_with_nothing_to_gain_gets_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "has_fp8", lambda device: True)
    with pytest.warns(UserWarning, match="(?s)no effect.*left, 32 -> 48: not taken, too narrow"):
        assert taken(start(Gated(), fp8=True)) == []
