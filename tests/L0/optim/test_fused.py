"""Speed changes no result: the kernels against torch.optim and against float64 formulas."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from amp.optim import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD, rules
from tests.rig import start

SHAPES = [(37, 5), (1,), (), (0,), (130,)]
STEPS = 100

ADAM = [
    {},
    {"weight_decay": 0.1},
    {"amsgrad": True, "betas": (0.8, 0.9)},
    {"maximize": True, "weight_decay": 0.1},
    {"lr": torch.tensor(0.01), "eps": 1e-3},
]
MOMENTUM = [
    {},
    {"momentum": 0.9, "weight_decay": 0.1},
    {"momentum": 0.9, "nesterov": True},
    {"momentum": 0.9, "dampening": 0.3, "maximize": True},
    {"lr": torch.tensor(0.01), "momentum": 0.5},
]
ADAGRAD = [
    {},
    {"lr_decay": 0.1, "weight_decay": 0.1},
    {"initial_accumulator_value": 2.0, "maximize": True},
]
PAIRS = [
    *[(FusedAdam, {"weight_decay": 0.0, **o}, AdamW, {}) for o in ADAM],
    *[(FusedAdam, o, Adam, {"adam_w_mode": False}) for o in ADAM],
    *[(FusedSGD, o, SGD, {}) for o in MOMENTUM],
    *[(FusedAdagrad, o, Adagrad, {}) for o in ADAGRAD],
]


def parameters(device):
    generator = torch.Generator().manual_seed(0)
    return nn.ParameterList(torch.randn(shape, generator=generator) for shape in SHAPES).to(device)


def build(kind, params, options):
    groups = [{"params": list(params)[:2]}, {"params": list(params)[2:], "lr": 0.003}]
    return kind(groups, **{"lr": 0.01, **options})


def gradients(step):
    """Exact in both half dtypes. Each parameter sits some steps out."""
    generator = torch.Generator().manual_seed(step)
    grads = [torch.randint(-64, 64, shape, generator=generator) / 32 for shape in SHAPES]
    return [None if (step + index) % 7 == 0 else grad for index, grad in enumerate(grads)]


def run(params, optimizer, steps, clip=None):
    for step in steps:
        optimizer.zero_grad(set_to_none=True)
        for param, grad in zip(params, gradients(step), strict=True):
            param.grad = None if grad is None else grad.to(param)
        if clip:
            nn.utils.clip_grad_norm_(params, clip)
        optimizer.step()


def assert_follows(params, optimizer, plain, reference):
    torch.testing.assert_close(params.state_dict(), plain.state_dict(), rtol=1e-5, atol=2e-6)
    ours, theirs = optimizer.state_dict()["state"], reference.state_dict()["state"]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=2e-6, check_device=False)


@pytest.mark.parametrize(("fused", "options", "stock", "extra"), PAIRS)
def test_fused_optimizers_match_torch(fused, options, stock, extra, device):
    params, plain = parameters(device), parameters("cpu")
    optimizer, reference = build(fused, params, options | extra), build(stock, plain, options)
    run(params, optimizer, range(STEPS))
    run(plain, reference, range(STEPS))
    assert_follows(params.cpu(), optimizer, plain, reference)


@pytest.mark.parametrize(("fused", "options", "stock", "extra"), PAIRS)
def test_checkpoints_move_both_ways(fused, options, stock, extra):
    plain, params = parameters("cpu"), parameters("cpu")
    run(plain, reference := build(stock, plain, options), range(12))
    optimizer = build(stock, params, options)
    for turn, (kind, given) in enumerate([(fused, options | extra), (stock, options)] * 2):
        saved, optimizer = copy.deepcopy(optimizer.state_dict()), build(kind, params, given)
        optimizer.load_state_dict(saved)
        run(params, optimizer, range(3 * turn, 3 * turn + 3))
    assert_follows(params, optimizer, plain, reference)


STOCK = [(k, o) for k in (Adam, AdamW) for o in ADAM] + [(SGD, o) for o in MOMENTUM]
RECIPES = [
    ("O0", {}),
    ("O2", {"materialize_master_grads": False, "max_grad_norm": 3.0}),
    ("O2", {"half_dtype": "bf16", "master_weights": "compact"}),
]


@pytest.mark.parametrize(("level", "settings"), RECIPES)
@pytest.mark.parametrize(("kind", "options"), STOCK)
@pytest.mark.covering(1)
def test_stock_optimizers_step_through_the_kernel(
    kind, options, level, settings, device, monkeypatch
):
    params, plain = parameters(device), parameters("cpu")
    optimizer, reference = build(kind, params, options), build(kind, plain, options)
    run(plain, reference, range(STEPS), clip=settings.get("max_grad_norm"))
    start(params, optimizer, level, **settings)
    monkeypatch.setattr(kind, "step", None)
    run(params, optimizer, range(STEPS))
    assert_follows(params.cpu(), optimizer, plain, reference)


def test_an_option_that_the_kernel_lacks_takes_the_stock_path(monkeypatch):
    monkeypatch.setattr(rules.Adam, "apply", None)
    options = {"betas": (torch.tensor(0.8), torch.tensor(0.9))}
    params, plain = parameters("cpu"), parameters("cpu")
    optimizer, reference = build(Adam, params, options), build(Adam, plain, options)
    start(params, optimizer, "O2")
    run(params, optimizer, range(10))
    run(plain, reference, range(10))
    assert_follows(params, optimizer, plain, reference)


def lamb_formula(w, g, state, t, o, norm):
    g = g / max(1.0, norm / o["max_grad_norm"])
    if not o["adam_w_mode"]:
        g = g + o["weight_decay"] * w
    m = state["m"] = 0.9 * state.get("m", 0) + (0.1 if o["grad_averaging"] else 1) * g
    v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * g * g
    if o["bias_correction"]:
        m, v = m / (1 - 0.9**t), v / (1 - 0.999**t)
    update = m / (v.sqrt() + 1e-6) + (o["weight_decay"] * w if o["adam_w_mode"] else 0)
    trusts = (o["weight_decay"] or o["use_nvlamb"]) and w.norm() > 0 and update.norm() > 0
    return update * (w.norm() / update.norm() if trusts else 1)


def novograd_formula(w, g, state, t, o, _):
    if o["norm_type"] == 2:
        start = 0 if o["init_zero"] else g.square().sum()
        state["v"] = 0.999 * state.get("v", start) + 0.001 * g.square().sum()
        running = state["v"].sqrt()
    else:
        largest = g.abs().max() if g.numel() else 0
        running = state["v"] = (
            0.999 * state.get("v", 0 if o["init_zero"] else largest) + 0.001 * largest
        )
    first, second = (1 - 0.9**t, (1 - 0.999**t) ** 0.5) if o["bias_correction"] else (1, 1)
    divisor, share = running / second + 1e-3, 0.1 if o["grad_averaging"] else 1
    if o["reg_inside_moment"]:
        state["m"] = 0.9 * state.get("m", 0) + share * (g / divisor + o["weight_decay"] * w)
        return state["m"] / first
    state["m"] = 0.9 * state.get("m", 0) + share * g
    return state["m"] / first / divisor + o["weight_decay"] * w


SHARED = {"weight_decay": 0.01, "bias_correction": True, "grad_averaging": True}
LAMB = {**SHARED, "adam_w_mode": True, "max_grad_norm": 1.0, "use_nvlamb": False}
NOVOGRAD = {**SHARED, "eps": 1e-3, "norm_type": 2, "init_zero": False, "reg_inside_moment": False}
VARIED = [{}, {"bias_correction": False, "grad_averaging": False}, {"weight_decay": 0.0}]
FORMULAS = [
    (FusedLAMB, lamb_formula, LAMB | o)
    for o in [
        *VARIED,
        {"adam_w_mode": False, "max_grad_norm": 99.0},
        {"weight_decay": 0.0, "use_nvlamb": True},
    ]
] + [
    (FusedNovoGrad, novograd_formula, NOVOGRAD | o)
    for o in [*VARIED, {"norm_type": 0}, {"init_zero": True}, {"reg_inside_moment": True}]
]


@pytest.mark.parametrize("initialized", [False, True])
@pytest.mark.parametrize(("kind", "formula", "options"), FORMULAS)
def test_layerwise_optimizers_match_float64(kind, formula, options, initialized, device):
    params = parameters(device)
    optimizer = kind(params, lr=0.01, **options)
    if initialized:
        start(params, optimizer, "O2", materialize_master_grads=False)
    run(params, optimizer, range(STEPS // 2))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(params, optimizer, range(STEPS // 2, STEPS))

    weights, states = [p.detach().double() for p in parameters("cpu")], [{} for _ in SHAPES]
    for step in range(STEPS):
        rows = [
            (w, g.double(), s)
            for w, g, s in zip(weights, gradients(step), states, strict=True)
            if g is not None
        ]
        norm = sum(g.square().sum() for _, g, _ in rows).sqrt()
        for w, g, state in rows:
            state["t"] = state.get("t", 0) + 1
            w -= 0.01 * formula(w, g, state, state["t"], options, norm)
    actual = [value.cpu().double() for value in params.state_dict().values()]
    torch.testing.assert_close(actual, weights, rtol=1e-5, atol=5e-6)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (FusedAdam, {"lr": -1}, "lr"),
        (FusedAdam, {"betas": (0.9, 1)}, "betas"),
        (FusedSGD, {"lr": 1, "nesterov": True}, "Nesterov"),
        (FusedNovoGrad, {"norm_type": 1}, "norm_type"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(parameters("cpu"), **options)


def test_state_that_the_user_replaces_is_used():
    params, plain = parameters("cpu"), parameters("cpu")
    optimizer, reference = build(Adam, params, {}), build(Adam, plain, {})
    start(params, optimizer, "O2")
    for owner, weights in ((optimizer, params), (reference, plain)):
        run(weights, owner, range(3))
        first, second = owner.param_groups[0]["params"]
        owner.state[first]["exp_avg"] = torch.ones_like(first)
        del owner.state[second]
        run(weights, owner, range(3, 6))
    assert_follows(params, optimizer, plain, reference)
