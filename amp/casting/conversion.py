"""Give models the dtypes and hooks of an opt level: check everything first, then change them."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from amp.casting import graphs, hooks, patching, selectors
from amp.casting.containers import FLOAT_DTYPES
from amp.casting.fp8 import layers, planning
from amp.casting.requests import Requests, fp32_requests
from amp.casting.selectors import Selector
from amp.casting.settings import HALF_DTYPES
from amp.casting.vectors import loose_vectors
from amp.kernels.packed import is_packed, is_quantized
from amp.torch_internals import casting as internals


@dataclass(frozen=True)
class Conversion:
    """A checked plan. Nothing has changed until `apply` is called."""

    # The dtype that each floating-point parameter, and buffer, is going to have.
    dtypes: dict[nn.Parameter, torch.dtype]
    buffer_dtypes: dict[Tensor, torch.dtype]
    modules: list[nn.Module]
    new_hooks: list[tuple[nn.Module, hooks.Hooks]]
    fp8: planning.Plan

    def apply(self) -> None:
        for tensor, dtype in (*self.dtypes.items(), *self.buffer_dtypes.items()):
            _convert(tensor, dtype)
        for module in self.modules:
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters()
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.Hooks.remove_all(module)
        for module, hook in self.new_hooks:
            hook.attach(module)
        self.fp8.apply(self.modules)
        graphs.follow(self.modules)
        for owner in (torch.cuda, torch.cuda.graphs):
            patching.decorate_until_reset(owner, "make_graphed_callables", graphs.taking_hooks)


def plan_conversion(
    models: Sequence[nn.Module],
    *,
    dtype: torch.dtype | None,
    keep_batchnorm_fp32: bool,
    keep_fp32: Sequence[Selector] = (),
    output_dtype: torch.dtype | None,
    use_lists: bool,
    auto: bool = False,
    cast_inputs: bool = True,
    cast_elsewhere: Container[Tensor] = (),
    half_dtype: torch.dtype | None = None,
    fp8: bool | planning.Fp8 | None = None,
) -> Conversion:
    """Plan to convert `models` to `dtype`; None leaves their weights and inputs as they are.

    `half_dtype` is that of the lists.
    """
    for name, value in (("cast_model_type", dtype), ("cast_model_outputs", output_dtype)):
        if value is not None and value not in FLOAT_DTYPES:
            raise TypeError(f"{name} must be a floating-point torch.dtype, not {value!r}.")
    models = list(dict.fromkeys(models))
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    kept = _kept(models, keep_fp32)
    half = dtype if dtype in HALF_DTYPES else half_dtype if use_lists else None
    asked = fp32_requests(models, half).without(cast_elsewhere, kept) if half else Requests()
    kept |= asked.modules
    spared = set(asked.tensors)
    if auto:
        vectors = (v for v in loose_vectors(modules) if v.dtype == torch.float32)
        spared.update(vector for vector in vectors if vector not in cast_elsewhere)

    dtypes: dict[nn.Parameter, torch.dtype] = {}
    buffer_dtypes: dict[Tensor, torch.dtype] = {}
    pinned = {
        module
        for module in modules
        if module in kept
        or (
            keep_batchnorm_fp32 and dtype in HALF_DTYPES and isinstance(module, internals.BatchNorm)
        )
    }
    # Quantized and then pinned modules come last, and so decide for a tensor that they share.
    quantized = {m for m in modules if _stays_quantized(m, dtype, cast_elsewhere)}
    for module in sorted(modules, key=lambda module: (module in quantized, module in pinned)):
        target = None if module in quantized else torch.float32 if module in pinned else dtype
        for name, param in module.named_parameters(recurse=False):
            if param.is_floating_point():
                own = torch.float32 if param in spared and module not in quantized else target
                dtypes[param] = own if own and param.dtype in FLOAT_DTYPES else param.dtype
                is_cast_here = param not in cast_elsewhere
                _check_convertible(module, name, param, dtypes[param] if is_cast_here else None)
        for name, buffer in module.named_buffers(recurse=False):
            if target is not None and buffer.dtype in FLOAT_DTYPES:
                own = torch.float32 if buffer in spared else target
                buffer_dtypes[buffer] = _buffer_dtype(module, buffer, own)
                _check_convertible(module, name, buffer, buffer_dtypes[buffer])

    targets: dict[Tensor, torch.dtype] = {**dtypes, **buffer_dtypes}  # type: ignore[dict-item]
    for module in filter(graphs.is_graphed, modules):
        if any(
            targets.get(t, t.dtype) != t.dtype for t in (*module.parameters(), *module.buffers())
        ):
            raise RuntimeError(
                f"This {type(module).__name__} went through make_graphed_callables, and its graph "
                "would go on reading the weights from before the cast. Convert the model first."
            )

    # Each hook goes in front of those before it.
    new_hooks: list[tuple[nn.Module, hooks.Hooks]] = []
    for module in modules:
        if module in kept and not isinstance(module, torch.jit.ScriptModule):
            new_hooks.append((module, hooks.KeepFp32()))
        elif isinstance(module, nn.RNNBase) and (use_lists or dtype in HALF_DTYPES):
            new_hooks.append((module, hooks.MatchRnnInput()))
    if auto and dtype is not None:
        roots = (*models, *filter(_has_entry_points, modules))
        called = dict.fromkeys(part for root in roots for part in (root, *_parts(root)))
        new_hooks += [(part, hooks.AutoForward(dtype)) for part in called if part not in kept]
    for model in models:
        if use_lists and model not in kept:
            new_hooks.append((model, hooks.ListedForward()))
        if dtype is not None and cast_inputs:
            new_hooks.append((model, hooks.CastInputs(torch.float32 if model in kept else dtype)))
        if output_dtype is not None:
            new_hooks.append((model, hooks.CastOutputs(output_dtype)))
    for module, _ in new_hooks:
        _check_hookable(module)
    in_fp8 = planning.plan(models, fp8, kept, half is not None)
    if in_fp8.least_tokens:
        new_hooks += [(model, layers.DropInput()) for model in models]
        new_hooks += [(layer, layers.RefuseClones()) for layer in in_fp8.least_tokens]
    return Conversion(dtypes, buffer_dtypes, modules, new_hooks, in_fp8)


def _has_entry_points(module: nn.Module) -> bool:
    """These methods go round the forward of whatever wraps the module, as peft's models do."""
    names = ("generate", "encode", "decode")
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and any(hasattr(type(module), name) for name in names)


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """Its children, and what its lists and dicts hold. Any deeper, hooks would cost too much."""
    for child in model.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif not isinstance(child, torch.jit.ScriptModule):
            yield child


