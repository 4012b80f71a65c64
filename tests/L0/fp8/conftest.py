import weakref

import pytest
import torch

from amp import kernels
from amp.kernels import fp8_casts
from amp.torch_internals import fp8 as internals
from tests.L0.fp8.rig import E4M3, E5M2


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Holds every product to CUDA's rules, which the CPU's ignores, and lists their shapes."""
    own, seen = internals.scaled_mm, []

    def strict(a, b, scale_a, scale_b, bias, unused, dtype, fast):
        if torch.compiler.is_compiling():  # where a backward may not look at strides
            return own(a, b, scale_a, scale_b, bias, unused, dtype, fast)
        assert {a.dtype, b.dtype} in ({E4M3}, {E4M3, E5M2})
        assert a.stride() == (a.shape[1], 1)
        assert b.stride() == (1, b.shape[0])
        assert b.shape[0] % 16 == b.shape[1] % 16 == 0
        assert scale_a.dtype == scale_b.dtype == torch.float32
        assert scale_a.numel() == scale_b.numel() == 1
        assert bias is None or (bias.dtype == dtype != torch.float32 and bias.is_contiguous())
        assert all(t.data_ptr() % 16 == 0 for t in (a, b, scale_a, scale_b))
        assert bias is None or bias.data_ptr() % 16 == 0
        seen.append((*a.shape, b.shape[1]))
        return own(a, b, scale_a, scale_b, bias, unused, dtype, fast)

    monkeypatch.setattr(internals, "scaled_mm", strict)
    return seen


class Casts(list):
    """For each new cast: the tensor's shape, and which of the two copies were made."""

    def __init__(self):
        self.copies = []

    def of(self, *shape):
        return [made for cast_shape, made in self if cast_shape == shape]

    def alive(self):
        """By their memory, which outlives a tensor's Python object if autograd has saved it."""
        return sorted(shape for shape, memory in self.copies if memory() is not None)


@pytest.fixture
def casts(monkeypatch):
    own, seen = fp8_casts.natively, Casts()

    def watched(x, dtype, plain, turned):
        cast = own(x, dtype, plain, turned)
        seen.append((tuple(x.shape), (plain, turned)))
        made = [copy for copy in cast[:2] if copy is not None]
        seen.copies += [(tuple(t.shape), weakref.ref(t.untyped_storage())) for t in made]
        return cast

    if torch.cuda.is_available():
        kernels.backend("cuda")  # its self-check casts too
    monkeypatch.setattr(fp8_casts, "natively", watched)
    return seen
