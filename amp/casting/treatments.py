"""What happens in a call of a wrapped op: the lists or else a repair, then widening."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from amp.casting import (
    auto,
    concerns,
    exporting,
    flags,
    inputs,
    lookups,
    norms,
    operands,
    repairs,
    sums,
    widening,
)
from amp.casting.operands import Args, Kwargs
from amp.casting.rules import rules_of
from amp.casting.settings import HALF_DTYPES, settings
from amp.torch_internals import casting as internals


def treatment(name: str, op: Callable[..., Any]) -> Callable[[Args, Kwargs], Any]:
    if rules_of(name).assigns:
        return lambda args, _: op(args[0], args[1], repairs.fit_assigned(args[0], args[2]))
    return _Treatment(name, op).call


class _Treatment:
    def __init__(self, name: str, op: Callable[..., Any]) -> None:
        self.name, self.rules = name, rules_of(name)
        self.op = exporting.protecting(op) if self.rules.autocasts else op

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        recorded = exporting.is_inside_auto()
        if not ((recorded or auto.is_inside()) and (tensors := operands.find(args, kwargs))):
            return self._follow_rules(args, kwargs, None)
        first, rules = tensors[0], self.rules
        half = exporting.recorded_half(first.device.type) if recorded else auto.half_for(first)
        if rules.angle and half is not None:
            inputs.look_at_angles(first)
        if half is None and (rules.half or (rules.fp32 and auto.asks_for_fp32(first))):
            args, kwargs = auto.as_in_fp32_block(args, kwargs, tensors)
        with exporting.uncast(first) if recorded else internals.without_autocast():
            return self._follow_rules(args, kwargs, half)

    def _follow_rules(self, args: Args, kwargs: Kwargs, half: torch.dtype | None) -> Any:
        rules = self.rules
        if rules.numbers is not None:
            fit = repairs.saturate if rules.numbers == "fill" else repairs.fit_bound
            args, kwargs = repairs.fit_numbers(self.name, args, kwargs, fit)
        if kwargs and kwargs.get("out") is not None:
            return self._call_with_out(args, kwargs)
        tensors = operands.find(args, kwargs)
        dtypes = {tensor.dtype for tensor in tensors}
        if rules.ignores(dtypes):
            return self.op(*args, **kwargs)
        if rules.in_place_fp32:
            wide_args, wide_kwargs = operands.convert(args, kwargs, Tensor.float)
            return args[0].copy_(self.op(*wide_args, **wide_kwargs))

        if settings.list_devices:
            half = flags.list_dtype(tensors[0])
        if half is not None and rules.banned and settings.ban:
            raise NotImplementedError(_ban_message(self.name))
        if rules.is_listed_fp32(half):
            return self._call_in_fp32(args, kwargs, tensors)
        if rules.running_norm:
            args, kwargs = repairs.match_running_norm(args, kwargs)
            if tensors[0].is_cpu and rules.cpu_form(operands.widest(operands.find(args, kwargs))):
                return norms.run(self.name, self.op, args, kwargs)
            return self.op(*args, **kwargs)

        if (rules.product or rules.leader) and (weight := operands.packed(tensors)) is not None:
            # Its class does the op, on what it holds. Only the others can follow.
            args, kwargs = operands.cast(args, kwargs, weight.dtype, self.name)
            with internals.without_autocast():
                return self.op(*args, **kwargs)
        if rules.draws:
            drawn = self.op(*args, **kwargs)
            repairs.keep_positive(tensors[0])
            return drawn
        narrows = half is not None and rules.half and torch.float32 in dtypes
        if narrows and concerns.is_outer_product(self.name, args, kwargs, tensors):
            args, kwargs = operands.cast(args, kwargs, torch.float32, self.name)
            with internals.without_autocast():
                return self.op(*args, **kwargs)

        dtype = self._target(args, kwargs, tensors, dtypes, half)
        if dtype is None:
            return self.op(*args, **kwargs)
        if dtypes != {dtype}:
            if rules.mask is not None:
                args, kwargs = repairs.fit_mask(args, kwargs, rules.mask, dtype)
            args, kwargs = operands.cast(args, kwargs, dtype, self.name)
            tensors = operands.find(args, kwargs)
        return self._compute(args, kwargs, tensors, dtype)

    def _compute(
        self, args: Args, kwargs: Kwargs, tensors: list[Tensor], dtype: torch.dtype
    ) -> Any:
        """With all operands in `dtype`, make up for what torch's kernel would do badly."""
        rules = self.rules
        if _names_dtype(args, kwargs) or any(map(internals.is_opaque, tensors)):
            return self.op(*args, **kwargs)
        form = rules.cpu_form(dtype) if tensors[0].is_cpu else None
        if not concerns.is_harmless(rules.concern, args, kwargs):
            if dtype in rules.fp32_inside:
                run = sums.add if self.name.startswith("index_add") else widening.run
                return run(self.name, self.op, args, kwargs, tensors)
            if rules.reads and dtype in HALF_DTYPES and form is None:
                return sums.read(self.name, self.op, args, kwargs, tensors)
        if rules.grouped and dtype in HALF_DTYPES:
            return widening.run_grouped(self.name, self.op, args, kwargs, tensors)
        if rules.bag and dtype is torch.bfloat16 and lookups.trains_sample_weights(args, kwargs):
            return lookups.run_weighted_bag(self.op, args, kwargs)
        if form == "lookup":
            return lookups.run(self.name, self.op, args, kwargs)
        if form == "norm":
            return norms.run(self.name, self.op, args, kwargs)
        if form == "wide" or (form and widening.pays_off(rules.attention, tensors)):
            return widening.run(self.name, self.op, args, kwargs, tensors)
        if rules.recurrent and tensors[0].is_cuda and not kwargs:
            args = repairs.compact_rnn_weights(self.name, args)
        return self.op(*args, **kwargs)

    def _target(
        self,
        args: Args,
        kwargs: Kwargs,
        tensors: list[Tensor],
        dtypes: set[torch.dtype],
        half: torch.dtype | None,
    ) -> torch.dtype | None:
        """What the rules say, but for the exceptions that take more than dtypes to see."""
        rules = self.rules
        if rules.product and any(map(operands.is_sparse, tensors)):
            return torch.float32  # Few sparse kernels exist in half.
        if rules.always_fp32 and kwargs.get("dtype") in HALF_DTYPES:
            return None
        if rules.grouped and len(dtypes) == 1:
            (own,) = dtypes
            if own in HALF_DTYPES or _names_dtype(args, kwargs):
                return own  # Its fast kernel is for bf16 alone, and `out_dtype` has to match.
        has_scalar_weight = rules.lerp and len(tensors) == 3 and tensors[2].dim() == 0
        if has_scalar_weight and tensors[0].dtype is tensors[1].dtype:
            return None  # torch takes it in any dtype, and 0.9999 would be 1 in half.
        if half is not None and rules.einsum and not concerns.contracts(args[0]):
            half = None
        # A recurrent layer's weights come last.
        leader = operands.get(args, kwargs, rules.leader) if rules.leader else tensors[-1]
        dtype = getattr(leader, "dtype", None)
        return rules.target(dtypes, dtype if dtype in operands.CASTABLE else None, half)

    def _call_in_fp32(self, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> Any:
        if _names_dtype(args, kwargs):
            return self.op(*args, **kwargs)
        if self.rules.takes_dtype and (len(args) < 3 or args[2] is not None):
            if settings.verbose:
                operands.log_cast(tensors[0].dtype, torch.float32, self.name)
            return self.op(*args, **{**kwargs, "dtype": torch.float32})
        args, kwargs = operands.cast(args, kwargs, torch.float32, self.name)
        return self.op(*args, **kwargs)

    def _call_with_out(self, args: Args, kwargs: Kwargs) -> Any:
        """`out` fixes the dtype. Where torch cannot write it directly, compute apart and copy."""
        out = kwargs["out"]
        targets = (out,) if isinstance(out, Tensor) else out
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        dtypes = {tensor.dtype for tensor in operands.find(args, rest)}
        written = {tensor.dtype for tensor in operands.find(targets, {})}
        mixed = bool(dtypes and written) and len(dtypes | written) > 1
        needs_fp32 = self.rules.always_fp32 or self.rules.no_cpu_kernel
        no_kernel = needs_fp32 and not dtypes <= {torch.float32}
        if not concerns.is_harmless(self.rules.concern, args, kwargs):
            no_kernel |= not dtypes.isdisjoint(self.rules.fp32_inside)
        if not (mixed or no_kernel) or _names_dtype(args, kwargs):
            return self.op(*args, **kwargs)
        args, rest = operands.cast(args, rest, torch.float32, self.name)
        with flags.disable_casts():
            result = self.call(args, rest)
        if isinstance(out, Tensor):
            return _write(out, result)
        return type(result)([_write(*pair) for pair in zip(out, result, strict=True)])


def _write(out: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"A {result.dtype} result cannot be written to out= of {out.dtype}.")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _names_dtype(args: Args, kwargs: Kwargs) -> bool:
    """Whether the caller chose the result's dtype."""
    return any(type(value) is torch.dtype for value in (*args, *kwargs.values()))


def _ban_message(name: str) -> str:
    if name == "binary_cross_entropy":
        advice = "Use binary_cross_entropy_with_logits, or amp.init(allow_banned=True)."
    else:
        advice = f"Use {name.rstrip('_')}, which runs in fp32."
    return f"amp.init() does not allow {name} on half tensors, where it is unsafe. {advice}"
