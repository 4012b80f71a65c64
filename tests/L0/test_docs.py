import ast
import copy
import importlib.util
import re
from pathlib import Path

import pytest
import torch

import amp
from tests.rig import mlp, start

ROOT = Path(__file__).parents[2]


def run_recipes(level):
    torch.manual_seed(0)
    model = mlp(batch_norm=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    names = {"torch": torch, "copy": copy, "model": model, "optimizer": optimizer}
    names |= {"amp": amp, "batch": torch.randn(8, 8)}
    names["loss_of"] = lambda model, batch: model(batch).float().square().mean()
    start(model, optimizer, level, num_losses=2, loss_scale=1.0 if level == "O0" else 256.0)
    text = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(code, names)
    return names["average"].state_dict()


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_the_recipes_follow_fp32(level):
    torch.testing.assert_close(run_recipes(level), run_recipes("O0"), rtol=0, atol=1e-3)


def prose(page):
    return re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\((?!http)([^)#]+)", prose(page))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []


def test_the_public_names_are_those_that_the_reference_lists():
    text = (
        (ROOT / "docs/reference.md").read_text(encoding="utf-8").partition("## What is public")[2]
    )
    rows = re.findall(r"^\| `([\w.]+)` \| (.*) \|$", text, re.MULTILINE)
    assert len(rows) >= 4
    for module, names in rows:
        # From the source, since an integration cannot be imported without its framework.
        source = Path(importlib.util.find_spec(module).origin).read_text(encoding="utf-8")
        public = re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1]
        assert re.findall(r"`(\w+)`", names) == ast.literal_eval(public)
