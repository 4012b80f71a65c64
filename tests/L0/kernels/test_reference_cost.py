"""What the reference asks of a device and of Python, counted rather than timed."""

import gc
import math
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from amp.kernels import host, reference, validation

from .helpers import OPS, RECIPES, Call, flag, name_of, numbers

every_op = pytest.mark.parametrize("op", [op for op in OPS if op.dense], ids=name_of)
either_path = pytest.mark.parametrize("path", ["shortcuts", "no_shortcuts"])


class Ops(TorchDispatchMode):
    """Counts the ops that are not views, and notes the largest tensor that one made."""

    def __init__(self):
        super().__init__()
        self.counts, self.largest = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view or name == "lift_fresh":  # that one brings a tensor from the host
            self.counts[name] += 1
            sizes = [t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.largest = max([self.largest, *sizes])
        return result


def prepared(op, shapes, device="cpu"):
    """Each shape in a master's, a compact and a plain half recipe, as a step would pass them."""
    recipes = [RECIPES[3], RECIPES[6], RECIPES[7]]
    rows = [(math.prod(shape), 1, recipe) for shape, _ in shapes for recipe in recipes]
    call = Call(op, rows, device).reshape([layout for layout in shapes for _ in recipes])
    shared = call.shared | {"skip": flag(device), "rounding": torch.tensor([1, 2], device=device)}

    def run():
        groups = validation.check_rows(op, call.lists, range(len(rows)))
        reference.run(op, groups, numbers(op), None, shared)

    return run


def small_shapes(count):
    kinds = [
        lambda n: ((n,), (0,)),
        lambda n: ((n, 3), (0, 1)),
        lambda n: ((2, 3, n, 2), (0, 2, 3, 1)),
    ]
    return [kind(n) for n in range(2, count + 2) for kind in kinds]


def lines_run(run):
    count = 0

    def trace(frame, event, arg):
        nonlocal count
        count += event == "line"
        return trace

    before = sys.gettrace()
    gc.disable()  # a collection runs other people's callbacks and finalisers
    sys.settrace(trace)
    try:
        run()
    finally:
        sys.settrace(before)
        gc.enable()
    return count


def ops_run(run):
    with Ops() as ops:
        run()
    return ops


@every_op
@either_path
def test_more_small_tensors_take_no_more_ops_or_lines(op, path, request):
    if path == "no_shortcuts":
        request.getfixturevalue(path)
    few, many = (prepared(op, small_shapes(count)) for count in (3, 40))
    assert ops_run(many).counts == ops_run(few).counts
    assert lines_run(many) == lines_run(few) > 0


@every_op
def test_nothing_crosses_between_host_and_device(op, no_shortcuts):
    shapes = [*small_shapes(3), ((0,), (0,)), ((2**22 + 1,), (0,))]
    counts = ops_run(prepared(op, shapes[:-1])).counts
    assert not counts.keys() & {"_local_scalar_dense", "lift_fresh", "nonzero", "equal"}
    prepared(op, shapes, "meta")()  # a device that has no values to read


def test_the_count_notices_a_crossing():
    assert {"_local_scalar_dense", "lift_fresh"} <= set(
        ops_run(prepared(OPS[0], small_shapes(3))).counts
    )


@every_op
def test_no_temporary_is_larger_than_a_part(op, no_shortcuts, monkeypatch):
    monkeypatch.setattr(host, "part_size", lambda device: 2**14)
    shapes = [((20000, 3), (1, 0)), *[((5000,), (0,))] * 9]
    assert ops_run(prepared(op, shapes)).largest <= 2**14


@every_op
def test_a_cpu_does_no_work_on_a_skip(op):
    call = Call(op, [(9, 0, RECIPES[3])] * 3)
    call.shared["skip"] = flag("cpu", 1)
    assert ops_run(lambda: call.run("torch")).counts == {"ne": 1, "_local_scalar_dense": 1}
