"""Decides between a native library and the plain-torch backend."""

import ctypes
import functools
import os

import torch

from vcollect._backend import build
from vcollect._backend.kernels import NATIVE_DTYPES
from vcollect._warnings import FallbackWarning, warn_once

_fell_back: set[str] = set()


def setting() -> str | None:
    """The value of VCOLLECT_BACKEND."""
    try:
        # `os.environ.get` raises and catches a KeyError for an unset name, which is a tenth of a small call.
        value = os.environ._data.get(b"VCOLLECT_BACKEND")  # type: ignore[attr-defined]
    except AttributeError:
        return os.environ.get("VCOLLECT_BACKEND")
    return None if value is None else os.fsdecode(value)


@functools.cache
def library(
    kernel: str, dtypes: tuple[torch.dtype, ...], device: torch.device, choice: str | None
) -> ctypes.CDLL | None:
    """The native library for these inputs, or None for plain torch. `choice` is the `setting()`."""
    if choice not in (None, "", "native", "torch"):
        raise ValueError(f"VCOLLECT_BACKEND is {choice!r}; expected 'native', 'torch' or nothing")
    has_kernels = device.type == "cpu" or (device.type == "cuda" and not torch.version.hip)
    if choice == "torch" or not has_kernels or any(dtype not in NATIVE_DTYPES for dtype in dtypes):
        return None
    try:
        return build.load(kernel, dtypes, device)
    except build.BuildError as error:
        if choice == "native":
            raise
        if device.type not in _fell_back:
            message = f"vcollect is using its slower plain-torch backend on {device.type}: {error}"
            warn_once(message, FallbackWarning)
            _fell_back.add(device.type)  # only now, so that a warning made an error raises every time
        return None


def backend_name(device: torch.device | str, dtype: torch.dtype = torch.float32) -> str:
    """What serves such an input: "cuda", "cpu" or "torch". Builds a library to find out.

    It is "torch" too once any other library has failed to build for such a device.
    """
    device = torch.empty(0, device=device).device
    missing = library("logsumexp", (dtype,), device, setting()) is None
    return "torch" if missing or (device.type in _fell_back and setting() != "native") else device.type
