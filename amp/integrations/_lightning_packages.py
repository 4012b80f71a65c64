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


def package_of(owner: Any) -> Any:
    """Of a LightningModule or a callback."""
    return next(p for p in _PACKAGES if isinstance(owner, p.LightningModule | p.Callback))


def is_a(value: Any, name: str) -> bool:
    """`isinstance`, for Lightning's class of this name in any of its packages."""
    kinds = (kind for kind in type(value).__mro__ if kind.__name__ == name)
    return any(kind.__module__.partition(".")[0] in _ROOTS for kind in kinds)


def overrides(owner: Any, hook: str) -> bool:
    """Whether a module or a callback has a `hook` of its own."""
    if not hasattr(owner, hook):
        return False
    return package_of(owner).utilities.model_helpers.is_overridden(hook, owner)
