"""Inputs for any op, and exact comparisons."""

import torch

from amp.kernels import backends, multi_tensor_apply, table

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
HALVES = [F16, BF16]
FLOATS = [F32, *HALVES]
CHUNK = 16384
OPS = [op for op in vars(table).values() if isinstance(op, table.Op)]

# fmt: off
DEFAULTS = {
    "factor": 0.5, "a": 0.5, "b": -3.0, "check_x": True, "check_y": True,
    "lr": 0.01, "weight_decay": 0.1, "grad_factor": 1.0, "max_norm": 0.0, "decoupled": False,
    "beta1": 0.9, "beta2": 0.99, "eps": 1e-3, "bias_correction": True, "grad_averaging": True,
    "option": 0, "momentum": 0.9, "dampening": 0.0, "nesterov": False, "first_run": False,
    "lr_decay": 0.0, "growth": 2.0, "backoff": 0.5, "interval": 3, "hysteresis": 1,
    "floor": 2.0**-14, "ceiling": 2.0**24, "forgive": False, "dynamic": True, "passes": 2,
    "share": 0.25,
}
# fmt: on

# The dtypes of the gradient, the weight, its companion and the optimizer's state.
RECIPES = [
    (F32, F32, None, F32),
    (F32, F32, F16, F32),
    (F32, F32, BF16, F32),
    (F16, F32, F16, F32),
    (BF16, F32, BF16, F32),
    (F32, BF16, torch.int16, F32),
    (BF16, BF16, torch.int16, F32),
    (BF16, BF16, None, BF16),
    (F16, F16, None, F16),
]


def name_of(value):
    return getattr(value, "name", None) or str(value).removeprefix("torch.")


def numbers(op, **given):
    assert set(given) <= set(op.numbers)
    return [(DEFAULTS | given)[name] for name in op.numbers]


def flag(device, value=0):
    return torch.tensor(value, dtype=torch.int32, device=device)


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def assert_same(got, expected):
    """Equal bit for bit, except that one NaN is as good as another."""
    got, expected = got.detach().cpu(), expected.detach().cpu()
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    if got.is_floating_point():
        assert ((got.signbit() == expected.signbit()) | got.isnan()).all()


class Call:
    """One call of an op with every shared tensor. A row is (size, offset, recipe)."""

    def __init__(self, op, rows, device="cpu"):
        self.op, self.device = op, device
        self.random = torch.Generator().manual_seed(0)
        made = [self._row(*row) for row in rows]
        self.lists = [[row[name] for row in made] for name in op.columns]
        wide = {"dtype": torch.float64, "device": device}
        self.shared = {
            "scale": torch.tensor(4.0, dtype=F32, device=device),
            "sum_sq": torch.tensor(9.0, **wide),
            "stats": torch.arange(1, 2 * len(rows) + 1, **wide).view(-1, 2),
            "sums": torch.full((len(rows), 2), -1.0, **wide),
            "total": torch.ones((), **wide),
            "found_inf": flag(device),
            "histogram": torch.ones(len(rows), 257, dtype=torch.int64, device=device),
        }
        if op.coded:
            self.shared["state_rounding"] = torch.tensor([5, 6], device=device)

    def _row(self, size, offset, recipe):
        grad, weight, companion, state = recipe
        dtypes = {"x": grad, "grad": grad, "param": weight, "companion": companion, "value": F32}
        if not offset:  # as in training, where the specialised loops run
            dtypes |= {"max_exp_avg_sq": None, "carry": F32 if size % 2 else None}
        row = {}
        for column, name in enumerate(self.op.columns):
            if self.op.holds_codes(column):
                row[name] = self._bytes(0, 256, size + offset)[offset:]
            elif self.op.holds_scales(column):
                row[name] = self._bytes(112, 122, -(-size // 32))
            elif column >= self.op.dense:
                counts = name not in ("scale", "loss", "after", "step", "exp_avg_sq")
                whole = torch.int64 if name.endswith("count") else torch.int32
                value = torch.tensor(size % 2 if counts else 2.0)
                row[name] = value.to(self.device, whole if counts else F32)
            elif (dtype := dtypes.get(name, state)) is None:
                row[name] = None
            else:
                values = torch.rand(size + offset, generator=self.random, dtype=F32)
                values = values * 30000 if dtype == torch.int16 else values + 0.5
                row[name] = values.to(self.device, dtype)[offset:]
        if row.get("companion") is not None and companion in HALVES:
            row["companion"].copy_(row["param"])
        return row

    def _bytes(self, low, high, size):
        return torch.randint(low, high, [size], generator=self.random).to(self.device, torch.uint8)

    def run(self, backend=None, keys=None, **given):
        with backends.forced(backend or backends.backend(self.device)):
            values = numbers(self.op, **given)
            multi_tensor_apply(self.op, self.lists, values, keys, **self.shared)
        return self

    def reshape(self, layouts):
        """Give each row's tensors a shape, and the order of their dimensions in memory."""
        for column in self.lists[: self.op.dense]:
            for row, (shape, order) in enumerate(layouts):
                if column[row] is not None:
                    strides = torch.empty_permuted(shape, order).stride()
                    column[row] = column[row].as_strided(shape, strides)
        return self

    def tensors(self):
        columns = zip(self.op.columns, self.lists, strict=True)
        named = {f"{n}[{i}]": t for n, c in columns for i, t in enumerate(c) if t is not None}
        return named | self.shared

    def assert_equals(self, other):
        theirs = other.tensors()
        for name, tensor in self.tensors().items():
            # Sums may be formed in another order; nothing else may differ.
            rtol = 1e-12 if name in ("sums", "total") else 0
            torch.testing.assert_close(
                tensor.cpu(), theirs[name].cpu(), rtol=rtol, atol=0, msg=f"{name}: {{}}".format
            )
