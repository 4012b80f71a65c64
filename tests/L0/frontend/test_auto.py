"""opt_level="auto" in an ordinary loop, and what it chooses."""

import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import amp
from amp.casting.settings import settings as casting_settings
from amp.policy import resolve
from tests.rig import Dot, assert_identical, backward, everything, interrupted, start


def dot(make=torch.optim.SGD, device="cpu", **settings):
    model = Dot(4, device)
    nn.init.zeros_(model.weight)
    return start(model, make(model.parameters(), lr=1), "auto", **settings)


def values(model):
    return model.state_dict()["weight"].tolist()


def test_what_it_chooses_and_says(capsys):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    amp.initialize(model, torch.optim.AdamW(model.parameters()), opt_level="auto")
    assert [layer.weight.dtype for layer in model] == [torch.bfloat16, torch.float32]
    assert "bfloat16 weights with compact masters and no loss scale" in capsys.readouterr().out


@pytest.mark.parametrize(("gpu", "half"), [((7, 5), torch.float16), ((8, 0), torch.bfloat16)])
def test_a_gpu_without_bf16_gets_fp16_and_a_dynamic_scale(gpu, half, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: gpu)
    policy = resolve("auto", pytest.fail, [torch.device("cpu"), torch.device("cuda")])
    assert (policy.model_dtype, policy.dynamic) == (half, half is torch.float16)
    assert policy.master_weights
    assert not policy.materialize_master_grads


@pytest.mark.parametrize(
    "override",
    [
        {"patch_torch_functions": True},
        {"cast_model_type": torch.float32},
        {"cast_model_type": False},
        {"stochastic_rounding": True},
        {"master_weights": "compact", "half_dtype": "fp16"},
    ],
    ids=str,
)
def test_a_contradiction_names_both_and_changes_nothing(override):
    model = nn.Linear(1, 1)
    with pytest.raises(ValueError, match=f"{next(iter(override))}=.* opt_level='auto'"):
        start(model, None, "auto", **override)
    assert model.weight.dtype is torch.float32


def test_o1_has_no_inputs_to_cast():
    with pytest.raises(ValueError, match="cast_model_inputs"):
        start(nn.Linear(1, 1), None, "O1", cast_model_inputs=True)


PASSES = {
    "plain": lambda loss, optimizer, index: loss.backward(),
    "blocks": lambda loss, optimizer, index: backward(loss, optimizer),
    "both": lambda loss, opt, index: backward(loss, opt) if index % 3 else loss.backward(),
}


@pytest.mark.parametrize("settings", [{}, {"fused": False}, {"master_weights": True}], ids=str)
@pytest.mark.parametrize("how", PASSES)
def test_gradients_add_up_in_fp32(how, settings, device):
    model, optimizer = dot(device=device, **settings)
    for step, clear in enumerate([optimizer.zero_grad, model.zero_grad], 1):
        for index in range(301):
            PASSES[how](model(torch.ones(4, device=device)), optimizer, index)
        optimizer.step()
        clear()
        assert values(model) == [-301 * step] * 4


@pytest.mark.parametrize("how", PASSES)
@pytest.mark.parametrize("passes", [1, 301])
def test_torchs_own_clipping_sees_the_sums(how, passes, device):
    model, optimizer = dot(device=device)
    for index in range(passes):
        PASSES[how](model(torch.ones(4, device=device)), optimizer, index)
    assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) == 2 * passes
    optimizer.step()
    assert values(model) == pytest.approx([-0.5] * 4, rel=1e-5)


def test_a_backward_that_goes_round_the_model_adds_up_too():
    model, optimizer = dot()
    loss = model.weight.sum()
    for _ in range(301):
        loss.backward(retain_graph=True)
    model.weight.grad = model.weight.grad / 301
    optimizer.step()
    assert values(model) == [-1] * 4


