"""Private torch names stay in amp.torch_internals, and still mean what we take them to."""

import ast
import importlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils import _foreach_utils

import amp
from amp.torch_internals import optimizers, tensors
from tests.rig import rig, train_step


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute):
            path = ast.unparse(node).split(".")
            on_torch = path[0] in ("torch", "Tensor", "nn", "F", "dist")
            if (on_torch and is_private(node.attr)) or node.attr in ("_version", "_parameters"):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "torch":
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
            yield from filter(is_private, names)


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_private_names_are_in_one_place():
    assert sorted(private_names("from torch._C import x\ny._version")) == ["_C", "y._version"]
    files = [p for p in Path(amp.__file__).parent.rglob("*.py") if "torch_internals" not in p.parts]
    found = {path.name: names for path in files if (names := [*private_names(path.read_text())])}
    assert found == {}


def test_versions_views_and_storage_users():
    base = torch.zeros(4)
    storage = base.untyped_storage()
    alone = tensors.storage_users(tensors.storage_handle(storage))
    view = base[:2].add_(1)
    assert tensors.storage_users(tensors.storage_handle(storage)) == alone + 1
    assert (tensors.version_of(base), tensors.is_view(view), tensors.is_view(base)) == (
        1,
        True,
        False,
    )


def test_an_optimizers_own_step_takes_torchs_multi_tensor_path(monkeypatch):
    # torch chooses it by the parameters' exact class, and on its own only for accelerators.
    for module in (importlib.import_module("torch.optim.optimizer"), _foreach_utils):
        monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    model, optimizer = rig("O2", make=torch.optim.RMSprop)
    with mock.patch.object(torch, "_foreach_addcdiv_", wraps=torch._foreach_addcdiv_) as op:
        train_step(model, optimizer)
    assert op.call_count == 1
    assert model.weight.item() == pytest.approx(1 - 0.25 * 10, abs=1e-2)


def test_scheduler_wrappers_and_step_hooks_are_recognised():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    assert not optimizers.is_scheduler_wrapper(optimizer.step)
    assert not optimizers.has_step_hooks(optimizer)
    torch.optim.lr_scheduler.ConstantLR(optimizer)
    optimizer.register_step_post_hook(print)
    assert optimizers.is_scheduler_wrapper(optimizer.step)
    assert optimizers.has_step_hooks(optimizer)


def test_a_transformed_forward_is_not_ordinary():
    seen, module = [], nn.Identity()
    module.register_forward_pre_hook(lambda m, _: seen.append(optimizers.is_ordinary_forward(m)))
    module(torch.ones(1))
    torch.vmap(module)(torch.ones(1))
    assert seen == [True, False]


def test_subclass_overrides_can_be_ignored():
    class Tagged(torch.Tensor):
        pass

    tagged = torch.ones(1).as_subclass(Tagged)
    assert type(tensors.ignoring_subclasses(torch.neg)(tagged)) is torch.Tensor
    assert type(torch.neg(tagged)) is Tagged
