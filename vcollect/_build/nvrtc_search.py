"""Finds an NVRTC that suits torch, the GPU and the driver. It starts no process."""

import functools
import os
import sys
from pathlib import Path

import torch

from . import driver
from .errors import MissingToolError
from .nvrtc import Nvrtc
from .target import Target

_OLDEST_GPU = Target("sm_70")
_CUDA_MAJORS = (13, 12)
# The first NVRTC that knows each architecture that CUDA 12.0 does not.
_FIRST_RELEASE = {
    "sm_88": "13.0",
    "sm_100": "12.8",
    "sm_101": "12.8",
    "sm_103": "12.9",
    "sm_110": "13.0",
    "sm_120": "12.8",
    "sm_121": "12.9",
}
_TOOLKIT_PREFIX = Path("/usr/local")


@functools.cache
def find_nvrtc(target: Target) -> Nvrtc:
    """The first NVRTC in sight that knows `target`, and whose cubins the driver can load."""
    if target.capability < _OLDEST_GPU.capability:
        raise MissingToolError(
            f"the CUDA kernels need a GPU of {_OLDEST_GPU.arch} (Volta) or later, and {target.arch} is older"
        )
    rejected = []
    for file in _candidates():
        try:
            nvrtc = Nvrtc(file)
        except (OSError, AttributeError) as error:  # ctypes reports a missing function as an AttributeError
            if Path(file).is_absolute():  # a bare name was only a guess
                rejected.append(f"{file} does not load ({error})")
            continue
        if not (problem := _problem_with(nvrtc, target)):
            return nvrtc
        rejected.append(f"NVRTC {nvrtc.release} ({nvrtc.path}) {problem}")
    if not rejected:
        raise MissingToolError(
            "NVRTC was not found: install a CUDA build of torch or vcollect's `cuda` extra, "
            "or set CUDA_HOME to a toolkit of CUDA 12 or later"
        )
    raise MissingToolError(
        f"no usable NVRTC: {'; '.join(dict.fromkeys(rejected))}. "
        "Another NVRTC comes with a torch for that version of CUDA, or with a toolkit that CUDA_HOME names"
    )


def torch_cuda_major() -> int | None:
    """The major version of CUDA that torch was built for, or None for a CPU build."""
    return int(torch.version.cuda.split(".")[0]) if torch.version.cuda else None


def _problem_with(nvrtc: Nvrtc, target: Target) -> str | None:
    major = nvrtc.version[0]
    if driver.is_too_old_for(major):
        return f"needs {driver.least_for(major)}, and the installed driver is older"
    if target in nvrtc.targets:
        return None
    oldest = nvrtc.targets[0]
    if target.capability < oldest.capability:
        return f"needs a GPU of {oldest.arch} or later, so {target.arch} needs NVRTC 12"
    if release := _FIRST_RELEASE.get(target.arch):
        return f"does not know {target.arch}, which needs NVRTC {release} or later"
    return f"does not know {target.arch}, only {', '.join(known.arch for known in nvrtc.targets)}"


def _candidates() -> list[str]:
    """The files to try, best first: torch's own NVRTC, then others of its major version, then the rest."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    chosen = [Path(toolkit, "lib64"), Path(toolkit, "lib")] if toolkit else []
    # The wheels of CUDA 12 use nvidia/cuda_nvrtc/, and later ones nvidia/cu13/ and so on.
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry, "nvidia").glob("cu*/lib"))]
    conda = [Path(sys.prefix, "lib"), Path(sys.base_prefix, "lib")]
    with_torch = [Path(torch.__file__).parent / "lib", *wheels, *conda]
    preferred = [*with_torch, *chosen] if torch.version.cuda else [*chosen, *with_torch]
    installed = sorted(_TOOLKIT_PREFIX.glob("cuda*/lib64"))

    torch_major = torch_cuda_major()
    names = [f"libnvrtc.so.{major}" for major in (torch_major, *_CUDA_MAJORS) if major]
    # A bare name leaves the search to the system's loader, as torch does in NVIDIA's containers.
    files = [*_files_in(preferred, names), *names, *_files_in(installed, names)]
    if torch_major:
        files.sort(key=lambda file: Path(file).name != names[0])
    return list(dict.fromkeys(files))


def _files_in(folders: list[Path], names: list[str]) -> list[str]:
    paths = (str(folder.absolute() / name) for folder in folders for name in names)
    # Unlike Path.is_file, this does not raise for a folder that the user may not enter.
    return list(filter(os.path.isfile, paths))
