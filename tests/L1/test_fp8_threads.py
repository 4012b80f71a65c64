"""The CUDA threads of the cast to fp8, on the host under ASan and UBSan."""

import os

from tests.L1.test_native import FLAGS, pytestmark, run, tool  # noqa: F401


def test_they_stay_in_bounds_and_round_to_nearest(tmp_path):
    checks = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Og", "-Icsrc"]
    program = tmp_path / "program"
    run(tool("g++", "g++"), *FLAGS, *checks, "tests/native/fp8_on_host.cpp", "-o", program)
    assert run(program, env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}) == ["ok"] * 6
