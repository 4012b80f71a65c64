"""Finds the modules that an argument names: by themselves, by class, or by a pattern."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from amp.torch_internals import casting as internals

Selector = nn.Module | type | str
Named = list[tuple[str, nn.Module]]


def named_modules(models: Sequence[nn.Module]) -> Named:
    """A module that is in several places comes under each of its names."""
    return [
        (internals.without_compile_prefix(name), module)
        for model in models
        for name, module in model.named_modules(remove_duplicate=False)
    ]


def listed(selectors: Selector | Sequence[Selector]) -> Sequence[Selector]:
    return [selectors] if isinstance(selectors, (nn.Module, type, str)) else selectors


def describe(selector: Selector) -> str:
    return repr(f"this {type(selector).__name__}" if isinstance(selector, nn.Module) else selector)


def select(argument: str, selector: Selector, named: Named) -> list[nn.Module]:
    """Raises if there are none."""
    if matches := list(_matches(argument, selector, named)):
        return matches
    examples = ", ".join([repr(name) for name, _ in named if name][:5]) or "none"
    raise ValueError(
        f"{argument}: {describe(selector)} selects no module of the model. A pattern must match a "
        f"whole name from model.named_modules(), with * as a wildcard. Names: {examples}."
    )


def _matches(argument: str, selector: Selector, named: Named) -> Iterator[nn.Module]:
    if isinstance(selector, str):
        return (module for name, module in named if fnmatchcase(name, selector))
    if isinstance(selector, nn.Module):
        return (module for _, module in named if module is selector)
    if isinstance(selector, type) and issubclass(selector, nn.Module):
        return (module for _, module in named if isinstance(module, selector))
    raise TypeError(
        f"{argument} takes modules, module classes and name patterns such as 'blocks.*.norm', "
        f"not a {type(selector).__name__}."
    )
