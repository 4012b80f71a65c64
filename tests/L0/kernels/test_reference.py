"""The reference's bundles and slices give the scalar back end's bits, on either of its paths."""

import dataclasses
import itertools
import math

import pytest
import torch

from amp import kernels
from amp.kernels import backends, groups, host, multi_tensor_apply, reference_batch, table
from amp.kernels.reference_parts import Row

from .helpers import BF16, F16, F32, OPS, RECIPES, Call, assert_same, flag, name_of, numbers

PART = 256
LAYOUTS = [
    ((), ()),
    ((0, 3), (0, 1)),
    ((7,), (0,)),
    ((5, 9), (0, 1)),
    ((5, 9), (1, 0)),
    ((2, 3, 4, 5), (0, 2, 3, 1)),
    ((4, 6, 1, 1), (0, 2, 3, 1)),
    ((3, 40), (0, 1)),
    ((PART // 2,), (0,)),
    ((PART // 2 + 1,), (0,)),
    ((2 * PART,), (0,)),
    ((9, 7, 11), (2, 0, 1)),
    ((1,), (0,)),
]
ODD_VALUES = [math.inf, -math.inf, math.nan, 0.0, -0.0, 1e-40, -3e-6, 65520.0, 3e38]

every_op = pytest.mark.parametrize("op", OPS, ids=name_of)


@pytest.fixture(autouse=True, params=["shortcuts", "no_shortcuts"])
def _small_parts(request, monkeypatch):
    monkeypatch.setattr(host, "part_size", lambda device: PART)
    if request.param == "no_shortcuts":
        request.getfixturevalue("no_shortcuts")


def varied(op, device="cpu", recipes=RECIPES, odd_values=False):
    """Every layout in every recipe, interleaved, and no two neighbours at the same step."""
    pairs = list(itertools.product(LAYOUTS, recipes))
    rows = [(math.prod(shape), i % 5 // 4, recipe) for i, ((shape, _), recipe) in enumerate(pairs)]
    call, random = Call(op, rows, device), torch.Generator().manual_seed(1)
    for name, column in zip(op.columns, call.lists, strict=True):
        for row, tensor in enumerate(column):
            if name == "step":
                tensor.fill_(row % 7 + (op is table.LAMB_APPLY))
            elif odd_values and row % 2 and tensor is not None and tensor.is_floating_point():
                places = torch.randperm(tensor.numel(), generator=random)[: len(ODD_VALUES)]
                tensor.view(-1)[places] = torch.tensor(ODD_VALUES[: len(places)]).to(tensor)
    call.shared["rounding"] = torch.tensor([-(2**40) - 3, 7], device=device)
    return call.reshape([layout for layout, _ in pairs])


def assert_agree(got, expected):
    theirs = expected.tensors()
    for name, tensor in got.tensors().items():
        if name in ("sums", "total"):
            torch.testing.assert_close(
                tensor.cpu(), theirs[name], rtol=1e-12, atol=0, equal_nan=True
            )
        elif name != "skip":
            assert_same(tensor, theirs[name])


@every_op
@pytest.mark.parametrize("odd_values", [False, True], ids=["finite", "odd_values"])
@pytest.mark.parametrize("other_options", [False, True], ids=["defaults", "other_options"])
@pytest.mark.covering(2)
def test_same_bits_as_the_scalar_back_end(op, odd_values, other_options, device):
    got, expected = (varied(op, where, odd_values=odd_values) for where in (device, "cpu"))
    options = {"max_norm": 2.0}
    if other_options:
        options |= {"decoupled": True, "nesterov": True, "dampening": 0.25, "lr_decay": 0.5}
        options |= {"option": 1, "grad_factor": -1.0, "factor": 1.0, "max_norm": 0.0}
        got.shared["skip"] = flag(device)
        for call in (got, expected):
            del call.shared["scale"], call.shared["rounding"]
    options = {name: value for name, value in options.items() if name in op.numbers}
    keys = [(row * 2**29 - 5) for row in range(len(got.lists[0]))]
    assert_agree(got.run("torch", keys, **options), expected.run("scalar", keys, **options))


@pytest.mark.parametrize("op", [table.SCALE, table.ADAM], ids=name_of)
@pytest.mark.parametrize("wanted", ["sums", "total", "found_inf"])
def test_each_measure_alone(op, wanted, device):
    got, expected = (
        varied(op, where, RECIPES[3:4], odd_values=wanted == "found_inf")
        for where in (device, "cpu")
    )
    for call in (got, expected):
        call.shared = {wanted: call.shared[wanted]}
    assert_agree(got.run("torch"), expected.run("scalar"))


@every_op
def test_a_skip_writes_nothing(op, device):
    got = varied(op, device, odd_values=True)
    got.shared["skip"] = flag(device, 1)
    assert_agree(got.run("torch"), varied(op, odd_values=True))


@pytest.mark.parametrize("op", [op for op in OPS if op.dense and op.written], ids=name_of)
@pytest.mark.parametrize("nesterov", [False, True])
def test_an_input_may_be_any_output_of_its_row(op, nesterov, device):
    def aliased(where, source, target):
        call = Call(op, [(size, 1, RECIPES[0]) for size in (5, 9, PART + 3)], where)
        call.lists[source] = call.lists[target]
        return call

    options = {"nesterov": nesterov, "decoupled": not nesterov}
    options = {name: value for name, value in options.items() if name in op.numbers}
    columns = [c for c in range(op.dense - op.coded) if op.columns[c] != "companion"]
    for pair in itertools.permutations(columns, 2):
        if pair[0] not in op.written and pair[1] in op.written:
            got, expected = aliased(device, *pair), aliased("cpu", *pair)
            assert_agree(got.run("torch", **options), expected.run("scalar", **options))


def test_bias_corrections_agree_at_many_step_counts(device):
    got, expected = (Call(table.ADAM, [(1, 0, RECIPES[0])] * 2000, d) for d in (device, "cpu"))
    for call in (got, expected):
        call.lists[6] = torch.arange(2000.0, device=call.device).unbind()
    assert_agree(got.run("torch", beta2=0.999), expected.run("scalar", beta2=0.999))


def test_a_number_may_be_a_tensor(device):
    got, expected = varied(table.SGD, device), varied(table.SGD)
    assert_agree(
        got.run("torch", lr=torch.tensor([0.25], device=device)), expected.run("scalar", lr=0.25)
    )


def test_one_float64_column_makes_the_arithmetic_float64(device):
    mixed, wide = (Call(table.ADAM, [(9, 0, RECIPES[0])] * 3, device) for _ in range(2))
    for call, columns in [(mixed, [1]), (wide, [0, 1, 3, 4])]:
        for column in columns:
            call.lists[column] = [tensor.double() for tensor in call.lists[column]]
        call.run("torch")
    assert_same(torch.cat(mixed.lists[1]), torch.cat(wide.lists[1]))


def test_a_large_float64_value_is_no_overflow(device):
    xs, found = torch.full([2, 3], 1e200, dtype=torch.float64, device=device), flag(device)
    kernels.l2norm(xs.unbind(), found_inf=found)
    assert not found


def test_an_unmarked_formula_gets_whole_rows_one_by_one(device):
    seen = []

    def count(row, *_):
        seen.append((row.index, tuple(row.load(0).shape)))
        row.store(1, row.load(0) * row.stats()[1])
        row.store(4, row.tensors[4] + 2**40)

    op = dataclasses.replace(table.ADAGRAD, reference=count)
    call = varied(op, device, RECIPES[:1])
    call.lists[4] = [torch.tensor([row], device=device) for row in range(len(LAYOUTS))]
    for skip in (0, 1):
        call.shared["skip"] = flag(device, skip)
        call.run("torch")
    assert sorted(set(seen)) == list(enumerate(shape for shape, _ in LAYOUTS))
    for row, (x, out) in enumerate(zip(*call.lists[:2], strict=True)):
        assert_same(out, x * (2 * row + 2))
        assert call.lists[4][row].tolist() == [2**40 + row]


@pytest.mark.parametrize("begin", [2**31 - 8, 2**32 - 8, 5 * 2**32])
def test_noise_far_into_a_row(begin, device):
    def scramble(x):
        x = (x ^ x >> 16) * 0x85EBCA6B % 2**32
        x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
        return x ^ x >> 16

    def rounds_up(index):
        offset = mask = 0
        for word in (3, 0, 4, 9, index >> 32):
            offset = scramble((offset + word + 0x9E3779B9) % 2**32)
            mask = scramble(mask ^ offset)
        return bool(scramble((index * 0x9E3779B9 + offset) % 2**32 ^ mask) & 0x8000)

    out = torch.empty(64, dtype=BF16, device=device)
    shared = {"rounding": torch.tensor([3, 4], device=device)}
    batch = reference_batch.Batch(groups.Group([9], [[out]]), table.HISTOGRAM, None, shared, None)
    Row(batch, 0, [out], begin).write(0, torch.full([64], 1 + 2.0**-8, device=device), 0)
    assert (out > 1).tolist() == [rounds_up(begin + i) for i in range(64)]


def many(device):
    return Call(table.ADAM, [(24, 0, (F16, F32, F16, F32))] * 40, device)


@pytest.mark.parametrize(
    ("column", "change", "error"),
    [
        (1, lambda t: t.view(4, 6), ValueError),
        (3, lambda t: t[:1].expand(24), ValueError),
        (3, lambda t: t.int(), TypeError),
        (4, lambda t: None, TypeError),
        (4, lambda t: t.to("meta"), ValueError),
        (6, lambda t: t.repeat(2), ValueError),
    ],
)
def test_the_first_of_the_bad_rows_is_named(column, change, error, device):
    call = many(device)
    lists = [list(tensors) for tensors in call.lists]
    for row in (17, 31):
        lists[column][row] = change(lists[column][row])
    name = rf"{table.ADAM.columns[column]}\[17\]"
    with backends.forced("torch"), pytest.raises(error, match=name):
        multi_tensor_apply(table.ADAM, lists, numbers(table.ADAM))
    call.assert_equals(many(device))


@pytest.mark.parametrize(
    "view",
    [
        lambda memory: memory[23:47],
        lambda memory: memory[23:47].view(6, 4).T,
        lambda memory: memory[23:71:2],
        lambda memory: memory.view(torch.float64)[11:35],
    ],
    ids=["contiguous", "transposed", "gaps", "another_dtype"],
)
def test_overlap_is_found_across_groups(view, device):
    memory = torch.ones(80, device=device)
    x, out = view(memory), memory[:24].view(6, 4).T
    with (
        backends.forced("torch"),
        pytest.raises(kernels.OverlapError, match=r"out\[0\] and x\[1\]"),
    ):
        kernels.scale([out, x], [out, torch.empty_like(x)], 2.0)
    assert (memory == 1).all()
