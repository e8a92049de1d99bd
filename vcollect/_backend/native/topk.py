"""Plans the top-k kernels, kernels/cuda/topk.cuh and kernels/cpu/topk.h."""

from typing import NamedTuple

import torch

from vcollect._backend import layout
from vcollect._backend.native import standalone, structs

# Four resident blocks leave a thread 64 registers.
KERNEL = standalone.Kernel("topk", "topk", "TopkArguments", "kTopkThreads", resident_blocks=4)
_MAX_LENGTH = 1 << 30  # the kernels index a row with an int


class _Constants(NamedTuple):
    rows: int
    inner_rows: int
    inner_stride: int
    outer_stride: int
    length: int
    k: int


def plan(logits: torch.Tensor, k: int) -> standalone.Launch | None:
    """What fills contiguous values and ids from readable logits like these, which are not empty.

    None if plain torch must serve.
    """
    length = logits.shape[-1]
    rows = logits.numel() // length
    fits = length <= _MAX_LENGTH and rows <= standalone.MOST_BLOCKS
    if not standalone.serves(logits) or not fits or k > structs.constant("topk_common.h", "kMaxK"):
        return None
    # Two loops over the rows are enough for a slice such as logits[:, :-1]. The innermost comes first.
    loops = layout.describe(logits.shape, [logits.stride()], [logits.ndim - 1], columns=False)
    (strides,) = loops.strides
    copies = loops.ndim > 2 or strides.step != 1
    grid = (rows, length, 0) if copies else (loops.size[0], strides.line[0], strides.line[-1])
    launch = standalone.plan(KERNEL, logits, rows, _Constants(rows, *grid, length, k))
    if launch is None or not copies:
        return launch
    return lambda logits, *results: launch(logits.contiguous(), *results)
