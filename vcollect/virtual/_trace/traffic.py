"""The bytes that a rank sends in a call.

Reductions, all-gathers and broadcasts go around a ring of the group's ranks, and all else goes straight to
its receiver. These are the amounts behind the bus bandwidth that nccl-tests reports.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from .._collectives import Share, Tensors


class Traffic(NamedTuple):
    """All calls of one operation on one group from one line. ``sent`` has the bytes by global rank."""

    operation: str
    group: tuple[int, ...]
    site: str
    sent: Mapping[int, int]


def bytes_sent(share: Share, rank: int, size: int) -> int:
    """``rank`` is numbered within the group of ``size`` ranks."""
    name, inputs, root = share.name, share.inputs, share.terms.get("root")
    if name == "all_reduce":  # a reduce-scatter, and then an all-gather
        return 2 * (size - 1) * _total(inputs) // size
    if name == "reduce_scatter_single":
        return (size - 1) * _total(inputs) // size
    if name in ("all_gather_single", "all_gather_coalesced"):
        return (size - 1) * _total(inputs)
    if name == "all_gather":  # it passes on every piece but that of the next rank
        return _total(share.outputs) - share.outputs[(rank + 1) % size].nbytes
    if name in ("reduce_scatter", "all_to_all", "all_to_all_single", "scatter"):
        return _total(inputs) - inputs[rank].nbytes if inputs else 0
    if name == "broadcast":  # the last rank of the ring has nobody to pass it to
        return 0 if (rank + 1) % size == root else _total(inputs or share.outputs)
    if name in ("reduce", "gather", "gather_single"):
        return 0 if rank == root else _total(inputs)
    return _total(inputs)  # a send. A receive and a barrier have none


def _total(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors)
