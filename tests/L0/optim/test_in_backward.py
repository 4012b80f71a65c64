"""`update_in_backward=True`, against the ordinary step and against float64."""

import contextlib
import copy
import functools
import gc
import math
import pickle
import tempfile
import threading
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp
from amp.kernels import backends
from amp.optim.in_backward import sweep
from tests.L0.optim.test_no_waiting import waiting_forbidden
from tests.rig import assert_identical, backward, everything, imitate_gpu, mlp, mlp_loss, start

pytestmark = pytest.mark.filterwarnings("error")

RECIPES = {
    "auto": ("auto", {"half_dtype": "bf16"}),
    "O0": ("O0", {}),
    "O1": ("O1", {"half_dtype": "bf16"}),
    "O2": ("O2", {"loss_scale": 128.0}),
    "stochastic": ("O3", {"half_dtype": "bf16", "stochastic_rounding": True}),
}
OPTIMIZERS = {
    "AdamW": torch.optim.AdamW,
    "SGD": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9),
    "Adagrad": amp.optim.FusedAdagrad,
}


@pytest.fixture(autouse=True)
def _small_buckets(monkeypatch):
    monkeypatch.setattr(sweep, "SMALLEST_BUCKET", 1)


@pytest.fixture(params=["native", "torch"])
def backend(request):
    with backends.forced("torch") if request.param == "torch" else contextlib.nullcontext():
        yield


def prepared(build=mlp, recipe="auto", make=torch.optim.AdamW, early=True, **more):
    torch.manual_seed(0)
    model, (level, settings) = build(), RECIPES[recipe]
    return start(
        model, make(model.parameters()), level, update_in_backward=early, **settings | more
    )


def train(model, optimizer, steps, loss_of=mlp_loss):
    for step in steps:
        optimizer.zero_grad()
        backward(loss_of(model, step), optimizer)
        optimizer.step()
    return everything(model, optimizer)


def assert_same_as_ordinary(build, loss_of, *args, steps=4):
    results = []
    for early in (True, False):
        results.append(train(*prepared(build, *args, early=early), range(steps), loss_of))
        amp.reset()
    assert_identical(*results)


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize("recipe", RECIPES)
def test_without_clipping_it_has_the_bits_of_the_ordinary_step(recipe, make, device):
    assert_same_as_ordinary(lambda: mlp(device), mlp_loss, recipe, OPTIMIZERS[make])


@pytest.mark.parametrize("state", ["8bit", "bf16"])
@pytest.mark.parametrize("recipe", ["auto", "stochastic"])
def test_narrow_state_has_the_same_bits_and_stays_with_its_tensor(recipe, state, backend, device):
    warnings.filterwarnings("ignore", "The gradients of")
    build, results = functools.partial(Dots, device, (4096, 5000, 48)), []
    for early in (True, False):
        model, optimizer = prepared(build, recipe, early=early, optimizer_state=state)
        for factors in [(1, 2, 3), (0.3, 0.2, 0.1), (1, math.inf, 1)][: 2 + early]:
            optimizer.zero_grad()
            give(model, optimizer, *factors)
        results.append([model.parts[1].detach(), dict(optimizer.state[model.parts[1]])])
        amp.reset()
    assert_identical(*results)


def test_a_plain_loop_needs_no_change():
    model, optimizer = prepared()
    for step in range(3):
        mlp_loss(model, step).backward()
        optimizer.step()
        model.zero_grad()
    assert_identical(everything(model, optimizer), train(*prepared(early=False), range(3)))


class Blocks(nn.Module):
    def __init__(self, order=(0, 1, 2), reentrant=None):
        super().__init__()
        self.embedding = nn.Embedding(8, 8)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.order, self.reentrant = order, reentrant

    def run(self, block, x):
        if self.reentrant is None:
            return block(x)
        return checkpoint(block, x, use_reentrant=self.reentrant)

    def forward(self, step):
        x = self.embedding(torch.arange(8).roll(step)[:5])
        for index in self.order:
            x = self.run(self.blocks[index], x)
        return nn.functional.linear(x, self.embedding.weight).float().square().mean()


