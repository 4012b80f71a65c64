"""Builds the native modules. Each is optional: without it, amp runs slower code in Python.

AMP_BUILD_CUDA=0 leaves the CUDA module out. AMP_STRICT_BUILD=1 turns warnings, register spills
and a failed module into errors. TORCH_CUDA_ARCH_LIST chooses the GPUs, as it does for torch.
"""

from __future__ import annotations

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError, LinkError

STRICT = os.environ.get("AMP_STRICT_BUILD") == "1"
HEADERS = sorted(path.as_posix() for path in Path("csrc").rglob("*.h"))
# Those that nvcc lists are built; CUDA 13 has no sm_70. Machine code also runs on the later minor
# versions: 8.6, 8.9, 10.3.
DEFAULT_GPUS = (70, 75, 80, 90, 100)

# Only these files may use these instructions; the driver checks the CPU before it calls them.
X86_SOURCES = {
    "csrc/cpu/avx2.cpp": ["-mavx2", "-mf16c", "-mfma"],
    "csrc/cpu/avx512.cpp": ["-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl", "-mfma"],
}


def say(message: str) -> None:
    print(f"amp: {message}", file=sys.stderr)


def cpu_extension() -> Extension:
    sources = ["csrc/python/cpu_module.cpp", "csrc/fp8/cpu.cpp", "csrc/cpu/driver.cpp"]
    sources.append("csrc/cpu/scalar.cpp")
    macros: list[tuple[str, str | None]] = []
    machine = "" if sys.platform == "win32" else platform.machine().lower()
    if machine in ("x86_64", "amd64"):
        sources += X86_SOURCES
        macros.append(("AMP_WITH_X86", None))
    elif machine in ("aarch64", "arm64"):
        sources.append("csrc/cpu/neon.cpp")
        macros.append(("AMP_WITH_NEON", None))
    return Extension("amp.kernels._cpu", sources, define_macros=macros, depends=HEADERS)


def find_nvcc() -> str | None:
    if os.environ.get("AMP_BUILD_CUDA") == "0" or sys.platform != "linux":
        return None
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return (
        (home and shutil.which("nvcc", path=f"{home}/bin"))
        or shutil.which("nvcc")
        or shutil.which("nvcc", path="/usr/local/cuda/bin")
    )


