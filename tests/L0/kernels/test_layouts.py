"""Tensors that are not plain contiguous floats, and settings that a user may have changed."""

import math

import pytest
import torch

from amp import kernels
from amp.kernels import extensions, multi_tensor_apply, table

from .helpers import F16, F32, OPS, RECIPES, Call, assert_same, flag, name_of

LAYOUTS = {
    "contiguous": lambda t: t.clone(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.mT.contiguous().mT,
    "gaps": lambda t: t.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", LAYOUTS)
def test_elements_pair_up_by_index(source, target, backend, device):
    values = torch.randn(2, 3, 4, 5).to(device, F16)
    out = LAYOUTS[target](torch.zeros_like(values, dtype=F32))
    kernels.scale([LAYOUTS[source](values)], [out], 2.0)
    assert_same(out, values.float() * 2)


def test_dense_layouts_stay_native():
    module, reader = extensions.native("cpu")
    rows = [make(torch.ones(2, 3, 4, 5)) for make in LAYOUTS.values()]
    rows += [torch.ones(()), torch.ones(3, 0), torch.ones(9)[1:], torch.nn.Parameter(torch.ones(2))]
    plan = module.Plan(reader, "scale", 0, [rows, rows, None], None)
    assert plan.refused == [list(LAYOUTS).index("gaps")]


def test_stochastic_rounding_follows_memory_order(backend, device):
    values = LAYOUTS["channels_last"](torch.randn(2, 3, 4, 5, device=device))
    flat = values.permute(0, 2, 3, 1).flatten()
    outs, rounding = [values.bfloat16(), flat.bfloat16()], torch.tensor([1, 2], device=device)
    lists = [[values, flat], outs, None]
    multi_tensor_apply(table.WRITE_WEIGHTS, lists, keys=[5, 5], rounding=rounding)
    assert_same(outs[0].permute(0, 2, 3, 1).flatten(), outs[1])


def test_views_that_are_only_read(backend, device):
    expanded = torch.tensor(3.0, device=device).expand(4)
    negated = torch.tensor([1 + 2j], device=device).conj().imag
    outs = [torch.empty(4, device=device), torch.empty(1, device=device)]
    kernels.scale([expanded, negated], outs, 1.0)
    assert torch.cat(outs).tolist() == [3, 3, 3, 3, -2]


def test_interleaved_views_do_not_overlap(backend, device):
    matrix = torch.ones(3, 2, device=device)
    kernels.scale(matrix.unbind(1), matrix.unbind(1), 2.0)
    assert (matrix == 2).all()


def test_native_and_reference_rows_share_one_call(backend, device):
    dense = torch.tensor([3.0, 0.0, 4.0], device=device)
    tensors = [dense.double(), dense.half(), dense.to_sparse(), dense * 1j, dense.clone()]
    norms = kernels.unscale(tensors, tensors, torch.tensor(0.5, device=device))
    assert norms.per_tensor.tolist() == [10] * 5
    assert all(t.to_dense().abs().tolist() == [6, 0, 8] for t in tensors)


def test_float64_keeps_its_precision(backend, device):
    x = torch.randn(9, dtype=torch.float64, device=device)
    out = torch.empty_like(x)
    kernels.scale([x], [out], 0.1)
    assert_same(out, x * 0.1)


def repeated(values, device):
    """A sparse tensor with two entries for one index, as an embedding's gradient has."""
    return torch.sparse_coo_tensor([[1, 1]], values, [3], device=device, check_invariants=True)


def test_sparse_entries_are_summed_first(backend, device):
    assert kernels.l2norm([repeated([1.0, 2.0], device)]).total == 3
    counts = kernels.exponent_histogram([repeated([1.0, 2.0], device)])
    assert_same(counts, kernels.exponent_histogram([torch.tensor([0, 3.0, 0], device=device)]))
    found = flag(device)
    kernels.l2norm([repeated([3e38, 3e38], device)], found_inf=found)
    assert found


@pytest.mark.parametrize(("skip", "expected"), [(0, math.inf), (1, 3)])
def test_sparse_tensors_obey_the_skip_flag(skip, expected, backend, device):
    xs = [repeated([1.0, 2.0], device)]
    multi_tensor_apply(table.SCALE, [xs, xs, None], (math.inf, 0), skip=flag(device, skip))
    assert xs[0].to_dense().tolist() == [0, expected, 0]


def test_sparse_accumulates_into_dense(backend, device):
    total = [torch.ones(3, device=device)]
    multi_tensor_apply(table.SCALE, [[repeated([1.0, 2.0], device)], total, total], (2, 0))
    assert total[0].tolist() == [1, 7, 1]


def test_moved_storage_is_followed(backend, device):
    params = [torch.nn.Parameter(torch.ones(4, device=device))]
    kernels.scale(params, params, 2.0)
    old, params[0].data = params[0].data, torch.ones(9, device=device)
    kernels.scale(params, params, 3.0)
    assert old.tolist() == [2] * 4
    assert params[0].tolist() == [3] * 9


def test_autograd_notices_a_write(backend, device):
    weight = torch.ones(3, device=device, requires_grad=True)
    loss = weight.square().sum()
    kernels.scale([weight], [weight], 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_device_without_autocast_or_memory():
    tensors = [torch.ones(3, device="meta"), torch.ones(3, device="meta")]
    assert kernels.unscale(tensors, tensors, None).total.is_meta


@pytest.mark.parametrize("op", OPS, ids=name_of)
def test_global_settings_change_nothing(op, backend, device):
    got, expected = (Call(op, [(9, 1, recipe) for recipe in RECIPES], device) for _ in range(2))
    got.shared["rounding"] = expected.shared["rounding"] = torch.tensor([1, 2], device=device)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"), torch.autocast(device.type):
            got.run()
    finally:
        torch.set_default_dtype(F32)
    got.assert_equals(expected.run())
