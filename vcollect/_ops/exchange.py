"""Carries states between ranks, so that each rank merges the same bits."""

from collections.abc import Callable

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._ranks import checks, collectives

GATHER_LIMIT = 1 << 18
"""The most floats that a rank gathers in one step. Past that, bytes cost more than a second collective."""


def raises_on_data(like: torch.Tensor, untraced: bool = False) -> bool:
    """Whether a fault in the data raises. If not, it gives NaN: looking would wait for the GPU.

    A plan that is known to be `untraced` says so, since another thread's compiler can show here too.
    """
    return (checks.active() or like.device.type == "cpu") and (untraced or not _tracing.is_traced(like))


def is_large(state: torch.Tensor, group: ProcessGroup) -> bool:
    """Whether to use `merge_scattered`. It depends only on sizes that all ranks share."""
    return group.size() > 2 and group.size() * state.numel() > GATHER_LIMIT


def merge_scattered(
    state: torch.Tensor, group: ProcessGroup, merge: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Gives `merge(gather(state))` with memory and traffic that do not grow with the number of ranks.

    Each rank merges the states of its own share of the rows, and those are gathered.
    """
    ranks, fields = group.size(), state.shape[-1]
    rows = state.numel() // fields
    each = (rows + ranks - 1) // ranks
    flat = torch.nn.functional.pad(state.view(rows, fields), (0, 0, 0, each * ranks - rows))
    mine = merge(collectives.scatter(flat.view(ranks, each, fields), group))
    return collectives.gather(mine, group).view(-1, fields)[:rows].view(state.shape)


def merge_across(
    name: str,
    state: torch.Tensor,
    group: ProcessGroup,
    params: backend.Params,
    results: tuple[str, ...],
    dtype: torch.dtype | None,
) -> backend.Results:
    """The results of the reduction `name` over whole rows, from each rank's `state` of its part."""
    if is_large(state, group):
        merged = merge_scattered(
            state, group, lambda parts: backend.merge(name, parts, params, ("state",))["state"]
        )
        states = merged[None]
    else:
        states = collectives.gather(state, group)
    return backend.merge(name, states, params, results, dtype)
