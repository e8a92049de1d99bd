"""A watched rank's background thread. It publishes the rank's status, looks for deadlocks and hears of faults."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

import torch.distributed as dist

from vcollect.virtual._agreement import deadlock, never_waited

from . import _threads
from ._board import Board, Fault
from ._ledger import Call, Ledger
from ._rescue import Rescue
from ._stalls import Stall, find_stall, is_confirmed
from ._status import Status

# Seconds between two statuses.
_BEAT = 0.25
# Seconds that a call has to be open before its rank reads the statuses of the others.
_SUSPICIOUS = 1.0
# Seconds without a new status after which a rank may be dead. It may also be in native code that holds the GIL.
_SILENCE = 3.0


class Monitor:
    """``owner`` is the thread that began the watch."""

    def __init__(self, board: Board, ledger: Ledger, rank: int, world_size: int, owner: int) -> None:
        self.active = True
        self.fault: Fault | None = None
        self.final_state: str | None = None
        self.callers = {owner}
        # What the last look at the other ranks showed.
        self.silent: set[int] = set()
        self.last_states: dict[int, str] = {}
        self._board, self._ledger, self._rank, self._owner = board, ledger, rank, owner
        self._rescue = Rescue(ledger, owner)
        self._waiting: dict[int, Call] = {}
        self._beat = 0
        self._heard: dict[int, tuple[int, float]] = {}
        self._suspect: tuple[Stall, list[Status]] | None = None
        # A look reads every status, and all ranks may be looking, so a large job looks less often.
        self._beats_per_look = 1 + world_size // 64
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="vcollect-watch", daemon=True)
        self._thread.start()

    @property
    def raised(self) -> bool:
        """Whether the program has been given the fault."""
        return self._rescue.raised

    def raise_fault(self) -> None:
        if self.fault is not None:
            self._rescue.raise_here(self.fault)

    def look_for_fault(self) -> None:
        with self.using_store():
            if self.active and self.fault is None:
                self.fault = self._board.fault()

    @contextlib.contextmanager
    def waiting(self, call: Call) -> Iterator[None]:
        """Show the calling thread as blocked until ``call`` is matched."""
        self._waiting[threading.get_ident()] = call
        try:
            yield
        finally:
            del self._waiting[threading.get_ident()]

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            self.active = False

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()
        with self.using_store():
            if self.active and self.final_state is not None:
                self._board.publish(self._status()._replace(waits=[]))
        self.active = False

    def _run(self) -> None:
        with self.using_store():
            while self.active and not self._stop.wait(_BEAT) and self.fault is None:
                self._ledger.sweep()
                self._board.publish(status := self._status())
                self.look_for_fault()
                if not self._waits_long(status):
                    self.silent, self._heard, self._suspect = set(), {}, None
                elif self.fault is None and self._beat % self._beats_per_look == 0:
                    self._look()
        # A thread that waits in the watcher needs no help: it raises the fault within a moment.
        if self.fault is not None and not self._stop.wait(_SUSPICIOUS):
            self._rescue.interrupt(self.fault)

    def _waits_long(self, status: Status) -> bool:
        calls = [*self._ledger.open_calls(), *self._waiting.copy().values()]
        oldest = min((call.made_at for call in calls), default=time.monotonic())
        return bool(status.waits) and time.monotonic() - oldest > _SUSPICIOUS

    def _status(self) -> Status:
        self._beat += 1
        # Read first: a rank that has left has made all its calls, so the list below is then complete.
        final_state = self.final_state
        head, in_flight = self._ledger.stream_head(), self._ledger.in_flight()
        # A call that is behind another on the stream waits for that one.
        waiting = {
            thread: head if head and call.transport.on_gpu else call
            for thread, call in self._waiting.copy().items()
            if not call.matched
        }
        # While one thread is free, or one of several waits can end, the rank may still make any call.
        blocked = len(waiting) == 1 and _threads.all_wait(waiting, self.callers)
        waits = [call.as_wait("host" if blocked else "nothing") for call in waiting.values()]
        waits += [head.as_wait("stream")] if head else []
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
        self.silent = {rank for rank, (_, at) in self._heard.items() if now - at > _SILENCE}
        self.last_states = {rank: status.state for rank, status in enumerate(statuses)}
        stall = find_stall(statuses)
        if self._suspect is None or not self._suspect[0] <= stall:
            self._suspect = (stall, statuses) if stall else None
        elif is_confirmed(*self._suspect, statuses):
            self.fault = self._board.report(deadlock(self.last_states))
