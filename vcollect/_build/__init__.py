"""Compiles translation units, and keeps the results in a cache that processes share.

NVRTC compiles a CUDA unit to a cubin, inside this process. Ninja and the C++ compiler build a CPU unit into a
shared library. Nothing here knows which kernels exist: the caller writes each unit's source.
"""

from .build import build_missing, check_tools, find_prebuilt
from .errors import BuildError, CacheError, MissingToolError
from .loading import forget, load_cubin, load_library
from .ptxas import ResourceUsage, resource_usage
from .sources import Unit, included_files, source_folder
from .target import Target

__all__ = [
    "BuildError",
    "CacheError",
    "MissingToolError",
    "ResourceUsage",
    "Target",
    "Unit",
    "build_missing",
    "check_tools",
    "find_prebuilt",
    "forget",
    "included_files",
    "load_cubin",
    "load_library",
    "resource_usage",
    "source_folder",
]
