"""Waits for the threads that a rank of a script starts, as its interpreter would at exit."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from types import ModuleType

from ._scheduler import Rank, current_rank
from ._slot import patched

# Seconds that a rank keeps its turn for its threads, so that they finish with its modules and directory.
# Then it hands over, since they may be waiting for another rank.
PATIENCE = 5.0


class OwnThreads:
    """The non-daemon threads of each rank, with those that they start in turn."""

    def __init__(self) -> None:
        self._owners: weakref.WeakKeyDictionary[threading.Thread, Rank] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._programs: dict[Rank, ModuleType] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        start_for_process = threading.Thread.start

        def start(thread: threading.Thread) -> None:
            rank = current_rank() or self._owners.get(threading.current_thread())
            if rank is None or thread.daemon or thread.ident is not None or _serves_an_executor(thread):
                start_for_process(thread)
                return
            with self._lock:
                self._owners[thread] = rank
            if rank not in self._programs and "__main__" in sys.modules:
                self._programs[rank] = sys.modules["__main__"]
            # To the interpreter it is a daemon, so that it cannot keep a failed job alive.
            thread.daemon = True
            try:
                start_for_process(thread)
            finally:
                vars(thread)["_daemonic"] = False

        with patched(threading.Thread, start=start):
            yield

    def join(self) -> None:
        """Return when those of this rank have ended."""
        rank = current_rank()
        assert rank is not None
        if (
            rank in self._programs
        ):  # ``runpy`` has removed it, and pickle looks for the program's classes there
            sys.modules["__main__"] = self._programs[rank]
        end = time.monotonic() + PATIENCE
        while (alive := self._alive(rank)) and (left := end - time.monotonic()) > 0:
            alive[0].join(min(left, 0.1))  # in steps, between which the rank can be cancelled
        rank.wait_until(lambda: not self._alive(rank), "its exit, for threads that it started", math.inf)

    def _alive(self, rank: Rank) -> list[threading.Thread]:
        with self._lock:
            return [thread for thread, owner in self._owners.items() if owner is rank and thread.is_alive()]


def _serves_an_executor(thread: threading.Thread) -> bool:
    # Those idle until the process exits, when ``concurrent.futures`` itself ends and joins them.
    code = vars(thread).get("_target") or type(thread)
    return str(getattr(code, "__module__", "")).startswith("concurrent.futures.")
