"""`make test-gpu`'s runner, with a script in place of Python and of compute-sanitizer."""

import os
import select
from types import SimpleNamespace

import pytest

from tests import gpu

STAND_IN = """#!/bin/sh
echo "arch=$TORCH_CUDA_ARCH_LIST $*" >> "$LOG"
case "$*" in *"$FAILS"*) exit 3 ;; *get_device_capability*) echo 9.0 ;; esac
"""
# Something that only this part's command holds.
MARKS = {
    "build": "build_ext",
    "self-check": "k.backend",
    "tests": "tests/L1",
    "memcheck": "memcheck",
    "racecheck": "racecheck",
    "benchmark": "benchmarks",
}


def outcomes(capfd):
    lines = capfd.readouterr().out.partition("== summary\n")[2].splitlines()
    return {line.split()[0]: line.partition(" s  ")[2] for line in lines}


@pytest.mark.parametrize("failing", [None, *MARKS])
def test_every_part_runs_and_any_failure_fails_the_whole(failing, tmp_path, monkeypatch, capfd):
    for name in ("stand-in", "compute-sanitizer"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("LOG", str(tmp_path / "log"))
    monkeypatch.setenv("FAILS", MARKS.get(failing, "nothing"))

    assert gpu.run_all(gpu.parts("stand-in"), 570) == (failing is not None)
    assert outcomes(capfd) == {
        name: "FAILED with status 3" if name == failing else "passed" for name in MARKS
    }
    calls = (tmp_path / "log").read_text().splitlines()[1:]
    assert all(mark in call for mark, call in zip(MARKS.values(), calls, strict=True))
    assert calls[0].startswith("arch=9.0 ")


def test_a_part_that_hangs_is_ended_with_its_children(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    try:
        with pipe.open("w"):
            assert "out of time" in gpu.run_one(f"sleep 120 > {pipe} & wait", 0.5)
        assert select.select([reader], [], [], 60)[0]  # ready once no process holds the other end
    finally:
        os.close(reader)


def test_a_part_that_hangs_leaves_time_for_the_others(monkeypatch, capfd):
    clock, allowed = [0.0], []

    def hang(command, seconds):
        allowed.append(seconds)
        clock[0] += seconds
        return "FAILED"

    monkeypatch.setattr(gpu, "run_one", hang)
    monkeypatch.setattr(gpu, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    assert gpu.run_all(gpu.parts("python"), 600) == 1
    assert allowed == [350, 50, 50, 50, 50, 50]
    assert list(outcomes(capfd)) == list(MARKS)


@pytest.mark.parametrize("installed", [False, True])
def test_workers_are_used_where_xdist_is_installed(installed, monkeypatch):
    monkeypatch.setattr(gpu.importlib.util, "find_spec", lambda name: installed)
    assert ("--numprocesses" in gpu.parts("python")["tests"]) == installed