def gpu_targets(nvcc: str) -> list[str]:
    """Names such as sm_90 (machine code) and compute_90 (PTX, for newer GPUs)."""
    if wanted := os.environ.get("TORCH_CUDA_ARCH_LIST", "").replace(";", " ").split():
        targets = []
        for entry in wanted:
            match = re.fullmatch(r"(\d+)\.(\d[af]?)(\+PTX)?", entry)
            if not match:
                raise CompileError(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write '8.0;9.0+PTX'")
            kinds = ["sm", "compute"] if match[3] else ["sm"]
            targets += [f"{kind}_{match[1]}{match[2]}" for kind in kinds]
        return targets
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    gpus = [gpu for gpu in DEFAULT_GPUS if f"sm_{gpu}" in known]
    return [f"sm_{gpu}" for gpu in gpus] + [f"compute_{gpu}" for gpu in gpus[-1:]]


def cuda_library_dirs(nvcc: str) -> list[str]:
    """Asks nvcc, which may be a wrapper script far from its toolkit."""
    plan = subprocess.run([nvcc, "--dryrun", "probe.cu"], capture_output=True, text=True).stderr
    return [path for path in re.findall(r'-L([^"\s]+)', plan) if not path.endswith("stubs")]


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or True  # each module has one source that takes far longest

    def copy_extensions_to_source(self) -> None:
        """A running process never sees half a module, and a failed build leaves no stale one."""
        for extension in self.extensions:
            name = self.get_ext_filename(extension.name)
            if (built := Path(self.build_lib, name)).exists():
                os.replace(shutil.copy(built, f"{name}.new"), name)
            else:
                Path(name).unlink(missing_ok=True)

    def build_extension(self, extension: Extension) -> None:
        extension.optional = True
        target = Path(self.get_ext_fullpath(extension.name))
        try:
            detail = self.compile_and_link(extension, target)
        except (CompileError, LinkError, OSError, subprocess.CalledProcessError) as error:
            target.unlink(missing_ok=True)
            if STRICT:
                raise SystemExit(f"amp: {extension.name} failed to build: {error}") from error
            say(f"{extension.name} was NOT built, so slower Python code will run: {error}")
        else:
            say(f"built {extension.name} ({detail})")

    def compile_and_link(self, extension: Extension, target: Path) -> str:
        on_gpu = extension.name.endswith("_cuda")
        on_cpu = extension.name.endswith("_cpu")
        openmp = self.openmp_flags() if on_cpu else []

        def compile_one(source: str) -> str:
            if source.endswith(".cu"):
                return self.compile_cuda(source)
            return self.compiler.compile(
                [source],
                output_dir=self.build_temp,
                macros=extension.define_macros,
                include_dirs=[pybind11.get_include()],
                extra_postargs=[*self.cxx_flags(), *openmp, *X86_SOURCES.get(source, [])],
            )[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, extension.sources))
        # A static CUDA runtime opens the driver on first use, so the module imports without one.
        self.compiler.link_shared_object(
            objects,
            str(target),
            libraries=["cudart_static", "dl", "rt", "pthread"] if on_gpu else [],
            library_dirs=cuda_library_dirs(NVCC) if on_gpu else [],
            extra_postargs=["-Wl,--exclude-libs,ALL"] if on_gpu else openmp,
            target_lang="c++",
        )
        if on_gpu:
            return ", ".join(gpu_targets(NVCC))
        if not on_cpu:
            return "the wrappers of torch's ops"
        sets = [Path(s).stem for s in extension.sources[3:]]
        return ", ".join([*sets, "OpenMP" if openmp else "plain threads"])

    def cxx_flags(self) -> list[str]:
        if self.compiler.compiler_type == "msvc":
            return ["/std:c++17", "/O2", "/EHsc"]
        # No fused multiply-adds: every back end then gives the same bits.
        flags = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden"]
        flags += ["-fno-fast-math", "-ffp-contract=off", "-fno-math-errno"]
        return [*flags, "-Wall", "-Wextra", "-Werror"] if STRICT else flags

    def openmp_flags(self) -> list[str]:
        """GCC's OpenMP shares torch's thread pool on Linux. A second runtime would fight it."""
        if sys.platform != "linux":
            return []
        with tempfile.TemporaryDirectory() as folder:
            probe = Path(folder, "probe.cpp")
            probe.write_text("#include <omp.h>\n#ifdef __clang__\n#error not libgomp\n#endif\n")
            try:
                self.compiler.compile([str(probe)], folder, extra_postargs=["-fopenmp"])
            except CompileError:
                return []
        return ["-fopenmp"]

    def compile_cuda(self, source: str) -> str:
        output = Path(self.build_temp, source).with_suffix(".o")
        output.parent.mkdir(parents=True, exist_ok=True)
        command = [NVCC, "-c", source, "-o", str(output), "-std=c++17", "-O3", "--threads=0"]
        command += ["--fmad=false", "--expt-relaxed-constexpr", "-Wno-deprecated-gpu-targets"]
        command += ["-Xcompiler=-fPIC,-fvisibility=hidden"]
        for name in gpu_targets(NVCC):
            command.append(f"-gencode=arch=compute_{name.split('_')[1]},code={name}")
        if STRICT:
            command += ["-Werror=all-warnings", "-Xcompiler=-Wall,-Werror"]
            command += ["-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error"]
        subprocess.run(command, check=True)
        return str(output)


NVCC = find_nvcc() or ""
wrappers = Extension("amp.casting._native", ["csrc/casting/module.cpp"], depends=HEADERS)
extensions = [cpu_extension(), wrappers]
if NVCC:
    cuda_sources = ["csrc/cuda/kernels.cu", "csrc/fp8/kernels.cu", "csrc/python/cuda_module.cpp"]
    extensions.append(Extension("amp.kernels._cuda", cuda_sources, depends=HEADERS))
else:
    say("building no CUDA module: nvcc was not found, or AMP_BUILD_CUDA=0")

setup(ext_modules=extensions, cmdclass={"build_ext": BuildKernels})
