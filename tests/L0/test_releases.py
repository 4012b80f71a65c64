"""What a release has stored opens whole, and trains on to the bits that the release gave."""

import io

import pytest
import torch

import amp
from tests.stored import runs

pytestmark = pytest.mark.filterwarnings("ignore:.*finite")


def stored(name):
    return torch.load(runs.folder_of(name) / f"{name}.pt", weights_only=True)


@pytest.mark.parametrize("name", runs.ONE_PROCESS)
def test_checkpoints(name):
    files, run = stored(name), runs.ONE_PROCESS[name]()
    run.load(files["checkpoint"])
    runs.assert_same(run.state(), stored(name)["checkpoint"])
    run.train(runs.AFTER)
    runs.assert_same(run.state(), files["later"])


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", runs.ONE_PROCESS)
def test_whole_pickles(name, saved_again):
    files, run = stored(name), runs.ONE_PROCESS[name]()
    pair = torch.load(io.BytesIO(bytes(files["pickle"].tolist())), weights_only=False)
    if saved_again:
        torch.save(pair, again := io.BytesIO())
        pair = torch.load(io.BytesIO(again.getvalue()), weights_only=False)
    run.model, run.optimizer = pair
    if run.door == "amp":
        amp.load_state_dict(files["checkpoint"]["amp"])
    run.train(runs.AFTER)
    runs.assert_same(run.state(), files["later"])


def test_a_pickle_of_the_first_release_brings_the_repairs_too():
    torch.load(io.BytesIO(bytes(stored("O3")["pickle"].tolist())), weights_only=False)
    table = torch.nn.Embedding(2, 2, dtype=torch.bfloat16)
    table(torch.zeros(4096, dtype=torch.long)).sum().backward()
    assert table.weight.grad[0].tolist() == [4096] * 2


def test_a_sharded_checkpoint_of_one_process():
    name = "O3-stochastic"
    torch.manual_seed(1)  # the seed of the rounding has to come from the checkpoint
    run = runs.ONE_PROCESS[name]()
    assert amp.load_sharded(runs.folder_of(name) / name, run.model, run.optimizer) == name
    run.train(runs.AFTER)
    runs.assert_same(run.state(), stored(name)["later"])
