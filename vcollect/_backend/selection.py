"""Decides between native code and the plain-torch backend."""

import ctypes
import functools
import os

import torch

from vcollect import _build
from vcollect._backend import driver
from vcollect._warnings import FallbackWarning, warn_once

_fell_back: set[str] = set()


def setting() -> str | None:
    """The value of VCOLLECT_BACKEND."""
    return os.environ.get("VCOLLECT_BACKEND")


def is_native(device: torch.device, choice: str | None) -> bool:
    """Whether to try native code on `device`. `choice` is the `setting()`."""
    if choice not in (None, "", "native", "torch"):
        raise ValueError(f"VCOLLECT_BACKEND is {choice!r}; expected 'native', 'torch' or nothing")
    return choice != "torch" and (device.type == "cpu" or (device.type == "cuda" and not torch.version.hip))


@functools.cache
def load(unit: _build.Unit, device: torch.device, choice: str | None) -> ctypes.CDLL | ctypes.c_void_p | None:
    """A CPU unit's library, or a CUDA unit's function. It is None where plain torch has to serve."""
    if not is_native(device, choice):
        return None
    try:
        target = _build.Target.of(device)
        if not target.is_cuda:
            return _build.load_library(unit, target)
        return driver.load_function(_build.load_cubin(unit, target), function_name(unit.name), device.index)
    except _build.BuildError as error:
        if choice == "native":
            raise
        if device.type not in _fell_back:
            message = f"vcollect is using its slower plain-torch backend on {device.type}: {error}"
            warn_once(message, FallbackWarning)
            _fell_back.add(device.type)  # only now, so that a warning made an error raises every time
        return None


def function_name(unit_name: str) -> str:
    """The name of the function that a unit defines, which is what a profiler shows."""
    return "vcollect_" + unit_name.replace("-", "_")


def has_fallen_back(device: torch.device) -> bool:
    """Whether any unit has failed to build for this kind of device."""
    return device.type in _fell_back and setting() != "native"


def forget() -> None:
    load.cache_clear()
    _fell_back.clear()
