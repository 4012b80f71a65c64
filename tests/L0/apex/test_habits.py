"""Habits of public Apex scripts, each reduced to a rig: w = 1, gradient 1, learning rate 0.25."""

import copy
import importlib
import types
import warnings

import pytest
import torch
from torch import nn

from amp.scaling import readback

levels = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.fixture
def amp(apex):
    return apex.amp


class Rig(nn.Linear):
    def __init__(self, device):
        super().__init__(1, 1, bias=False, device=device)
        nn.init.ones_(self.weight)

    def loss(self, x=1.0):
        return self(torch.full([1], float(x), device=self.weight.device)).float().sum()

    @property
    def w(self):
        return self.weight.item()


def sgd(*models, **options):
    return torch.optim.SGD([p for model in models for p in model.parameters()], 0.25, **options)


@pytest.fixture
def start(amp, device):
    def start(level, **options):
        model = Rig(device)
        return amp.initialize(model, sgd(model), opt_level=level, max_loss_scale=128, **options)

    return start


@pytest.fixture
def backward(amp):
    def backward(loss, *args, **kwargs):
        with amp.scale_loss(loss, *args, **kwargs) as scaled:
            scaled.backward()

    return backward


def test_tacotron2_loads_weights_and_optimizer_after_initialize(start, backward):
    earlier = Rig("cpu")
    nn.init.constant_(earlier.weight, 4)
    earlier_optimizer = sgd(earlier, momentum=0.5)
    earlier.loss().backward()
    earlier_optimizer.step()
    model, optimizer = start("O2")
    model.load_state_dict(earlier.state_dict())
    optimizer.load_state_dict(earlier_optimizer.state_dict())
    backward(model.loss(), optimizer)
    optimizer.step()
    assert model.w == 3.75 - 0.25 * 1.5


@levels
def test_vit_passes_keywords_after_its_scheduler_and_sets_the_scale(amp, backward, device, level):
    model = Rig(device)
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
    model, optimizer = amp.initialize(models=model, optimizers=optimizer, opt_level=level)
    amp._amp_state.loss_scalers[0]._loss_scale = 2**20
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(6):
            backward(model.loss(), optimizer)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    assert model.w == 1 - 0.25 / 32  # five skips down to 2**15


@pytest.mark.parametrize(("level", "seen"), [("O0", torch.float16), ("O1", torch.float32)])
def test_maskrcnn_wraps_an_op_at_import_time(amp, start, backward, device, level, seen):
    nms = amp.float_function(lambda boxes: boxes.dtype)
    model, optimizer = start(level)
    backward(model.loss(), optimizer)
    optimizer.step()
    assert (nms(torch.ones(1, device=device).half()), model.w) == (seen, 0.75)


