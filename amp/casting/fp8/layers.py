"""The forward that a linear layer gets in the place of its class's. It decides for each call."""

import math
import weakref
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from amp import kernels
from amp.casting import auto, flags, hooks
from amp.casting.fp8 import devices, linear
from amp.casting.operands import CASTABLE, Args
from amp.casting.settings import HALF_DTYPES, settings
from amp.kernels import fp8_memos
from amp.kernels.extensions import PLAIN_TYPES
from amp.torch_internals import casting as internals
from amp.torch_internals.fp8 import GATHERS_WEIGHTS, is_watched

STOCK_FORWARD = nn.Linear.forward


class Forward:
    """It does not keep its module alive, and a copy of the module gets one of its own."""

    def __init__(self, module: nn.Linear, least_tokens: float, emulates: bool) -> None:
        shape = module.out_features, module.in_features
        self.__setstate__((module, shape, least_tokens, emulates))

    def __getstate__(self) -> tuple[Any, ...]:
        return self.module(), self.shape, self.least_tokens, self.emulates

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        module, self.shape, self.least_tokens, self.emulates = state
        self.module = weakref.ref(module)
        self.listeners: OrderedDict[int, linear.Listener] = OrderedDict()
        self._memo = fp8_memos.WeightMemo()
        self._native_on: torch.device | None = None  # where the last call found our kernels
        _living.add(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module: Any = self.module()
        if type(module).forward is not STOCK_FORWARD:  # its class has been changed or patched since
            return type(module).forward(module, *args, **kwargs)
        return self._run(module, *args, **kwargs)

    def _run(self, module: Any, input: Tensor) -> Tensor:
        weight, bias, width = module.weight, module.bias, self.shape[1]
        # What has the wrong width gets torch's error.
        is_large = input.numel() >= self.least_tokens * width and input.size(-1) == width
        dtype = _half_dtype(input, weight) if is_large else None
        compiles = torch.compiler.is_dynamo_compiling()
        watched = not compiles and is_watched()
        if dtype is None or not self._can_take(input, weight, compiles, watched):
            return F.linear(input, weight, bias)
        has_grad, gathered = torch.is_grad_enabled(), GATHERS_WEIGHTS in module.__dict__
        if compiles:
            call = dtype, has_grad, gathered, False, None, None
            return linear.Linear.apply(input, weight, bias, call)
        native, self._memo.is_training = self._native_on is not None, module.training
        # A selective checkpoint counts the ops that it sees, so both its runs must make every cast.
        memo = self._memo if native and not watched else None
        eager = dtype, has_grad, gathered, native, memo, self.listeners
        return linear.apply_eagerly(input, weight, bias, eager)

    def _can_take(self, x: Tensor, weight: Tensor, compiles: bool, watched: bool) -> bool:
        device = x.device
        if (compiles or device != self._native_on) and not self._runs_on(device, compiles):
            return False
        if device != weight.device:
            return False  # so that it gets torch's error
        if weight.shape != self.shape:
            return devices.stays_in_half("a weight has changed its shape; call initialize again")
        is_traced = _is_exporting() if compiles else watched and not internals.has_values(x)
        if is_traced or x.layout != torch.strided:
            return devices.stays_in_half("an input is not dense, or is traced, mapped or exported")
        if type(x) not in PLAIN_TYPES or type(weight) not in PLAIN_TYPES or x.is_nested:
            return devices.stays_in_half("an operand is nested, or of a tensor subclass")
        return True

    def _runs_on(self, device: torch.device, compiles: bool) -> bool:
        if not (self.emulates or devices.serves(device)):
            return False
        if compiles:
            return True
        self._native_on = None if kernels.backend(device) == "torch" else device
        if self._native_on is None and self.least_tokens > 1:
            return devices.stays_in_half("without amp's native kernels, eager fp8 is the slower")
        return True

    def retire(self) -> None:
        """Another library may have wrapped it, and would go on calling it."""
        self.least_tokens = math.inf
        self._memo.drop()
        _living.discard(self)
        if (own := vars(self.module())).get("forward") is self:
            del own["forward"]


_living: weakref.WeakSet[Forward] = weakref.WeakSet()


def forwards_of(modules: Iterable[nn.Module | None]) -> dict[nn.Module, Forward]:
    found = {forward.module(): forward for forward in _living}
    return {m: found[m] for m in modules if m is not None and m in found}


@internals.run_while_tracing  # traced by torch 2.11, it is true under torch.compile too
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


def _half_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The dtype in which torch's linear would run here and now, if that is a half one."""
    if x.dtype not in CASTABLE or weight.dtype not in CASTABLE:
        return None
    listed = flags.list_dtype(x) if settings.list_devices else None
    if listed is not None:
        return listed if listed in HALF_DTYPES else None
    if (half := auto.half_for(x)) is not None or auto.is_inside():
        return half
    return weight.dtype if weight.dtype in HALF_DTYPES else None


class RefuseClones(hooks.Hooks):
    """On a layer. A shallow copy shares its `Forward`, which would take the original's weights."""

    def attach(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self.look)

    def look(self, module: nn.Module, args: Args) -> None:
        forward = module.__dict__.get("forward")
        if isinstance(forward, Forward) and forward.module() is not module:
            raise RuntimeError(
                "This is a shallow copy of an fp8 layer, and would use the original's weights. Use "
                "copy.deepcopy or torch.func.functional_call, and DistributedDataParallel in the "
                "place of nn.DataParallel."
            )


class DropInput(hooks.Hooks):
    """On the model: once its forward has ended, no layer is left to share an input."""

    @internals.never_compile_alone
    def after(self, module: nn.Module, args: Args, output: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            fp8_memos.latest_input.drop()
