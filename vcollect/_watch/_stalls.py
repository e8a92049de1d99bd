"""Finds the waits that can never end, in the statuses of all ranks. Time plays no part in it."""

from __future__ import annotations

from collections.abc import Sequence

from ._status import Status, Wait

Stall = frozenset[tuple[int, str]]
"""Waits, each as its rank and the key of its call."""


def find_stall(statuses: Sequence[Status]) -> Stall:
    """Start from all waits, and drop those that a rank which can still act may end, until none is dropped."""
    arrived = {(rank, call.key) for rank, s in enumerate(statuses) for call in s.calls if call.arrived}
    left = {rank for rank, status in enumerate(statuses) if status.left}
    stuck = [(rank, wait) for rank, status in enumerate(statuses) for wait in status.waits]
    while True:
        no_host = left | {rank for rank, wait in stuck if wait.blocks == "host"}
        # The host of a rank whose stream waits runs on, so it can still make calls on gloo.
        no_gpu = no_host | {rank for rank, wait in stuck if wait.blocks == "stream"}
        remaining = [(r, w) for r, w in stuck if _is_stuck(w, no_gpu if w.on_gpu else no_host, left, arrived)]
        if len(remaining) == len(stuck):
            return frozenset((rank, wait.key) for rank, wait in stuck)
        stuck = remaining


def _is_stuck(wait: Wait, unable: set[int], left: set[int], arrived: set[tuple[int, str]]) -> bool:
    if wait.any_peer:
        # A thread may listen for messages that never come, while the rank's other threads finish the job.
        return wait.blocks != "nothing" and unable.issuperset(wait.peers)
    missing = (peer for peer in wait.peers if (peer, wait.key) not in arrived)
    return not (left if wait.blocks == "nothing" else unable).isdisjoint(missing)


def is_confirmed(stall: Stall, first: Sequence[Status], second: Sequence[Status]) -> bool:
    """Whether a stall that was found in both looks is real.

    Ranks write their statuses at different times, so one look can show waits that never held together. A
    status that is two beats newer was made wholly after the first look.
    """
    return all(second[rank].beat >= first[rank].beat + 2 for rank, _ in stall)