def bytes_held(model, optimizer):
    (weight,) = model.parameters()
    master = optimizer._amp_stash.table.master_at[0]
    tensors = weight, weight.grad, master.companion, *optimizer.state[weight].values()
    return sum(t.element_size() for t in tensors if t.numel() == weight.numel())


@pytest.mark.parametrize("how", PASSES)
def test_bytes_per_parameter(how):
    model, optimizer = dot(torch.optim.AdamW)
    for passes, held in [(1, 14), (3, 16), (1, 14)]:
        model.zero_grad()
        for index in range(passes):
            PASSES[how](model(torch.ones(4)), optimizer, index)
        optimizer.step()
        assert bytes_held(model, optimizer) == held


def test_a_nan_in_any_backward_skips_the_step():
    model, optimizer = dot(torch.optim.AdamW)
    for factor in (1, torch.nan, 1):
        (model(torch.ones(4)) * factor).backward()
    optimizer.step()
    assert amp.last_step(optimizer).skipped
    assert values(model) == [0] * 4


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_adds_up_in_fp32_without_initialize(duplicate):
    original = dot()
    amp.reset()
    model, optimizer = duplicate(original)
    for _ in range(301):
        model(torch.ones(4)).backward()
    optimizer.step()
    assert values(model) == [-301] * 4


SET_UPS = [
    {"opt_level": "auto"},
    {"opt_level": "O1"},
    {"opt_level": "O2", "half_dtype": "bf16", "update_in_backward": True},
]


@pytest.mark.filterwarnings("ignore:Earlier")
@pytest.mark.parametrize("first", SET_UPS)
@pytest.mark.parametrize("second", SET_UPS)
def test_reset_leaves_autograd_as_it_was(first, second):
    before = torch.autograd._engine_run_backward
    for options in (first, second, first):
        model = nn.Linear(2, 2)
        amp.initialize(model, torch.optim.SGD(model.parameters()), verbosity=0, **options)
    amp.reset()
    assert torch.autograd._engine_run_backward is before


def test_another_librarys_wrapper_of_backward_stays(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.autograd, "_engine_run_backward", torch.autograd._engine_run_backward)
    dot()
    ours = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = lambda *a, **k: calls.append(ours(*a, **k))
    amp.reset()
    model, optimizer = dot()
    for _ in range(301):
        model(torch.ones(4)).backward()
    optimizer.step()
    assert (values(model), len(calls)) == ([-301] * 4, 301)
    amp.reset()


@pytest.mark.parametrize("is_put_back", [False, True])
def test_another_library_may_keep_an_earlier_wrapper(is_put_back, monkeypatch):
    before = torch.autograd._engine_run_backward
    model, optimizer = dot()
    with monkeypatch.context() as patch:
        ours = torch.autograd._engine_run_backward
        patch.setattr(torch.autograd, "_engine_run_backward", lambda *a, **k: ours(*a, **k))
        amp.initialize(nn.Linear(2, 2), opt_level="auto", verbosity=0)
        if is_put_back:
            patch.undo()
        for _ in range(301):
            model(torch.ones(4)).backward()
    optimizer.step()
    assert values(model) == [-301] * 4
    amp.reset()
    assert torch.autograd._engine_run_backward is before


def accumulating_step(model, optimizer):
    optimizer.zero_grad()
    for value in (256.0, 1.0):
        model(torch.full((4,), value)).backward()
    optimizer.step()


