"""Which of Apex's modules is made of what, and what to use for those we lack. Plain data."""

_HERE = "amp.compat.apex"
_OPTIMIZERS = f"{_HERE}.optimizers"
_NETWORKS = f"{_HERE}.fp16_networks"
_FP16_SCALERS = f"{_HERE}.fp16_scalers"
_SYNC = f"{_HERE}.sync_batchnorm"

# Each module, parents first, and the modules whose `__all__` it holds.
MODULES: dict[str, tuple[str, ...]] = {
    "apex": (),
    "apex.amp": ("amp", f"{_HERE}.handle"),
    "apex.amp._amp_state": ("amp", f"{_HERE}.handle"),
    "apex.amp.amp": ("amp", f"{_HERE}.handle"),
    "apex.amp.frontend": ("amp.frontend",),
    "apex.amp.handle": ("amp", f"{_HERE}.handle"),
    "apex.amp.lists": (),
    "apex.amp.opt": (f"{_HERE}.handle",),
    "apex.amp.scaler": (f"{_HERE}.scaler",),
    "apex.fp16_utils": (f"{_HERE}.fp16_optimizer", _NETWORKS, _FP16_SCALERS),
    "apex.fp16_utils.fp16_optimizer": (f"{_HERE}.fp16_optimizer",),
    "apex.fp16_utils.fp16util": (_NETWORKS,),
    "apex.fp16_utils.loss_scaler": (_FP16_SCALERS,),
    "apex.multi_tensor_apply": (f"{_HERE}.multi_tensor_apply",),
    "apex.multi_tensor_apply.multi_tensor_apply": (f"{_HERE}.multi_tensor_apply",),
    "apex.normalization": (f"{_HERE}.normalization",),
    "apex.normalization.fused_layer_norm": (f"{_HERE}.normalization",),
    "apex.optimizers": (_OPTIMIZERS,),
    "apex.optimizers.fused_adagrad": (_OPTIMIZERS,),
    "apex.optimizers.fused_adam": (_OPTIMIZERS,),
    "apex.optimizers.fused_lamb": (_OPTIMIZERS,),
    "apex.optimizers.fused_mixed_precision_lamb": (_OPTIMIZERS,),
    "apex.optimizers.fused_novograd": (_OPTIMIZERS,),
    "apex.optimizers.fused_sgd": (_OPTIMIZERS,),
    "apex.parallel": (f"{_HERE}.distributed", f"{_HERE}.collectives", _SYNC),
    "apex.parallel.LARC": (f"{_HERE}.larc",),
    "apex.parallel.distributed": (f"{_HERE}.distributed", f"{_HERE}.collectives"),
    "apex.parallel.optimized_sync_batchnorm": (_SYNC,),
    "apex.parallel.sync_batchnorm": (_SYNC,),
    "amp_C": (f"{_HERE}.kernels",),
    "apex_C": (f"{_HERE}.collectives",),
}

# In Apex too, this attribute of `apex.amp` is the state and not the module that holds it.
SHADOWED = ("apex.amp._amp_state",)

# Classes whose instances Apex's FP16_Optimizer put into its checkpoints.
PICKLED = (
    "apex.amp.scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.LossScaler",
    "apex.fp16_utils.loss_scaler.DynamicLossScaler",
)

# The longest prefix of a missing name gives the advice.
ADVICE = {
    "apex": "It has amp, fp16_utils, multi_tensor_apply, normalization, optimizers and parallel.",
    "apex.RNN": "Use torch.nn.RNN, LSTM or GRU.",
    "apex.amp": "Use amp.initialize, amp.scale_loss and amp.register_half_function or its kind.",
    "apex.contrib": (
        "Use torch.nn's MultiheadAttention, CrossEntropyLoss(label_smoothing=), GroupNorm and "
        "SyncBatchNorm, and torch.compile to fuse them; amp.initialize(max_grad_norm=) for "
        "clip_grad; apex.optimizers with amp.convert_to_zero for the distributed optimizers; and "
        "torch.ao.pruning for sparsity."
    ),
    "apex.fp16_utils": "Use amp.initialize(..., opt_level='O2').",
    "apex.fused_dense": "Use torch.nn.Linear, and torch.compile to fuse it.",
    "apex.mlp": "Use torch.nn.Sequential over torch.nn.Linear, and torch.compile to fuse it.",
    "apex.normalization": "Use FusedLayerNorm, FusedRMSNorm or torch.nn's norms.",
    "apex.optimizers": "Use FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad or FusedSGD.",
    "apex.optimizers.FP16_Optimizer": "Use apex.fp16_utils.FP16_Optimizer.",
    "apex.parallel": "Use DistributedDataParallel, Reducer or torch.distributed.",
    "apex.parallel.multiproc": "Use `torchrun -m amp run script.py`.",
    "apex.pyprof": "Use torch.profiler.",
    "apex.reparameterization": "Use torch.nn.utils.parametrizations.weight_norm.",
    "apex.transformer": "Use megatron-core, or torch.distributed.tensor.parallel.",
    "amp_C": "Use the optimizers of apex.optimizers, or the ops of amp.kernels.",
    "apex_C": "It has flatten and unflatten.",
}
