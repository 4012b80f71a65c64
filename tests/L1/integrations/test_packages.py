"""The frameworks are optional, and a missing or old one gets an error that names the cure."""

import importlib
import subprocess
import sys
from importlib import metadata

import pytest


def test_amp_imports_no_framework():
    frameworks = {"accelerate", "lightning", "transformers"}
    code = f"import sys, amp, amp.integrations; print(sys.modules.keys() & {frameworks})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("found", [None, "0.9.1"])
@pytest.mark.parametrize(
    ("module", "package"),
    [
        ("accelerate", "accelerate"),
        ("transformers", "transformers"),
        ("transformers", "accelerate"),
    ],
)
def test_a_missing_or_old_package_is_named(module, package, found, monkeypatch):
    def version(name):
        if name == package and found is None:
            raise metadata.PackageNotFoundError(name)
        return found if name == package else "99.0.0"

    monkeypatch.setattr(metadata, "version", version)
    monkeypatch.delitem(sys.modules, f"amp.integrations.{module}", raising=False)
    problem = f"version {found} is installed" if found else "it is not installed"
    with pytest.raises(ImportError, match=rf"needs {package} .*{problem}.*amp-torch\[{module}\]"):
        importlib.import_module(f"amp.integrations.{module}")
