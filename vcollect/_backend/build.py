"""Builds the native libraries on first use, and loads them.

There is one small library for each kernel, input dtypes and target, so a first call compiles only what it
uses. A warm start reads the sources and the library once, and starts no process. Where the cache cannot be
used, each process compiles its libraries for itself.
"""

import ctypes
import functools
import itertools
import platform
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from vcollect._warnings import FallbackWarning, warn_once

from . import cache, toolchain
from .build_errors import BuildError, CacheError, MissingToolError
from .kernels import KERNELS, NATIVE_DTYPES
from .ninja_run import compile_all
from .target import Target

__all__ = [
    "BuildError",
    "CacheError",
    "Library",
    "MissingToolError",
    "all_libraries",
    "build_missing",
    "cache_problem",
    "library_path",
    "load",
]

_TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

cache_problem: str | None = None
"""Why this process has had to compile a library outside the cache, if it has."""


@dataclass(frozen=True)
class Library:
    """One kernel, compiled for one choice of input dtypes and one target."""

    kernel: str
    dtypes: tuple[torch.dtype, ...]
    target: Target

    @property
    def name(self) -> str:
        return "-".join([self.kernel, *(_TYPE_NAMES[dtype] for dtype in self.dtypes)])

    @property
    def arguments(self) -> list[str]:
        """The compiler's arguments, with paths relative to a copy of `sources()`."""
        # One define for each input, since nvcc splits a define at its commas.
        types = [f"-DVC_TYPE{index}={_TYPE_NAMES[dtype]}" for index, dtype in enumerate(self.dtypes)]
        source = f"kernels/{self.target.source}"
        return [*self.target.flags, "-Ikernels", f"-DVC_KERNEL={self.kernel}", *types, source]

    @property
    def slot(self) -> cache.Slot:
        """Its place in the cache, which depends on everything but the compiler."""
        recipe = repr((_sources_digest(), self.target.flags, sys.platform, platform.machine()))
        return cache.Slot(f"{self.target.arch}-{cache.digest(recipe.encode())}", self.name)

    def find_prebuilt(self) -> Path | None:
        """A cached copy that runs on this target, whichever compiler made it."""
        slots = (Library(self.kernel, self.dtypes, target).slot for target in self.target.compatible())
        return next(filter(None, (slot.find() for slot in slots)), None)


def load(kernel: str, dtypes: tuple[torch.dtype, ...], device: torch.device) -> ctypes.CDLL:
    """The loaded library of `kernel` for inputs of `dtypes` on `device`, built if need be. Memoised."""
    return _load(Library(kernel, dtypes, Target.of(device)))


def library_path(kernel: str, dtypes: tuple[torch.dtype, ...], device: torch.device) -> Path:
    """The library's file in the cache, built if need be."""
    return _locate(Library(kernel, dtypes, Target.of(device)))


def all_libraries(targets: Iterable[Target]) -> list[Library]:
    """Every kernel in every pairing of dtypes that it can be given, for each of `targets`."""
    variants = [
        (name, dtypes)
        for name, kernel in KERNELS.items()
        for dtypes in itertools.product(kernel.first_dtypes, *[NATIVE_DTYPES] * (kernel.inputs - 1))
    ]
    variants.append(("read_all", (torch.float32,)))  # the ceiling that `vcollect bench` measures
    return [Library(name, dtypes, target) for target in targets for name, dtypes in variants]


def build_missing(
    libraries: Sequence[Library], progress: Callable[[str], None] | None = None
) -> dict[Library, Path]:
    """Return each library's file, after building in one parallel run those that the cache lacks."""
    targets = {library.target for library in libraries}
    keys = {target: cache.digest(toolchain.fingerprint(target).encode()) for target in targets}
    paths: dict[Library, Path] = {}

    def missing() -> list[Library]:
        for library in set(libraries) - paths.keys():
            if path := library.slot.find(keys[library.target]):
                paths[library] = path
        # Every process takes its locks in this order, so none can deadlock.
        return sorted(set(libraries) - paths.keys(), key=lambda library: library.slot)

    with ExitStack() as locks:
        for library in missing():
            locks.enter_context(library.slot.lock())
        if todo := missing():  # whoever held the locks may have built them
            for library, content in _compile(todo, progress).items():
                paths[library] = library.slot.store(keys[library.target], content)
    return paths


