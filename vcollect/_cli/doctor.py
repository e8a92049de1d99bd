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
from vcollect._backend import selection
from vcollect._build import (
    BuildError,
    CacheError,
    MissingToolError,
    Target,
    cache,
    check_tools,
    driver,
    find_prebuilt,
    loading,
    toolchain,
)
from vcollect._build.nvrtc_search import find_nvrtc, torch_cuda_major
from vcollect._cli.options import visible_gpus

_CPU = torch.device("cpu")
# With no GPU to ask, NVRTC is tried on an architecture that CUDA 12 and 13 both know.
_TYPICAL_GPU = Target("sm_90")
_CPU_ONLY = "only the CPU kernels are affected: GPU tensors need no C++ compiler"
_LABEL_WIDTH = 19


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "doctor",
        help="report torch, GPUs, compilers, the cache and the backend in use",
        description="Report torch, the GPUs, the driver, NVRTC, the C++ compiler, the cache and the backend "
        "that serves each device, with the fix for what is missing. It builds one kernel for each kind of "
        "device, so the first run takes a few seconds.",
        epilog="It exits with 1 if a device cannot run the native kernels, unless VCOLLECT_BACKEND=torch. "
        "On a machine with a GPU, a missing C++ compiler is reported but is no failure.",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Print the report. The compilers' rows do not decide the exit code: a prebuilt cache needs no tools."""
    gpus = visible_gpus()
    kinds = list({torch.cuda.get_device_capability(gpu): gpu for gpu in reversed(gpus)}.values())
    # A machine with a GPU is in order without the CPU kernels.
    required = kinds if gpus and not _can_compile(_CPU) else [_CPU, *kinds]

    _report("vcollect", lambda: f"{vcollect.__version__}, Python {platform.python_version()}")
    _report("torch", lambda: f"{torch.__version__}, CUDA {torch.version.cuda or 'not included'}")
    _report("CPU", lambda: f"{Target.of(_CPU).arch}, {torch.get_num_threads()} threads")
    _report("GPU", partial(_gpus, gpus))
    driver_is_fine = _report("driver", _driver)
    for gpu in kinds:
        _report("NVRTC", partial(_nvrtc, gpu))
    if not gpus:
        _report("NVRTC", _nvrtc_without_gpu)

    report_for_cpu = _report if _CPU in required else _report_optional
    report_for_cpu("ninja", toolchain.find_ninja)
    report_for_cpu("C++", _cxx)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", vcollect.FallbackWarning)  # the rows give the same causes
        served = [report_for_cpu("backend on cpu", partial(_serving, _CPU))]
        served += [_report(f"backend on {gpu}", partial(_serving, gpu)) for gpu in kinds]
    for gpu in kinds:
        _report("output layer", partial(_output_layer, gpu))
    _report("cache", partial(_cache, required))
    return 0 if all(served) and (driver_is_fine or selection.setting() == "torch") else 1


def _report(label: str, describe: Callable[[], str]) -> bool:
    """Print one row, and return whether it is in order."""
    try:
        text, fine = describe(), True
    except (BuildError, ValueError) as error:
        text, fine = f"PROBLEM: {error}", False
    print(f"{label:<{_LABEL_WIDTH}}{text}".replace("\n", "\n" + " " * _LABEL_WIDTH), flush=True)
    return fine


def _report_optional(label: str, describe: Callable[[], str]) -> bool:
    """Print a row about the CPU kernels, on a machine that can do without them."""

    def describe_gently() -> str:
        try:
            return describe()
        except BuildError as error:
            return f"{error}\n{_CPU_ONLY}"

    return _report(label, describe_gently)


def _can_compile(device: torch.device) -> bool:
    try:
        check_tools(Target.of(device))
    except BuildError:
        return False
    return True


def _gpus(gpus: list[torch.device]) -> str:
    if gpus:
        counts = Counter(f"{torch.cuda.get_device_name(gpu)} ({Target.of(gpu).arch})" for gpu in gpus)
        return ", ".join(f"{count} x {name}" for name, count in counts.items())
    if not driver.cuda_version():
        return "none (no NVIDIA driver)"
    if not torch.version.cuda:
        return "none: there is an NVIDIA driver, but this torch has no CUDA; install a CUDA build of torch"
    return "none: check CUDA_VISIBLE_DEVICES, and that the driver is new enough for torch's CUDA"


def _driver() -> str:
    if not (version := driver.cuda_version()):
        return "none"
    text = f"runs CUDA up to {version[0]}.{version[1]}"
    if (needed := torch_cuda_major()) and driver.is_too_old_for(needed):
        raise BuildError(
            f"it {text}, but a torch for CUDA {needed} and its NVRTC need {driver.least_for(needed)}: "
            "update the driver, or install a torch for an earlier CUDA"
        )
    return text


def _nvrtc(gpu: torch.device | None) -> str:
    nvrtc = find_nvrtc(_TYPICAL_GPU if gpu is None else Target.of(gpu))
    return f"{nvrtc.path}, CUDA {nvrtc.release}, for {nvrtc.targets[0].arch} to {nvrtc.targets[-1].arch}"


def _nvrtc_without_gpu() -> str:
    try:
        return _nvrtc(None)
    except MissingToolError as error:
        return f"not needed without a GPU\nto build for one, {error}"


def _cxx() -> str:
    compiler = toolchain.find_cxx()
    caveat = f"\nnote: {compiler.caveat}" if compiler.caveat else ""
    return f"{compiler.command[0]}, {compiler.version}{caveat}"


def _cache(devices: list[torch.device]) -> str:
    problem, note = loading.cache_problem, ""
    try:
        cache.check_writable()
    except CacheError as error:
        if all(built == total for built, total in map(_count_prebuilt, map(Target.of, devices))):
            note = "; it cannot be written to, but holds every kernel"
        else:
            problem = str(error)
    if problem:
        raise CacheError(
            f"{problem}\nuntil then, each process compiles the kernels that it lacks, in memory or in a "
            "private temporary folder"
        )
    sizes = [path.stat().st_size for path in cache.stored_files()]
    return f"{cache.root()}, {len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB{note}"


def _count_prebuilt(target: Target) -> tuple[int, int]:
    """How many kernels the cache holds for `target`, and of how many. A cache that is refused holds none."""
    units = _backend.all_units(target)
    try:
        return sum(find_prebuilt(unit, target) is not None for unit in units), len(units)
    except CacheError:
        return 0, len(units)


def _serving(device: torch.device) -> str:
    name = _backend.backend_name(device)
    if name != "torch":
        _check_every_kernel(Target.of(device))
        return f"{name} (native kernels)"
    if selection.setting() == "torch":
        return "torch (set by VCOLLECT_BACKEND)"
    try:  # insisting on the native kernels raises the cause
        selection.load(_backend.probe_unit(Target.of(device)), device, "native")
    except BuildError as error:
        raise BuildError(f"torch (plain and slower), because {error}") from error
    return name


def _output_layer(gpu: torch.device) -> str:
    target = Target.of(gpu)
    if _backend.has_own_products(target) and selection.setting() != "torch":
        return f"on {target.arch}, vcollect's product for bf16 and fp16, and otherwise torch's"
    return f"on {target.arch}, torch's product"


def _check_every_kernel(target: Target) -> None:
    """One kernel that loads says nothing of the others, unless they can be built."""
    try:
        check_tools(target)
    except BuildError as error:
        built, total = _count_prebuilt(target)
        if built < total:
            raise BuildError(
                f"only {built} of {total} kernels are built (`vcollect build` makes all), and the others "
                f"cannot be, because {error}"
            ) from error
