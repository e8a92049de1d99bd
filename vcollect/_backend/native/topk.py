"""Plans and runs the top-k kernels, kernels/cuda/topk.cuh and kernels/cpu/topk.h."""

import ctypes
import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from vcollect._backend import driver, layout, selection
from vcollect._backend.native import cpu, structs, torch_private
from vcollect._backend.passes import TYPE_NAMES
from vcollect._build import Unit

_HEADER, _CUDA_HEADER, _CPU_HEADER = "topk_common.h", "cuda/topk.cuh", "cpu/topk.h"
_MAX_LENGTH = 1 << 30  # the kernels index a row with an int
_MAX_ROWS = (1 << 31) - 1  # the blocks of a CUDA grid
_BLOCKS_PER_SM = 4  # this leaves a thread 64 registers


class TopkArguments(NamedTuple):
    """The struct of this name in kernels/topk_common.h."""

    logits: int
    values: int
    ids: int
    rows: int
    inner_rows: int
    inner_stride: int
    outer_stride: int
    length: int
    k: int


def all_units(is_cuda: bool) -> list[Unit]:
    return [unit(dtype, is_cuda) for dtype in TYPE_NAMES]


@functools.cache
def unit(dtype: torch.dtype, is_cuda: bool) -> Unit:
    element = TYPE_NAMES[dtype]
    name = f"topk-{element}-rows"
    function = selection.function_name(name)
    if is_cuda:
        head = f'extern "C" __global__ void __launch_bounds__(kTopkThreads, {_BLOCKS_PER_SM})'
        definition = f"{head} {function}(const TopkArguments a) {{ topk<{element}>(a); }}"
    else:
        head = f"{cpu.EXPORT} void {function}(const TopkArguments* a, int threads)"
        definition = f"{head} {{ topk<{element}>(*a, threads); }}"
    include = f'#include "{_CUDA_HEADER if is_cuda else _CPU_HEADER}"'
    assertions = structs.read(_HEADER, "TopkArguments").assertions()
    return Unit(name, "\n".join([include, "namespace vc {", *assertions, definition, "}", ""]))


class Plan(NamedTuple):
    arguments: TopkArguments
    """All but the addresses."""
    copies: bool
    """Whether the logits have to be made contiguous first."""
    launch: Callable[[bytes], None]

    def run(self, logits: torch.Tensor, values: torch.Tensor, ids: torch.Tensor) -> None:
        """Fills the contiguous `values` and `ids`."""
        logits = logits.contiguous() if self.copies else logits
        arguments = self.arguments._replace(
            logits=logits.data_ptr(), values=values.data_ptr(), ids=ids.data_ptr()
        )
        self.launch(structs.read(_HEADER, "TopkArguments").pack(arguments))


def plan(logits: torch.Tensor, k: int) -> Plan | None:
    """The plan for readable logits like these, which are not empty. None if plain torch must serve."""
    if not selection.is_native(logits.device, selection.setting()) or logits.dtype not in TYPE_NAMES:
        return None
    length = logits.shape[-1]
    rows = logits.numel() // length
    if length > _MAX_LENGTH or rows > _MAX_ROWS or k > structs.constant(_HEADER, "kMaxK"):
        return None
    launch = (_cuda_launch if logits.is_cuda else _cpu_launch)(logits.dtype, logits.device, rows)
    if launch is None:
        return None
    # Two loops over the rows are enough for a slice such as logits[:, :-1]. The innermost comes first.
    loops = layout.describe(logits.shape, [logits.stride()], [logits.ndim - 1], columns=False)
    (strides,) = loops.strides
    copies = loops.ndim > 2 or strides.step != 1
    grid = (rows, length, 0) if copies else (loops.size[0], strides.line[0], strides.line[-1])
    return Plan(TopkArguments(0, 0, 0, rows, *grid, length, k), copies, launch)


def _cpu_launch(dtype: torch.dtype, device: torch.device, rows: int) -> Callable[[bytes], None] | None:
    function = cpu.load(unit(dtype, False), device)
    return None if function is None else lambda arguments: function(arguments, torch.get_num_threads())


def _cuda_launch(dtype: torch.dtype, device: torch.device, rows: int) -> Callable[[bytes], None] | None:
    function = selection.load(unit(dtype, True), device, selection.setting())
    if not isinstance(function, ctypes.c_void_p):
        return None
    launch = driver.Launch(function, device.index, rows, structs.constant(_CUDA_HEADER, "kTopkThreads"), 0)
    return lambda arguments: launch.run(torch_private.cuda_stream(device.index), arguments)
