"""Reads a tensor once and computes nothing: the limit for any reduction, which `vcollect bench` measures."""

import ctypes
import struct

import torch

from vcollect import _build
from vcollect._backend import driver, selection
from vcollect._backend.native import cpu

_THREADS, _LOADS = 512, 4
_FUNCTION = selection.function_name("read_all")

CUDA_UNIT = _build.Unit(
    "read_all",
    f"""#include "cuda/read_all.cuh"
struct Arguments {{ const uint4* vectors; int64_t count; float* seen; }};
extern "C" __global__ void __launch_bounds__({_THREADS}) {_FUNCTION}(const Arguments a) {{
  vc::read_all<{_THREADS}, {_LOADS}>(a.vectors, a.count, a.seen);
}}
""",
)
CPU_UNIT = _build.Unit(
    "read_all",
    f"""#include "cpu/read_all.h"
{cpu.EXPORT} void {_FUNCTION}(const uint32_t* words, int64_t count, uint32_t* seen, int threads) {{
  vc::read_all(words, count, seen, threads);
}}
""",
)


def read_all(tensor: torch.Tensor) -> None:
    """Reads the whole 16-byte vectors of a freshly allocated tensor. Raises if the kernel cannot be built."""
    device, vectors, seen = tensor.device, tensor.nbytes // 16, tensor.new_empty((), dtype=torch.float32)
    code = selection.load(CUDA_UNIT if tensor.is_cuda else CPU_UNIT, device, "native")
    if isinstance(code, ctypes.CDLL):
        words, count = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(4 * vectors)
        getattr(code, _FUNCTION)(words, count, ctypes.c_void_p(seen.data_ptr()), torch.get_num_threads())
    elif code is not None and vectors:
        launch = driver.Launch(code, device.index, -(-vectors // (_THREADS * _LOADS)), _THREADS, 0)
        arguments = struct.pack("QqQ", tensor.data_ptr(), vectors, seen.data_ptr())
        launch.run(torch.cuda.current_stream(device).cuda_stream, arguments)
