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
        is_layer = any(nn.parameter.is_lazy(param) or param.dim() > 1 for param in own)
        is_norm = any("norm" in kind.__name__.lower() for kind in type(module).__mro__)
        (in_layers if is_layer or is_norm else loose).update(own)
        has_matrix |= is_layer
    return loose - in_layers if has_matrix else set()
