"""Adds a product to an fp32 total, by kernels/cuda/accumulate.cuh."""

import torch

from vcollect._backend import plans
from vcollect._backend.environment import switches
from vcollect._backend.native.cuda import product_tiles as tiles
from vcollect._backend.native.cuda import unplanned
from vcollect._backend.passes import TYPE_NAMES
from vcollect._build import Unit
from vcollect._tracing import needs_dispatcher, run_while_compiling

_STEP_COLUMNS = 32
_FEWEST_ELEMENTS = 1 << 25  # a smaller total has too few tiles to even out the blocks' work


def all_units() -> list[Unit]:
    return [_kernel(dtype).unit() for dtype in tiles.OPERAND_DTYPES]


@run_while_compiling
def suits(rows: int, columns: int, dtype: torch.dtype | None, device: torch.device) -> bool:
    """Whether it is the faster way to a total of that shape, from operands of that dtype."""
    # The last tile of a row is whole or half as wide, and whatever it has beyond the row is wasted.
    wasted = -columns % (tiles.constant("kTileColumns") // 2)
    fits = not columns % _STEP_COLUMNS and 32 * wasted <= columns
    is_large = rows * columns >= _FEWEST_ELEMENTS
    return dtype in tiles.OPERAND_DTYPES and tiles.runs_on(device) and fits and is_large


def add(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, *, first: bool) -> bool:
    """total += left.T @ right, where its contents are ignored if this is the `first` term.

    It returns False, and does nothing, where torch has to.
    """
    dtype, device = left.dtype, total.device
    if total.dtype is not torch.float32 or needs_dispatcher((total, left, right)):
        return False
    if not (
        suits(len(total), total.shape[1], dtype, device)
        and tiles.is_operand(left)
        and tiles.is_operand(right)
    ):
        return False
    loaded = plans.find_or_make(
        (add, dtype, device, switches()), lambda: unplanned.load(_kernel(dtype), device)
    )
    if loaded is None:
        return False
    assert total.is_contiguous()
    blocks, shape = tiles.grid(len(total), total.shape[1], len(left), 1, device.index)
    maps = b"".join([tiles.tensor_map(x, tiles.constant("kTileDepth")) for x in (left, right)])
    loaded.run(blocks, (total, int(first), *shape), tensor_maps=maps)
    return True


def _kernel(dtype: torch.dtype) -> unplanned.Kernel:
    name = TYPE_NAMES[dtype]
    described = (
        f"accumulate-{name}-product",
        "cuda/accumulate.cuh",
        f"accumulate<{name}>",
        "AccumulateArguments",
    )
    return tiles.kernel(*described, job="AccumulateJob", tensor_maps=2)