def _stays_quantized(
    module: nn.Module, dtype: torch.dtype | None, sharded: Container[Tensor]
) -> bool:
    """FSDP casts every float that it gathers, so there amp can only refuse what that would ruin."""
    if not is_quantized(module):
        return False
    own = dict(module.named_parameters(recurse=False))
    if not any(param in sharded for param in own.values()):
        return True
    for name, param in own.items():
        is_cast = dtype is not None and param.dtype in FLOAT_DTYPES and param.dtype != dtype
        if is_cast and not param.requires_grad and (name == "weight" or is_packed(param)):
            raise TypeError(
                f"{type(module).__name__}.{name} is quantized and stored as {param.dtype}, and "
                f"sharding would cast it to {dtype}. Store it as {dtype}, or use DDP."
            )
    return False


def _buffer_dtype(module: nn.Module, buffer: Tensor, target: torch.dtype) -> torch.dtype:
    if target not in HALF_DTYPES:
        return target
    if isinstance(module, internals.BatchNorm):
        return target if module.affine else torch.float32
    return buffer.dtype if buffer.dtype in HALF_DTYPES else torch.float32


def _convert(tensor: Tensor, dtype: torch.dtype) -> None:
    if tensor.dtype == dtype:
        return
    grad = tensor.grad if tensor.is_leaf else None
    if grad is not None:
        tensor.grad = None
    tensor.data = tensor.data.to(dtype)
    if grad is not None:
        tensor.grad = grad.detach().to(getattr(tensor, "grad_dtype", None) or dtype)


def _kept(models: Sequence[nn.Module], keep_fp32: Sequence[Selector]) -> set[nn.Module]:
    """The modules that it names, and everything inside them."""
    named, kept = selectors.named_modules(models), set[nn.Module]()
    for selector in selectors.listed(keep_fp32):
        for module in selectors.select("keep_fp32", selector, named):
            _check_hookable(module)
            kept.update(module.modules())
    return kept


def _check_hookable(module: nn.Module) -> None:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            "amp needs forward hooks, which a TorchScript module does not take. Pass the module "
            "from before torch.jit.script or torch.jit.trace; torch.compile works."
        )


def _check_convertible(
    module: nn.Module, name: str, tensor: Tensor, dtype: torch.dtype | None
) -> None:
    where = f"{type(module).__name__}.{name}"
    if nn.parameter.is_lazy(tensor):
        raise RuntimeError(
            f"{where} is lazy and has no shape yet. Run one batch through the model before "
            "building the optimizer and calling amp.initialize."
        )
    if dtype not in (None, tensor.dtype) and internals.is_wrapper_subclass(tensor):
        raise TypeError(
            f"{where} is a {type(tensor).__name__}, which cannot become {dtype} in place. Use O1, "
            "or call amp.initialize before distributing the model."
        )
