"""The instruction sets that kernels are compiled for, and the flags that each takes."""

import platform
import re
import sys
from dataclasses import dataclass

import torch

from .errors import BuildError

# Contraction is off so that a sum rounds the same wherever it is inlined. Never add -ffast-math: it
# breaks inf and NaN.
_CPU_FLAGS = (
    "-std=c++17",
    "-O3",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-Wno-psabi",
)
_CUDA_FLAGS = ("-std=c++17", "-default-device", "-fmad=false")

# Levels rather than -march=native, since nodes share home folders and images. The features are spelled
# out because GCC knows the levels' names only from version 11.
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_X86_LEVELS = {
    "x86-64": (),
    "x86-64-v3": _AVX2,
    "x86-64-v4": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
}


@dataclass(frozen=True, order=True)
class Target:
    """A GPU architecture ("sm_90"), an x86 level ("x86-64-v3") or another CPU's name ("aarch64")."""

    arch: str

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """The best target that `device` runs."""
        if sys.platform == "win32":
            raise BuildError("the native kernels do not build on Windows; use WSL")
        if device.type == "cuda" and not torch.version.hip:
            major, minor = torch.cuda.get_device_capability(device)
            return cls(f"sm_{major}{minor}")
        if device.type != "cpu":
            raise BuildError(f"the native kernels run on CPUs and NVIDIA GPUs, and {device} is neither")
        if platform.machine() != "x86_64":
            return cls(platform.machine())
        levels = {"AVX512": "x86-64-v4", "AVX2": "x86-64-v3"}
        return cls(levels.get(torch.backends.cpu.get_cpu_capability(), "x86-64"))

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Read a target as a user writes it: "sm_90", "90" and "9.0" are the same."""
        if match := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d)", text):
            return cls(f"sm_{match[1]}{match[2]}")
        cpus = list(_X86_LEVELS) if platform.machine() == "x86_64" else [platform.machine()]
        if text not in cpus:
            raise ValueError(f"{text!r} is neither a GPU architecture such as sm_90 nor {' or '.join(cpus)}")
        return cls(text)

    @property
    def is_cuda(self) -> bool:
        return self.arch.startswith("sm_")

    @property
    def capability(self) -> tuple[int, int]:
        """A GPU architecture's compute capability: (9, 0) for sm_90."""
        return divmod(int(self.arch.removeprefix("sm_")), 10)

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that do not depend on which compiler is installed."""
        if self.is_cuda:
            return (*_CUDA_FLAGS, f"-arch={self.arch}")
        return (*_CPU_FLAGS, *_X86_LEVELS.get(self.arch, ()))

    def compatible(self) -> list["Target"]:
        """Every target whose code runs where this one's does, best first."""
        if self.is_cuda:  # machine code runs on later minor versions of its own major version
            return [Target(f"{self.arch[:-1]}{minor}") for minor in range(int(self.arch[-1]), -1, -1)]
        if self.arch in _X86_LEVELS:
            levels = list(_X86_LEVELS)
            return [Target(level) for level in levels[levels.index(self.arch) :: -1]]
        return [self]
