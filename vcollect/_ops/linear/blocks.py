"""Cuts a backward that forms the logits again into blocks of the vocabulary, each with all the rows.

Each block of the weight's gradient is then written once, and only that of the hidden states is added up.
"""

from collections.abc import Iterator

import torch

from vcollect import _backend as backend
from vcollect._ops.linear.chunks import Chunk
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.losses.plan import Call
from vcollect._ops.products import TILE

# Each block costs a pass over the hidden states' gradient. Beside a wide weight, that gradient and a copy of
# the hidden states take much memory already, and there the blocks can borrow more from the weight's gradient.
_MOST_COLUMNS, _MOST_BESIDE_WIDE, _WIDE = 9216, 4096, 2048


def suits(call: Call, plan: ChunkPlan, rows: int) -> bool:
    """Whether it takes less memory than an accumulator for the weight would."""
    is_linear = all(each.products is not None for each in plan.dtypes)
    return (
        is_linear and any(plan.needs[1::3]) and not call.plan.has_picks and rows <= plan.usual_width * 2 // 3
    )


def blocks(plan: ChunkPlan, chunk: Chunk, may_borrow: bool) -> Iterator[tuple[slice, bool]]:
    """The classes of each block, and whether its logits fit into the weight's gradient after its own part."""
    hidden, width = chunk.layers[any(plan.needs[3:])].hidden, chunk.columns.stop
    rows, depth = hidden.shape
    size = min(plan.chunk_size * plan.usual_width // rows, _most_columns(depth, hidden.device))
    size, start = size // TILE * TILE or size, 0
    while True:
        borrowed = (width - start) * depth // (rows + depth) // TILE * TILE if may_borrow else 0
        stop = min(start + max(size, borrowed), width)
        yield slice(start, stop), borrowed >= size
        if stop == width:
            return
        start = stop


def _most_columns(depth: int, device: torch.device) -> int:
    most = _MOST_COLUMNS if depth <= _WIDE else _MOST_BESIDE_WIDE
    multiprocessors = backend.gpu_properties(device.index)[1] if device.type == "cuda" else 0
    if not multiprocessors or depth < TILE:
        return most
    # The weight's gradient has few tiles in a block, so it counts that their last wave fills the GPU.
    per_wave = multiprocessors * TILE * (TILE // 2) / depth
    return int(round(most / per_wave) * per_wave) or most
