"""The one place that calls collectives. Each gets flat, contiguous tensors: gloo silently corrupts others."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vcollect import _tracing

DIFFERENT_ROWS = (
    "the ranks that split a dimension have different numbers of rows; expected the same on all. "
    "vcollect.checked() names each rank's shape"
)

# Newer releases deprecate the second name, and torch 2.11 lacks the first.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor


def gather(x: torch.Tensor, group: ProcessGroup, *, sizes_agree: bool = False) -> torch.Tensor:
    """Every rank's x, of one shape, stacked in rank order.

    Gloo fills up a message that is too short with whatever was in memory. So unless the caller knows that the
    `sizes_agree`, a CPU message starts with its size. That is why x has to be float32 or float64.
    """
    if sizes_agree or not x.is_cpu:
        return _gather_flat(_flat(x), group).view(group.size(), *x.shape)
    # Twice, since gloo sends a message in halves, and only the first is sure to land in its place.
    size = x.new_full((2,), x.numel() % 2**24)  # as much as a float32 holds exactly
    gathered = _gather_flat(torch.cat([size, _flat(x)]), group)
    if not _tracing.is_traced(gathered) and gathered[:, 0].tolist() != size[:1].tolist() * group.size():
        raise ValueError(DIFFERENT_ROWS)
    return gathered[:, 2:].contiguous().view(group.size(), *x.shape)


def _gather_flat(flat: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    stacked = flat.new_empty(group.size() * flat.numel())
    _all_gather(stacked, flat, group=group)
    return stacked.view(group.size(), flat.numel())


def _flat(x: torch.Tensor) -> torch.Tensor:
    return x.resolve_conj().contiguous().view(-1)


def scatter(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """Sends x[r] to rank r, and returns what each rank sent here, stacked in rank order."""
    received = x.new_empty(x.numel())
    dist.all_to_all_single(received, _flat(x), group=group)
    return received.view(x.shape)


def total(x: torch.Tensor, group: ProcessGroup, *, in_place: bool = False) -> torch.Tensor:
    """The sum of every rank's x, in a new tensor, or else `in_place` in a contiguous x."""
    summed = (x if in_place else x.clone(memory_format=torch.contiguous_format)).view(-1)
    dist.all_reduce(summed, group=group)
    return summed.view(x.shape)


@contextlib.contextmanager
def summing(x: torch.Tensor, group: ProcessGroup) -> Iterator[None]:
    """`total(in_place=True)`, which runs beside the work that is queued within. That must leave x alone."""
    if _tracing.is_watched():  # a graph has no place for a handle
        total(x, group, in_place=True)
        yield
        return
    work = dist.all_reduce(x.view(-1), group=group, async_op=True)
    try:
        yield
    finally:
        work.wait()


def concatenate(x: torch.Tensor, dim: int, sizes: list[int], group: ProcessGroup) -> torch.Tensor:
    """Joins the ranks' slices, whose sizes along `dim` are `sizes`. Uneven ones travel padded."""
    # Plain copies, since under autocast `torch.cat` refuses the other 16-bit type.
    if x.shape[dim] < max(sizes):
        padded = x.new_zeros(*x.shape[:dim], max(sizes), *x.shape[dim + 1 :])
        padded.narrow(dim, 0, x.shape[dim]).copy_(x)
        x = padded
    whole, start = x.new_empty(*x.shape[:dim], sum(sizes), *x.shape[dim + 1 :]), 0
    for part, size in zip(gather(x, group, sizes_agree=True), sizes, strict=True):
        whole.narrow(dim, start, size).copy_(part.narrow(dim, 0, size))
        start += size
    return whole
