"""Finds ninja and the C++ compiler, which build the CPU kernels.

`fingerprint` is all that a warm start needs, and it only looks at files. Compilers are run, to learn what
they support, only when there is something to build.
"""

import os
import shlex
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from .errors import MissingToolError

_INSTALL_CXX = "install g++ or clang++ (`apt install g++`), or set CXX to a C++17 compiler"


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


def fingerprint() -> str:
    """Text that changes when the C++ compiler may have. It starts no process."""
    return repr([_stamp(word) for word in _cxx_command()])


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


def _cxx_command() -> tuple[str, ...]:
    """The command in CXX, which may hold a launcher and flags, or else the first compiler on PATH."""
    if not (value := os.environ.get("CXX", "").strip()):
        # g++ comes first because it shares torch's OpenMP runtime, and so its threads.
        if found := shutil.which("g++") or shutil.which("c++") or shutil.which("clang++"):
            return (str(Path(found).absolute()),)
        raise MissingToolError(f"no C++ compiler was found: {_INSTALL_CXX}")
    try:
        program, *arguments = [value] if shutil.which(value) else shlex.split(value)
    except ValueError as error:
        raise MissingToolError(f"CXX={value} is not a command ({error}): correct it") from None
    if found := shutil.which(program):
        return (str(Path(found).absolute()), *arguments)
    raise MissingToolError(f"CXX={value} names no program: correct it or unset it")


def find_cxx() -> Compiler:
    """The C++ compiler, after trying it on an empty program."""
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
