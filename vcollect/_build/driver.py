"""Which cubins the NVIDIA driver can load: those of its own major version of CUDA, or an earlier one."""

import ctypes

# The first release of the Linux driver that runs each major version of CUDA.
_FIRST_RELEASE = {12: 525, 13: 580}


def cuda_version() -> tuple[int, int] | None:
    """The version of CUDA that the driver implements, or None without a driver. It does not start CUDA."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def is_too_old_for(cuda_major: int) -> bool:
    """Whether there is a driver, and it cannot load what that version of CUDA compiles."""
    version = cuda_version()
    return version is not None and version[0] < cuda_major


def least_for(cuda_major: int) -> str:
    """The oldest driver for that version of CUDA, in words."""
    if release := _FIRST_RELEASE.get(cuda_major):
        return f"driver {release} or later"
    return f"a driver for CUDA {cuda_major}.0 or later"
