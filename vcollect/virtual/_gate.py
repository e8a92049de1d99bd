"""Holds the threads that a rank has started back while the process has another rank's state.

Python cannot stop a thread from outside. So each such thread runs under a profile function, which Python
calls around every function call, and which parks the thread while its rank's gate is closed.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from vcollect._warnings import VirtualRankWarning, warn_once

from ._coroutine import Cancelled

# Seconds after which a parked thread goes on anyway, if the rank that has the turn uses no processor time.
# That rank is then blocked in native code, perhaps on a socket that this thread serves or a lock it holds.
STALL = 2.0

# Seconds between looks at what other threads do.
POLL_INTERVAL = 0.001

# Seconds without processor time after which a thread that was computing is taken to be blocked.
_SETTLE = 0.05

# Seconds that a closing gate waits for a thread that computes and never gets to a place where it can park.
_LONGEST_CALL = 20.0

# Bound here, since a run replaces ``time.sleep``.
_sleep = time.sleep

# The packages through which a thread reaches its rank's state.
_STATEFUL = frozenset({"torch", "numpy", "random", "_random", "os"})
# They run other code while holding a lock that all ranks share.
_LOCKING = frozenset({"logging", "importlib", "_frozen_importlib", "tqdm"})


class _ThisThread(threading.local):
    helper: Helper | None = None


_this_thread = _ThisThread()


def current_helper() -> Helper | None:
    """The calling thread, if it works for a rank of a run that is not over."""
    helper = _this_thread.helper
    return None if helper is None or helper.gate.removed else helper


class Gate:
    """The helper threads of one rank. ``turn_time`` gives the processor time of the rank that is running."""

    def __init__(self, rank: Any, turn_time: Callable[[], float | None]) -> None:
        self.rank = rank
        self.turn_time = turn_time
        self.helpers: list[Helper] = []
        self.is_open = False
        self.removed = False

    def close(self) -> None:
        """Return when no helper is between two calls any more, but parked or blocked."""
        self.is_open = False
        for helper in list(self.helpers):
            helper.wait_until_still()

    def settle(self, patience: float) -> None:
        """Wait for at most ``patience`` seconds, while a helper computes or is about to."""
        end = time.monotonic() + patience if self.helpers else 0
        while any(helper.is_active() for helper in list(self.helpers)) and time.monotonic() < end:
            _sleep(POLL_INTERVAL)

    def holds_back(self) -> bool:
        """Whether a helper could go on if the gate were open."""
        return any(helper.parked and helper.is_ready() for helper in list(self.helpers))

    def awaited(self) -> object | None:
        """What a helper waits for that only other ranks can bring about, such as a collective."""
        return next((helper.awaited for helper in list(self.helpers) if not helper.is_ready()), None)

    def has_work(self) -> bool:
        """Whether a helper that is no daemon has not ended, and does not wait for other ranks."""
        return any(not helper.daemon and helper.is_ready() for helper in list(self.helpers))


class Helper:
    """A thread that a rank has started, or a task that it has given to a pool of threads."""

    def __init__(self, gate: Gate, *, daemon: bool) -> None:
        self.gate = gate
        self.daemon = daemon
        self.awaited: object | None = None
        self.parked = False
        self.pinned = False
        self.computing = False
        self._condition: Callable[[], bool] | None = None
        self._escaped = False
        self._clock: int | None = None  # of its thread's processor time, while it runs
        self._time_when_still = 0.0
        gate.helpers.append(self)

    def end(self) -> None:
        with contextlib.suppress(ValueError):  # it has ended already
            self.gate.helpers.remove(self)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Be this helper on the calling thread."""
        outer, outer_profile = _this_thread.helper, sys.getprofile()
        _this_thread.helper = self
        self._clock = time.pthread_getcpuclockid(threading.get_ident())
        if outer is not None:  # a pool's thread, which is this task for now
            outer._clock = None
        try:
            self._pass()
            sys.setprofile(self._at_event)
            yield
        finally:
            sys.setprofile(outer_profile)
            if outer is not None:
                outer._clock = self._clock
            self._clock = None
            _this_thread.helper = outer
            self.end()

    @contextlib.contextmanager
    def uninterrupted(self, lock: contextlib.AbstractContextManager[Any]) -> Iterator[None]:
        """Hold ``lock``, and keep the process in this rank's state, for the length of a ``with`` block."""
        with lock:
            self.pinned = True
            try:
                while not (self.gate.is_open or self.gate.removed or self._escaped):
                    self.pinned = False
                    self._pass()
                    self.pinned = True
                yield
            finally:
                self.pinned = False

    def wait_until(self, condition: Callable[[], bool], awaited: object, deadline: float | None) -> None:
        """Block until ``condition`` holds, or until the monotonic ``deadline``."""
        end = math.inf if deadline is None else deadline
        self.awaited, self._condition = awaited, lambda: condition() or time.monotonic() >= end
        self.parked = True
        try:
            while not self.is_ready():
                if self.gate.removed:
                    raise Cancelled
                _sleep(POLL_INTERVAL)
            self._pass()
        finally:
            self.awaited = self._condition = None
            self.parked = False

    def wait_until_still(self) -> None:
        """For a closed gate: return when this helper is parked or blocked, or has ended."""
        start = last_progress = time.monotonic()
        patience = 0.0
        while not (self.parked or self._escaped) or self.pinned:
            now, used = time.monotonic(), self._processor_time()
            if used != self._time_when_still:
                self._time_when_still, last_progress, patience = used, now, 3 * POLL_INTERVAL
            if not self.pinned:
                if not used or now - last_progress >= (_SETTLE if self.computing else patience):
                    break
                if now - start > _LONGEST_CALL:
                    self._escaped = True
                    warn_once(
                        f"a thread of virtual rank {self.gate.rank.index} computes without a pause, so it "
                        "goes on with the state of other ranks. Use real ranks: vcollect run --real",
                        VirtualRankWarning,
                    )
            _sleep(POLL_INTERVAL)
        self.computing = False

    def _processor_time(self) -> float:
        """0 if it is not running."""
        with contextlib.suppress(OSError):  # its thread has just ended
            if (clock := self._clock) is not None:
                return time.clock_gettime(clock)
        return 0.0

    def is_ready(self) -> bool:
        condition = self._condition
        return condition is None or condition()

    def is_active(self) -> bool:
        return self.gate.is_open and self.is_ready() if self.parked else self.computing

    def _at_event(self, frame: FrameType, event: str, callee: Any) -> None:
        gate = self.gate
        if gate.removed:
            sys.setprofile(None)
            return
        if not (gate.is_open or self.pinned):
            if self._escaped:
                self._report_state_use(frame, event, callee)
            elif _may_park(frame, event):
                self._pass()
        # A native function other than torch's is most likely where the thread blocks.
        self.computing = event != "c_call" or _callee_package(callee) == "torch"

    def _pass(self) -> None:
        """Return when the gate is open."""
        gate = self.gate
        since, used = time.monotonic(), gate.turn_time()
        self.parked = True
        while not (gate.is_open or gate.removed or self._escaped):
            _sleep(POLL_INTERVAL)
            if time.monotonic() - since > STALL:
                before, used, since = used, gate.turn_time(), time.monotonic()
                self._escaped = before is not None and used is not None and 0 <= used - before < STALL / 20
        self.computing, self.parked = True, False
        if not (gate.is_open or gate.removed or self._escaped):  # it closed again in that moment
            self._pass()

    def _report_state_use(self, frame: FrameType, event: str, callee: Any) -> None:
        caller = frame.f_back if event == "call" else frame if event == "c_call" else None
        package = _package(frame) if event == "call" else _callee_package(callee) if caller else ""
        if (
            caller is not None
            and package in _STATEFUL
            and _is_program(caller)
            and _package(caller) != "random"
        ):
            warn_once(
                f"a thread of virtual rank {self.gate.rank.index} uses {package.lstrip('_')} with the state "
                "of another rank, which was blocked in native code. Use real ranks: vcollect run --real",
                VirtualRankWarning,
                (caller.f_code.co_filename, caller.f_lineno),
            )


def _may_park(frame: FrameType, event: str) -> bool:
    """Whether the program's code is about to run, at a point where it holds no lock that others need."""
    caller = frame.f_back if event in ("call", "return") else None
    if not _is_program(frame) and (caller is None or not _is_program(caller)):
        return False
    outer: FrameType | None = frame
    while outer is not None and _package(outer) not in _LOCKING:
        outer = outer.f_back
    return outer is None


def _is_program(frame: FrameType) -> bool:
    return _is_program_module(frame.f_globals.get("__name__") or "")


@functools.lru_cache(1024)
def _is_program_module(name: str) -> bool:
    in_library = name.partition(".")[0] in sys.stdlib_module_names or name.startswith(__package__)
    return name == "random" or not in_library  # that one takes no lock, and uses its rank's state


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _callee_package(callee: Any) -> str:
    owner = getattr(callee, "__module__", None) or type(getattr(callee, "__self__", None)).__module__
    return owner.partition(".")[0]
