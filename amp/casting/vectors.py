"""The small parameters that opt_level="auto" leaves in fp32."""

from collections.abc import Sequence

from torch import Tensor, nn


def loose_vectors(modules: Sequence[nn.Module]) -> set[Tensor]:
    """The vectors and scalars that belong to no layer with a matrix, and to no norm.

    They are frequencies, decay rates and temperatures, which autocast never rounds. In bf16, a
    frequency of 16 can be 0.4 radians off after one unit of time. A model with nothing else has
    none: its vectors are its weights.
    """
    loose, in_layers, has_matrix = set[Tensor](), set[Tensor](), False
    for module in modules:
        own = list(module.parameters(recurse=False))
        is_layer = any(_is_matrix(param, module) for param in own)
        is_norm = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
        (in_layers if is_layer or is_norm else loose).update(own)
        has_matrix |= is_layer
    return loose - in_layers if has_matrix else set()


def _is_matrix(param: Tensor, module: nn.Module) -> bool:
    """A model's own (1, n) is a vector, but that of `nn.Linear(n, 1)` is not."""
    if nn.parameter.is_lazy(param):
        return True
    is_torchs = any(kind.__module__.startswith("torch.nn") for kind in _layer_classes(module))
    return sum(is_torchs or size > 1 for size in param.shape) > 1


def _layer_classes(module: nn.Module) -> list[type]:
    holders = (nn.Module, nn.Sequential, nn.ParameterList, nn.ParameterDict)
    return [kind for kind in type(module).__mro__ if kind not in holders]
