"""The frameworks' checkpoints of a release resume to the bits that it gave."""

import pytest
import torch

from tests.L1.integrations.hugging_face import isolated
from tests.stored import frameworks, runs


@pytest.mark.filterwarnings("ignore:.*finite")
@pytest.mark.parametrize("name", frameworks.RUNS)
def test_checkpoints(name):
    folder = runs.folder_of(name)
    with isolated():
        resumed = frameworks.RUNS[name](folder / name, resumes=True)
    runs.assert_same(resumed, torch.load(folder / f"{name}.pt", weights_only=True))
