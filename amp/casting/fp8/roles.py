"""Tells the linear layers whose rounding costs most: embeddings, heads and routers."""

import contextlib
import re
from collections.abc import Iterator

from torch import nn

from amp.casting.selectors import named_modules

_UP_TO_BLOCK = re.compile(r".*\b\d+\.")
_EMBEDDING = re.compile(r"embed")
_HEAD = re.compile(r"(^|[._])(head|classifier|score|logits)(\.|$)")
# Blocks have layers of these names too.
_HEAD_IF_LAST = re.compile(r"(\D*\.)?(output|fc|decoder)")
_ROUTER = re.compile(r"router")
# A feed-forward block's gate is as wide as the block or wider.
_ROUTER_IF_NARROW = re.compile(r"(^|[._])(gate|gating|wg)(\.|$)")


def roles(model: nn.Module) -> dict[nn.Module, str]:
    layers = [(name, m) for name, m in named_modules([model]) if isinstance(m, nn.Linear)]
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    tied = {id(weight) for table in tables for weight in table.parameters()}
    heads = set(_declared_heads(model))
    if len(layers) > 1:
        name, last = layers[-1]
        ends_a_sequence = isinstance(model, nn.Sequential) and "." not in name
        gives_words = any(table.num_embeddings == last.out_features for table in tables)
        if ends_a_sequence or gives_words or _HEAD_IF_LAST.fullmatch(name):
            heads.add(last)

    found: dict[nn.Module, str] = {}
    for path, layer in layers:
        name = _UP_TO_BLOCK.sub("", path)  # a wrapper may call the whole model its classifier
        is_narrow = layer.out_features < layer.in_features
        if layer in heads or _HEAD.search(name) or not tied.isdisjoint(map(id, layer.parameters())):
            found[layer] = "a head"
        elif _ROUTER.search(name) or (is_narrow and _ROUTER_IF_NARROW.search(name)):
            found[layer] = "a router"
        elif _EMBEDDING.search(name):
            found[layer] = "an embedding"
    return found


def _declared_heads(model: nn.Module) -> Iterator[nn.Module]:
    """As transformers' models name theirs."""
    for module in model.modules():
        if declare := getattr(type(module), "get_output_embeddings", None):
            with contextlib.suppress(AttributeError, NotImplementedError):
                if isinstance(head := declare(module), nn.Module):
                    yield from head.modules()
