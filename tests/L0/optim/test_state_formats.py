"""`optimizer_state`, against plain torch in fp32."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from torch import nn

import amp
from amp.kernels import backends
from amp.optim.coded import Coded, joined
from tests.L0.optim.test_host_cost import lines_of_amp
from tests.L0.optim.test_no_waiting import waiting_forbidden
from tests.rig import (
    assert_identical,
    backward,
    everything,
    imitate_gpu,
    interrupted,
    start,
)

ADAMW = partial(torch.optim.AdamW, lr=0.01)
OPTIMIZERS = {
    "AdamW": ADAMW,
    "Adam": partial(torch.optim.Adam, lr=0.01, weight_decay=0.1),
    "SGD": partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "FusedAdam": partial(amp.optim.FusedAdam, lr=0.01),
    "FusedSGD": partial(amp.optim.FusedSGD, lr=0.01, momentum=0.9, dampening=0.1),
}
RECIPES = {
    "O0": ("O0", {}),
    "O2": ("O2", {"loss_scale": 128.0}),
    "lean": ("O2", {"half_dtype": "bf16", "materialize_master_grads": False}),
    "compact": ("auto", {}),
    "O3": ("O3", {"half_dtype": "bf16", "stochastic_rounding": True}),
    "O3 in fp16": ("O3", {"stochastic_rounding": True}),
}
narrow = pytest.mark.parametrize("state", ["8bit", "bf16"])


class Weights(nn.Module):
    """A large weight that ends in a short group, and a small one. Each gradient is an input."""

    def __init__(self, device="cpu"):
        super().__init__()
        self.large = nn.Parameter(torch.zeros(21, 23, 3, 3, device=device))
        self.small = nn.Parameter(torch.zeros(9, device=device))

    def forward(self, step):
        generator = torch.Generator().manual_seed(step)
        grads = [torch.randint(-40, 64, p.shape, generator=generator) for p in self.parameters()]
        pairs = zip(self.parameters(), grads, strict=True)
        return sum((p * (grad / 64).to(p)).float().sum() for p, grad in pairs)


def build(recipe="compact", state="8bit", make=ADAMW, device="cpu", **more):
    torch.manual_seed(0)
    model = Weights(device)
    if recipe is None:
        return model, make(model.parameters())
    level, settings = RECIPES[recipe]
    return start(model, make(model.parameters()), level, optimizer_state=state, **settings, **more)


def train(model, optimizer, steps, factor=1.0):
    for step in steps:
        optimizer.zero_grad()
        loss = model(step) * factor
        backward(loss, optimizer) if hasattr(optimizer, "_amp_stash") else loss.backward()
        optimizer.step()
    return model, optimizer


def error(model, expected):
    got, wanted = model.state_dict()["large"].float(), expected.state_dict()["large"].float()
    return (got - wanted).norm() / wanted.norm()


def state_bytes(optimizer):
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    return sum(value.nbytes for name, value in state.items() if name != "step") / (21 * 23 * 9)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def moments(optimizer):
    states = optimizer.state_dict()["state"].values()
    return [{name: value.float().clone() for name, value in state.items()} for state in states]


@narrow
@pytest.mark.parametrize(
    ("recipe", "name"),
    [(r, n) for r in RECIPES for n in OPTIMIZERS if r == "compact" or n in ("AdamW", "SGD")],
)
def test_training_follows_fp32_in_fewer_bytes(recipe, name, state, device):
    expected, _ = train(*build(None, make=OPTIMIZERS[name], device=device), range(6))
    model, optimizer = train(*build(recipe, state, OPTIMIZERS[name], device), range(6))
    assert error(model, expected) < (0.03 if state == "8bit" else 0.008)
    each = 1 + 1 / 32 if state == "8bit" else 2
    assert state_bytes(optimizer) == pytest.approx(each * (1 if "SGD" in name else 2), abs=1e-3)
    if state == "8bit" and not recipe.startswith("O3"):
        torch.testing.assert_close(model.state_dict()["small"], expected.small.detach())


@pytest.mark.parametrize("make", [ADAMW, OPTIMIZERS["SGD"], torch.optim.RMSprop])
@pytest.mark.parametrize("stochastic", [False, True])
def test_fp32_is_for_any_optimizer_and_any_weight(make, stochastic):
    model = Weights()
    settings = {"half_dtype": "bf16", "stochastic_rounding": stochastic, "optimizer_state": "fp32"}
    _, optimizer = train(*start(model, make(model.parameters()), "O3", **settings), range(3))
    _, expected = train(*build(None, make=make), range(3))
    torch.testing.assert_close(optimizer.state_dict()["state"], expected.state_dict()["state"])


@narrow
@pytest.mark.parametrize("fused", [True, False])
def test_weights_are_rounded_to_nearest_unless_asked(state, fused):
    model = Weights()
    nn.init.ones_(model.large)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.5)
    start(model, optimizer, "O3", half_dtype="bf16", optimizer_state=state, fused=fused)
    assert (train(model, optimizer, range(2))[0].large == 1).all()


@narrow
@pytest.mark.parametrize("fused", [True, False])
def test_the_second_moment_decays_beside_a_loud_one(state, fused):
    model, optimizer = build("O0", state, fused=fused)
    is_loud = (torch.arange(model.large.numel()) % 32 == 0).view_as(model.large)
    for step in range(41):
        model.large.grad = is_loud.float() if step else torch.full_like(model.large, 30.0)
        optimizer.step()
    lost = 0.9 - moments(optimizer)[0]["exp_avg_sq"][~is_loud].mean()
    assert lost / (0.9 * (1 - 0.999**40)) == pytest.approx(1, abs=0.05)


@narrow
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.filterwarnings("ignore:.*finite")
def test_skips_change_nothing_and_nothing_waits(state, name, device, monkeypatch):
    expected = everything(*train(*build("compact", state, OPTIMIZERS[name], device), range(2)))
    imitate_gpu(monkeypatch)
    for backend in (amp.kernels.backend(device), "torch"):
        with backends.forced(backend):
            model, optimizer = build("compact", state, OPTIMIZERS[name], device)
            for step, factor in [(0, torch.nan), (0, 1.0), (1, torch.inf), (1, 1.0)]:
                optimizer.zero_grad()
                loss = model(step) * factor
                with waiting_forbidden(device):
                    backward(loss, optimizer)
                    optimizer.step()
        assert_identical(everything(model, optimizer), expected)


@pytest.mark.parametrize("fused", [True, False])
def test_a_gradient_whose_square_overflows_makes_no_huge_step(fused):
    model, optimizer = train(*build("O0", fused=fused), range(1), factor=1e30)
    assert train(model, optimizer, range(1, 4))[0].large.abs().max() <= 3 * 0.01


def test_a_step_runs_no_python_for_each_tensor():
    def lines(count):
        model = nn.ParameterList(torch.zeros(size) for size in [4096, 3] * count)
        _, optimizer = start(model, ADAMW(model.parameters()), "auto", optimizer_state="8bit")
        for _ in range(3):
            optimizer.zero_grad()
            backward(torch.cat(list(model)).sum(), optimizer)
            found = lines_of_amp(optimizer.step)
        amp.reset()
        return found

    assert lines(2) == lines(40) > 0


# ---- the optimizer's own code ----


@pytest.mark.covering(2)
@narrow
@pytest.mark.parametrize("name", ["AdamW", "SGD", "FusedAdam"])
@pytest.mark.parametrize("recipe", ["O2", "compact", "O3"])
def test_an_unfused_step_keeps_the_format(recipe, name, state):
    expected, _ = train(*build(None, make=OPTIMIZERS[name]), range(6))
    _, fused = train(*build(recipe, state, OPTIMIZERS[name]), range(1))
    model, optimizer = train(*build(recipe, state, OPTIMIZERS[name], fused=False), range(6))
    assert error(model, expected) < (0.03 if state == "8bit" else 0.008)
    assert state_bytes(optimizer) == state_bytes(fused)


@narrow
def test_sparse_gradients_now_and_then(state):
    def run(**settings):
        model = nn.Embedding.from_pretrained(torch.zeros(64, 64), freeze=False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        start(model, optimizer, "O0", **settings)
        for step in range(4):
            optimizer.zero_grad()
            model.sparse = step % 2 == 1
            backward(model(torch.tensor([step, 9])).sum(), optimizer)
            optimizer.step()
        return model.weight.detach()

    torch.testing.assert_close(run(optimizer_state=state), run(), rtol=0.06, atol=0)


def test_an_interrupted_unfused_step_loses_no_moment():
    model, optimizer = train(*build("O0", fused=False), range(1))
    optimizer.param_groups[0]["betas"] = 1 - 1e-9, 1 - 1e-9  # so that a step keeps them
    expected = moments(optimizer)[0]
    for line in range(0, 10**4, 13):
        backward(model(0) * 0, optimizer)
        if not interrupted(optimizer.step, line):
            break
        optimizer.zero_grad()
        for name in ("exp_avg", "exp_avg_sq"):
            assert torch.equal(moments(optimizer)[0][name], expected[name])
    assert line > 200


# ---- refusals ----


class Subclass(torch.optim.AdamW):
    pass


@pytest.mark.parametrize(
    ("make", "state", "message"),
    [
        (torch.optim.RMSprop, "8bit", "RMSprop"),
        (amp.optim.FusedLAMB, "bf16", "FusedLAMB"),
        (Subclass, "8bit", "Subclass"),
        (partial(ADAMW, amsgrad=True), "8bit", "amsgrad"),
        (partial(ADAMW, differentiable=True), "bf16", "differentiable"),
        (ADAMW, "int8", "'fp32', 'bf16' or '8bit', not 'int8'"),
        (ADAMW, torch.bfloat16, "'fp32', 'bf16' or '8bit'"),
    ],
)
def test_what_cannot_have_the_format_is_refused_first(make, state, message):
    model = Weights()
    optimizer = make(model.parameters())
    with pytest.raises((TypeError, ValueError), match=message):
        start(model, optimizer, "O2", optimizer_state=state)
    assert model.large.dtype == torch.float32
    assert not hasattr(optimizer, "_amp_stash")


def test_amsgrad_is_refused_however_it_comes():
    model, optimizer = train(*build(), range(1))
    before = everything(model, optimizer)
    _, other = train(*build(None, make=partial(ADAMW, amsgrad=True)), range(1))
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="amsgrad"):
        optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "amsgrad": True})
    with pytest.raises(ValueError, match="amsgrad"):
        amp.prepare_optimizer(ADAMW(model.parameters(), amsgrad=True), model)
    (group,) = optimizer.param_groups
    group["amsgrad"] = True
    with pytest.raises(ValueError, match="amsgrad"):
        train(model, optimizer, range(1))
    assert_identical(everything(model, optimizer), before)


def test_a_float64_weight_is_named_and_keeps_its_state():
    model = Weights().double()
    with pytest.warns(UserWarning, match="no effect on parameters that stay in torch.float64"):
        _, optimizer = start(model, ADAMW(model.parameters()), "O1", optimizer_state="8bit")
    assert state_bytes(train(model, optimizer, range(1))[1]) == 16


# ---- checkpoints ----


@pytest.mark.covering(2)
@narrow
@pytest.mark.parametrize("name", ["AdamW", "SGD", "FusedAdam"])
@pytest.mark.parametrize("recipe", ["O0", "compact", "O3"])
def test_every_way_to_resume_gives_the_same_bits(recipe, name, state, device):
    pair = train(*build(recipe, state, OPTIMIZERS[name], device), range(2))
    saved = through_a_file([each.state_dict() for each in pair])
    resumed = [copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    expected = everything(*train(*pair, range(2, 4)))
    for early in (False, True):
        pair = build(None if early else recipe, state, OPTIMIZERS[name], device)
        torch.manual_seed(1)
        for each, own in zip(pair, copy.deepcopy(saved) if early else saved, strict=True):
            each.load_state_dict(own)
        level, settings = RECIPES[recipe]
        resumed.append(start(*pair, level, optimizer_state=state, **settings) if early else pair)
    for pair in resumed:
        assert_identical(everything(*train(*pair, range(2, 4))), expected)


@pytest.mark.parametrize(("recipe", "state"), [(None, None), ("O2", None), ("O3", "bf16")])
def test_moments_move_to_other_recipes_and_back_without_loss(recipe, state):
    _, source = train(*build(), range(3))
    saved, expected = through_a_file(source.state_dict()), moments(source)[0]
    assert saved["amp"]["version"] == 2
    model, other = build(recipe, state)
    other.load_state_dict(saved)
    assert type(other.state_dict()["state"][0]["exp_avg"]) is torch.Tensor
    assert other.state_dict().get("amp", {}).get("version", 1) == 1
    assert_identical(moments(other)[0], expected)
    assert train(*copy.deepcopy((model, other)), range(1))[0].large.isfinite().all()
    amp.reset()
    _, back = build()
    back.load_state_dict(other.state_dict())
    assert_identical(moments(back)[0], expected)
    assert state_bytes(back) < 2.07


def test_plain_torch_state_is_rounded_to_nearest():
    _, source = train(*build(None), range(3))
    _, optimizer = build()
    optimizer.load_state_dict(source.state_dict())
    torch.testing.assert_close(moments(optimizer), moments(source), rtol=2**-5, atol=2e-4)


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
def test_a_checkpoint_is_small_and_loads_with_no_fp32_copy(name, monkeypatch):
    def make():
        model = nn.ParameterList([torch.zeros(2**17)])
        model[0].grad = torch.ones(2**17)
        return start(model, OPTIMIZERS[name](model.parameters()), "O0", optimizer_state="8bit")[1]

    (optimizer := make()).step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    assert file.tell() < 2.1 * 2**17
    monkeypatch.setattr(amp.kernels.codes, "unpack", None)
    (other := make()).load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(*(list(each.state.values()) for each in (other, optimizer)))


@pytest.mark.parametrize("recipe", ["O0", "O2", "compact"])
def test_moments_follow_a_model_to_another_layout(recipe, device):
    expected, _ = train(*build(None), range(6))
    model, optimizer = train(*build(recipe), range(3))
    model.to(device, memory_format=torch.channels_last)
    assert error(train(model, optimizer, range(3, 6))[0].cpu(), expected) < 0.03
    assert state_bytes(optimizer) < 2.07


@pytest.mark.parametrize("name", ["AdamW", "FusedAdam"])
@pytest.mark.parametrize("state", ["8bit", "bf16", None])
def test_the_edits_of_load_hooks_count(name, state):
    def halve_before(_, saved):
        first = saved["state"][0]
        saved["state"] = {**saved["state"], 0: {**first, "exp_avg": first["exp_avg"] / 2}}

    def negate_after(optimizer):
        optimizer.state_dict()["state"][0]["exp_avg"].neg_()

    _, optimizer = train(*build("compact", state, OPTIMIZERS[name]), range(2))
    expected, size = moments(optimizer)[0], state_bytes(optimizer)
    optimizer.register_load_state_dict_pre_hook(halve_before)
    optimizer.register_load_state_dict_post_hook(negate_after)
    optimizer.load_state_dict(optimizer.state_dict())
    assert_identical(moments(optimizer)[0], expected | {"exp_avg": expected["exp_avg"] / -2})
    assert state_bytes(optimizer) == size


def test_a_pruned_weight_does_not_get_the_moments_of_other_rows():
    model = nn.ParameterList([torch.zeros(80, 64)])
    _, optimizer = start(model, ADAMW(model.parameters()), "O0", optimizer_state="8bit")
    model[0].grad = torch.ones(80, 64)
    optimizer.step()
    model[0].data, model[0].grad = model[0].data[8:].clone(), None
    optimizer.zero_grad()
    model[0].grad = torch.ones(72, 64)
    with pytest.raises(ValueError, match=r"exp_avg_codes.*\(72, 64\)"):
        optimizer.step()


def test_floats_that_a_script_puts_into_the_state_are_used():
    model, optimizer = train(*build("O0", make=OPTIMIZERS["SGD"]), range(2))
    optimizer.state[model.large]["momentum_buffer"] = torch.zeros_like(model.large)
    before = model.large.detach().clone()
    assert torch.equal(train(model, optimizer, range(1), factor=0.0)[0].large, before)
    assert state_bytes(optimizer) < 1.04


def test_a_saved_moment_acts_as_a_tensor_or_says_why_not():
    model, optimizer = train(*build("O0"), range(2))
    moment = optimizer.state_dict()["state"][0]["exp_avg"]
    values = moment.float()
    assert [type(t) for t in (moment.to("cpu"), moment.detach(), moment + 1)] == [
        *(Coded, Coded, torch.Tensor)
    ]
    assert moment.mul_(4) is moment
    assert torch.equal(joined(optimizer.state[model.large], model.large)["exp_avg"], values * 4)
    values = values * 4
    for each in (moment, values):
        each[3:].split(2, 1)[1].mT[0].zero_()
    views = [(t.flatten(), t.mT[5].reshape(-1), t[2].clone()) for t in (moment, values)]
    assert_identical(through_a_file(views[0]), views[1])
    with torch.inference_mode():
        assert_identical(*((t[0] + t.detach(), t.bfloat16()) for t in (moment, values)))
    assert moment.share_memory_().pieces[0].codes.is_shared()
    with pytest.raises(TypeError, match=r"Call \.float\(\) first"):
        moment.view(torch.int32)
    ((offsets, codes, scales),) = moment.pieces
    with pytest.raises(ValueError, match="do not fit together"):
        Coded(moment.shape, True, [(offsets, codes, scales[1:])])
    with pytest.raises(ValueError, match="do not add up"):
        Coded((22, *moment.shape[1:]), True, moment.pieces).float()


def test_state_under_its_live_names_is_refused_with_the_cause():
    _, optimizer = train(*build("O0"), range(1))
    with pytest.raises(ValueError, match="flatten_optimizer_state_dict"):
        optimizer.load_state_dict(torch.optim.Optimizer.state_dict(optimizer))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("in_background", [False, True])
def test_torch_s_distributed_checkpoint_takes_the_state(tmp_path, in_background):
    import torch.distributed.checkpoint as dcp

    (model, source), (_, target) = train(*build("O0"), range(3)), train(*build("O0"), range(1))
    expected, save = moments(source), dcp.async_save if in_background else dcp.save
    saving = save(source.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    train(model, source, range(1))
    if in_background:
        saving.result()
    dcp.load(saved := target.state_dict(), checkpoint_id=tmp_path)
    target.load_state_dict(saved)
    assert_identical(moments(target), expected)
