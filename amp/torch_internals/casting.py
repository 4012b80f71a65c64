"""The private parts of torch that the casting layer needs."""

import contextlib
import functools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.attention import SDPBackend
from torch.utils import _pytree

_F = TypeVar("_F", bound=Callable[..., Any])
_C: Any = torch._C

# Where torch's own Python code looks up its C functions.
HIDDEN_NAMESPACES: dict[str, Any] = {"torch._VF": torch._VF, "torch._C._nn": _C._nn}

# Private ops that belong on the cast lists, by what calls them.
ANTIALIAS_OPS = tuple(
    name for name in dir(_C._nn) if name.startswith("_upsample_") and name.endswith("_aa")
)
INTERPOLATE_OPS = (
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    *ANTIALIAS_OPS,
)
DISTRIBUTION_OPS = ("_standard_gamma", "_sample_dirichlet", "_dirichlet_grad")
LU_OP, WEIGHT_NORM_OP = "_lu_with_info", "_weight_norm"
CONVOLUTION_OP, GROUPED_PRODUCT_OP = "_convolution", "_grouped_mm"
FLASH_ATTENTION_OP = "_scaled_dot_product_flash_attention"
FAKE_QUANTIZATION_OPS = (
    "_fake_quantize_learnable_per_tensor_affine",
    "_fake_quantize_learnable_per_channel_affine",
)

# The function through which both kinds of checkpoint record the autocast state.
CHECKPOINT_STATE_READER = (torch.utils.checkpoint, "_get_autocast_kwargs")

# The methods through which the engine calls the backward of an autograd.Function.
CUSTOM_BACKWARD_CALLERS = [
    (torch.autograd.function.BackwardCFunction, name)
    for name in ("apply", "apply_boxed")
    if name in vars(torch.autograd.function.BackwardCFunction)
]

# The method through which `to`, `cpu` and their kind move one module's tensors.
MODULE_MOVER = (nn.Module, "_apply")

_PROXY = _C._TorchDispatchModeKey.PROXY

BatchNorm = nn.modules.batchnorm._BatchNorm

# A context manager that hides the autocast flags; much cheaper than torch.autocast.
without_autocast: Callable[[], Any] = _C._DisableAutocast
any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def version(tensor: Tensor) -> int:
    return tensor._version


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Whether the values live in inner tensors, as a DTensor's do."""
    return hasattr(tensor, "__tensor_flatten__")


def is_opaque(tensor: Tensor) -> bool:
    """Whether its class does ops in its own way, on values that its dtype may not describe."""
    own_ops = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return own_ops and has_foreign_class([tensor])


def has_foreign_class(values: Sequence[object]) -> bool:
    """torch's own subclasses are sharded, jagged or traced tensors, with ordinary values."""
    return any(
        isinstance(value, Tensor) and type(value).__module__.partition(".")[0] != "torch"
        for value in values
    )


def knows_only_the_original(op: object, values: Sequence[object]) -> bool:
    """Whether a subclass among `values` compares by identity with a name that amp leaves alone."""
    return op is _C._nn.scaled_dot_product_attention and any(
        isinstance(value, Tensor) and value.is_nested for value in values
    )


# ---- what the current thread is doing ----


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def in_backward_or_dispatch() -> bool:
    return in_backward() or _C._dispatch_tls_is_dispatch_key_excluded(
        _C.DispatchKey.PythonTLSSnapshot
    )


def is_compiling() -> bool:
    """Unlike torch.compiler.is_compiling, true only on the thread that compiles."""
    return torch._guards.TracingContext.try_get() is not None


def is_mapping() -> bool:
    """Whether vmap, or another of torch.func's transforms, is at work."""
    return _C._are_functorch_transforms_active()


def is_transforming() -> bool:
    """Whether vmap, forward-mode AD or a tracer is looking at the ops that run."""
    return (
        is_mapping()
        or torch.autograd.forward_ad._current_level >= 0
        or _C._is_tracing()
        or is_compiling()
    )


def has_values(tensor: Tensor) -> bool:
    """Whether it is dense and has elements, and no tracer or transform is watching."""
    if tensor.is_meta or tensor.is_nested or tensor.layout is not torch.strided:
        return False
    return tensor.numel() > 0 and not (is_transforming() or _C._get_dispatch_mode(_PROXY))


