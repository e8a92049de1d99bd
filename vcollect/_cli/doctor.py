"""`vcollect doctor`: what this machine has, which backend runs, and the fix for what is missing."""

import argparse
import platform
import warnings
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch

import vcollect
from vcollect import _backend
from vcollect._backend import build, cache, selection, toolchain
from vcollect._backend.kernels import KERNELS
from vcollect._backend.target import Target

_CPU = torch.device("cpu")
# With no GPU to ask, nvcc is tried on an architecture that CUDA 12 and 13 both know.
_TYPICAL_GPU = Target("sm_90")


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="report torch, GPUs, compilers, the cache and the backend in use",
        description="Report torch, the GPUs, the compilers, the cache and the backend that serves each "
        "device, with the fix for what is missing. It builds one kernel for each kind of device, so the "
        "first run takes a few seconds.",
        epilog="It exits with 1 if a device cannot run the native kernels, unless VCOLLECT_BACKEND=torch.",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Print the report. Only the backends decide the exit code: a prebuilt cache needs no tools."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    kinds = list({torch.cuda.get_device_capability(gpu): gpu for gpu in reversed(gpus)}.values())

    _report("vcollect", lambda: f"{vcollect.__version__}, Python {platform.python_version()}")
    _report("torch", lambda: f"{torch.__version__}, CUDA {torch.version.cuda or 'not included'}")
    _report("CPU", lambda: f"{Target.of(_CPU).arch}, {torch.get_num_threads()} threads")
    _report("GPU", partial(_gpus, gpus))
    _report("ninja", toolchain.find_ninja)
    _report("C++", partial(_compiler, _CPU))
    for gpu in kinds:
        _report("nvcc", partial(_compiler, gpu))
    if not gpus:
        _report("nvcc", _nvcc_without_gpu)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vcollect.FallbackWarning)  # the rows give the same causes
        served = [_report(f"backend on {device}", partial(_serving, device)) for device in (_CPU, *kinds)]
    _report("cache", partial(_cache, [_CPU, *kinds]))
    return 0 if all(served) else 1


def _report(label: str, describe: Callable[[], str]) -> bool:
    """Print one row, and return whether it is in order."""
    try:
        text, fine = describe(), True
    except (build.BuildError, ValueError) as error:
        text, fine = f"PROBLEM: {error}", False
    print(f"{label:<19}{text}".replace("\n", "\n" + " " * 19), flush=True)
    return fine


def _gpus(gpus: list[torch.device]) -> str:
    if gpus:
        counts = Counter(f"{torch.cuda.get_device_name(gpu)} ({Target.of(gpu).arch})" for gpu in gpus)
        return ", ".join(f"{count} x {name}" for name, count in counts.items())
    if not toolchain.driver_cuda_major():
        return "none (no NVIDIA driver)"
    if not torch.version.cuda:
        return "none: there is an NVIDIA driver, but this torch has no CUDA; install a CUDA build of torch"
    return "none: check CUDA_VISIBLE_DEVICES, and that the driver is new enough for torch's CUDA"


def _compiler(device: torch.device) -> str:
    return _describe(toolchain.find_compiler(Target.of(device)))


def _nvcc_without_gpu() -> str:
    try:
        return _describe(toolchain.find_compiler(_TYPICAL_GPU))
    except build.MissingToolError as error:
        return f"not needed without a GPU\nto build for one, {error}"


def _describe(compiler: toolchain.Compiler) -> str:
    caveat = f"\nnote: {compiler.caveat}" if compiler.caveat else ""
    return f"{compiler.command[0]}, {compiler.version}{caveat}"


def _cache(devices: list[torch.device]) -> str:
    problem, note = build.cache_problem, ""
    try:
        cache.check_writable()
    except build.CacheError as error:
        libraries = build.all_libraries(map(Target.of, devices))
        if _count_prebuilt(libraries) == len(libraries):
            note = "; it cannot be written to, but holds every library"
        else:
            problem = str(error)
    if problem:
        raise build.CacheError(
            f"{problem}\nuntil then, each process compiles the kernels that it lacks in a private temporary "
            "folder, which takes a compiler and a few seconds for each"
        )
    sizes = [path.stat().st_size for path in cache.root().glob("*/*.so")]
    return f"{cache.root()}, {len(sizes)} libraries, {sum(sizes) / 2**20:.1f} MiB{note}"


def _count_prebuilt(libraries: list[build.Library]) -> int:
    """How many of these the cache holds. One that is refused holds none."""
    try:
        return sum(library.find_prebuilt() is not None for library in libraries)
    except build.CacheError:
        return 0


def _serving(device: torch.device) -> str:
    name = _backend.backend_name(device)
    if name != "torch":
        _check_every_kernel(Target.of(device))
        return f"{name} (native kernels)"
    if selection.setting() == "torch":
        return "torch (set by VCOLLECT_BACKEND)"
    kernel = next(iter(KERNELS))
    try:
        build.load(kernel, (torch.float32,) * KERNELS[kernel].inputs, device)
    except build.BuildError as error:
        raise build.BuildError(f"torch (plain and slower), because {error}") from error
    return name


def _check_every_kernel(target: Target) -> None:
    """One kernel that loads says nothing of the others, unless they can be built."""
    try:
        toolchain.find_ninja()
        toolchain.find_compiler(target)
    except build.BuildError as error:
        libraries = build.all_libraries([target])
        built = _count_prebuilt(libraries)
        if built < len(libraries):
            raise build.BuildError(
                f"only {built} of {len(libraries)} libraries are built (`vcollect build` makes all), and the "
                f"others cannot be, because {error}"
            ) from error