@levels
def test_swav_edits_a_weight_and_drops_a_gradient_under_larc(apex, amp, backward, device, level):
    trunk, prototypes = Rig(device), Rig(device)
    optimizer = apex.parallel.LARC.LARC(sgd(trunk, prototypes), trust_coefficient=0.5, clip=False)
    amp.initialize([trunk, prototypes], optimizer, opt_level=level, max_loss_scale=128)
    with torch.no_grad():
        trunk.weight.copy_(trunk.weight.data.clone() * 2)
    backward(trunk.loss() + prototypes.loss(), optimizer)
    prototypes.weight.grad = None
    optimizer.step()
    assert (trunk.w, prototypes.w) == (1.75, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(TypeError):
        amp.load_state_dict(amp.state_dict(), strict=False)


@levels
def test_xlm_passes_lists_and_delays_unscaling(amp, backward, device, level):
    models = [Rig(device), Rig(device)]
    models, optimizers = amp.initialize(
        models, [sgd(model) for model in models], opt_level=level, max_loss_scale=128
    )
    for last in (False, True):
        backward(models[0].loss() + models[1].loss(0.5), optimizers, delay_unscale=not last)
    for optimizer in optimizers:
        optimizer.step()
    assert [model.w for model in models] == [0.5, 0.75]


def test_uniter_steps_first_and_reduces_inside_the_block(amp, start):
    model, optimizer = start("O2", num_losses=2, enabled=True)
    assert hasattr(optimizer, "_amp_stash")
    optimizer.zero_grad()
    optimizer.step()
    for task in (0, 1):
        with amp.scale_loss(model.loss(), optimizer, delay_unscale=task == 0, loss_id=1) as scaled:
            scaled.backward()
            if task == 1:
                model.weight.grad.data.div_(4)
    optimizer.step()
    assert model.w == 0.875
    assert not hasattr(start("O2", enabled=False)[1], "_amp_stash")


@levels
def test_stylegan2_has_a_penalty_and_an_average_through_data(amp, backward, device, level):
    models = style, generator, critic, mean_style, mean_generator = [Rig(device) for _ in range(5)]
    optimizers = g_optimizer, d_optimizer = [sgd(style, generator), sgd(critic)]
    amp.initialize(models, optimizers, opt_level=level, num_losses=3, max_loss_scale=128)
    x = torch.ones(1, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad(critic(x).sum(), x, create_graph=True)
    backward((slope - 0.5).square().sum(), d_optimizer, 1)
    d_optimizer.step()
    backward(critic(generator(style(x))).sum(), g_optimizer, 2)
    g_optimizer.step()
    for mean, current in ((mean_style, style), (mean_generator, generator)):
        mean.weight.data = (mean.weight.data + current.weight.data) / 2
    assert [model.w for model in models] == [0.8125, 0.8125, 0.75, 0.90625, 0.90625]
    assert mean_style.loss().item() == mean_style.state_dict()["weight"].item() == 0.90625


def test_dpr_and_others_register_torch_functions(amp, start, device):
    amp.register_half_function(torch, "einsum")
    amp.register_float_function(torch, "sigmoid")
    start("O1")
    x = torch.ones(2, device=device)
    assert torch.einsum("i,j->ij", x, x).dtype == torch.float16
    assert torch.sigmoid(x.half()).dtype == torch.float32
    with amp.disable_casts():
        assert torch.einsum("i,j->ij", x, x).dtype == torch.float32


@levels
@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_timm_keeps_the_graph_of_the_gradient(amp, start, level):
    model, optimizer = start(level)
    with amp.scale_loss(model.loss().square() / 2, optimizer) as scaled:
        scaled.backward(create_graph=True)
    (param,) = amp.master_params(optimizer)
    assert param.grad.requires_grad
    assert nn.utils.clip_grad_norm_([param], 2.0) == 1
    optimizer.step()
    assert model.w == 0.75


@levels
def test_pix2pixhd_shares_one_model_and_scale_under_data_parallel(amp, backward, device, level):
    class Both(nn.Sequential):
        def forward(self, x):
            return self[0](x), self[1](x * 2)

    model = Both(Rig(device), Rig(device))
    model, optimizers = amp.initialize(
        model, [sgd(part) for part in model], opt_level=level, max_loss_scale=128
    )
    losses = nn.DataParallel(model)(torch.ones(1, 1, device=device))
    for loss, optimizer in zip(losses, optimizers, strict=True):
        optimizer.zero_grad()
        backward(loss.sum(), optimizer)
        optimizer.step()
    assert [part.w for part in model] == [0.75, 0.5]


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_convai_takes_any_level_and_simmim_clips_each_micro_batch(amp, start, backward, level):
    model, optimizer = start(level)
    norms = []
    for _ in range(2):
        backward(model.loss(4), optimizer)
        norms.append(nn.utils.clip_grad_norm_(amp.master_params(optimizer), 2).item())
    optimizer.step()
    assert norms == pytest.approx([4, 6])
    assert model.w == pytest.approx(0.5, abs=1e-3)


def test_swindet_clips_the_model_which_works_at_o1_and_warns_at_o2(start, backward):
    model, optimizer = start("O1")
    backward(model.loss(4), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimizer.step()
    assert model.w == pytest.approx(0.75)
    model, optimizer = start("O2")
    backward(model.loss(4), optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    with pytest.warns(UserWarning, match="master_params"):  # noqa: PT031
        optimizer.step()
        readback.deliver_all(wait=True)  # a GPU's comes with a later step


@pytest.mark.parametrize("scale", [128.0, "dynamic"])
def test_squad_clips_with_amp_c_before_adam_without_bias_correction(
    apex, amp, backward, device, scale
):
    amp_c, apply = importlib.import_module("amp_C"), apex.multi_tensor_apply.multi_tensor_applier
    model = Rig(device)
    optimizer = apex.optimizers.FusedAdam(model.parameters(), 0.1, bias_correction=False, eps=1)
    amp.initialize(
        model, optimizer, opt_level="O2", keep_batchnorm_fp32=False, loss_scale=scale,
        max_loss_scale=128,
    )  # fmt: skip
    backward(model.loss(4), optimizer)
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    grads = [param.grad for param in amp.master_params(optimizer)]
    norm, _ = apply(amp_c.multi_tensor_l2norm, flag, [grads], False)
    apply(amp_c.multi_tensor_scale, flag, [grads, grads], 1 / norm.item())
    optimizer.step()
    assert model.state_dict()["weight"].item() == pytest.approx(1 - 0.1 * 0.1 / (0.001**0.5 + 1))


def test_glue_gets_a_bare_model_back(amp, device):
    model = Rig(device)
    assert amp.initialize(model, optimizers=None, opt_level="O2") is model
    assert model.weight.dtype == torch.float16


def test_gnmt_has_half_outputs_and_clears_gradients_through_the_model(apex, start, backward):
    importlib.import_module("apex.amp._amp_state")
    model, optimizer = start("O2", cast_model_outputs=torch.float16, keep_batchnorm_fp32=False)
    scaler = apex.amp._amp_state.loss_scalers[0]
    scaler._loss_scale, scaler._scale_seq_len = 8, 2
    for _ in range(2):
        backward(model.loss(), optimizer)
        optimizer.step()
        model.zero_grad()
    assert model(model.weight.float()).dtype == torch.float16
    assert (model.w, scaler._loss_scale) == (0.5, 16)


def test_a_skip_shows_in_the_scaler_but_step_is_never_swapped(amp, start, backward):
    model, optimizer = start("O2")
    step, scaler, counts = optimizer.step, amp._amp_state.loss_scalers[0], []
    for x in (1, 1024, 1):
        optimizer.zero_grad()
        backward(model.loss(x), optimizer)
        assert optimizer.step is step
        assert optimizer._amp_stash.already_patched == (x > 1)
        optimizer.step()
        counts.append(scaler._unskipped)
    assert (counts, model.w) == ([1, 0, 1], 0.5)


def test_bert_copies_saved_masters_into_place(amp, start, backward):
    model, optimizer = start("O2")
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer._lazy_init_maybe_master_weights()
    optimizer._amp_stash.lazy_init_called = True
    optimizer.load_state_dict(saved)
    for param in amp.master_params(optimizer):
        param.data.copy_(torch.tensor(4 + 2**-16))
    backward(model.loss(), optimizer)
    optimizer.step()
    assert model.state_dict()["weight"].item() == 3.75 + 2**-16


def test_bert_reduces_by_hand_and_judges_the_overflow_itself(amp, start, backward, device):
    amp_c, apex_c = map(importlib.import_module, ("amp_C", "apex_C"))
    model, optimizer = start("O2")
    scaler, stash, trace = amp._amp_state.loss_scalers[0], optimizer._amp_stash, []
    assert stash.all_fp16_params[0] is model.weight
    flag = torch.zeros(1, dtype=torch.int32, device=device)
    for x in (1024, 1):
        for _ in range(2):
            backward(model.loss(x), optimizer, delay_overflow_check=True)
        grads = [param.grad for param in amp.master_params(optimizer)]
        wire = apex_c.unflatten(torch.empty(1, dtype=torch.float16, device=device), grads)
        amp_c.multi_tensor_scale(65536, flag, [grads, wire], scaler.loss_scale() / 2)
        amp_c.multi_tensor_scale(65536, flag.zero_(), [wire, grads], 1 / scaler.loss_scale())
        kept, scaler._overflow_buf = scaler._overflow_buf, flag
        overflowed = scaler.update_scale()
        scaler._overflow_buf = kept
        if overflowed:
            for master in stash.all_fp32_from_fp16_params:
                master.grad = None
        else:
            optimizer.step()
        model.weight.grad = None
        trace.append((model.w, scaler.loss_scale(), scaler._unskipped))
    assert trace == [(1, 64, 0), (0.75, 64, 1)]


def test_scripts_read_the_properties_and_undo_or_stub_the_handle(amp, start):
    start("O2")
    properties = amp._amp_state.opt_properties
    assert properties.options["cast_model_type"] == torch.float16
    assert properties.master_weights is True
    original = torch.exp
    start("O1")
    amp._amp_state.handle._deactivate()
    assert torch.exp is original
    amp._amp_state.handle = types.SimpleNamespace()
    assert start("O1")[0].loss().item() == 1


@levels
def test_the_stash_says_whether_gradients_are_still_scaled(start, backward, level):
    model, optimizer = start(level)
    seen = [optimizer._amp_stash.params_have_scaled_gradients]
    for delay in (True, True, False):
        backward(model.loss(), optimizer, delay_unscale=delay)
        seen.append(optimizer._amp_stash.params_have_scaled_gradients)
    assert seen == [False, True, True, False]


@levels
@pytest.mark.parametrize(("clears", "scale"), [(False, 64), (True, 128)])
def test_clear_overflow_state_hides_an_overflow_from_update_scale(
    amp, start, backward, level, clears, scale
):
    model, optimizer = start(level)
    scaler = amp._amp_state.loss_scalers[0]
    backward(model.loss(1000), optimizer, delay_overflow_check=True)
    assert scaler._has_overflow
    if clears:
        scaler.clear_overflow_state()
    assert (scaler.update_scale(), scaler.loss_scale()) == (not clears, scale)
