"""Decides which rank runs. It knows that ranks wait for things, and nothing about collectives."""

from __future__ import annotations

import functools
import threading
import time
from collections import deque
from collections.abc import Callable

from . import _faults
from ._coroutine import Cancelled, Coroutine


class _ThisThread(threading.local):
    rank: Rank | None = None


_this_thread = _ThisThread()


def current_rank() -> Rank | None:
    """The rank that the calling thread runs, if it runs one."""
    return _this_thread.rank


class Rank:
    """One rank's place in the schedule. Apart from `wake`, only its own thread calls its methods."""

    def __init__(self, index: int, scheduler: Scheduler, body: Callable[[Rank], None]) -> None:
        self.index = index
        self.awaited: object | None = None
        self.coroutine = Coroutine(functools.partial(self._main, body))
        self._scheduler = scheduler

    def wait_for(self, awaited: object) -> None:
        """Hand over until someone calls `wake` with ``awaited``, whose ``str`` describes it in reports."""
        self.awaited = awaited
        self.coroutine.pause()

    def wake(self, awaited: object) -> None:
        """Queue this rank if ``awaited`` is what it waits for."""
        if self.awaited is awaited:
            self.awaited = None
            self._scheduler.ready.append(self)

    def pass_turn(self) -> None:
        """Let every rank that is ready run first."""
        if self._scheduler.ready:
            self._scheduler.ready.append(self)
            self.coroutine.pause()
        self.coroutine.raise_if_cancelled()

    def fail_run(self, error: BaseException) -> None:
        """End the run with ``error``, which no rank can catch. This rank continues only to unwind."""
        self._scheduler.fail(error)
        self.coroutine.pause()

    def status(self) -> str:
        if self.coroutine.finished:
            return "returned"
        if self.awaited is not None:
            return f"waits in {self.awaited}"
        frame = self.coroutine.frame()
        return "has not started" if frame is None else f"is at {_faults.call_site(frame)}"

    def _main(self, body: Callable[[Rank], None]) -> None:
        try:
            _this_thread.rank = self
            body(self)
        except Cancelled:
            pass
        except BaseException as error:
            if self._scheduler.fail(error):
                _faults.name_rank(error, self.index, len(self._scheduler.ranks))
        finally:
            _this_thread.rank = None


class Scheduler:
    """Runs ``body`` once per rank, one rank at a time, first come first served.

    Every turn begins and ends on the caller's thread. That thread alone calls ``before_turn``, so it can
    take the process back at any moment, even from a rank that never hands over.
    """

    def __init__(self, size: int, body: Callable[[Rank], None], before_turn: Callable[[int], None]) -> None:
        self.ranks = [Rank(index, self, body) for index in range(size)]
        self.ready = deque(self.ranks)
        self._before_turn = before_turn
        self._failure: BaseException | None = None
        self._over = False
        self._current = self.ranks[0]

    def fail(self, error: BaseException) -> bool:
        """Record why the run ends. Later errors are only its consequences: they are dropped, giving False."""
        if self._over:
            return False
        self._over, self._failure = True, error
        return True

    def run(self, timeout: float | None, explain_stall: Callable[[list[Rank]], Exception]) -> None:
        """Return when every rank has returned. Otherwise unwind them all, and raise the first failure."""
        try:
            self._take_turns(timeout)
            if self._failure is not None:
                raise self._failure
            if not all(rank.coroutine.finished for rank in self.ranks):
                raise explain_stall(self.ranks)
        finally:
            self._unwind()

    def _take_turns(self, timeout: float | None) -> None:
        start = time.monotonic()
        while self.ready and not self._over:
            rank = self._current = self.ready.popleft()
            self._before_turn(rank.index)
            left = None if timeout is None else timeout - (time.monotonic() - start)
            if (left is not None and left <= 0) or not rank.coroutine.resume(left):
                headline = f"the run took more than {timeout} s, and it is the turn of rank {rank.index}"
                states = {each.index: each.status() for each in self.ranks}
                self.fail(TimeoutError(_faults.report(headline, states)))

    def _unwind(self) -> None:
        self._over, self._failure = True, None
        # The current rank may still be running, so it has to stop before another rank's state goes in.
        self._current.coroutine.cancel()
        for rank in self.ranks:
            if rank is not self._current and not rank.coroutine.finished:
                self._before_turn(rank.index)
                rank.coroutine.cancel()
            rank.awaited = None
