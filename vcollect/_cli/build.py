"""`vcollect build`: compile every kernel ahead of time."""

import argparse
import os

import torch

from vcollect import _backend
from vcollect._build import CacheError, MissingToolError, Target, build_missing, cache, check_tools
from vcollect._cli.errors import UsageError
from vcollect._cli.options import visible_gpus
from vcollect._cli.output import progress

_DESCRIPTION = """\
Compile every kernel, for every pairing of dtypes, into the cache. Later runs
with the same cache start at once and need no compiler.

By default it builds for this machine's CPU and its visible GPUs. --arch names
other targets, and needs no GPU. GPU kernels need no C++ compiler: without one,
the CPU's are left out, unless --arch names a CPU level.
"""
_EPILOG = """\
examples:
  vcollect build
  VCOLLECT_CACHE_DIR=/opt/vcollect vcollect build --arch sm_80 sm_90 x86-64-v3

MAX_JOBS limits the parallel compilers. CXX chooses the C++ compiler, and
CUDA_HOME names a place to find NVRTC.
VCOLLECT_TRUST_CACHE=1 allows a cache that other users can write to.
"""


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser(
        "build",
        help="compile the kernels ahead of time",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--arch",
        action="extend",
        nargs="+",
        default=[],
        help="GPU architectures (sm_90, 90 or 9.0), which replace the visible GPUs, and CPU levels "
        "(x86-64, x86-64-v3 for AVX2, x86-64-v4 for AVX-512), which replace this CPU's",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """Build what the cache lacks, with progress on stderr."""
    targets = _targets(args.arch)
    jobs = [(unit, target) for target in targets for unit in _backend.all_units(target)]
    try:
        build_missing(jobs, progress)
    except CacheError as error:
        raise CacheError(
            f"{error}\nUntil then nothing can be built ahead of time, and each process compiles the kernels "
            "that it lacks, in memory or in a private temporary folder"
        ) from error
    print(f"{len(jobs)} kernels for {', '.join(target.arch for target in targets)} are in {cache.root()}")
    return 0


def _targets(names: list[str]) -> list[Target]:
    try:
        targets = {Target.parse(name) for name in names}
    except ValueError as error:
        raise UsageError(f"--arch: {error}") from None
    if not any(target.is_cuda for target in targets):
        targets |= {Target.of(gpu) for gpu in visible_gpus()}
    if all(target.is_cuda for target in targets):
        cpu = Target.of(torch.device("cpu"))
        try:
            check_tools(cpu)
            targets.add(cpu)
        except MissingToolError as error:
            if not targets or os.environ.get("CXX"):  # whoever names a compiler wants it used
                raise
            progress(f"The CPU kernels are left out, because {error}")
    return sorted(targets)
