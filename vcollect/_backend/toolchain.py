"""Finds ninja, the C++ compiler and nvcc.

`fingerprint` is all that a warm start needs, and it only looks at files. Compilers are run, to learn what
they support, only when there is something to build.
"""

import ctypes
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from .build_errors import MissingToolError
from .target import Target

_INSTALL_CXX = "install g++ or clang++ (`apt install g++`), or set CXX to a C++17 compiler"
_INSTALL_NVCC = (
    "install vcollect's `cuda` extra (CUDA 13), or a CUDA toolkit of torch's major version and set CUDA_HOME"
)
_TOOLKIT_PREFIX = Path("/usr/local")


@dataclass(frozen=True)
class Compiler:
    """A compiler that is known to work."""

    command: tuple[str, ...]
    """The program, and the flags that this installation of it needs."""
    version: str
    caveat: str | None = None
    """What it will do less well than it could, with the fix."""


def find_ninja() -> str:
    """The ninja of the PyPI package, which is not on PATH in an unactivated environment, or else PATH's."""
    try:
        from ninja import BIN_DIR
    except ImportError:
        BIN_DIR = ""
    if found := shutil.which("ninja", path=BIN_DIR) or shutil.which("ninja"):
        return str(Path(found).absolute())
    raise MissingToolError("ninja was not found: run `pip install ninja`")


def find_compiler(target: Target) -> Compiler:
    """The best installed compiler for `target`."""
    return _find_nvcc(target) if target.is_cuda else _find_cxx()


def fingerprint(target: Target) -> str:
    """Text that changes when the compiler for `target` may have. It starts no process."""
    if not target.is_cuda:
        return repr([_stamp(word) for word in _cxx_command()])
    stamps = [_stamp(word) for word in (_host_compiler(), *map(str, _nvcc_candidates()))]
    return repr([*stamps, _torch_cuda_major(), os.environ.get("NVCC_APPEND_FLAGS")])


def driver_cuda_major() -> int | None:
    """The newest major version of CUDA that the driver runs, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000 or None


def _stamp(word: str) -> str:
    """Identify a program by its file; a flag stands for itself."""
    if not (found := shutil.which(word)):
        return word
    path = Path(found).resolve()
    status = path.stat()
    return f"{path} {status.st_size} {int(status.st_mtime)}"  # image layers keep whole seconds only


def _output(*command: str) -> str | None:
    """What a command prints, or None if it fails."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return None
    return done.stdout.decode(errors="replace")


def _cxx_command(variable: str = "CXX") -> tuple[str, ...]:
    """The command in `variable`, which may hold a launcher and flags, or else the first compiler on PATH."""
    if not (value := os.environ.get(variable, "").strip()):
        # g++ comes first because it shares torch's OpenMP runtime, and so its threads.
        if found := shutil.which("g++") or shutil.which("c++") or shutil.which("clang++"):
            return (str(Path(found).absolute()),)
        raise MissingToolError(f"no C++ compiler was found: {_INSTALL_CXX}")
    try:
        program, *arguments = [value] if shutil.which(value) else shlex.split(value)
    except ValueError as error:
        raise MissingToolError(f"{variable}={value} is not a command ({error}): correct it") from None
    if found := shutil.which(program):
        return (str(Path(found).absolute()), *arguments)
    raise MissingToolError(f"{variable}={value} names no program: correct it or unset it")


def _find_cxx() -> Compiler:
    command = _cxx_command()
    version = (_output(*command, "--version") or "unknown version").splitlines()[0]
    with tempfile.TemporaryDirectory(prefix="vcollect-") as scratch:
        source = Path(scratch, "probe.cpp")
        source.write_text("#include <cstdint>\n#ifdef _OPENMP\n#include <omp.h>\n#endif\nint main() {}\n")
        probe = ("-std=c++17", str(source), "-o", str(source.with_suffix("")))
        if _output(*command, "-fopenmp", *probe) is not None:
            return Compiler((*command, "-fopenmp"), version)
        if _output(*command, *probe) is not None:
            return Compiler(command, version, "no OpenMP, so the CPU kernels use one thread: use g++")
    raise MissingToolError(f"{shlex.join(command)} cannot build an empty C++17 program: {_INSTALL_CXX}")


def _host_compiler() -> str:
    """The C++ compiler for nvcc, which takes a bare program: of `ccache g++ -g`, that is g++."""
    command = _cxx_command("CUDAHOSTCXX" if os.environ.get("CUDAHOSTCXX") else "CXX")
    return [found for word in command if (found := shutil.which(word))][-1]


def _torch_cuda_major() -> int | None:
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _chosen_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    return Path(home, "bin", "nvcc").resolve() if home else None


def _nvcc_candidates() -> list[Path]:
    """Every nvcc in sight: CUDA_HOME's, the `cuda` extra's, PATH's, and those of installed toolkits."""
    places = [
        _chosen_nvcc(),
        *(nvcc for folder in sys.path for nvcc in sorted(Path(folder, "nvidia").glob("cu*/bin/nvcc"))),
        shutil.which("nvcc"),
        *sorted(_TOOLKIT_PREFIX.glob("cuda*/bin/nvcc")),
    ]
    if found := dict.fromkeys(Path(place).resolve() for place in places if place and shutil.which(place)):
        return list(found)
    raise MissingToolError(f"nvcc was not found: {_INSTALL_NVCC}")


def _find_nvcc(target: Target) -> Compiler:
    """Of the nvccs that suit the GPU and the driver: CUDA_HOME's, else one of torch's CUDA, else any."""
    driver, wanted = driver_cuda_major(), _torch_cuda_major()
    usable, rejected = [], []
    for nvcc in _nvcc_candidates():
        release = re.search(r"release ((\d+)\.\d+)", _output(str(nvcc), "--version") or "")
        if not release:
            rejected.append(f"{nvcc} does not run")
        elif driver and int(release[2]) > driver:
            rejected.append(f"{nvcc} is CUDA {release[1]}, but the driver stops at CUDA {driver}")
        elif target.arch not in (_output(str(nvcc), "--list-gpu-code") or "").split():
            rejected.append(f"{nvcc} (CUDA {release[1]}) does not know {target.arch}")
        else:
            usable.append((nvcc, release[1], int(release[2])))
    if not usable:
        raise MissingToolError(
            f"no usable nvcc ({'; '.join(rejected)}): "
            f"set CUDA_HOME to a CUDA toolkit that supports {target.arch} and the driver"
        )

    nvcc, version, major = min(usable, key=lambda found: (found[0] != _chosen_nvcc(), found[2] != wanted))
    command = [str(nvcc), "-ccbin", _host_compiler()]
    # The PyPI wheels keep the runtime in lib/, where nvcc does not look.
    if (nvcc.parents[1] / "lib" / "libcudart_static.a").exists():
        command += ["-L", str(nvcc.parents[1] / "lib")]
    caveat = None
    if wanted and major > wanted and not driver:
        caveat = f"its libraries will need a CUDA {major} driver, though torch needs only CUDA {wanted}"
    return Compiler(tuple(command), f"CUDA {version}", caveat)
