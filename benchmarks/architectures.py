"""Real architectures from transformers, with random weights and a batch. On a CPU they shrink."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]  # the model's arguments, labels included
# Takes transformers, and how many times the tiniest size it is to be; 0 is the real one.
Build = Callable[[Any, int], tuple[nn.Module, Batch]]


def _tokens(words: int, rows: int, length: int, tiny: int) -> Batch:
    ids = torch.randint(words, (2, 16 * tiny**2) if tiny else (rows, length))
    return {"input_ids": ids, "labels": ids}


def gpt2(hf: Any, tiny: int) -> tuple[nn.Module, Batch]:
    size = {"n_layer": tiny, "n_embd": 48 * tiny} if tiny else {}
    config = hf.GPT2Config(vocab_size=256 if tiny else 50304, use_cache=False, **size)
    return hf.GPT2LMHeadModel(config), _tokens(config.vocab_size, 8, 1024, tiny)


def bert(hf: Any, tiny: int) -> tuple[nn.Module, Batch]:
    size = {"num_hidden_layers": tiny, "hidden_size": 48 * tiny, "intermediate_size": 192 * tiny}
    config = hf.BertConfig(**size | {"vocab_size": 256} if tiny else {})
    batch = _tokens(config.vocab_size, 32, 128, tiny)
    return hf.BertForSequenceClassification(config), batch | {"labels": batch["labels"][:, 0] % 2}


def resnet50(hf: Any, tiny: int) -> tuple[nn.Module, Batch]:
    size = {"depths": [1, 1], "hidden_sizes": [16, 32], "embedding_size": 8}
    model = hf.ResNetForImageClassification(
        hf.ResNetConfig(num_labels=1000, **size if tiny == 1 else {})
    )
    rows, side = (2, 32 * tiny) if tiny else (128, 224)
    images = torch.randn(rows, 3, side, side).contiguous(memory_format=torch.channels_last)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (rows,))}
    return model.to(memory_format=torch.channels_last), batch


def llama(hf: Any, tiny: int) -> tuple[nn.Module, Batch]:
    """1.1 billion parameters."""
    words, width, layers = (256, 64 * tiny, tiny) if tiny else (32000, 2048, 16)
    config = hf.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _tokens(words, 4, 1024, tiny)


MODELS: dict[str, Build] = {make.__name__: make for make in (gpt2, bert, resnet50, llama)}


def build(name: str, device: torch.device, tiny: int = 1) -> tuple[nn.Module, Batch]:
    """The same weights and batch on every call."""
    import transformers

    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    with device:
        model, batch = MODELS[name](transformers, tiny if device.type == "cpu" else 0)
    return model.train(), batch