def test_a_resumed_run_gives_the_same_bits():
    unbroken = dot(torch.optim.AdamW)
    accumulating_step(*unbroken)
    resumed = dot(torch.optim.AdamW)
    for source, target in zip(unbroken, resumed, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    for run in (unbroken, resumed):
        accumulating_step(*run)
    assert_identical(everything(*resumed), everything(*unbroken))


@pytest.mark.filterwarnings("ignore:An amp.scale_loss block raised")
def test_the_step_after_an_interrupt_is_right():
    (model, optimizer), line = dot(), 0
    while interrupted(lambda: accumulating_step(model, optimizer), line):
        model.load_state_dict({"weight": torch.zeros(4)})
        accumulating_step(model, optimizer)
        assert values(model) == [-257] * 4
        line += 1


@pytest.mark.parametrize("cleared", [False, True])
def test_a_failed_backward_is_doubted_until_the_model_drops_its_gradients(cleared):
    model, optimizer = dot()
    backward(model(torch.ones(4)), optimizer)
    handle = model.weight.register_post_accumulate_grad_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        backward(model(torch.ones(4)), optimizer)
    handle.remove()
    if cleared:
        model.zero_grad()  # as the Trainer does before it tries a smaller batch
    backward(model(torch.ones(4)), optimizer)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        optimizer.step()
    assert ["block raised" in str(warning.message) for warning in seen] == [True] * (not cleared)
    assert values(model) == [-1 if cleared else -3] * 4


def test_fp16_trains_through_scale_loss_and_warns_without():
    model, optimizer = dot(half_dtype="fp16", loss_scale=amp.DynamicScale(init_scale=1024))
    backward(model(torch.ones(4)) * 2**-26, optimizer)
    optimizer.step()
    assert values(model) == [-(2**-26)] * 4
    optimizer.zero_grad()
    model(torch.ones(4)).backward()
    with pytest.warns(UserWarning, match="scale_loss"):
        optimizer.step()


def test_threads_leave_each_others_optimizers_alone():
    def train(model, optimizer):
        for _ in range(100):
            for _ in range(3):
                model(torch.ones(4)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return values(model)

    runs = [dot(), dot()]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, *zip(*runs, strict=True))) == [[-300] * 4] * 2


def test_a_gradient_that_is_held_stays_the_weights():
    model, optimizer = dot()
    model(torch.ones(4)).backward()
    held = model.weight.grad
    for _ in range(3):
        optimizer.step()
        held.zero_()
        model(torch.ones(4)).backward()
    assert values(model) == [-3] * 4


def test_gradients_in_a_flat_buffer_stay_there():
    model, optimizer = dot()
    model.weight.grad = (flat := torch.zeros(8, dtype=torch.bfloat16))[:4]
    model(torch.ones(4)).backward()
    with pytest.warns(UserWarning, match="add up in bf16"):
        model(torch.ones(4)).backward()
    flat /= 4
    optimizer.step()
    assert values(model) == [-0.5] * 4


def test_gradients_follow_a_model_that_goes_back_to_fp32():
    model, optimizer = dot()
    accumulating_step(model, optimizer)
    accumulating_step(model, optimizer)
    optimizer.zero_grad()
    amp.reset()
    model.float()(torch.full((4,), 257.0)).backward()
    assert model.weight.grad.tolist() == [257] * 4


@pytest.mark.parametrize("how", ["plain", "blocks"])
def test_a_weight_that_one_forward_uses_often(how):
    model, optimizer = dot()
    for step in (1, 2):
        optimizer.zero_grad()
        PASSES[how](sum(model(torch.ones(4)) for _ in range(301)), optimizer, 0)
        optimizer.step()
        assert values(model) == [-301 * step] * 4


@pytest.mark.parametrize("frozen", [True, False])
@pytest.mark.parametrize("level", ["auto", "O2"])
def test_a_teacher_that_would_stall_is_reported(level, frozen):
    student = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    teacher = copy.deepcopy(student).requires_grad_(not frozen)
    both = nn.ModuleDict({"student": student, "teacher": teacher})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with pytest.raises(UserWarning, match="teacher is an untrained copy"):
            start(both, torch.optim.SGD(student.parameters()), level)
        start(both, torch.optim.SGD(student.parameters()), level, keep_fp32=[teacher])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("level", ["O0", "O2", "auto"])
