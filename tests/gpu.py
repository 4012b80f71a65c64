"""What `make test-gpu` runs: every part, whatever became of the others, and then a summary."""

from __future__ import annotations

import argparse
import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Mapping


def parts(python: str) -> dict[str, str]:
    """Shell commands, by name."""
    arch = f"""{python} -c "import torch; print(*torch.cuda.get_device_capability(), sep='.')" """
    build = f"AMP_STRICT_BUILD=1 TORCH_CUDA_ARCH_LIST=$arch {python} setup.py --quiet build_ext -i"
    ready = "import amp.kernels as k; assert k.backend('cuda') == 'cuda'"
    pytest = f"{python} -m pytest -q"
    # Each worker holds a CUDA context, so there is a limit to how many help.
    workers = "--numprocesses auto --maxprocesses 8 --dist worksteal"
    workers = workers if importlib.util.find_spec("xdist") else ""
    # torch's allocator would hide an overrun inside its own large blocks.
    sanitize = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1"
    sanitized = f"{pytest} -k 'cuda-cuda or (cuda and the_bits)' tests/L0/kernels/test_agreement.py"
    sanitized += " tests/L0/fp8/test_casts.py"
    return {
        "build": f"arch=$({arch}) && {build}",
        "self-check": f'{python} -c "{ready}"',
        "tests": f"{pytest} {workers} -k cuda tests/L0 tests/L1 --ignore tests/L1/test_native.py",
        "memcheck": f"{sanitize} --tool memcheck {sanitized}",
        "racecheck": f"{sanitize} --tool racecheck {sanitized}",
        "benchmark": f"{python} -m benchmarks --device cuda --quick --only o2_tail reference_steps",
    }


def run_one(command: str, seconds: float) -> str:
    # In a session of its own, so that its workers can be ended with it.
    with subprocess.Popen(command, shell=True, start_new_session=True) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return "FAILED: out of time (raise GPU_SECONDS)"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    return f"FAILED with status {status}" if status else "passed"


def run_all(commands: Mapping[str, str], seconds: float) -> int:
    """A part may use all the time that is left, but for a twelfth of the whole per later part."""
    deadline, summary = time.monotonic() + seconds, []
    for later, (name, command) in zip(range(len(commands))[::-1], commands.items(), strict=True):
        print(f"\n== {name}: {command}", flush=True)
        start = time.monotonic()
        outcome = run_one(command, deadline - start - later * seconds / 12)
        summary.append((name, time.monotonic() - start, outcome))
    print("\n== summary")
    for name, took, outcome in summary:
        print(f"{name:12}{took:4.0f} s  {outcome}")
    return int(any(outcome != "passed" for *_, outcome in summary))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float, help="for all parts together")
    sys.exit(run_all(parts(shlex.quote(sys.executable)), parser.parse_args().seconds))
