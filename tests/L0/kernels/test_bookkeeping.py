"""The engine's own ops, on every back end."""

import itertools

import pytest
import torch

from amp.kernels import multi_tensor_apply, table
from amp.kernels.apply import Launcher
from amp.kernels.arena import Arena

SCHEDULE = (2.0, 0.5, 3, 1, 2.0**-14, 2.0**24, False)


def columns(device, *values):
    kinds = {int: torch.int32, float: torch.float32}
    return [[torch.tensor(v, dtype=kinds[type(v)], device=device)] for v in values]


def values(lists):
    return [column[0].item() for column in lists]


def test_noting_a_pass(backend, device):
    for found, owed, loss, skip in itertools.product((0, 1), (0, 1), (1.0, torch.inf), (0, 1)):
        lists = columns(device, found, owed, 0, loss, skip, 7)
        multi_tensor_apply(table.NOTE_PASS, lists)
        overflow = found | owed
        assert values(lists) == [0, overflow, loss != 1, loss, skip | overflow, overflow]


@pytest.mark.parametrize(
    ("overflow", "bad_loss", "dynamic", "passes", "scale", "clean"),
    [
        (0, 0, True, 2, 1.0, 2),
        (0, 0, True, 4, 2.0, 1),
        (1, 0, True, 4, 1.0, 0),  # three clean passes double the scale, and the last halves it
        (1, 0, True, 1, 0.5, 0),
        (1, 1, True, 1, 1.0, 0),
        (1, 0, False, 1, 1.0, 1),
        (1, 1, True, 0, 1.0, 0),
    ],
)
def test_counting_passes(overflow, bad_loss, dynamic, passes, scale, clean, backend, device):
    lists = columns(device, 1.0, 0, 0, overflow, bad_loss, 0, 0.0)
    multi_tensor_apply(table.COUNT_PASSES, lists, (*SCHEDULE, dynamic, passes))
    assert values(lists[:2]) == [scale, clean]
    assert values(lists[3:]) == [0, 0, overflow + 2 * bad_loss, scale]


def test_keeping_finite_statistics(backend, device):
    dense = [[torch.full([19], float(c), device=device) for _ in range(2)] for c in range(4)]
    counts = [[torch.tensor(2**40 + c, device=device) for _ in range(2)] for c in range(2)]
    stats = torch.tensor([[1, 0], [torch.nan, 0]], dtype=torch.float64, device=device)
    multi_tensor_apply(table.KEEP_FINITE, dense + counts, stats=stats)
    assert [[t.unique().item() for t in column] for column in dense] == [[0, 2], [1, 3]] * 2
    assert [[t.item() - 2**40 for t in column] for column in counts] == [[0, 1]] * 2


def test_slices_of_an_arena_stand_for_tensors(backend, device):
    likes = [torch.randn(2, 3, 4, 5, device=device), None, torch.randn(7, device=device)]
    likes[0] = likes[0].contiguous(memory_format=torch.channels_last)
    sources = [likes[0].half().contiguous(), None, likes[2].half()]
    arena, kept = Arena(likes), []
    for factor in (2, 4):
        arena.reserve()
        Launcher(likes[0].device)(table.SCALE, [sources, arena.slices, None], (factor, 0))
        kept.append([part.tensor() for part in arena.slices if part is not None])
        arena.release()
    for factor, tensors in zip((2, 4), kept, strict=True):
        torch.testing.assert_close(tensors, [s.float() * factor for s in sources[::2]])
        assert tensors[0].stride() == likes[0].stride()
