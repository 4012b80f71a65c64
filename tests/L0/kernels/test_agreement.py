"""Every op on every back end gives what the torch reference gives, whatever the sizes."""

import pytest
import torch

from amp.kernels import table

from .helpers import BF16, CHUNK, F16, F32, OPS, RECIPES, Call, assert_same, flag, name_of

SIZES = [0, 1, 3, 7, 8, 15, 17, 31, 33, 255, 2049, 0, CHUNK - 1, CHUNK, 2 * CHUNK + 5]
ROWS = [(size, i % 4 // 2, RECIPES[i % len(RECIPES)]) for i, size in enumerate(SIZES)]
ROWS += [(4096 + 21 + i, offset, r) for i, r in enumerate(RECIPES) for offset in (0, 1 + i % 7)]

every_op = pytest.mark.parametrize("op", OPS, ids=name_of)


def limits(op):
    return {"max_norm": 2.0} if "max_norm" in op.numbers else {}


@every_op
@pytest.mark.parametrize("stochastic", [False, True], ids=["nearest", "stochastic"])
def test_same_bits_as_the_reference(op, stochastic, backend, device):
    got, expected = Call(op, ROWS, device), Call(op, ROWS)
    if stochastic:
        got.shared["rounding"] = torch.tensor([-(2**40) - 3, 7], device=device)
        expected.shared["rounding"] = got.shared["rounding"].cpu()
    got.run(**limits(op)).assert_equals(expected.run("torch", **limits(op)))


@every_op
def test_skip_changes_nothing(op, backend, device):
    got = Call(op, ROWS[:11], device)
    got.shared["skip"] = flag(device, 1)
    Call(op, ROWS[:11]).assert_equals(got.run())


@every_op
def test_a_clear_skip_flag_is_no_flag(op, backend, device):
    got = Call(op, ROWS[:11], device)
    got.shared["skip"] = flag(device, 0)
    Call(op, ROWS[:11], device).run().assert_equals(got.run())


@every_op
def test_no_rows(op, backend, device):
    Call(op, [], device).run().assert_equals(Call(op, []))


@every_op
def test_nothing_is_written_past_either_end(op, backend, device):
    call = Call(op, [(size, 1, RECIPES[3]) for size in (1, 5, 19, 33)], device)
    borders = []
    for column in call.lists[: op.dense + op.coded]:
        for i, tensor in enumerate(column):
            padded = torch.full([len(tensor) + 48], 7.0, dtype=tensor.dtype, device=device)
            column[i] = padded[16:-32].copy_(tensor)
            borders += [padded[:16], padded[-32:]]
    call.run()
    assert all((border == 7).all() for border in borders)


@every_op
def test_written_tensors_get_a_new_version(op, backend, device):
    call = Call(op, [(5, 1, (F16, F32, BF16, F32))], device)
    before = [column[0]._version for column in call.lists]
    call.run()
    changed = [c for c, column in enumerate(call.lists) if column[0]._version != before[c]]
    assert changed == list(op.written)


@pytest.mark.parametrize(
    "op", [table.SCALE, table.ADAM, table.ADAM_CODED, table.HISTOGRAM], ids=name_of
)
def test_thread_count_changes_no_bit(op, backend, device):
    rows = [(9 * CHUNK + 3, 0, RECIPES[7]), *ROWS[:9], (3 * CHUNK, 1, RECIPES[3])]
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            call = Call(op, rows, device)
            call.shared["rounding"] = torch.tensor([1, 2], device=device)
            results.append(call.run().tensors())
    finally:
        torch.set_num_threads(before)
    # The reference leaves the order of a sum to torch.
    for name in set(results[0]) - ({"sums", "total"} if backend == "torch" else set()):
        assert_same(results[1][name], results[0][name])
        assert_same(results[2][name], results[0][name])
