"""The kernels against a table of each format's values, and against torch's ops."""

import pytest
import torch

from amp.kernels import extensions, fp8_casts, selfcheck
from tests.L0.fp8.rig import E4M3, E5M2, nearest, sizes_of

SOURCES = [torch.bfloat16, torch.float16, torch.float32]
formats = pytest.mark.parametrize("dtype", [E4M3, E5M2])
sources = pytest.mark.parametrize("source", SOURCES)


def bits(cast):
    return [None if t is None else t.cpu().flatten().view(torch.uint8).tolist() for t in cast[:3]]


@formats
@sources
def test_every_half_and_every_tie_rounds_to_nearest_even(device, source, dtype):
    sizes = sizes_of(dtype).float()
    ties = (sizes[1:] + sizes[:-1]) / 2
    halves = torch.arange(2**15, dtype=torch.int16).view(
        torch.float16 if source is torch.float32 else source
    )
    near = [ties, ties.nextafter(sizes[1:]), ties.nextafter(sizes[:-1]), halves.float()]
    values = torch.cat([part[part <= sizes[-1]] for part in near]).to(source)
    x = torch.cat([values, -values]).repeat(16).view(16, -1).t().contiguous()  # its scale is 1
    for make in (fp8_casts.natively, fp8_casts.in_torch):
        codes, _, inverse, _ = make(x.to(device), dtype, True, False)
        assert inverse.item() == 1
        assert torch.equal(codes.cpu()[:, 0].double(), nearest(x[:, 0], dtype))


@formats
@sources
def test_the_kernels_have_the_bits_of_torchs_ops(device, source, dtype):
    for shape, size in [((1, 16), 1), ((3, 5, 48), 1e-3), ((273, 144), 7), ((16,), 0)]:
        x = (torch.randn(shape) ** 3 * size).to(device, source)
        for copies in [(True, True), (True, False), (False, True)]:
            got = fp8_casts.natively(x, dtype, *copies)
            assert bits(got) == bits(fp8_casts.in_torch(x.cpu(), dtype, *copies))
        assert got[1].shape == (shape[-1], -(-x[..., 0].numel() // 16) * 16)


@pytest.mark.parametrize("size", [1e-44, 1e-20, 3e38])
def test_the_ends_of_fp32s_range_stay_finite(device, size):
    x = torch.rand(16, 16, device=device) * size
    cast = fp8_casts.natively(x, E5M2, True, True)
    assert bits(cast) == bits(fp8_casts.in_torch(x.cpu(), E5M2, True, True))
    assert (cast[0].float() * cast[2]).isfinite().all()


def test_threads_change_nothing():
    x, before = torch.randn(600, 272), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        one = fp8_casts.natively(x, E4M3, True, True)
        torch.set_num_threads(3)
        assert bits(fp8_casts.natively(x, E4M3, True, True)) == bits(one)
    finally:
        torch.set_num_threads(before)


@formats
@sources
def test_one_bad_value_anywhere_spoils_all(device, source, dtype):
    for place, bad in enumerate([torch.inf, -torch.inf, torch.nan, -torch.nan] * 2):
        x = torch.ones(19, 16, dtype=source, device=device)
        x[-1, place + 8 * (place % 2)] = bad
        for make in (fp8_casts.natively, fp8_casts.in_torch):
            codes, _, inverse, _ = make(x, dtype, True, False)
            assert not (codes.float() * inverse).isfinite().any()


def test_any_layout_is_taken(device):
    memory = torch.randn(1100, device=device).bfloat16()
    for x in (memory[1:513].view(32, 16), memory[:512].view(16, 32).t(), memory[0].expand(3, 16)):
        want = fp8_casts.in_torch(x.cpu(), E4M3, True, True)
        assert bits(fp8_casts.natively(x, E4M3, True, True)) == bits(want)


@sources
def test_an_earlier_cast_is_written_again_only_if_a_value_or_its_place_differs(device, source):
    x = torch.randn(3, 16, device=device).to(source)
    x[0, :8], x[2, 0] = 0, 100  # the largest magnitude tells nothing
    codes, turned, _, state = cast = fp8_casts.natively(x, E4M3, True, True)
    words = x.view(torch.int16).flatten()

    def is_written():
        codes.view(torch.uint8).fill_(0x7F)
        fp8_casts.write(x, codes, turned, state, e5m2=False, again=True)
        return not codes.float().isnan().any()

    changes = [lambda i=i, b=b: words[i].bitwise_xor_(b) for i in range(32) for b in (1, -(2**15))]
    changes += [x.neg_, lambda: x.copy_(x.flip(0)), lambda: x.copy_(x.roll(2, 1))]
    for change in changes:
        assert not is_written()
        change()
        assert is_written()
        assert bits(cast) == bits(fp8_casts.in_torch(x.cpu(), E4M3, True, True))


def test_the_kernel_refuses_what_does_not_fit():
    module, reader = extensions.native("cpu")
    x, out, state = torch.ones(3, 16), torch.empty(3, 16, dtype=E4M3), torch.empty(10)
    for wrong in [
        (x.double(), out, None, state),
        (x.view(6, 8), out, None, state),
        (x[:0], out[:0], None, state),
        (x, out[:2], None, state),
        (x, None, out, state),
        (x, out, None, state[:4]),
        (x, out, None, None),
    ]:
        with pytest.raises(ValueError, match="cast_fp8"):
            module.cast_fp8(reader, *wrong, False, False, 1)


def test_the_self_check_notices_a_cast_that_is_not_made_again(device, monkeypatch):
    write = fp8_casts.write
    monkeypatch.setattr(selfcheck, "_NUMBERS", {})
    selfcheck.verify(device)
    monkeypatch.setattr(fp8_casts, "write", lambda *job: job[-1] or write(*job))
    with pytest.raises(RuntimeError, match="cast to fp8 gave a wrong `plain`"):
        selfcheck.verify(device)
