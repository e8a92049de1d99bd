"""A watched rank's background thread. It publishes the rank's status, and looks for deadlocks and faults."""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from vcollect.virtual._agreement import deadlock, never_waited
from vcollect.virtual._faults import report

from . import _threads
from ._abort import Aborter
from ._board import Board, Fault
from ._ledger import Call, Ledger
from ._stalls import Stall, StallDetector, suspected_stall
from ._status import Blocks, Status

# Seconds between two statuses.
_BEAT = 0.25
# Seconds that a call has to be open before its rank reads the statuses of the others.
_SUSPICIOUS = 1.0
# Seconds without a new status after which a rank may be dead. It may also be in code that holds the GIL.
_SILENCE = 3.0
# Seconds for which a suspected deadlock has to be seen before it is logged.
_PATIENCE = 4.0

_LET_THROUGH = (
    "the ranks wait for each other. A wait for NCCL blocks only its stream, so this rank's call is let "
    "through. If the job hangs now, this is why"
)
_SUSPECTED = (
    "suspected deadlock. No rank can continue, unless a thread that has made no call so far makes one. If "
    "the job hangs, this is why"
)


class Monitor:
    """``owner`` is the thread that began the watch."""

    def __init__(self, board: Board, ledger: Ledger, rank: int, world_size: int, owner: int) -> None:
        # False once the watch has ended or the store is lost.
        self.active = True
        self.fault: Fault | None = None
        # Whether the program has been given the fault.
        self.raised = False
        # The rank's line in reports, once it has left.
        self.final_state: str | None = None
        # The threads that have made a call.
        self.callers = {owner}
        # The lines at which the host has to run ahead of NCCL, and is no longer held.
        self.not_held: set[str] = set()
        # What the last look at the other ranks showed.
        self.silent: set[int] = set()
        self.last_states: dict[int, str] = {}
        self._board, self._ledger, self._rank, self._owner = board, ledger, rank, owner
        self._aborter = Aborter(ledger)
        self._waiting: dict[int, tuple[Call, Blocks]] = {}
        self._beat = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._deadlocks, self._stalls_while_held = StallDetector(), StallDetector(while_held=True)
        self._suspected: Stall = frozenset()
        self._warn_at = math.inf
        # A look reads every status, and all ranks may be looking, so a large job looks less often.
        self._beats_per_look = 1 + world_size // 64
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vcollect-watch", daemon=True)
        self._thread.start()

    def raise_fault(self) -> None:
        """Raise the job's fault, if this rank has heard of one."""
        if self.fault is not None:
            self.raised = True
            self._aborter.abort(self.fault)
            error_type, text = self.fault
            raise error_type(text)

    def look_for_fault(self) -> None:
        with self.using_store():
            if self.active and self.fault is None and (fault := self._board.fault()):
                self.fault = fault

    @contextlib.contextmanager
    def waiting(self, call: Call, blocks: Blocks) -> Iterator[None]:
        """Show the calling thread as blocked until ``call`` is matched."""
        self._waiting[threading.get_ident()] = call, blocks
        try:
            yield
        finally:
            self._waiting.pop(threading.get_ident(), None)

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        """Ends the watch if the store is lost."""
        try:
            yield
        except (dist.DistNetworkError, dist.DistStoreError):
            self.active = False

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
        with self.using_store():
            if self.active and self.final_state is not None:
                self._board.publish(self._status()._replace(waits=[]))

    def _run(self) -> None:
        with self.using_store():
            while self.active and not self._stop.wait(_BEAT) and self.fault is None:
                self._ledger.sweep()
                self._board.publish(status := self._status())
                self.look_for_fault()
                if not (status.waits and self._age_of_oldest_call() > _SUSPICIOUS):
                    self.silent, self._heard = set(), {}
                elif self.fault is None and self._beat % self._beats_per_look == 0:
                    self._look()
        # A thread that waits in the watcher needs no help: it raises the fault within a moment.
        if self.fault is not None and not self._stop.wait(_SUSPICIOUS):
            self._aborter.abort_from_outside(self.fault)

    def _age_of_oldest_call(self) -> float:
        calls = [*self._ledger.open_calls(), *(call for call, _ in self._waiting.copy().values())]
        return max((time.monotonic() - call.made_at for call in calls), default=0.0)

    def _status(self) -> Status:
        self._beat += 1
        # Read first: a rank that has left has made all its calls, so the lists below are then complete.
        final_state = self.final_state
        in_flight = self._ledger.in_flight()
        waiting = {thread: wait for thread, wait in self._waiting.copy().items() if not wait[0].matched}
        # While one thread is free, or one of several waits can end, the rank may still make any call.
        blocked = len(waiting) == 1 and _threads.all_wait(waiting, self.callers)
        may_be_blocked = len(waiting) == 1 and _threads.all_wait(waiting, self.callers, only_callers=True)
        waits = [
            call.as_wait(blocks if blocked else "nothing")._replace(
                may_block=blocks if may_be_blocked else "nothing"
            )
            for call, blocks in waiting.values()
        ]
        if final_state == "returned" and in_flight:
            state = never_waited(in_flight[0], len(in_flight))
        else:
            state = final_state or (f"waits in {waits[0].text}" if waits else self._whereabouts(in_flight))
        waits += [call.as_wait("nothing") for call in in_flight]
        calls = [call.as_open() for call in self._ledger.open_calls()]
        return Status(self._beat, state, final_state is not None, calls, waits)

    def _whereabouts(self, in_flight: list[Call]) -> str:
        return f"is at {_threads.site_of(self._owner)}" + (f", after {in_flight[0]}" if in_flight else "")

    def _look(self) -> None:
        statuses, now = self._board.statuses(), time.monotonic()
        for rank, status in enumerate(statuses):
            if status.left or rank not in self._heard or self._heard[rank][0] != status.beat:
                self._heard[rank] = status.beat, now
        self.last_states = {rank: status.state for rank, status in enumerate(statuses)}
        self.silent = {rank for rank, (_, at) in self._heard.items() if now - at > _SILENCE}
        if self._deadlocks.confirmed(statuses):
            self.fault = self._board.report(deadlock(self.last_states))
        elif not self._deadlocks.suspect:
            stall = self._stalls_while_held.confirmed(statuses)
            for call, blocks in self._waiting.copy().values():
                if blocks != "host" and (self._rank, call.key) in stall:
                    logging.getLogger("vcollect").warning(report(_LET_THROUGH, self.last_states))
                    self.not_held.add(call.site)
            self._warn_if_it_lasts(frozenset() if self.silent else suspected_stall(statuses), now)

    def _warn_if_it_lasts(self, stall: Stall, now: float) -> None:
        """The first of the ranks that wait logs it for all of them."""
        if stall != self._suspected:
            self._suspected, self._warn_at = stall, now + _PATIENCE
        elif stall and now > self._warn_at and min(stall)[0] == self._rank:
            self._warn_at = math.inf
            logging.getLogger("vcollect").warning(report(_SUSPECTED, self.last_states))
