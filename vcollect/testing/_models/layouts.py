"""Compares an activation with the plain model's, without being told how it is split over the ranks."""

import enum
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from vcollect.testing._comparison import Tolerance


class Match(enum.IntEnum):
    """From the best to the worst."""

    SAME = 0  # every rank has the tensor, or a shard of it
    PARTIAL = 1  # the ranks' tensors add up to it, which is right only if a sum follows
    WRONG = 2


def match(parts: Sequence[Tensor], whole: Tensor, rtol: float) -> Match | None:
    """None if the sizes fit no layout, as with padding, so that nothing can be said."""
    parts, whole = [part.double() for part in parts], whole.double()
    if not whole.numel() or sum(part.numel() for part in parts) % whole.numel():
        return None
    tolerance = Tolerance.of(whole, [], False, rtol, None)
    if _holds(parts, whole, tolerance):
        return Match.SAME
    # A scalar is a loss, and under data parallelism that is the mean over the ranks.
    if whole.ndim == 0 and tolerance.accepts(torch.cat([part.flatten() for part in parts]).mean(), whole):
        return Match.SAME
    return Match.PARTIAL if any(_holds(sums, whole, tolerance) for sums in _sums(parts)) else Match.WRONG


def group_sizes(ranks: int) -> list[int]:
    """The sizes above 1 that an axis of a mesh can have."""
    return [size for size in range(2, ranks + 1) if ranks % size == 0]


def _holds(parts: Sequence[Tensor], whole: Tensor, tolerance: Tolerance) -> bool:
    if all(part.shape == whole.shape for part in parts):
        return all(tolerance.accepts(part, whole) for part in parts)
    # However the shards are cut, together they have the values of the whole, each equally often. Sorting
    # compares those values without their places.
    values = torch.cat([part.flatten() for part in parts]).sort().values
    copies = len(values) // whole.numel()
    return copies > 0 and tolerance.accepts(values, whole.flatten().sort().values.repeat_interleave(copies))


def _sums(parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """The sums along either axis of each 2-D mesh that the ranks can form."""
    for size in group_sizes(len(parts)):
        count = len(parts) // size
        for groups in (
            [parts[i * size : (i + 1) * size] for i in range(count)],
            [parts[i::count] for i in range(count)],
        ):
            if all(part.shape == group[0].shape for group in groups for part in group):
                yield [torch.stack([*group]).sum(0) for group in groups]
