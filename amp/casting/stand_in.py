"""The object that takes a torch op's place."""

import functools
import pkgutil
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function

from amp.casting import exporting, routes
from amp.casting.operands import Args, Kwargs
from amp.casting.rules import Rules
from amp.casting.settings import settings
from amp.torch_internals import casting as internals


class StandIn:
    """Treats the calls of an op, and passes for that op in every other way.

    It is not a function because it has to equal the op. Tensor subclasses and torch itself keep
    tables of ops, some filled before amp.initialize and some after.
    """

    __slots__ = ()  # The native subclasses have a layout of their own.

    __wrapped__: Callable[..., Any]
    __qualname__: str
    _treat: Callable[[Args, Kwargs], Any]

    @internals.never_compile_alone
    def in_python(self, /, *args: Any, **kwargs: Any) -> Any:
        """Serves any call. A native subclass comes here with those that it cannot."""
        if not settings.installed:
            return self.__wrapped__(*args, **kwargs)
        # A subclass sees the call first, as under autocast, and may ask `func is F.linear`.
        values = (*args, *kwargs.values()) if kwargs else args
        if has_torch_function(values) and not (
            internals.knows_only_the_original(self.__wrapped__, values)
            or (exporting.needs_blocks() and not internals.has_foreign_class(values))
        ):
            return handle_torch_function(self, values, *args, **kwargs)
        return self._treat(args, kwargs)

    __call__ = in_python

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        # Not by reference, which would fail once the original is back in its place.
        return pkgutil.resolve_name, (f"{self.__module__}:{self.__qualname__}",)

    def __repr__(self) -> str:
        return f"<amp's {self.__module__}.{self.__qualname__}>"


class _Function(StandIn):
    pass


class _Method(StandIn):
    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)


@functools.cache
def _native_class(module: Any, is_method: bool) -> Any:
    return module.subclass(StandIn, is_method)


def _create(op: Callable[..., Any], rules: Rules | None, is_method: bool) -> StandIn:
    if (native := routes.native()) is None:
        return _Method() if is_method else _Function()
    route = None if rules is None else routes.route(native.module, rules)
    return _native_class(native.module, is_method)(op, native.router, route)


def stand_in(
    op: Callable[..., Any],
    treat: Callable[[Args, Kwargs], Any],
    path: str,
    name: str,
    rules: Rules | None = None,
) -> Callable[..., Any]:
    """For `op`, known as `path.name`. If `treat` follows `rules`, most calls can go round it."""
    is_method = path == "torch.Tensor"
    wrapper = _create(op, rules, is_method)
    vars(wrapper).update(
        __wrapped__=op,
        __module__="torch" if is_method else path,
        __name__=name,
        __qualname__=f"Tensor.{name}" if is_method else name,
        __doc__=op.__doc__,
        _treat=treat,
    )
    internals.teach_torchscript(wrapper, op)
    torch.compiler.allow_in_graph(wrapper)
    if is_method or not isinstance(op, FunctionType):
        return wrapper

    names = op.__code__.co_varnames[: op.__code__.co_argcount]

    # TorchScript compiles an op that torch wrote in Python only if it finds a function there.
    @functools.wraps(op)
    @internals.never_compile_alone
    def function(*args: Any, **kwargs: Any) -> Any:
        if len(args) == len(names) and names[-1:] == ("out",):
            return wrapper(*args[:-1], out=args[-1], **kwargs)  # It must not pass for an operand.
        return wrapper(*args, **kwargs)

    function.__module__, function.__name__, function.__qualname__ = path, name, name
    internals.teach_torchscript(function, op)
    return torch.compiler.allow_in_graph(function)
