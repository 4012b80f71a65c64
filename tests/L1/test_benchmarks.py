"""The suites of real architectures and of the reference run, at a tiny size. No time is judged."""

import pytest
import torch
import transformers  # noqa: F401 (beside a GPU, this file is left out where it is missing)

from benchmarks import __main__ as command
from benchmarks import architectures, models, reference

CPU = torch.device("cpu")


def test_the_command_gives_time_and_memory_of_every_model(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "STEPS_IN_A_ROW", 1)
    arguments = ["--only", "model_steps", "--modes", "eager", "--quick", "--out", str(tmp_path)]
    command.main([*arguments, "--recipes", "O2", "--threads", str(torch.get_num_threads())])
    lines = (tmp_path / "results.md").read_text(encoding="utf-8").splitlines()[4:]
    rows = [line.strip("| ").split(" | ") for line in lines]
    assert [row[:2] for row in rows] == [
        [f"{name} (tiny), eager, O2", f"{measure} / autocast"]
        for name in architectures.MODELS
        for measure in ("time", "peak memory")
    ]
    assert all(float(row[2]) > 0 for row in rows)


def test_every_recipe_runs_and_the_rival_on_an_unpatched_torch(monkeypatch):
    stock, seen, rival = torch.nn.functional.linear, [], models.autocast

    def watched(model):
        seen.append(torch.nn.functional.linear is stock)
        return rival(model)

    monkeypatch.setattr(models, "autocast", watched)
    results = list(models.model_steps(CPU, 1, ["bert"], modes=["eager"]))
    assert len(results) == 2 * len(models.RECIPES)
    results = list(models.model_steps(CPU, 1, ["llama", "llama"], ["O1"], ["eager"]))
    assert (len(results), seen) == (4, [True] * 3)


def test_a_run_that_diverged_gives_no_figure(monkeypatch):
    monkeypatch.setattr(models, "LR", 1e30)
    with pytest.raises(RuntimeError, match="loss is nan"):
        models.alone("diverged", "llama", models.autocast, "eager", CPU, 1)


def test_on_a_cpu_the_models_run_only_by_name():
    assert set(command.SUITES) - set(command.default_suites(CPU)) == {"model_steps"}
    assert command.default_suites(torch.device("cuda")) == list(command.SUITES)


def test_the_reference_suites_run(monkeypatch):
    monkeypatch.setattr(reference, "SHAPES", {"tiny": [(4, 3), (5,)]})
    monkeypatch.setattr(reference.whole_step, "MODELS", {})
    results = [result for suite in reference.SUITES for result in suite(CPU, 1)]
    assert len(results) == len(reference.RECIPES) * len(reference.OPTIMIZERS) + 2
    assert all(result.median > 0 for result in results)
