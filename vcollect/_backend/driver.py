"""Loads and launches kernels through the CUDA driver, which a GPU's machine always has.

Each call runs in the device's primary context, which is torch's, and leaves the thread's own context as it
was. Autograd's threads, for one, have none.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from vcollect._build import BuildError

_OUT_OF_MEMORY = 2
_launch_config = struct.Struct("=7I4xQ16x").pack  # CUlaunchConfig, with no attributes


class Launch:
    """One kernel on one grid."""

    def __init__(self, function: c_void_p, device: int, blocks: int, threads: int, shared_bytes: int) -> None:
        self._function, self._context = function, _context(device)
        self._config = functools.partial(_launch_config, blocks, 1, 1, threads, 1, 1, shared_bytes)
        cuda = _driver()
        self._push, self._pop = cuda.cuCtxPushCurrent_v2, cuda.cuCtxPopCurrent_v2
        self._launch = cuda.cuLaunchKernelEx

    def run(self, stream: int, argument: bytes) -> None:
        """Queues the kernel, with the bytes of its one argument."""
        if not (error := self._push(self._context)):
            try:
                error = self._launch(self._config(stream), self._function, byref(c_char_p(argument)), None)
            finally:
                self._pop(None)
        if error:
            raise RuntimeError(f"a CUDA kernel of vcollect failed to launch: {_describe(error)}")


def load_function(cubin: bytes, name: str, device: int) -> c_void_p:
    """Loads a kernel, for as long as the process lives."""
    module, function = c_void_p(), c_void_p()
    with _in_context(device):
        error = _driver().cuModuleLoadData(byref(module), cubin)
        if error == _OUT_OF_MEMORY:  # which may pass, so it is no reason to fall back for good
            _check(error)
        if error := error or _driver().cuModuleGetFunction(byref(function), module, name.encode()):
            raise BuildError(f"the CUDA driver cannot load {name}: {_describe(error)}")
    return function


def allocate_zeros(size: int, device: int, stream: int) -> int:
    """The address of bytes that are 0 for later work on `stream`, and that are never freed."""
    pointer = c_uint64()
    with _in_context(device):
        _check(_driver().cuMemAlloc_v2(byref(pointer), c_size_t(size)))
        _check(_driver().cuMemsetD8Async(pointer, 0, c_size_t(size), c_void_p(stream)))
    return pointer.value


@functools.cache
def _driver() -> ctypes.PyDLL:
    # PyDLL keeps the GIL: a launch is shorter than giving it up and winning it back.
    return ctypes.PyDLL("libcuda.so.1")


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _check(_driver().cuDeviceGet(byref(handle), device))
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


@contextlib.contextmanager
def _in_context(device: int) -> Iterator[None]:
    _check(_driver().cuCtxPushCurrent_v2(_context(device)))
    try:
        yield
    finally:
        _driver().cuCtxPopCurrent_v2(None)


def _check(error: int) -> None:
    if error:
        raise RuntimeError(f"CUDA error: {_describe(error)}")


def _describe(error: int) -> str:
    text = c_char_p()
    _driver().cuGetErrorString(error, byref(text))
    return (text.value or b"unknown error").decode()