# ---- native autocast kernels ----


@functools.cache
def _ops_with_kernel(key: str) -> list[str]:
    return [
        name.removeprefix("aten::")
        for name in _C._dispatch_get_all_op_names()
        if name.startswith("aten::") and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    ]


def _autocast_key(device_type: str) -> str:
    return "Autocast" + _C._dispatch_key_for_device(device_type)


@functools.cache
def autocast_has(device_types: tuple[str, ...], ops: tuple[str, ...]) -> bool:
    """Whether torch's autocast has a kernel for each of these ops on each of these devices."""
    return all(
        {op.partition(".")[0] for op in _ops_with_kernel(_autocast_key(device))}.issuperset(ops)
        for device in device_types
    )


def bypass_autocast(device_types: Iterable[str], keep: Sequence[str]) -> Callable[[], None]:
    """Stop torch's autocast from casting any op but those in `keep`. Returns the undo."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for device_type in device_types:
            key = _autocast_key(device_type)
            for op in _ops_with_kernel(key):
                if op.partition(".")[0] not in keep:
                    library.impl(op, torch.library.fallthrough_kernel, key)
    return library._destroy


# ---- vmap's kernels ----

_NORM_GRADIENT_OPS = tuple(
    f"{norm}_norm_backward"
    for norm in ("native_batch", "cudnn_batch", "miopen_batch", "native_group", "native_layer")
)


def precede_mapped_norm_gradients(change: Callable[[Any], Any]) -> Callable[[], None]:
    """Pass the arguments of these kernels through `change`. Returns the undo."""
    library, key = torch.library.Library("aten", "IMPL"), "FuncTorchBatched"

    def call(kernel: Any, keys: Any, *args: Any) -> Any:
        return kernel.call_boxed(keys, *change(args))

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op in _NORM_GRADIENT_OPS:
            kernel = torch.library.get_kernel(f"aten::{op}", getattr(_C.DispatchKey, key))
            library.impl(op, functools.partial(call, kernel), key, with_keyset=True)
    return library._destroy


# ---- compilers ----


def build_function_tables() -> None:
    """Fill torch's lazy tables of its own functions, before any of those is replaced."""
    from torch._dynamo import trace_rules
    from torch.jit import _builtins

    trace_rules.get_torch_obj_rule_map()
    trace_rules.get_tensor_method()
    _builtins._get_builtin_table()


# TorchScript knows a function by its id, which must never pass to another.
_known_to_torchscript: list[Callable[..., Any]] = []


