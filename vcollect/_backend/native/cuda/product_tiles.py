"""What the kernels that are built on kernels/cuda/product_tiles.cuh have in common."""

import functools
from typing import Any

import torch

from vcollect._backend import driver, memory, selection
from vcollect._backend.native import structs
from vcollect._backend.native.cuda import unplanned

CAPABILITY = (9, 0)
OPERAND_DTYPES = (torch.bfloat16, torch.float16)
MOST_SIZE = 1 << 30
"""The kernels count rows, columns and tasks in an int."""

VECTOR = 8
"""Elements in 16 bytes."""

constant = functools.partial(structs.constant, "cuda/product_tiles.cuh")


def kernel(name: str, header: str, call: str, arguments: str, **more: Any) -> unplanned.Kernel:
    threads, shared_bytes = constant("kProductThreads"), constant("kProductSharedBytes")
    return unplanned.Kernel(name, header, call, arguments, threads, shared_bytes=shared_bytes, **more)


def runs_on(device: torch.device) -> bool:
    is_native = device.type == "cuda" and selection.is_native(device, selection.setting())
    return is_native and properties(device.index)[0] == CAPABILITY


def grid(
    rows: int, columns: int, depth: int, tiles_per_part: int, device: int
) -> tuple[int, tuple[int, ...]]:
    """The number of blocks, and the fields of a `ProductShape`."""
    heights, tiles = -(-rows // (2 * constant("kTileRows"))), -(-columns // constant("kTileColumns"))
    pairs = min(properties(device)[1] // 2, heights * -(-tiles // tiles_per_part))
    return 2 * pairs, (rows, columns, depth, tiles_per_part, tiles // tiles_per_part, heights)


def tensor_map(x: torch.Tensor, tile_rows: int) -> bytes:
    tile = tile_rows, constant("kTileDepth")
    return driver.tensor_map(x.data_ptr(), tuple(x.shape), x.stride(0), tile, x.device.index)


def is_operand(x: torch.Tensor) -> bool:
    """Whether a matrix is not empty, and the tensor memory accelerator can read its rows."""
    (rows, columns), (row_stride, step), address = x.shape, x.stride(), memory.address(x) or 0
    is_aligned = address > 0 and not address % 16 and not row_stride % VECTOR
    return is_aligned and step == 1 and 0 < rows < MOST_SIZE and 0 < columns <= min(row_stride, MOST_SIZE)


@functools.cache
def properties(device: int) -> tuple[tuple[int, int], int]:
    """The compute capability, and the number of multiprocessors. A fake tensor's device may have none."""
    if device >= torch.cuda.device_count():
        return (0, 0), 0
    found = torch.cuda.get_device_properties(device)
    return (found.major, found.minor), found.multi_processor_count