def call(model, step):
    return model(step)


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 1, 2, 1, 0)])
def test_tied_and_recomputed_weights_are_updated_once_after_their_last_use(order, reentrant):
    assert_same_as_ordinary(lambda: Blocks(order, reentrant), call, "O0")


def test_a_recurrence_may_grow_between_steps():
    def longer(model, step):
        model.order = (0, 1, 2) + (0, 1) * (step // 2)
        return model(step)

    assert_same_as_ordinary(lambda: Blocks(reentrant=True), longer, "O0", steps=6)


def test_as_many_blocks_as_before_may_come_to_share_a_weight():
    def siamese(model, step):
        model.order = (0, 1, 2) if step < 2 else (2, 0, 2)
        return model(step)

    assert_same_as_ordinary(lambda: Blocks(reentrant=True), siamese, "O0")


def test_blocks_that_are_methods_of_one_module_free_their_gradients_too():
    class Methods(Blocks):
        def layer(self, block, x):
            return block(x)

        def run(self, block, x):
            x.register_hook(lambda _: held.append(self.blocks[2][0].weight.grad is not None))
            return checkpoint(self.layer, block, x, use_reentrant=True)

    held = []
    train(*prepared(Methods, "O0"), range(2), call)
    assert (held[2], held[5]) == (True, False)  # the first step counts the uses
    assert_same_as_ordinary(Methods, call, "O0")


class _Product(torch.autograd.Function):
    """It saves a detached view of its weight."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight.detach().t())
        return x @ weight

    @staticmethod
    def backward(ctx, grad):
        x, transposed = ctx.saved_tensors
        return grad @ transposed, x.t() @ grad


class Custom(Blocks):
    def run(self, block, x):
        return _Product.apply(x + block[0].bias, block[0].weight)


@pytest.mark.parametrize(
    ("kind", "reentrant"), [(Blocks, None), (Blocks, False), (Blocks, True), (Custom, None)]
)
def test_gradients_are_freed_while_the_backward_runs(kind, reentrant):
    model, optimizer = prepared(lambda: kind(reentrant=reentrant))
    train(model, optimizer, [0] if reentrant else [], call)
    last, seen = model.blocks[2][0].weight, []
    before = last.detach().clone()

    def look(_):
        with torch._C.DisableTorchFunctionSubclass():
            seen.append((last.grad, torch.equal(last, before)))

    model.blocks[0][0].weight.register_hook(look)
    train(model, optimizer, [1], call)
    assert seen == [(None, False)]
    assert all(type(p) is nn.Parameter and p.grad is None for p in model.parameters())


def test_a_hidden_weight_may_get_a_second_use_in_a_later_step():
    def penalized(model, step):
        return model(step) + (model.blocks[1][0].weight.square().sum() if step == 2 else 0)

    assert_same_as_ordinary(lambda: Blocks(reentrant=True), penalized, "O0")


@pytest.mark.parametrize("first_step", [0, 2])
@pytest.mark.parametrize("detach", [torch.Tensor.detach, lambda w: w.data, nn.Parameter])
def test_a_weight_that_the_graph_holds_detached_is_updated_last(detach, first_step):
    class Detached(Blocks):
        def forward(self, step):
            self.other = detach(self.blocks[2][0].weight) if step >= first_step else torch.eye(8)
            try:
                return super().forward(step)
            finally:
                del self.other

        def run(self, block, x):
            return block(x @ self.other)

    assert_same_as_ordinary(Detached, call, "O0")


HIDING_PLACES = {
    "closure": lambda x, w: checkpoint(lambda x: x @ w, x, use_reentrant=False),
    "reentrant closure": lambda x, w: checkpoint(lambda x: x @ w, x, use_reentrant=True),
    "argument": lambda x, w: checkpoint(torch.matmul, x, w, use_reentrant=False),
}


@pytest.mark.parametrize("place", [*HIDING_PLACES, "hook"])
def test_so_is_one_whose_alias_the_graph_hides(place):
    class Hiding(Blocks):
        def run(self, block, x):
            alias = self.blocks[2][0].weight.detach()
            if place != "hook":
                return block(HIDING_PLACES[place](x, alias))
            with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda box: box[0]):
                return block(x @ alias)

    assert_same_as_ordinary(Hiding, call, "O0")


def test_two_weights_on_one_memory_get_the_gradients_of_its_old_value():
    def tied():
        model = Blocks()
        model.blocks[0][0].weight.data = model.blocks[2][0].weight.data
        return model

    torch.manual_seed(0)
    reference = tied()
    reference(0).backward()
    descent(reference.parameters()).step()
    model, optimizer = prepared(tied, "O0", descent)
    train(model, optimizer, [0], call)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_a_detached_use_in_a_recomputed_block_warns_and_is_right_from_then_on():
    class Detached(Blocks):
        def run(self, block, x):
            weight = self.blocks[2][0].weight
            return super().run(lambda x: block(x @ weight.detach()), x)

    model, optimizer = prepared(lambda: Detached(reentrant=False), "O0")
    with pytest.warns(UserWarning, match=r"used blocks\.2\.0\.weight again"):
        train(model, optimizer, [0], call)
    twin = Detached(reentrant=False)
    twin.load_state_dict(model.state_dict())
    _, twins = start(twin, torch.optim.AdamW(twin.parameters()), "O0")
    twins.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_identical(train(model, optimizer, [1], call), train(twin, twins, [1], call))


class Dots(nn.Module):
    """Each tensor's gradient is the input with its place."""

    def __init__(self, device="cpu", sizes=(4, 12, 48)):
        super().__init__()
        self.parts = nn.ParameterList(torch.zeros(n, device=device) for n in sizes)

    def forward(self, grads):
        return sum(map(_Given.apply, self.parts, grads))


class _Given(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight, grad):
        ctx.grad = grad
        return weight.new_zeros([], dtype=torch.float32)

    @staticmethod
    def backward(ctx, outer):
        return outer * ctx.grad, None


def gradients(model, *factors):
    return [torch.full_like(p, f) for p, f in zip(model.parts, factors, strict=True)]


def give(model, optimizer, *factors, plus=0.0):
    backward(model(gradients(model, *factors)) + plus, optimizer)
    optimizer.step()


def descent(params):
    return torch.optim.SGD(params, lr=1)


@pytest.mark.parametrize("recipe", ["auto", "O0", "O2"])
@pytest.mark.parametrize("smallest_bucket", [1, 100])
@pytest.mark.covering(2)
def test_each_tensor_is_clipped_to_its_share(recipe, smallest_bucket, backend, device, monkeypatch):
    monkeypatch.setattr(sweep, "SMALLEST_BUCKET", smallest_bucket)
    warnings.filterwarnings("ignore", "The gradients of")
    model, optimizer = prepared(lambda: Dots(device), recipe, descent, max_grad_norm=2.0)
    sizes = [p.numel() for p in model.parts]
    shares, expected = [math.sqrt(n / sum(sizes)) for n in sizes], [0.0] * 3
    steps = [(8, 1, 0.125), (1, 4, 2), (0, 2, 1), (4, math.inf, 1), (2, 2, 2), (2**-8,) * 3]
    for factors in steps:
        give(model, optimizer, *factors)
        norms = [f * math.sqrt(n) for f, n in zip(factors, sizes, strict=True)]
        usable = [i for i, norm in enumerate(norms) if 0 < norm < math.inf]
        room, total = (math.hypot(*(values[i] for i in usable)) for values in (shares, norms))
        for i in usable:
            expected[i] -= factors[i] * min(1, 2 * shares[i] / norms[i])
            shares[i] = room * norms[i] / total
        assert [v[0].item() for v in model.state_dict().values()] == pytest.approx(expected, 1e-5)
        assert amp.last_step(optimizer).grad_norm == pytest.approx(math.hypot(*norms))


def test_frozen_weights_get_no_share_until_they_thaw():
    def partly():
        model = Dots()
        model.parts[2].requires_grad_(False)
        return model

    model, optimizer = prepared(partly, "O0", descent, max_grad_norm=1.0)
    for thawed in (False, True):
        model.parts[2].requires_grad_(thawed)
        before = torch.cat(list(model.parts)).detach()
        give(model, optimizer, 9, 9, 9)
        moved = (torch.cat(list(model.parts)) - before).detach()
        size = 64 if thawed else 16
        torch.testing.assert_close(moved[:size], torch.full((size,), -(size**-0.5)))


def test_shares_outlive_a_step_in_which_all_is_frozen():
    model, optimizer = prepared(Dots, "O0", descent, max_grad_norm=1.0)
    give(model, optimizer, 0, 0, 0)
    loss = model(gradients(model, 9, 9, 9))
    model.requires_grad_(False)
    loss.backward()
    optimizer.step()
    give(model.requires_grad_(True), optimizer, 9, 9, 9)
    torch.testing.assert_close(torch.cat(list(model.parts)), torch.full((64,), -1 / 8))


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_tensor_with_a_non_finite_gradient_is_left_and_reported(recipe, bad, device):
    model, optimizer = prepared(lambda: Dots(device), recipe)
    give(model, optimizer, 1, 1, 1)
    before = everything(model, optimizer)
    with pytest.warns(UserWarning, match=r"gradients of parts\.1 were not finite"):  # noqa: PT031
        give(model, optimizer, 1, bad, 1)
        amp.scaling.readback.deliver_all(wait=True)
    after, record = everything(model, optimizer), amp.last_step(optimizer)
    assert (record.skipped, record.overflowed) == (False, ["parts.1"])
    for name in ("live", "state"):
        assert_identical(after[name][1], before[name][1])
    assert [after["state"][key]["step"].item() for key in range(3)] == [2, 1, 2]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_non_finite_loss_changes_nothing(recipe, device):
    warnings.filterwarnings("ignore", "The loss was already non-finite")
    model, optimizer = prepared(lambda: Dots(device), recipe, max_grad_norm=1.0)
    give(model, optimizer, 1, 2, 3)
    before = everything(model, optimizer), optimizer.state_dict()["param_groups"]
    give(model, optimizer, 3, 2, 1, plus=math.inf)
    assert amp.last_step(optimizer).skipped
    assert_identical(everything(model, optimizer), before[0])
    assert optimizer.state_dict()["param_groups"] == before[1]
    give(model, optimizer, 1, 2, 3)
    assert not amp.last_step(optimizer).skipped


def test_a_first_gradient_that_is_left_out_starts_no_dampened_momentum():
    warnings.filterwarnings("ignore", "The gradients of")
    make = functools.partial(torch.optim.SGD, lr=1, momentum=0.5, dampening=0.5)
    model, optimizer = prepared(Dots, "O0", make)
    give(model, optimizer, 1, math.inf, 1)
    give(model, optimizer, 1, 1, 1)
    assert [part[0].item() for part in model.parts] == [-2, -1, -2]


def test_a_monitor_counts_the_updates_that_stall():
    found = []
    for early in (True, False):
        model, optimizer = prepared(recipe="O2", early=early)
        with amp.monitor(model, optimizer) as monitor:
            train(model, optimizer, [0])
        found.append({k: v for k, v in monitor.scalars().items() if k.startswith("stalled")})
    assert found[0] == found[1] != {}


def test_a_monitor_finds_the_fault_of_a_tensor_that_is_left_out():
    warnings.filterwarnings("ignore", "The gradients of")
    model, optimizer = prepared(Dots)
    with amp.monitor(model, optimizer) as monitor:
        give(model, optimizer, 1, math.inf, 1)
    assert "No fault found" not in monitor.report()
    assert monitor.scalars()["skipped"] == 0


def _loaded(model, optimizer, recipe):
    twin, twins = prepared(recipe=recipe, max_grad_norm=0.05)
    twin.load_state_dict(model.state_dict())
    twins.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return twin, twins


def _pickled(model, optimizer, recipe):
    return pickle.loads(pickle.dumps((model, optimizer)))


def _through_shards(model, optimizer, recipe):
    twin = prepared(recipe=recipe, max_grad_norm=0.05)
    with tempfile.TemporaryDirectory() as folder:
        amp.save_sharded(folder, model, optimizer)
        amp.load_sharded(folder, *twin)
    return twin


@pytest.mark.parametrize("again", [_loaded, _pickled, _through_shards])
@pytest.mark.parametrize("recipe", ["auto", "O2", "stochastic"])
def test_it_resumes_bit_for_bit_with_its_shares(recipe, again):
    model, optimizer = prepared(recipe=recipe, max_grad_norm=0.05)
    train(model, optimizer, range(3))
    twin = again(model, optimizer, recipe)
    assert_identical(train(*twin, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_a_second_backward_is_refused_before_it_changes_anything():
    model, optimizer = prepared(lambda: mlp(batch_norm=False))
    losses = [mlp_loss(model, step) for step in range(2)]
    losses[0].backward()
    before = everything(model, optimizer)
    for second in (losses[1].backward, lambda: backward(losses[1], optimizer)):
        with pytest.raises(RuntimeError, match="this is a second"):
            second()
    optimizer.step()
    assert_identical(everything(model, optimizer), before)


def test_only_the_named_side_of_a_gan_is_updated():
    results = []
    for early in (True, False):
        torch.manual_seed(0)
        pair = [nn.Linear(8, 8), nn.Linear(8, 1)]
        optimizers = [torch.optim.AdamW(model.parameters()) for model in pair]
        start(pair, optimizers, "O2", half_dtype="bf16", update_in_backward=early)
        for step in range(6):
            optimizers[step % 2].zero_grad()
            backward(pair[1](pair[0](torch.randn(4, 8))).mean(), optimizers[step % 2])
            optimizers[step % 2].step()
        results.append(list(map(everything, pair, optimizers)))
        if early:
            with pytest.raises(RuntimeError, match="several optimizers"):
                pair[1](pair[0](torch.randn(4, 8))).mean().backward()
        amp.reset()
    assert_identical(*results)


@pytest.mark.parametrize("recipe", ["auto", "O2"])
@pytest.mark.parametrize(
    "clip",
    [
        lambda model, _: nn.utils.clip_grad_norm_(model.parameters(), 1),
        lambda model, _: nn.utils.clip_grad_norm_(model[0].parameters(), 1),
        lambda model, _: nn.utils.clip_grad_value_(model.parameters(), 1),
        lambda _, optimizer: nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1),
        lambda _, optimizer: nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1),
        lambda _, optimizer: amp.clip_grad_norm_(optimizer, 1),
    ],
)
def test_clipping_after_the_backward_is_refused(clip, recipe):
    model, optimizer = prepared(recipe=recipe, max_grad_norm=2.0)
    backward(mlp_loss(model, 0), optimizer)
    with pytest.raises(RuntimeError, match="max_grad_norm="):
        clip(model, optimizer)
    norm = amp.clip_grad_norm_(optimizer, 2.0)  # which the update has kept to
    optimizer.step()
    assert norm.item() == pytest.approx(amp.last_step(optimizer).grad_norm)


@pytest.mark.parametrize("recipe", ["O1", "O2"])
@pytest.mark.parametrize("where", ["block", "delayed", "hook", "thread"])
def test_so_is_a_clip_in_any_other_place(where, recipe, backend):
    model, optimizer = prepared(recipe=recipe)

    def clip(here, *_):
        if here == where:
            with pytest.raises(RuntimeError, match="max_grad_norm="):
                nn.utils.clip_grad_norm_(model.parameters(), 1)

    optimizer.register_step_pre_hook(functools.partial(clip, "hook"))
    loss = mlp_loss(model, 0)
    if (where, recipe) == ("thread", "O1"):
        (thread := threading.Thread(target=loss.backward)).start()
        thread.join()
    else:
        with amp.scale_loss(loss, optimizer, delay_unscale=where == "delayed") as scaled:
            scaled.backward()
            clip("block")
    clip("delayed")
    clip("thread")
    optimizer.step()
    expected = train(*prepared(recipe=recipe, early=False), [0])
    assert_identical(everything(model, optimizer), expected)


def test_step_hooks_run_with_no_master_gradients_too():
    make = functools.partial(amp.optim.FusedSGD, lr=0.1, materialize_master_grads=False)
    (model, optimizer), calls = prepared(recipe="O2", make=make), []
    optimizer.register_step_post_hook(lambda *_: calls.append(amp.last_step(optimizer).skipped))
    train(model, optimizer, range(2))
    assert calls == [False, False]


def test_a_learning_rate_that_comes_too_late_warns():
    model, optimizer = prepared()
    mlp_loss(model, 0).backward()
    optimizer.param_groups[0]["lr"] = 0.5
    with pytest.warns(UserWarning, match="Set them before the backward"):
        optimizer.step()


def cut_short(model):
    with model.blocks[0][0].weight.register_hook(lambda _: 1 / 0), pytest.raises(ZeroDivisionError):
        model(0).backward()


def test_after_a_backward_that_raised_half_way_a_checkpoint_undoes_it():
    model, optimizer = prepared(Blocks)
    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    cut_short(model)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    model(0).backward()
    optimizer.step()
    assert_identical(everything(model, optimizer), train(*prepared(Blocks), [0], call))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_after_a_backward_that_raised_half_way_zero_grad_goes_on(set_to_none):
    model, optimizer = prepared(Blocks)
    cut_short(model)
    for call_next in (optimizer.step, model(0).backward):
        with pytest.raises(RuntimeError, match="cannot undo"):
            call_next()
    with pytest.warns(UserWarning, match="does not undo"):
        optimizer.zero_grad(set_to_none)
    model(1).backward()
    optimizer.step()
    steps = [state["step"] for state in optimizer.state.values()]
    assert set(map(float, steps)) == {1, 2}
    assert all(type(p) is nn.Parameter for p in model.parameters())


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (torch.optim.AdamW, {"loss_scale": "dynamic"}, "dynamic loss scale"),
        (torch.optim.AdamW, {"fused": False}, "fused=False"),
        (torch.optim.LBFGS, {}, "LBFGS.*closure"),
        (amp.optim.FusedLAMB, {}, "FusedLAMB.*global norm"),
    ],
)
def test_what_cannot_work_is_refused_at_set_up(make, settings, words):
    model = mlp()
    with pytest.raises(ValueError, match=words):
        start(model, make(model.parameters()), "auto", update_in_backward=True, **settings)
    assert model[0].weight.dtype is torch.float32


