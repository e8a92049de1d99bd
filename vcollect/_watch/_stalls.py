"""Finds the waits that can never end, in the statuses of all ranks. Time plays no part in it."""

from __future__ import annotations

from collections.abc import Sequence

from ._status import Status, Wait

Stall = frozenset[tuple[int, str]]
"""Waits, each as its rank and the key of its call."""


def find_stall(statuses: Sequence[Status], *, while_held: bool = False) -> Stall:
    """Start from all waits, and drop those that a rank which can still act may end, until none is dropped.

    The watcher holds the host even where NCCL would not. With ``while_held``, that counts as blocked too.
    """
    arrived = {(rank, call.key) for rank, s in enumerate(statuses) for call in s.calls if call.arrived}
    left = {rank for rank, status in enumerate(statuses) if status.left}
    stuck = [(rank, wait) for rank, status in enumerate(statuses) for wait in status.waits]
    blocks_host = ("host", "default stream", "side stream") if while_held else ("host",)
    while True:
        no_host = left | {rank for rank, wait in stuck if wait.blocks in blocks_host}
        # Later calls on NCCL queue behind the default stream, but the host can still make calls on gloo.
        no_gpu = no_host | {rank for rank, wait in stuck if wait.blocks == "default stream"}
        remaining = [(r, w) for r, w in stuck if _is_stuck(w, no_gpu if w.on_gpu else no_host, left, arrived)]
        if len(remaining) == len(stuck):
            return frozenset((rank, wait.key) for rank, wait in stuck)
        stuck = remaining


def suspected_stall(statuses: Sequence[Status]) -> Stall:
    """The waits that only a thread which has made no call so far could end."""
    assumed = [s._replace(waits=[wait._replace(blocks=wait.may_block) for wait in s.waits]) for s in statuses]
    return find_stall(assumed, while_held=True)


def _is_stuck(wait: Wait, unable: set[int], left: set[int], arrived: set[tuple[int, str]]) -> bool:
    if wait.any_peer:
        # A thread may listen for messages that never come, while the rank's other threads finish the job.
        return wait.blocks != "nothing" and unable.issuperset(wait.peers)
    missing = (peer for peer in wait.peers if (peer, wait.key) not in arrived)
    return not (left if wait.blocks == "nothing" else unable).isdisjoint(missing)


class StallDetector:
    """Tells a real stall from one that only seems to be there.

    Ranks write their statuses at different times, so one look can show waits that never held together. A
    status that is two beats newer was made wholly after that look, so a stall that it still shows is real.
    """

    def __init__(self, *, while_held: bool = False) -> None:
        self._while_held = while_held
        self.suspect: Stall = frozenset()
        self._first_beats: list[int] = []

    def confirmed(self, statuses: Sequence[Status]) -> Stall:
        """Take another look. Returns the waits that are now known to be stuck, if there are any."""
        stall = find_stall(statuses, while_held=self._while_held)
        if not self.suspect or not self.suspect <= stall:
            self.suspect, self._first_beats = stall, [status.beat for status in statuses]
        is_real = all(statuses[rank].beat >= self._first_beats[rank] + 2 for rank, _ in self.suspect)
        return self.suspect if is_real else frozenset()
