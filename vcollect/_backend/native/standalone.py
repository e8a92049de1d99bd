"""A kernel that is no pass: one function of one struct of arguments, whose first members are addresses."""

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vcollect._backend import driver, selection
from vcollect._backend.native import cpu, structs, torch_private
from vcollect._backend.passes import TYPE_NAMES
from vcollect._build import Unit

MOST_BLOCKS = (1 << 31) - 1
"""Of a CUDA grid."""

Launch = Callable[..., None]
"""It takes the tensors whose addresses the struct starts with, or None for one that is left out."""


class Kernel(NamedTuple):
    function: str
    """A template over an element's type, in both kernels/cuda/`family`.cuh and kernels/cpu/`family`.h."""
    family: str
    arguments: str
    """The struct, in kernels/`family`_common.h."""
    threads: str
    """The constant that gives those of a CUDA block."""
    resident_blocks: int = 1

    @property
    def cuda_header(self) -> str:
        return f"cuda/{self.family}.cuh"

    @property
    def struct(self) -> structs.Struct:
        return structs.read(f"{self.family}_common.h", self.arguments)

    @property
    def block(self) -> int:
        return structs.constant(self.cuda_header, self.threads)


def all_units(kernel: Kernel, is_cuda: bool) -> list[Unit]:
    return [unit(kernel, dtype, is_cuda) for dtype in TYPE_NAMES]


@functools.cache
def unit(kernel: Kernel, dtype: torch.dtype, is_cuda: bool) -> Unit:
    name = f"{kernel.function}-{TYPE_NAMES[dtype]}-rows"
    function, template = selection.function_name(name), f"{kernel.function}<{TYPE_NAMES[dtype]}>"
    if is_cuda:
        head = f'extern "C" __global__ void __launch_bounds__({kernel.threads}, {kernel.resident_blocks})'
        definition = f"{head} {function}(const __grid_constant__ {kernel.arguments} a) {{ {template}(a); }}"
    else:
        head = f"{cpu.EXPORT} void {function}(const {kernel.arguments}* a, int threads)"
        definition = f"{head} {{ {template}(*a, threads); }}"
    header = kernel.cuda_header if is_cuda else f"cpu/{kernel.family}.h"
    include = f'#include "{header}"'
    return Unit(
        name, "\n".join([include, "namespace vc {", *kernel.struct.assertions(), definition, "}", ""])
    )


def serves(like: torch.Tensor) -> bool:
    return selection.is_native(like.device, selection.setting()) and like.dtype in TYPE_NAMES


def plan(kernel: Kernel, like: torch.Tensor, blocks: int, constants: Any) -> Launch | None:
    """The kernel for the dtype and device of `like`, which it `serves`. None if it cannot be built.

    `constants` is a NamedTuple of the members that follow the addresses.
    """
    built, device = unit(kernel, like.dtype, like.is_cuda), like.device
    run = _on_cuda(built, device, blocks, kernel.block) if like.is_cuda else _on_cpu(built, device)
    if run is None:
        return None
    addresses = len(kernel.struct.fields) - len(constants)
    pack = struct.Struct(f"={addresses}Q").pack
    rest = kernel.struct._replace(fields=kernel.struct.fields[addresses:]).pack(constants)[8 * addresses :]
    return lambda *tensors: run(pack(*[0 if x is None else x.data_ptr() for x in tensors]) + rest)


def _on_cpu(built: Unit, device: torch.device) -> Callable[[bytes], None] | None:
    function = cpu.load(built, device)
    return None if function is None else lambda arguments: function(arguments, torch.get_num_threads())


def _on_cuda(built: Unit, device: torch.device, blocks: int, threads: int) -> Callable[[bytes], None] | None:
    function = selection.load(built, device, selection.setting())
    if not isinstance(function, ctypes.c_void_p):
        return None
    launch = driver.Launch(function, device.index, blocks, threads, 0)
    return lambda arguments: launch.run(torch_private.cuda_stream(device.index), arguments)
