"""What is compiled: a translation unit, and the files of kernels/ that it includes.

The files are read once, so that an edit or an upgrade under a running process cannot put new code under an
old key of the cache.
"""

import functools
import re
from dataclasses import dataclass
from pathlib import Path

from .errors import BuildError

_SUFFIXES = (".h", ".cuh", ".cpp", ".cu")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


@dataclass(frozen=True, order=True)
class Unit:
    """One translation unit.

    Its source and the headers include files by their paths in kernels/: `#include "cuda/rows.cuh"`.
    A CUDA unit defines one `extern "C" __global__` function, and cannot include a standard or CUDA header. A
    CPU unit exports the `extern "C"` functions to which it gives default visibility.
    """

    name: str
    """Labels the unit in the cache and in messages."""
    source: str
    is_arch_specific: bool = False
    """Whether it uses instructions that only its own GPU architecture has, and no later one."""

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]+", self.name, re.ASCII):
            raise ValueError(f"a unit's name takes letters, digits, '_' and '-', but got {self.name!r}")


def source_folder() -> Path:
    """kernels/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "kernels", package.parent / "kernels"):
        if (folder / "cpu").is_dir() and (folder / "cuda").is_dir():
            return folder
    raise BuildError(f"the kernel sources are missing from {package}: reinstall vcollect")


def included_files(unit: Unit) -> dict[str, str]:
    """The text of every file that `unit` includes, directly or not, by its path.

    An include under a false `#if` counts too. The compiler is given only these files, so an include that is
    not found here, such as one through a macro, fails to compile instead of escaping the cache's key.
    """
    files = _snapshot()
    found: set[str] = set()
    pending = set(_INCLUDE.findall(unit.source))
    while pending := (pending & files.keys()) - found:
        found |= pending
        pending = {name for path in pending for name in _direct_includes(path)}
    return {path: files[path] for path in sorted(found)}


def forget() -> None:
    """Read the files anew at their next use."""
    _snapshot.cache_clear()
    _direct_includes.cache_clear()


@functools.cache
def _snapshot() -> dict[str, str]:
    folder = source_folder()
    files = (path for path in folder.rglob("*") if path.suffix in _SUFFIXES and path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text(encoding="utf-8") for path in files}


@functools.cache
def _direct_includes(path: str) -> list[str]:
    return _INCLUDE.findall(_snapshot()[path])
