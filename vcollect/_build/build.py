"""Fills the cache: decides where each unit belongs, and compiles those that are not there."""

import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from . import cache, driver, toolchain
from .ninja_run import compile_libraries
from .nvrtc_search import find_nvrtc
from .parallel import in_threads
from .sources import Unit, included_files
from .target import Target

Job = tuple[Unit, Target]

# One run of ninja holds a lock, and so a file descriptor, for each of its units.
_UNITS_PER_NINJA_RUN = 32


def slot_of(unit: Unit, target: Target) -> cache.Slot:
    """A unit's place in the cache, which depends on everything but the compiler."""
    host = () if target.is_cuda else (sys.platform, platform.machine())
    key = cache.digest(repr((unit.source, included_files(unit), target.flags, host)).encode())
    return cache.Slot(f"{target.arch}/{unit.name[:200]}.{key}", ".cubin" if target.is_cuda else ".so")


def find_prebuilt(unit: Unit, target: Target) -> Path | None:
    """A cached copy that runs on `target`, whichever compiler made it."""
    for candidate in target.compatible():
        for path in slot_of(unit, candidate).intact_files():
            if not (target.is_cuda and driver.is_too_old_for(_cuda_major_of(path))):
                return path
    return None


def build_missing(jobs: Sequence[Job], progress: Callable[[str], None] | None = None) -> dict[Job, Path]:
    """Return each job's file in the cache, after building in parallel those that it lacks.

    Each result is stored as soon as it is ready, so an interrupted build keeps what it finished.
    """
    compilers = {target: _compiler_key(target) for target in sorted({target for _, target in jobs})}
    slots = {job: slot_of(*job) for job in jobs}
    paths: dict[Job, Path] = {}

    def find(job: Job) -> Path | None:
        return next(slots[job].intact_files(compilers[job[1]]), None)

    def store(job: Job, code: bytes) -> Path:
        return slots[job].store(compilers[job[1]], code)

    def finish(job: Job, path: Path) -> None:
        paths[job] = path
        if progress:
            progress(f"[{len(paths) - cached}/{len(slots) - cached}] {job[1].arch}/{job[0].name}")

    # Under a lock the cache is searched again, since whoever held the lock may have built the unit.
    def build_cubin(job: Job) -> Path:
        with slots[job].lock():
            return find(job) or store(job, find_nvrtc(job[1]).compile(*job).cubin)

    def build_libraries(batch: list[Job]) -> None:
        with ExitStack() as locks:
            for job in batch:
                locks.enter_context(slots[job].lock())
                if path := find(job):
                    finish(job, path)
            if todo := [job for job in batch if job not in paths]:
                compile_libraries(todo, lambda index, code: finish(todo[index], store(todo[index], code)))

    paths |= {job: path for job in slots if (path := find(job))}
    cached = len(paths)
    # Every process takes its locks in this order, so none can deadlock.
    missing = sorted(slots.keys() - paths.keys(), key=slots.__getitem__)
    for_cpus = [job for job in missing if not job[1].is_cuda]
    for start in range(0, len(for_cpus), _UNITS_PER_NINJA_RUN):
        build_libraries(for_cpus[start : start + _UNITS_PER_NINJA_RUN])
    for job, path in in_threads(build_cubin, [job for job in missing if job[1].is_cuda]):
        finish(job, path)
    return paths


def check_tools(target: Target) -> None:
    """Raise MissingToolError unless units can be compiled for `target`. For a CPU this runs the compiler."""
    if target.is_cuda:
        find_nvrtc(target)
    else:
        toolchain.find_cxx()
        toolchain.find_ninja()


def _compiler_key(target: Target) -> str:
    """The compiler's part of a file's name. A cubin's starts with its major version of CUDA: "cuda13-"."""
    if not target.is_cuda:
        return cache.digest(toolchain.fingerprint().encode())
    nvrtc = find_nvrtc(target)
    return f"cuda{nvrtc.version[0]}-{cache.digest(nvrtc.fingerprint.encode())}"


def _cuda_major_of(cubin: Path) -> int:
    return int(cubin.name.removeprefix("cuda").partition("-")[0])
