"""Merges the ranks' states, so that each rank holds the same bits."""

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import collectives

GATHER_LIMIT = 1 << 18
"""The most floats that a rank gathers in one step. Past that, bytes cost more than a second collective."""


def merge_across(
    kernel: str, state: torch.Tensor, x: torch.Tensor, group: ProcessGroup, dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The finished value and the merged state, from each rank's `state` of its `x`.

    Large states are scattered, merged and gathered, so that a rank's memory and traffic do not grow with the
    number of ranks. The choice depends only on sizes that all ranks share.
    """
    ranks, fields = group.size(), state.shape[-1]
    if ranks <= 2 or ranks * state.numel() <= GATHER_LIMIT:
        return backend.merge(kernel, collectives.gather(state, group), (x,), dtype=dtype)
    rows = state.numel() // fields
    each = (rows + ranks - 1) // ranks
    flat = state.view(rows, fields)
    if each * ranks > rows:
        flat = torch.nn.functional.pad(flat, (0, 0, 0, each * ranks - rows))
    _, mine = backend.merge(kernel, collectives.scatter(flat.view(ranks, each, fields), group), (x,))
    merged = collectives.gather(mine, group).view(-1, fields)[:rows]
    return backend.merge(kernel, merged.view(1, *state.shape), (x,), dtype=dtype)