def teach_torchscript(wrapper: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Make TorchScript compile `original` wherever it meets `wrapper`."""
    from torch.jit import _builtins

    if op := _builtins._find_builtin(original):
        _builtins._register_builtin(wrapper, op)
        _known_to_torchscript.append(wrapper)
    else:
        vars(wrapper)["__prepare_scriptable__"] = lambda: original


def exported_block(device_type: str) -> tuple[torch.dtype | None, bool] | None:
    """The dtype and flag of the innermost `torch.autocast` that an export is recording.

    A strict export records one without entering it, so torch's own flag does not show it.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    blocks = [node.args for mode in modes for node in getattr(mode, "enter_autocast_nodes", ())]
    return next(((d, on) for device, d, on, _ in reversed(blocks) if device == device_type), None)


def exports_traced_autocast() -> bool:
    return torch.compiler.is_exporting() and exported_block(_MARK[0]) is not None


def never_compile_alone(function: _F) -> _F:
    """Let torch.compile inline `function`, but not start a graph in it or in what it calls."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    assert isinstance(function, types.FunctionType)
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def run_while_tracing(function: _F) -> _F:
    """torch.compiler.assume_constant_result, without the second it takes to import dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


# A setting that no program has, for a device that none uses. It marks our blocks in a graph.
_MARK = "ipu", torch.float64


def in_traced_autocast() -> bool:
    return torch.get_autocast_dtype(_MARK[0]) is _MARK[1]


def trace_enter_autocast(device_types: Sequence[str], dtype: torch.dtype) -> None:
    """Open a block with no cache in the graph being traced. A hook has no `with` to do it by."""
    from torch._dynamo.variables.ctx_manager import AutocastModeVariable

    tracer, open_blocks = _tracer()
    wanted = [[device, dtype, True, False] for device in device_types]
    open_blocks.append(
        list(map(AutocastModeVariable, wanted and [*wanted, [*_MARK, False, False]]))
    )
    for block in open_blocks[-1]:
        block.enter(tracer)


@run_while_tracing
def trace_leave_autocast() -> None:
    tracer, open_blocks = _tracer()
    for block in reversed(open_blocks.pop() if open_blocks else ()):
        block.exit(tracer)


def _tracer() -> tuple[Any, list[list[Any]]]:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return tracer, vars(tracer).setdefault("amp_open_blocks", [])


# ---- modules ----


def remove_forward_hooks(module: nn.Module, is_ours: Callable[[object], bool]) -> None:
    """Remove hooks without their handles, which a copied or unpickled module does not have."""
    tables: list[list[dict[int, Any]]] = [
        [module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs],
        [module._forward_hooks, module._forward_hooks_always_called],
    ]
    for hooks, options in tables:
        for key in [key for key, hook in hooks.items() if is_ours(hook)]:
            del hooks[key]
            options.pop(key, None)


@contextlib.contextmanager
def without_forward_hooks(
    module: nn.Module, is_ours: Callable[[object], bool]
) -> Iterator[list[Any]]:
    """Yields the pre-hooks that are away. All come back in their old order."""
    tables = [(hooks, dict(hooks)) for hooks in (module._forward_pre_hooks, module._forward_hooks)]
    try:
        for hooks, saved in tables:
            for key in [key for key, hook in saved.items() if is_ours(hook)]:
                del hooks[key]
        yield list(filter(is_ours, tables[0][1].values()))
    finally:
        for hooks, saved in tables:
            hooks.clear()
            hooks.update(saved)


def graphed_node(output: Any) -> Any:
    """The autograd node of a forward that make_graphed_callables has replayed, or None."""
    nodes = (getattr(leaf, "grad_fn", None) for leaf in _pytree.tree_leaves(output))
    return next((node for node in nodes if node and node.name() == "GraphedBackward"), None)


def without_compile_prefix(module_name: str) -> str:
    return ".".join(part for part in module_name.split(".") if part != "_orig_mod")


def cudnn_runs_rnn(weight: Tensor) -> bool:
    """As torch's C++ decides. Its `flatten_parameters` goes by an older rule, without bf16."""
    if weight.dtype is not torch.bfloat16:
        return torch.backends.cudnn.is_acceptable(weight)
    return (
        torch.cudnn_is_acceptable(weight)
        and (torch.backends.cudnn.version() or 0) >= 91300
        and torch.cuda.get_device_capability(weight.device) >= (8, 0)
    )


def flatten_for_cudnn(
    op: str, weights: Sequence[Tensor], has_biases: bool, layers: int, bidirectional: bool
) -> None:
    """Move the weights of one call of `op` into a single block, laid out as cuDNN wants it."""
    from torch.backends.cudnn import rnn

    if not torch._use_cudnn_rnn_flatten_weight():
        return
    per_cell = len(weights) // (layers * (2 if bidirectional else 1))
    projected = per_cell == (5 if has_biases else 3)
    proj_size, hidden_size = weights[per_cell - 1].shape if projected else (0, weights[1].size(1))
    with torch.cuda.device_of(weights[0]), torch.no_grad():
        torch._cudnn_rnn_flatten_weight(
            list(weights),
            per_cell,
            weights[0].size(1),
            rnn.get_cudnn_mode(op.upper()),
            hidden_size,
            proj_size,
            layers,
            False,
            bidirectional,
        )


# ---- CPU kernels ----


def onednn_accepts(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype is torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())


def picks_flash_attention(*args: Any, **kwargs: Any) -> bool:
    """Takes the arguments of scaled_dot_product_attention."""
    return torch._fused_sdp_choice(*args, **kwargs) == SDPBackend.FLASH_ATTENTION.value


flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
flash_attention_backward = (
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
)
math_attention = torch.ops.aten._scaled_dot_product_attention_math.default


def settle_hook_order(module: nn.Module) -> None:
    """Call after `prepend=True`: torch 2.11's compiler reads hooks in the order of insertion."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in list(hooks):
            hooks[key] = hooks.pop(key)