def test_a_teacher_that_is_half_already_is_not(level):
    student = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    teacher = copy.deepcopy(student).requires_grad_(False).bfloat16()
    start([student, teacher], torch.optim.SGD(student.parameters()), level, half_dtype="bf16")


def test_a_later_call_reports_a_teacher_too():
    student = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    teacher = copy.deepcopy(student).requires_grad_(False)
    start(student, torch.optim.SGD(student.parameters()), "auto")
    with pytest.warns(UserWarning, match="Sequential is an untrained copy"):
        start(teacher, None, "auto")


@pytest.mark.filterwarnings("error")
def test_a_state_dict_may_be_filled_in_place_and_loaded():
    model, optimizer = dot()
    state = model.state_dict()
    state["weight"].fill_(3)  # as torch.distributed.checkpoint does
    model.load_state_dict(state)
    del state
    model(torch.ones(4)).backward()
    optimizer.step()
    assert values(model) == [2] * 4


def test_a_write_after_such_a_load_is_lost_and_reported():
    model, optimizer = dot()
    model.load_state_dict(state := model.state_dict())
    state["weight"].zero_()
    model(torch.ones(4)).backward()
    with pytest.warns(UserWarning, match="state_dict.. was written to"):
        optimizer.step()


def test_a_state_with_a_sparse_buffer_loads():
    model = nn.Linear(2, 2)
    model.register_buffer("links", torch.eye(2).to_sparse())
    saved = copy.deepcopy(start(model, None, "auto").state_dict())
    model.load_state_dict(saved | {"bias": torch.ones(2)})
    assert model.bias.tolist() == [1, 1]


@pytest.mark.parametrize("is_whole", [True, False])
@pytest.mark.parametrize("level", ["auto", "O2", "O3"])
def test_a_pickle_brings_the_repairs_to_a_new_process(level, is_whole):
    model = nn.Sequential(nn.Sequential(nn.Embedding(2, 2)))
    start(model, None, level, half_dtype="bf16", widen_half_compute=False)
    saved = pickle.dumps(model if is_whole else model[0])
    amp.reset()
    model = pickle.loads(saved)
    model(torch.zeros(4096, dtype=torch.long)).sum().backward()
    assert next(model.parameters()).grad[0].tolist() == [4096] * 2  # torch's own sum stops at 256
    assert casting_settings.auto is (level == "auto")
    assert not (is_whole and casting_settings.widened)


def test_a_row_of_frequencies_stays_fp32():
    model = nn.Module()
    model.frequencies, model.head = nn.Parameter(torch.ones(1, 4)), nn.Linear(4, 1)
    start(model, None, "auto")
    assert [p.dtype for p in model.parameters()] == [torch.float32, *[torch.bfloat16] * 2]


@pytest.mark.parametrize("reader", ["a sharer", "a receiver", "an alias", "a holder"])
def test_whoever_reads_a_clipped_gradient_gets_it_clipped(reader):
    model, other = Dot(1), Dot(1)
    first = torch.optim.SGD(model.parameters(), lr=1)
    second = torch.optim.SGD((model if reader == "a sharer" else other).parameters(), lr=1)
    start([model, other], [first, second], "auto")
    before = values(model)[0] + values(other)[0]
    model(torch.tensor([100.0])).backward()
    grad = model.weight.grad.data if reader == "an alias" else model.weight.grad
    amp.clip_grad_norm_(first, 1)
    if reader == "a holder":
        first.zero_grad()
    other.weight.grad = grad if reader != "a sharer" else None
    second.step()
    assert values(model)[0] + values(other)[0] == pytest.approx(before - 1)


def test_a_batch_that_is_dropped_through_the_model_costs_no_other():
    model, optimizer = dot()
    model(torch.full((4,), torch.nan)).backward()
    assert amp.clip_grad_norm_(optimizer, 1).isnan()
    model.zero_grad()
    model(torch.ones(4)).backward()
    optimizer.step()
    assert values(model) == [-1] * 4
