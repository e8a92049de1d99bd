"""Decides which rank runs. It knows that ranks wait for things, and nothing about collectives."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import random
import sys
import threading
import time
import traceback
from collections import Counter, deque
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import Any

from . import _faults, _futex
from ._coroutine import Cancelled, Coroutine, Interrupted
from ._gate import Gate, Helper, current_helper

# A rank is named in the log when its turn outlasts this many seconds, and then idles for as many again.
IDLE_TIME = 15.0

# Seconds between looks at conditions that something outside the run may fulfil.
_POLL_INTERVAL = 0.005

# Seconds for which the threads of a paused rank compute before those of the next rank do.
_HELPERS_TURN = 0.05


class _ThisThread(threading.local):
    rank: Rank | None = None


_this_thread = _ThisThread()


def current_rank() -> Rank | None:
    """The rank that the calling thread runs, if it runs one."""
    return _this_thread.rank


def owning_rank() -> Rank | None:
    """The rank that the calling thread runs, or that started it."""
    return _this_thread.rank or (None if (helper := current_helper()) is None else helper.gate.rank)


def unforked_owner() -> Rank | None:
    """As `owning_rank`, but None in a forked child, which runs on its own."""
    rank = owning_rank()
    return None if rank is None or rank.is_forked() else rank


class Rank:
    """One rank's place in the schedule. Others only ask its status, `wake` it and `interrupt` it."""

    def __init__(self, index: int, scheduler: Scheduler, body: Callable[[Rank], None]) -> None:
        self.index = index
        self.awaited: object | None = None
        # How often each look at a store gave the same answer, since this rank's last collective or message.
        self.store_polls: Counter[object] = Counter()
        self.coroutine = Coroutine(functools.partial(self._main, body))
        self.gate = Gate(self, scheduler.turn_time)
        self.is_script = False
        self.lost_at: str | None = None  # the line at which it was killed
        self.main_module: ModuleType | None = None  # a script's, once it has started a thread
        self._scheduler = scheduler
        self._interrupts: deque[Callable[[], object]] = deque()
        self._lock = threading.RLock()

    @property
    def peers(self) -> list[Rank]:
        """All ranks of the run, this one too."""
        return self._scheduler.ranks

    def is_forked(self) -> bool:
        """Whether this process is a forked child of the run, such as a worker of a DataLoader."""
        return os.getpid() != self._scheduler.pid

    def add_helper(self, *, daemon: bool) -> Helper:
        self._scheduler.gates[self.index] = self.gate
        return Helper(self.gate, daemon=daemon)

    def run_has_helpers(self) -> bool:
        return bool(self._scheduler.gates) and not self.gate.removed

    def let_helpers_run(self) -> None:
        """Let the parked threads of other ranks run for a moment. This rank keeps its turn."""
        if any(gate is not self.gate and gate.holds_back() for gate in list(self._scheduler.gates.values())):
            self._scheduler.ready.appendleft(self)
            self._scheduler.helpers_first = True
            self._pause()

    def exclusively(self) -> contextlib.AbstractContextManager[Any]:
        """Keeps all other threads of the run out of the calls that ranks have made."""
        return self._lock if (helper := current_helper()) is None else helper.uninterrupted(self._lock)

    def wait_for(self, awaited: object) -> None:
        """Hand over until someone calls `wake` with ``awaited``, whose ``str`` describes it in reports."""
        self.awaited = awaited
        self._pause()

    def wait_until(self, condition: Callable[[], bool], awaited: object, deadline: float | None) -> None:
        """Hand over until ``condition`` holds, or no rank can run and the monotonic ``deadline`` is past.

        Without a deadline only ranks can fulfil the condition, so the wait can be part of a deadlock.
        """
        if (helper := current_helper()) is not None:
            helper.wait_until(condition, awaited, deadline)
            return
        # A rank that runs before this one can undo the condition, as by emptying a queue.
        while not condition():
            self._scheduler.watches[self] = condition, deadline
            self.wait_for(awaited)
            if self._scheduler.watches.pop(self, None):  # still there if the deadline woke this rank
                return

    def wake(self, awaited: object) -> None:
        """Queue this rank if ``awaited`` is what it waits for."""
        if awaited is not None and self.awaited is awaited:
            self.awaited = None
            self._scheduler.ready.append(self)

    def pass_turn(self) -> None:
        """Let every rank that is ready run first."""
        if current_helper() is not None:  # the turn is not a helper's to give
            return
        self._scheduler.check_watches()
        if self._scheduler.ready:
            self._scheduler.ready.append(self)
            self._pause()
        self.coroutine.raise_if_cancelled()

    def interrupt(self, handler: Callable[[], object]) -> None:
        """Call ``handler`` while the process has this rank's state: now, or when its next turn starts."""
        if self.coroutine.running:
            handler()
        else:
            self._interrupts.append(handler)

    def fail_run(self, error: BaseException) -> None:
        """End the run with ``error``, which no rank can catch. This rank continues only to unwind."""
        self._scheduler.fail(error)
        if current_helper() is not None:
            raise Cancelled
        self.coroutine.pause()

    def die(self, site: str) -> None:
        """Stop this rank and its threads, with no cleaning up. They unwind only when the run ends."""
        self.lost_at = site
        self._scheduler.gates.pop(self.index, None)
        self._scheduler.watches.pop(self, None)
        self.awaited = None
        if (helper := current_helper()) is not None:
            helper.wait_until(lambda: False, "the end of the run", None)
        self._pause()

    def status(self) -> str:
        if self.lost_at is not None:
            return f"was killed at {self.lost_at}"
        if self.coroutine.finished:
            return "returned"
        if self.awaited is not None:
            return f"waits in {self.awaited}"
        if not (stack := self._stack()):
            return "has not started"
        # A block on a queue or an event is inside the standard library, whose line would tell nothing.
        outside = (frame for frame, package in stack if package not in sys.stdlib_module_names)
        return f"is at {_faults.call_site(next(outside, None))}"

    def in_debugger(self) -> bool:
        return any(package == "bdb" for _, package in self._stack())

    def _stack(self) -> list[tuple[FrameType, str]]:
        """The frames from the innermost out, each with the top-level package of its code."""
        innermost = self.coroutine.frame()
        frames = traceback.walk_stack(innermost) if innermost else ()
        return [(frame, frame.f_globals.get("__name__", "").partition(".")[0]) for frame, _ in frames]

    def _pause(self) -> None:
        try:
            self.coroutine.pause()
        finally:
            while self._interrupts:
                self._interrupts.popleft()()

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
    """Runs ``body`` once per rank, one rank at a time: first come first served, or as ``draws`` has it.

    Every turn begins and ends on the caller's thread. That thread alone calls ``before_turn``, so it can
    take the process back at any moment, even from a rank that never hands over.
    """

    def __init__(
        self,
        size: int,
        body: Callable[[Rank], None],
        before_turn: Callable[[int], None],
        draws: random.Random | None = None,
    ) -> None:
        self.pid = os.getpid()
        self._draws = draws
        self.ranks = [Rank(index, self, body) for index in range(size)]
        self.ready = deque(self.ranks)
        self.watches: dict[Rank, tuple[Callable[[], bool], float | None]] = {}
        self.gates: dict[int, Gate] = {}  # of the ranks that have started threads
        self.helpers_first = False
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

    def turn_time(self) -> float | None:
        """The seconds of processor time that the running rank's thread has used, if a rank is running."""
        return self._current.coroutine.processor_time()

    def check_watches(self) -> None:
        """Wake the ranks in `Rank.wait_until` whose condition holds."""
        for rank, (condition, _) in list(self.watches.items()):
            with contextlib.suppress(Exception):  # the rank tries again, and gets the error itself
                if not condition():
                    continue
            del self.watches[rank]
            rank.wake(rank.awaited)

    def run(self, timeout: float | None, explain_stall: Callable[[list[Rank]], Exception]) -> None:
        """Return when every rank has returned. Otherwise unwind them all, and raise the first failure."""
        _futex.make_room_for(len(self.ranks))
        cancellation = Cancelled
        try:
            self._take_turns(timeout)
            if self._failure is not None:
                raise self._failure
            if not all(rank.coroutine.finished or rank.lost_at for rank in self.ranks):
                raise explain_stall(self.ranks)
        except KeyboardInterrupt as interrupt:
            cancellation = Interrupted
            if interrupt is not self._failure:
                vars(interrupt).setdefault("__notes__", []).append(self._report("the run was interrupted"))
            raise
        finally:
            self._unwind(cancellation)

    def _take_turns(self, timeout: float | None) -> None:
        end = time.monotonic() + (timeout or math.inf)
        while not self._over and (self.ready or self._await_watches(end)):
            if self.helpers_first:
                self._run_helpers()
            elif self._draws is not None:
                self.ready.rotate(self._draws.randrange(len(self.ready)))
            rank = self._current = self.ready.popleft()
            if rank.lost_at is not None:  # one of its threads has made the fatal call
                continue
            self._before_turn(rank.index)
            rank.gate.is_open = True
            if not self._give_turn(rank, end):
                headline = f"the run took more than {timeout} s, and it is the turn of rank {rank.index}"
                self.fail(TimeoutError(self._report(headline)))
            rank.gate.close()

    def _run_helpers(self) -> None:
        """Give a short turn to the parked threads of each rank, while the rank itself stays paused."""
        self.helpers_first = False
        for index, gate in list(self.gates.items()):
            if gate.holds_back():
                self._before_turn(index)
                gate.is_open = True
                gate.settle(_HELPERS_TURN)
                gate.close()

    def _helpers_may_end_a_wait(self) -> bool:
        """Whether ranks make collectives on threads, and some of those threads may still arrive."""
        gates = list(self.gates.values())
        return any(gate.awaited() is not None for gate in gates) and any(gate.has_work() for gate in gates)

    def _give_turn(self, rank: Rank, end: float) -> bool:
        """Run ``rank`` until it hands over. False if the time is up first."""
        cpu_time, named = None, False
        while (left := end - time.monotonic()) > 0:
            if rank.coroutine.resume(min(left, IDLE_TIME)):
                return True
            before, cpu_time = cpu_time, time.process_time()
            idle = before is not None and left > IDLE_TIME and cpu_time - before < IDLE_TIME / 10
            # Not an error, since the rank may wait for a download. But a run must not hang in silence.
            if idle and not named and not rank.in_debugger():
                headline = f"virtual rank {rank.index} is blocked, and no other rank can run meanwhile"
                logging.getLogger("vcollect").warning(self._report(headline))
                named = True
        return False

    def _await_watches(self, end: float) -> bool:
        """With no rank ready, wait until a watching one is. False if none ever will be."""
        while True:
            self.check_watches()
            deadlines = {rank: at for rank, (_, at) in self.watches.items() if at is not None}
            if not deadlines and self.watches and self._helpers_may_end_a_wait():
                deadlines = dict.fromkeys(self.watches, math.inf)
            if self.ready or not deadlines or self._over:
                return bool(self.ready) and not self._over
            first = min(deadlines, key=deadlines.__getitem__)
            if time.monotonic() >= end:
                self.ready.append(first)  # still waiting, for the report of the timeout
                return True
            if time.monotonic() >= deadlines[first]:
                first.wake(first.awaited)
                return True
            self._run_helpers()
            time.sleep(_POLL_INTERVAL)

    def _report(self, headline: str) -> str:
        return _faults.report(headline, {rank.index: rank.status() for rank in self.ranks})

    def _unwind(self, cancellation: type[Cancelled]) -> None:
        self._over, self._failure = True, None
        for rank in self.ranks:
            rank.gate.removed = True  # a rank that unwinds may join its threads
        # The current rank may still be running, so it has to stop before another rank's state goes in.
        if not self._current.coroutine.running and not self._current.coroutine.finished:
            self._before_turn(self._current.index)
        self._current.coroutine.cancel(cancellation)
        for rank in self.ranks:
            if rank is not self._current and not rank.coroutine.finished:
                self._before_turn(rank.index)
                rank.coroutine.cancel(cancellation)
            rank.coroutine.reap()
            rank.awaited = None
        self.watches.clear()