def test_a_closure_is_refused_before_it_runs():
    with pytest.raises(RuntimeError, match="no closure"):
        prepared()[1].step(lambda: 1 / 0)


@pytest.mark.parametrize("wraps_first", [False, True])
def test_ddp_is_refused_at_set_up(wraps_first, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = start(mlp(), None, "auto", update_in_backward=True)
        optimizer = torch.optim.AdamW(model.parameters())
        steps = [lambda: amp.prepare_optimizer(optimizer, model)]
        steps.insert(not wraps_first, lambda: nn.parallel.DistributedDataParallel(model))
        kept = steps[0]()
        with pytest.raises(RuntimeError, match="DistributedDataParallel"):
            steps[1]()
        del kept
    finally:
        torch.distributed.destroy_process_group()


def test_a_step_reads_nothing_on_the_host(device, monkeypatch):
    if device.type == "cpu":
        imitate_gpu(monkeypatch)
    model, optimizer = prepared(lambda: mlp(device), max_grad_norm=1.0)
    x = torch.randn(4, 8, device=device)
    with waiting_forbidden(device):
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
    assert optimizer.state[model[0].weight]["step"] == 2


def test_nothing_keeps_the_model_alive():
    model, optimizer = prepared()
    train(model, optimizer, range(2))
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    gc.collect()
    assert weight() is None
