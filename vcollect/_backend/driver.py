"""Loads and launches kernels through the CUDA driver, which a GPU's machine always has.

Work for a device runs in its primary context, which is torch's, and leaves the thread's own context as it
was. Autograd's threads, for one, have none.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

import torch

from vcollect._build import BuildError

_OUT_OF_MEMORY = 2
_UNUSABLE_CUBIN = (200, 209, 218, 222, 500)  # invalid, for another GPU, too new, or without the function
_RELAXED_CAPTURE = 2
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_UINT16, _NOT_INTERLEAVED, _SWIZZLE_128, _PROMOTE_256, _FILL_ZEROS = 1, 0, 3, 3, 0  # of a tensor map
TENSOR_MAP_BYTES = 128
_launch_config = struct.Struct("=7I4xQ16x").pack  # CUlaunchConfig, with no attributes


class Launch:
    """One kernel on one grid."""

    def __init__(self, function: c_void_p, device: int, blocks: int, threads: int, shared_bytes: int) -> None:
        self._function, self._context = function, _context(device)
        self._config = functools.partial(_launch_config, blocks, 1, 1, threads, 1, 1, shared_bytes)
        cuda = _driver_holding_the_gil()
        self._push, self._pop = cuda.cuCtxPushCurrent_v2, cuda.cuCtxPopCurrent_v2
        self._launch = (
            _driver().cuLaunchKernelEx
        )  # it waits while the queue is full, so other threads must run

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
    """Loads a kernel, for as long as the process lives. Only a fault of the cubin is a `BuildError`."""
    module, function = c_void_p(), c_void_p()
    with _in_context(device):
        if (error := _driver().cuModuleLoadData(byref(module), cubin)) == _OUT_OF_MEMORY:
            torch.cuda.empty_cache()
            error = _driver().cuModuleLoadData(byref(module), cubin)
        error = error or _driver().cuModuleGetFunction(byref(function), module, name.encode())
    if error in _UNUSABLE_CUBIN:
        raise BuildError(f"the CUDA driver cannot load {name}: {_describe(error)}")
    _check(error)
    return function


def allow_shared_bytes(function: c_void_p, size: int, device: int) -> None:
    """A launch gets more than 48 KiB only after this."""
    with _in_context(device):
        _check(_driver().cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, size))


@functools.lru_cache(1024)
def tensor_map(
    address: int, shape: tuple[int, int], stride: int, tile: tuple[int, int], device: int
) -> bytes:
    """The CUtensorMap of a matrix of 16-bit elements, whose rows start at multiples of 16 bytes."""
    room = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % TENSOR_MAP_BYTES
    matrix = _UINT16, 2, c_void_p(address), (c_uint64 * 2)(*shape[::-1]), byref(c_uint64(2 * stride))
    tiles = (
        (c_int * 2)(*tile[::-1]),
        (c_int * 2)(1, 1),
        _NOT_INTERLEAVED,
        _SWIZZLE_128,
        _PROMOTE_256,
        _FILL_ZEROS,
    )
    with _in_context(device):
        _check(_driver().cuTensorMapEncodeTiled(c_void_p(start), *matrix, *tiles))
    return ctypes.string_at(start, TENSOR_MAP_BYTES)


def allocate_zeros(size: int, device: int, stream: int) -> int:
    """The address of bytes that are 0 for later work on `stream`, and never freed; 0 if there is no room."""
    pointer = c_uint64()
    with _in_context(device):
        if (error := _driver().cuMemAlloc_v2(byref(pointer), c_size_t(size))) == _OUT_OF_MEMORY:
            return 0
        _check(error or _driver().cuMemsetD8Async(pointer, 0, c_size_t(size), c_void_p(stream)))
    return pointer.value


def stream_id(stream: int) -> int:
    """A number that no other stream ever has. A handle is used again once its stream is destroyed."""
    number = c_uint64()
    _check(_driver_holding_the_gil().cuStreamGetId(c_void_p(stream), byref(number)))
    return number.value


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


@functools.cache
def _driver_holding_the_gil() -> ctypes.PyDLL:
    """For calls that are shorter than giving up the GIL and winning it back."""
    return ctypes.PyDLL("libcuda.so.1")


@functools.cache
def _context(device: int) -> c_void_p:
    handle, context = c_int(), c_void_p()
    _check(_driver().cuDeviceGet(byref(handle), device))
    _check(_driver().cuDevicePrimaryCtxRetain(byref(context), handle))
    return context


@contextlib.contextmanager
def _in_context(device: int) -> Iterator[None]:
    """It also lets this thread allocate while a graph is being captured, as torch does for its own memory."""
    mode = c_int(_RELAXED_CAPTURE)
    _check(_driver().cuCtxPushCurrent_v2(_context(device)))
    _driver().cuThreadExchangeStreamCaptureMode(byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(byref(mode))
        _driver().cuCtxPopCurrent_v2(None)


def _check(error: int) -> None:
    if error:
        kind = torch.OutOfMemoryError if error == _OUT_OF_MEMORY else RuntimeError
        raise kind(f"CUDA error: {_describe(error)}")


def _describe(error: int) -> str:
    text = c_char_p()
    _driver().cuGetErrorString(error, byref(text))
    return (text.value or b"unknown error").decode()
