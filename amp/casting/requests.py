"""What a transformers or diffusers model asks to keep in fp32, read as its own loader reads it."""

import re
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from amp.torch_internals.casting import without_compile_prefix

_LIST, _STRICT_LIST = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"


@dataclass
class Requests:
    modules: set[nn.Module] = field(default_factory=set)  # to be treated as keep_fp32's are
    tensors: dict[Tensor, str] = field(default_factory=dict)  # theirs and single ones, with names

    def without(self, sharded: Container[Tensor], kept: Container[nn.Module]) -> "Requests":
        """FSDP casts whole units, so what it shards cannot be spared unasked."""
        lost = {tensor for tensor in self.tensors if tensor in sharded}
        lost -= {p for module in self.modules if module in kept for p in module.parameters()}
        if lost:
            names = [name for tensor, name in self.tensors.items() if tensor in lost]
            warnings.warn(
                f"The model's {_LIST} asks for fp32 in {names[0]} and {len(names) - 1} more, but "
                "sharded weights are cast a whole unit at a time. To have it, call fully_shard on "
                "each of those modules too, and name them in amp.initialize's keep_fp32.",
                stacklevel=4,
            )
        return Requests(
            {module for module in self.modules if lost.isdisjoint(module.parameters())},
            {tensor: name for tensor, name in self.tensors.items() if tensor not in lost},
        )


def fp32_requests(models: Sequence[nn.Module], half: torch.dtype) -> Requests:
    """Of these models and of any inside them, for a run in `half`."""
    found = Requests()
    for owner in dict.fromkeys(module for model in models for module in model.modules()):
        if (matches := _matcher(owner, half)) is None:
            continue
        for path, module in owner.named_modules(remove_duplicate=False):
            own = dict(_own_tensors(module, path))
            named = {tensor: name for name, tensor in own.items() if matches(name)}
            found.tensors.update(named)
            # "gate.weight" means the router, but a block's "scale_shift_table" not the block.
            is_leaf = next(module.children(), None) is None
            weights = list(module.parameters(recurse=False))
            is_all_named = is_leaf and weights and all(weight in named for weight in weights)
            if is_all_named or (path and matches(path)):
                found.modules.add(module)
    return found


def _matcher(model: nn.Module, half: torch.dtype) -> Callable[[str], bool] | None:
    # From the instance or its class: a wrapper's __getattr__ would give those of what it wraps.
    names, strict = (
        vars(model).get(key, getattr(type(model), key, None)) for key in (_LIST, _STRICT_LIST)
    )
    if hasattr(type(model), _STRICT_LIST) or strict:
        # transformers searches for patterns, and means its first list for fp16 alone.
        patterns = _listed(strict) + (_listed(names) if half == torch.float16 else [])
        regex = "|".join(pattern.replace("*", ".*") for pattern in patterns)
    else:
        regex = "|".join(rf"(^|\.){re.escape(name)}(\.|$)" for name in _listed(names))
    if not regex:
        return None
    # peft moves an adapted layer to `base_layer`.
    return lambda name: bool(
        re.search(regex, without_compile_prefix(name).replace(".base_layer", ""))
    )


def _listed(names: object) -> list[str]:
    if isinstance(names, str):
        return [names]
    return list(names) if isinstance(names, list | tuple | set | frozenset) else []


def _own_tensors(module: nn.Module, path: str) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters(path, recurse=False)
    yield from module.named_buffers(path, recurse=False)
