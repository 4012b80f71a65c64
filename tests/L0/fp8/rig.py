"""fp8 arithmetic in float64 from a table of each format's values, and small models."""

import functools

import torch
from torch import nn

import amp

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
EVERY_LAYER = amp.Fp8(nn.Linear, emulate=True)


@functools.cache
def sizes_of(dtype):
    """The finite values from 0 up. Their index is their code."""
    bits, bias, count = (3, 7, 127) if dtype is E4M3 else (2, 15, 124)
    pairs = (divmod(code, 2**bits) for code in range(count))
    sizes = [(m / 2**bits + (e > 0)) * 2.0 ** (max(e, 1) - bias) for e, m in pairs]
    return torch.tensor(sizes, dtype=torch.float64)


def nearest(scaled, dtype):
    sizes, size = sizes_of(dtype), scaled.double().abs().contiguous()
    middles = (sizes[1:] + sizes[:-1]) / 2
    low, high = torch.bucketize(size, middles), torch.bucketize(size, middles, right=True)
    return sizes[torch.where(low % 2 == 0, low, high)].copysign(scaled.double())


def rounded(x, dtype):
    x, top = x.detach().cpu().float(), sizes_of(dtype)[-1].float()
    bound = x.abs().max()
    return nearest(x * (top / bound), dtype) * (bound / top).double()


def expected(layer, x, grad):
    """The output, and the gradients of the input and the weight."""
    x8, w8, g8 = rounded(x, E4M3), rounded(layer.weight, E4M3), rounded(grad, E5M2)
    bias = 0 if layer.bias is None else layer.bias.detach().cpu().to(grad.dtype).double()
    flat = [t.reshape(-1, t.shape[-1]) for t in (g8, x8)]
    return x8 @ w8.t() + bias, g8 @ w8, flat[0].t() @ flat[1]


def assert_rounds_to(got, want):
    """Within one rounding, and what sums lose. A GPU's fp8 products keep about 14 bits of them."""
    lost = (2e-3 if got.is_cuda else 1e-5) * want.abs().max().item()
    rtol = torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.detach().cpu().double(), want, rtol=rtol, atol=lost)


def start(model, optimizer=None, level="auto", fp8=EVERY_LAYER, **settings):
    settings = {"half_dtype": "bf16", "verbosity": 0, **settings}
    return amp.initialize(model, optimizer, opt_level=level, fp8=fp8, **settings)


class Gated(nn.Module):
    """Two layers read one input. `between` may write to it."""

    def __init__(self, between=None):
        super().__init__()
        self.left, self.right, self.down = nn.Linear(32, 48), nn.Linear(32, 48), nn.Linear(48, 32)
        self.between = between

    def forward(self, x):
        left = self.left(x)
        if self.between is not None:
            self.between(x)
        return self.down(left.tanh() * self.right(x))


def gradients(model, x):
    output = model(x)
    wanted = [t for t in (x, *model.parameters()) if t.requires_grad]
    return output.detach(), torch.autograd.grad(output.float().square().sum(), wanted)
