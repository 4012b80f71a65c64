"""Unusual code that runs in fp32 still does: subclasses, transforms, and the rarer ops."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from amp import casting
from amp.casting import lists, rules
from amp.torch_internals import casting as internals

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
levels = pytest.mark.parametrize("level", ["O1", "O2"])


def assert_near(got, want, half=F16):
    for g, w in zip(got, want, strict=True):
        assert (g - w).norm() <= 4 * torch.finfo(half).eps * w.norm()


# ---- the lists ----

# They take any mix of dtypes by themselves.
PROMOTING = {"addcdiv", "addcmul"}
# The insides of the recurrent layers and cells, which are listed.
INNER = {"_cudnn_rnn", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}


def test_every_op_of_cuda_autocast_is_on_a_list(start):
    theirs = {op.partition(".")[0] for op in internals._ops_with_kernel("AutocastCUDA")}
    assert len(theirs) > 100
    start("O1")
    ours = {name.replace(".", "_") for name in rules.names_to_wrap()}
    assert sorted(theirs - ours - PROMOTING - INNER) == []
    x = torch.ones(2)
    assert {getattr(torch, name)(x.half(), x, x.half()).dtype for name in PROMOTING} == {F32}


def grouped(a, b):
    offsets = torch.tensor([3, len(a)], dtype=torch.int32)
    return F.grouped_mm(a, torch.stack([b, -b]), offs=offsets)


def convolution(a, b):
    return torch.convolution(a[None], b[:, :, None], a[0], [1], [0], [1], False, [0], 1)


def learned_steps(a, b):
    return (
        torch._fake_quantize_learnable_per_channel_affine(
            (a.detach() * 8).round() / 8 + (a - a.detach()),
            b[0] * 0 + 0.125,
            b[1] * 0,
            0,
            -128,
            127,
        )
        * b
    )


RARE = {
    "grouped_mm": (grouped, 8),
    "grouped_mm, rows that only fp32 aligns": (grouped, 12),
    "grouped_mm, large": (grouped, 32),
    "convolution": (convolution, 4),
    "convolution, large": (convolution, 32),
    "vecdot": (lambda a, b: torch.linalg.vecdot(a, b), 4),
    "learned quantization": (learned_steps, 4),
}


@levels
@pytest.mark.parametrize("name", RARE)
def test_any_mix_of_dtypes_runs(start, level, name):
    def run(*dtypes):
        y = function(a.to(dtypes[0]), b.to(dtypes[1]))
        return y, *torch.autograd.grad(y, (a, b), torch.ones_like(y))

    function, size = RARE[name]
    a, b = (torch.randn(size, size).half().float().requires_grad_() for _ in range(2))
    want = run(F32, F32)
    start(level)
    for dtypes in [(F16, F32), (F32, F16), (F16, F16)]:
        assert_near(run(*dtypes), want)
    assert (run(F32, F32)[0].dtype is F16) == (level == "O1" and function in (grouped, convolution))


@pytest.mark.parametrize(("dtype", "named"), [(BF16, None), (BF16, BF16), (F32, F32)])
def test_a_grouped_product_keeps_a_dtype_that_was_chosen(start, dtype, named):
    x = torch.ones(2, 8, 8, dtype=dtype)
    start("O1", half=F16)
    assert F.grouped_mm(x, x, out_dtype=named).dtype is dtype


@levels
@pytest.mark.filterwarnings("ignore")
def test_default_quantization_aware_training(start, level):
    quantization = pytest.importorskip("torch.ao.quantization")
    reference = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    reference.qconfig = quantization.get_default_qat_qconfig()
    quantization.prepare_qat(reference, inplace=True)
    model, x = copy.deepcopy(reference), torch.randn(64, 8)
    reference(x).sum().backward()
    start(level, model)(x).sum().backward()
    for got, want in zip(model, reference, strict=True):
        scales = (layer.activation_post_process.scale for layer in (got, want))
        torch.testing.assert_close(*scales, rtol=0.02, atol=0)
        assert (got.weight.grad - want.weight.grad).norm() < 0.05 * want.weight.grad.norm()


# ---- subclasses ----


@pytest.mark.filterwarnings("ignore:.*prototype")
@pytest.mark.parametrize(
    ("level", "dtypes", "result"),
    [("O2", (F32, F32), F32), ("O2", (F32, F16), F16), ("O1", (F32, F32), F16)],
)
def test_attention_on_jagged_tensors(start, level, dtypes, result):
    def attend(first, second):
        q, v = (
            torch.nested.nested_tensor_from_jagged(x.to(dtype), torch.tensor([0, 3, 8]))
            for dtype in (first, second)
        )
        q, v = q.transpose(1, 2), v.transpose(1, 2)
        y = F.scaled_dot_product_attention(q, q, v).transpose(1, 2).values()
        return y, *torch.autograd.grad(y.sum(), x)

    x = torch.randn(8, 2, 8, requires_grad=True)
    want = attend(F32, F32)
    start(level)
    got = attend(*dtypes)
    assert got[0].dtype is result
    assert_near(got, want)


@levels
def test_emulated_float8_layers(start, half, level):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        float8 = pytest.importorskip("torchao.float8")
    reference, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(32, 32)
    model = copy.deepcopy(reference)
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
    reference(x).square().sum().backward()
    start(level, model, half=half, widen=True)(x).float().square().sum().backward()
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert (got.grad - want.grad).norm() < 0.125 * want.grad.norm()


# ---- transforms ----

NORMS = {
    "batch": lambda: nn.BatchNorm1d(4),
    "batch, in eval": lambda: nn.BatchNorm1d(4).eval(),
    "instance": lambda: nn.InstanceNorm1d(4, affine=True),
    "group": lambda: nn.GroupNorm(2, 4),
    "layer": lambda: nn.LayerNorm(8),
}


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("name", NORMS)
def test_vmap_over_the_gradient_of_a_norm(start, device, level, name):
    def gradients():
        y = model(x).float()
        return torch.vmap(lambda v: torch.autograd.grad(y, [x, *model.parameters()], v))(vectors)

    model = nn.Sequential(nn.Linear(8, 8, bias=False), NORMS[name]()).to(device)
    x = torch.randn(6, 4, 8, device=device, requires_grad=True)
    vectors = torch.randn(3, *x.shape, device=device)
    want = gradients()
    start(level, model)
    assert_near(gradients(), want)


class Decoder(nn.Module):
    """With each way in which a layer comes to run in fp32 at O1."""

    def __init__(self):
        super().__init__()
        self.widened, self.kept, self.uncast = (nn.Linear(32, 32) for _ in range(3))
        self.register_buffer("frequencies", torch.rand(32, 1))

    def forward(self, x):
        x = self.widened(x) * F.linear(x[..., :1] * 4099, self.frequencies).cos().float()
        x = self.kept(F.scaled_dot_product_attention(x, x, x)).float()
        with casting.disable_casts():
            return self.uncast(x).float()


@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_exported_at_o1_runs_at_o1_and_after(start, strict):
    kept = [] if strict and torch.__version__ < "2.13" else ["kept"]  # There it breaks the graph.
    model, x = start("O1", Decoder(), keep_fp32=kept, widen=True), torch.randn(2, 4, 32)
    want = model(x)
    exported = torch.export.export(model, (x,), strict=strict).module()
    assert torch.equal(exported(x), want)
    casting.reset()
    assert torch.equal(exported(x), want)
    torch.compiler.reset()


def test_the_lists_of_options_name_only_repaired_ops():
    repaired = {*lists.FP32_INSIDE, *lists.FP32_INSIDE_FP16, *lists.REPEATED_READS}
    assert repaired >= lists.HARMLESS_OPTIONS.keys()
    assert lists.LEFT_FACTORS.keys() <= set(lists.HALF)
