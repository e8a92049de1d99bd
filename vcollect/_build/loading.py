"""Gives a unit's compiled code, from the cache if it can be used, and otherwise compiled for this process.

A warm start reads the sources and the code, and starts no process.
"""

import ctypes
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from vcollect._warnings import FallbackWarning, warn_once

from . import cache, sources
from .build import build_missing, find_prebuilt
from .errors import BuildError, CacheError, MissingToolError
from .ninja_run import compile_libraries
from .nvrtc_search import find_nvrtc
from .sources import Unit
from .target import Target

Code = TypeVar("Code")

cache_problem: str | None = None
"""Why this process has had to compile a unit outside the cache, if it has."""


@functools.cache
def load_library(unit: Unit, target: Target) -> ctypes.CDLL:
    """The loaded library of a CPU unit, built if need be."""
    return _load(unit, target, _open_library, _compile_private_library)


@functools.cache
def load_cubin(unit: Unit, target: Target) -> bytes:
    """The machine code of a CUDA unit, built if need be."""
    return _load(unit, target, cache.read, _compile_private_cubin)


def locate(unit: Unit, target: Target) -> Path:
    """The unit's file in the cache, built if need be."""
    try:
        return build_missing([(unit, target)])[unit, target]
    except (MissingToolError, CacheError):
        # Nothing can be built here, as in an image with no compiler or with a read-only cache.
        if path := find_prebuilt(unit, target):
            return path
        raise


def forget() -> None:
    """Drop all that this package remembers, as if the process had just started. For tests."""
    global cache_problem
    cache_problem = None
    sources.forget()
    for memoised in (load_library, load_cubin, find_nvrtc):
        memoised.cache_clear()


def _load(
    unit: Unit,
    target: Target,
    open_cached: Callable[[Path], Code],
    compile_privately: Callable[[Unit, Target], Code],
) -> Code:
    global cache_problem
    try:
        return open_cached(locate(unit, target))
    except CacheError as error:
        problem = str(error)
    try:
        code = compile_privately(unit, target)
    except BuildError as error:
        raise type(error)(f"{error}\nThe cache cannot be used either: {problem}") from error
    if cache_problem is None:
        warn_once(
            "vcollect cannot use its cache, so each process compiles the kernels anew, in memory or in a "
            f"private temporary folder: {problem}",
            FallbackWarning,
        )
        cache_problem = problem
    return code


def _open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise CacheError(
            f"cannot load a kernel library ({error}). If it was built on another system, delete it; if "
            "its file system is mounted noexec, set VCOLLECT_CACHE_DIR to another folder"
        ) from error


def _compile_private_cubin(unit: Unit, target: Target) -> bytes:
    return find_nvrtc(target).compile(unit, target).cubin


def _compile_private_library(unit: Unit, target: Target) -> ctypes.CDLL:
    """Compile a library and load it from a folder that only this user can enter.

    A loaded library outlives its file, so the folder is removed at once. That leaves nothing to clean up at
    exit, and nothing that a forked child could remove while its parent still needs it.
    """
    libraries: dict[int, bytes] = {}
    compile_libraries([(unit, target)], libraries.__setitem__)
    try:
        # NFS refuses to remove the folder of a file that is in use.
        with tempfile.TemporaryDirectory(prefix="vcollect-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "library.so")
            path.write_bytes(libraries[0])
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(
            f"cannot load a kernel library from the temporary folder ({error}): "
            "set TMPDIR to a folder that has free space and is not mounted noexec"
        ) from error
