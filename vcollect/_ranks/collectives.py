"""The one place that calls collectives. Each gets flat, contiguous tensors: gloo silently corrupts others."""

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

# Newer releases deprecate the second name, and torch 2.11 lacks the first.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def gather(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """Every rank's x, of one shape, stacked in rank order."""
    stacked = x.new_empty(group.size() * x.numel())
    _all_gather(stacked, x.contiguous().view(-1), group=group)
    return stacked.view(group.size(), *x.shape)


def scatter(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """Sends x[r] to rank r, and returns what each rank sent here, stacked in rank order."""
    received = x.new_empty(x.numel())
    dist.all_to_all_single(received, x.contiguous().view(-1), group=group)
    return received.view(x.shape)


def total(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """The sum of every rank's x, in a new tensor."""
    summed = x.clone(memory_format=torch.contiguous_format).view(-1)
    dist.all_reduce(summed, group=group)
    return summed.view(x.shape)


def concatenate(x: torch.Tensor, dim: int, sizes: list[int], group: ProcessGroup) -> torch.Tensor:
    """Joins the ranks' slices, whose sizes along `dim` are `sizes`. Uneven ones travel padded."""
    missing = max(sizes) - x.shape[dim]
    if missing:
        x = torch.cat([x, x.new_zeros(*x.shape[:dim], missing, *x.shape[dim + 1 :])], dim)
    return torch.cat([part.narrow(dim, 0, n) for part, n in zip(gather(x, group), sizes, strict=True)], dim)
