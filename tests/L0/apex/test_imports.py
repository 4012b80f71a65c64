"""Every spelling by which scripts reach Apex, and the answer where we lack a part."""

import importlib
import importlib.util
import inspect
import sys
import types

import pytest
import torch

import amp
from amp.compat.apex import install, uninstall
from amp.torch_internals.apex import after_this_backward

STATEMENTS = """
from apex import amp; amp.initialize, amp.init, amp.lists.torch_overrides, amp.scaler.LossScaler
import apex; apex.amp.scale_loss, apex.optimizers.FusedLAMB, apex.parallel.LARC.LARC
import apex.amp._amp_state; apex.amp._amp_state.loss_scalers
import apex.amp as amp; amp.master_params
from apex.amp import _amp_state; _amp_state.opt_properties
from apex.amp._amp_state import _amp_state, master_params, maybe_print
from apex.amp.scaler import LossScaler
from apex.amp.lists.functional_overrides import FP32_FUNCS
from apex.amp.lists import tensor_overrides
from apex.parallel.LARC import LARC
from apex.parallel import DistributedDataParallel, Reducer, SyncBatchNorm, convert_syncbn_model
from apex.parallel import create_syncbn_process_group
from apex.parallel.distributed import flat_dist_call
from apex.optimizers import FusedAdam, FusedSGD, FusedLAMB, FusedNovoGrad, FusedAdagrad
from apex.optimizers.fused_adam import FusedAdam
from apex.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from apex.normalization.fused_layer_norm import FusedLayerNorm, fused_layer_norm_affine
from apex.normalization.fused_layer_norm import fused_rms_norm, fused_rms_norm_affine
from apex.fp16_utils import *; FP16_Optimizer, network_to_half, to_python_float, clip_grad_norm
from apex.fp16_utils.loss_scaler import DynamicLossScaler
from apex.multi_tensor_apply import multi_tensor_applier; assert multi_tensor_applier.available
import amp_C, apex_C; amp_C.multi_tensor_l2norm, apex_C.unflatten
""".strip().splitlines()


@pytest.mark.parametrize("statement", STATEMENTS)
def test_an_import_that_scripts_make(statement):
    exec(statement, {})


@pytest.mark.parametrize(
    ("statement", "advice"),
    [
        ("from apex import contrib", "torch.compile"),
        ("from apex.contrib.xentropy import SoftmaxCrossEntropyLoss", "CrossEntropyLoss"),
        ("import apex.contrib.multihead_attn", "MultiheadAttention"),
        ("from apex.transformer import parallel_state", "megatron-core"),
        ("from apex.optimizers import FP16_Optimizer", "apex.fp16_utils.FP16_Optimizer"),
        ("from apex.optimizers import FusedLion", "FusedLAMB"),
        ("import apex.parallel.multiproc", "torchrun"),
        ("from amp_C import multi_tensor_lamb_mp", "apex.optimizers"),
        ("import apex.never_existed", "It has amp"),
    ],
)
def test_a_missing_part_says_what_to_use(statement, advice):
    with pytest.raises(ImportError, match=advice):
        exec(statement, {})


def test_probes_get_plain_answers(apex):
    for name in ("apex", "apex.amp", "apex.parallel.LARC", "amp_C"):
        assert importlib.util.find_spec(name).name == name
    assert importlib.util.find_spec("apex.contrib") is None
    assert not hasattr(apex, "contrib")
    assert "apex" in sys.modules


def test_there_is_one_engine_behind_both_names(apex):
    assert vars(apex.amp)["state_dict"] is amp.state_dict
    assert apex.amp._amp_state is amp._amp_state
    assert apex.amp.init is amp.init
    assert apex.amp.scaler.LossScaler is amp.scaler.LossScaler
    assert apex.amp.lists.torch_overrides is amp.lists.torch_overrides


def test_install_twice_changes_nothing_and_uninstall_leaves_nothing(apex):
    finders = list(sys.meta_path)
    install()
    assert sys.meta_path == finders
    assert importlib.import_module("apex") is apex
    uninstall()
    assert importlib.util.find_spec("apex") is None
    assert importlib.util.find_spec("amp_C") is None


def test_install_refuses_to_mix_with_another_apex(monkeypatch):
    uninstall()
    monkeypatch.setitem(sys.modules, "apex", types.ModuleType("apex"))
    with pytest.raises(RuntimeError, match="already imported"):
        install()
    assert "amp_C" not in sys.modules


AVERAGES = "lr=0.001 bias_correction=True betas=(0.9,0.999)"
SIGNATURES = {
    "optimizers.FusedAdam": f"params {AVERAGES} eps=1e-08 adam_w_mode=True weight_decay=0.0 "
    "amsgrad=False set_grad_none=True capturable=False master_weights=False",
    "optimizers.FusedLAMB": f"params {AVERAGES} eps=1e-06 weight_decay=0.01 amsgrad=False "
    "adam_w_mode=True grad_averaging=True set_grad_none=True max_grad_norm=1.0 use_nvlamb=False",
    "optimizers.FusedNovoGrad": f"params {AVERAGES} eps=1e-08 weight_decay=0.0 amsgrad=False "
    "reg_inside_moment=False grad_averaging=True norm_type=2 init_zero=False set_grad_none=True",
    "optimizers.FusedSGD": "params lr=None momentum=0 dampening=0 weight_decay=0 nesterov=False "
    "wd_after_momentum=False materialize_master_grads=True set_grad_none=False",
    "optimizers.FusedAdagrad": "params lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True "
    "adagrad_w_mode=False",
    "fp16_utils.FP16_Optimizer": "init_optimizer static_loss_scale=1.0 dynamic_loss_scale=False "
    "dynamic_loss_args=None verbose=True",
    "parallel.DistributedDataParallel": "module message_size=10000000 delay_allreduce=False "
    "shared_param=None allreduce_trigger_params=None retain_allreduce_buffers=False "
    "allreduce_always_fp32=False num_allreduce_streams=1 allreduce_communicators=None "
    "gradient_average=True gradient_predivide_factor=1.0 gradient_average_split_factor=None "
    "prof=False",
    "amp.init": "enabled=True loss_scale=dynamic enable_caching=True verbose=False "
    "allow_banned=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_positions_and_defaults_are_those_of_apex(apex, name):
    module, attribute = name.split(".")
    parameters = inspect.signature(getattr(getattr(apex, module), attribute)).parameters.values()
    found = [
        p.name if p.default is p.empty else f"{p.name}={p.default}".replace(" ", "")
        for p in parameters
        if p.kind is p.POSITIONAL_OR_KEYWORD
    ]
    assert found == SIGNATURES[name].split()


def test_torch_runs_a_queued_callback_after_the_last_gradient():
    a, b, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []
    product = a * b
    product.register_hook(lambda _: after_this_backward(lambda: seen.extend([a.grad, b.grad])))
    (product * 3).backward()
    assert seen == [3, 3]
