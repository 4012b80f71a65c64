"""The 8-bit format against its definition, and the coded updates against the fp32 ones."""

import math

import pytest
import torch

from amp.kernels import codes, multi_tensor_apply, table

from .helpers import BF16, F32, RECIPES, Call, assert_same, name_of, numbers

either_moment = pytest.mark.parametrize("signed", [True, False], ids=["first", "second"])


def by_definition(code, scale, signed):
    """As docs/checkpoints.md words it."""
    sign = -1 if signed and code >= 128 else 1
    exponent, mantissa = divmod(code % 128 if signed else code, 16)
    size = mantissa / 16 if exponent == 0 else (1 + mantissa / 16) * 2 ** (exponent - 1)
    return sign * size * 2.0 ** (scale - 127)


def packed(values, signed):
    parts = torch.empty_like(values, dtype=torch.uint8), torch.empty(-(-values.numel() // 32))
    parts = parts[0], parts[1].to(values.device, torch.uint8)
    codes.pack(values, *parts, signed)
    return parts


def stored(values, signed):
    return codes.unpack(*packed(values, signed), signed, F32)


def adam_step(grad, state, step, beta1, beta2):
    """Moves nothing but the moments."""
    weight, count = torch.zeros_like(grad), torch.zeros([], device=grad.device)
    lists = [[grad], [weight], None, *([t] for t in state), [count]]
    values = numbers(table.ADAM_CODED, lr=0.0, weight_decay=0.0, beta1=beta1, beta2=beta2)
    rounding = torch.tensor([3, step], device=grad.device)
    multi_tensor_apply(table.ADAM_CODED, lists, values, state_rounding=rounding)
    return [codes.unpack(state[m], state[m + 2], m == 0, F32) for m in (0, 1)]


def state_of(mean, square):
    first, second = packed(mean, True), packed(square, False)
    return first[0], second[0], first[1], second[1]


@either_moment
@pytest.mark.parametrize("scale", [8, 100, 239])
def test_every_code_means_what_the_docs_say(signed, scale):
    every = torch.arange(256).to(torch.uint8)
    expected = torch.tensor([by_definition(code, scale, signed) for code in range(256)])
    for dtype in (F32, BF16):
        got = codes.unpack(every, torch.full([8], scale, dtype=torch.uint8), signed, dtype)
        assert_same(got.float(), expected)


@either_moment
def test_packing_takes_the_nearest_value_and_loses_nothing_the_second_time(signed):
    values = torch.randn(200, 32) * torch.randn(200, 32).mul(3).exp()
    values = values * torch.logspace(-25, 12 if signed else 25, 200)[:, None]
    values[::7, 0] = values[::7].abs().amax(1).log2().ceil().exp2() * 0.99  # rounds up a binade
    values = values if signed else values.abs()
    got = stored(values, signed)
    for group, scale in enumerate(packed(values, signed)[1].tolist()):
        grid = torch.tensor([by_definition(c, scale, signed) for c in range(not signed, 256)])
        least = (values[group, :, None] - grid).abs().amin(1)
        torch.testing.assert_close((got - values)[group].abs(), least, rtol=1e-4, atol=0)
        assert grid.max() / 2.2 < values[group].abs().max() <= grid.max()
    assert torch.equal(stored(got, signed), got)


def test_a_second_moment_is_zero_only_if_it_was(backend, device):
    grad = torch.zeros(3, 32, device=device)
    grad[0, :3], grad[1, 0] = torch.tensor([1e15, 1e-3, 1e-20]), 1e-20
    state = state_of(*[torch.zeros_like(grad)] * 2)
    _, square = adam_step(grad, state, 0, 0.9, 0.999)
    assert torch.equal(square > 0, grad > 0)
    _, square = adam_step(grad * 0, state, 1, 0.9, 0.01)
    assert torch.equal(square > 0, grad > 0)


def test_what_is_not_finite_saturates_and_spares_other_groups(backend, device):
    grad = torch.ones(3, 32, device=device)
    grad[0, 0], grad[1, 0] = math.nan, -math.inf
    mean, square = adam_step(grad, state_of(*[torch.zeros_like(grad)] * 2), 0, 0.5, 0.5)
    assert mean[:, 0].tolist() == [2.0**63, -(2.0**63), 0.5]
    assert square[:, 0].tolist() == [2.0**126, 2.0**126, 0.5]


def test_rounding_keeps_changes_far_below_a_code_on_average(device):
    """At every place in a group, and among the subnormal codes too."""
    start = torch.tensor([1.5, 2.0**-8, 1.25, 2.0**-4] * 8, device=device).repeat(4096, 1)
    signs = torch.tensor([1, -1, -1, 1] * 8, device=device)
    state = state_of(start * signs, start**2)
    for step in range(20):
        mean, square = adam_step(torch.zeros_like(start), state, step, 0.999, 0.999)
    for got in (mean / (start * signs), square / start**2):
        lost = (1 - got.mean(0)) / (1 - 0.999**20)
        assert (lost - 1).abs().max() < 0.25
        assert abs(lost.mean() - 1) < 0.03


@pytest.mark.parametrize(
    ("op", "plain"), [(table.ADAM_CODED, table.ADAM), (table.SGD_CODED, table.SGD)], ids=name_of
)
@pytest.mark.parametrize("decoupled", [False, True])
def test_an_update_is_the_fp32_one_from_the_decoded_moments(op, plain, decoupled, backend, device):
    rows = [(1100 + i, 0, (*recipe[:3], F32)) for i, recipe in enumerate(RECIPES)]
    got, expected = Call(op, rows, device), Call(plain, rows, device)

    def moments(m):
        pairs = zip(got.lists[3 + m], got.lists[op.dense + m], strict=True)
        return [codes.unpack(*pair, m == 0, F32) for pair in pairs]

    expected.lists[:3] = [[t if t is None else t.clone() for t in c] for c in got.lists[:3]]
    expected.lists[3 : op.dense] = map(moments, range(op.coded))
    got.shared = {name: got.shared[name] for name in ("scale", "state_rounding")}  # no sums
    got.run(decoupled=decoupled), expected.run(decoupled=decoupled)
    for mine, theirs in zip(got.lists[1], expected.lists[1], strict=True):
        assert_same(mine, theirs)
    for m in range(op.coded):
        for mine, theirs, scales in zip(
            moments(m), expected.lists[3 + m], got.lists[op.dense + m], strict=True
        ):
            units = (scales.float() - 127).exp2().repeat_interleave(32)[: len(mine)]
            assert ((mine - theirs).abs() <= theirs.abs().maximum(units) / 16).all()


@pytest.mark.parametrize("op", [table.ADAM_CODED, table.SGD_CODED], ids=name_of)
def test_noise_goes_by_key_and_step_however_rows_are_launched(op, backend, device):
    def run(launches, step=6):
        call = Call(op, [(100, 0, RECIPES[7])] * 2, device)
        call.lists = [[c[0], c[0] if c[0] is None else c[0].clone()] for c in call.lists]
        rounding = torch.tensor([5, step], device=device)
        for rows in launches:
            lists = [[column[row] for row in rows] for column in call.lists]
            multi_tensor_apply(op, lists, numbers(op), rows, state_rounding=rounding)
        return torch.stack(call.lists[3])

    together = run([[0, 1]])
    assert torch.equal(run([[1], [0]]), together)
    assert not torch.equal(*together)
    assert not torch.equal(run([[0, 1]], step=7), together)


def test_a_gradient_of_another_layout_gives_the_same_bits(backend, device):
    layouts = [((4, 5, 6), (2, 0, 1))]
    got, expected = (
        Call(table.ADAM_CODED, [(120, 0, RECIPES[7])], device).reshape(layouts) for _ in range(2)
    )
    got.lists[0] = [got.lists[0][0].contiguous()]
    got.shared["rounding"] = expected.shared["rounding"] = got.shared["state_rounding"]
    got.run().assert_equals(expected.run())


@pytest.mark.parametrize(
    ("column", "spoil"),
    [(3, torch.Tensor.float), (4, lambda t: t.repeat(2)[::2]), (5, lambda t: t[:-1])],
    ids=["float codes", "gaps", "too few scales"],
)
def test_codes_and_scales_that_do_not_fit_are_refused(column, spoil, backend, device):
    call = Call(table.ADAM_CODED, [(100, 0, RECIPES[7])] * 2, device)
    before = call.lists[1][0].clone()
    call.lists[column][1] = spoil(call.lists[column][1])
    with pytest.raises(ValueError, match=rf"{call.op.columns[column]}\[1\] must be a uint8"):
        call.run()
    assert_same(call.lists[1][0], before)