def source_folder() -> Path:
    """kernels/: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "kernels", package.parent / "kernels"):
        if (folder / "cpu" / "entry.cpp").is_file():
            return folder
    raise BuildError(f"the kernel sources are missing from {package}: reinstall vcollect")


@functools.cache
def sources() -> dict[str, bytes]:
    """The kernel sources, read once, so that an edit or upgrade cannot put new code under an old key."""
    folder = source_folder()
    files = sorted(path for pattern in ("*.h", "*.cuh", "*.cpp", "*.cu") for path in folder.rglob(pattern))
    return {f"kernels/{file.relative_to(folder)}": file.read_bytes() for file in files if file.is_file()}


@functools.cache
def _sources_digest() -> str:
    return cache.digest(repr(sources()).encode())


@functools.cache
def _load(library: Library) -> ctypes.CDLL:
    try:
        return _load_from_cache(library)
    except CacheError as problem:
        return _load_without_cache(library, problem)


def _load_from_cache(library: Library) -> ctypes.CDLL:
    path = _locate(library)
    try:
        return _open(library, path)
    except OSError as error:
        raise CacheError(
            f"cannot load a kernel library ({error}). If it was built on another system, delete it; if "
            "its file system is mounted noexec, set VCOLLECT_CACHE_DIR to another folder"
        ) from error


def _load_without_cache(library: Library, problem: CacheError) -> ctypes.CDLL:
    global cache_problem
    try:
        loaded = _load_from_temporary_folder(library)
    except BuildError as error:
        raise type(error)(f"{error}\nThe cache cannot be used either: {problem}") from error
    if cache_problem is None:
        warn_once(
            "vcollect cannot use its cache, so each process compiles the kernels anew in a private "
            f"temporary folder: {problem}",
            FallbackWarning,
        )
        cache_problem = str(problem)
    return loaded


def _load_from_temporary_folder(library: Library) -> ctypes.CDLL:
    """Compile a library and load it from a folder that only this user can enter.

    A loaded library outlives its file, so the folder is removed at once. That leaves nothing to clean up at
    exit, and nothing that a forked child could remove while its parent still needs it.
    """
    content = _compile([library], None)[library]
    try:
        # NFS refuses to remove the folder of a file that is in use.
        with tempfile.TemporaryDirectory(prefix="vcollect-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, f"{library.name}.so")
            path.write_bytes(content)
            return _open(library, path)
    except OSError as error:
        raise BuildError(
            f"cannot load a kernel library from the temporary folder ({error}): "
            "set TMPDIR to a folder that has free space and is not mounted noexec"
        ) from error


def _open(library: Library, path: Path) -> ctypes.CDLL:
    # A CUDA launch is shorter than giving up the GIL and winning it back. A CPU kernel is not.
    loader = ctypes.PyDLL if library.target.is_cuda else ctypes.CDLL
    return loader(str(path))


def _locate(library: Library) -> Path:
    try:
        return build_missing([library])[library]
    except (MissingToolError, CacheError):
        # Nothing can be built here, as in an image with no compiler or with a read-only cache.
        if path := library.find_prebuilt():
            return path
        raise


def _compile(libraries: list[Library], progress: Callable[[str], None] | None) -> dict[Library, bytes]:
    names = {library: f"{library.target.arch}/{library.name}" for library in libraries}
    try:
        targets = {library.target for library in libraries}
        compilers = {target: toolchain.find_compiler(target).command for target in targets}
        commands = {name: [*compilers[lib.target], *lib.arguments] for lib, name in names.items()}
        outputs = compile_all(sources(), commands, progress)
    except OSError as error:
        raise BuildError(
            f"cannot run the build ({error}): check that TMPDIR is writable and has free space"
        ) from error
    return {library: outputs[name] for library, name in names.items()}
