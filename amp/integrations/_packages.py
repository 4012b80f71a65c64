"""Says what to install when a framework is missing or too old."""

from __future__ import annotations

import re
from importlib import metadata


def require(package: str, oldest: str, extra: str) -> None:
    """`oldest` is the first version that has the hooks which amp uses; `extra` installs it."""
    try:
        found = metadata.version(package)
    except metadata.PackageNotFoundError:
        problem = "it is not installed"
    else:
        if _numbers(found) >= _numbers(oldest):
            return
        problem = f"version {found} is installed"
    raise ImportError(
        f"This integration needs {package} {oldest} or later, and {problem}. "
        f"Run: pip install 'amp-torch[{extra}]'"
    )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
