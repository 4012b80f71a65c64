"""Lightning ships the same classes twice: in `lightning`, and in `pytorch_lightning`."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from amp.integrations._packages import require

_MODULES = {"lightning": "lightning.pytorch", "pytorch-lightning": "pytorch_lightning"}
_ROOTS = ("lightning", "pytorch_lightning", "lightning_fabric")


def _installed() -> list[Any]:
    """All of them, since the user's own import may come after ours."""
    found, errors = [], []
    for package, module in _MODULES.items():
        try:
            require(package, "2.6", "lightning")
        except ImportError as error:
            errors.append(error)
        else:
            found.append(import_module(module))
    if not found:
        raise errors[0]
    return found


_PACKAGES = _installed()
PRECISIONS = [package.plugins.Precision for package in _PACKAGES]


def package_of(module: Any) -> Any:
    """Of a LightningModule."""
    return next(each for each in _PACKAGES if isinstance(module, each.LightningModule))


def is_a(value: Any, name: str) -> bool:
    """`isinstance`, for Lightning's class of this name in any of its packages."""
    kinds = (kind for kind in type(value).__mro__ if kind.__name__ == name)
    return any(kind.__module__.partition(".")[0] in _ROOTS for kind in kinds)
