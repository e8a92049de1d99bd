"""Lets other threads run while a rank sleeps, joins a thread, or waits on an event, a future or a queue."""

from __future__ import annotations

import _thread
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ._scheduler import Rank, current_rank
from ._slot import patched

# Seconds for which a rank blocks before it looks whether it is in the way.
_SLICE = 0.005


@contextlib.contextmanager
def cooperative_waits() -> Iterator[None]:
    """Patch the waits of the standard library. They act as before until a rank has started a thread."""
    sleep_for_process, join_for_process = time.sleep, threading.Thread.join

    def sleep(seconds: float) -> None:
        if (rank := _waiting_rank()) is None or not seconds > 0:
            sleep_for_process(seconds)
        else:
            _wait(rank, sleep_for_process, lambda: False, seconds)

    def join(thread: threading.Thread, timeout: float | None = None) -> None:
        def attempt(seconds: float) -> bool:
            join_for_process(thread, seconds)
            return not thread.is_alive()

        if (rank := _waiting_rank()) is None:
            join_for_process(thread, timeout)
        else:
            _wait(rank, attempt, lambda: not thread.is_alive(), timeout)

    # ``Condition.wait``, on which events, futures, queues and semaphores are built, blocks on such a lock.
    def allocate_lock() -> Any:
        return _thread.allocate_lock() if (rank := _waiting_rank()) is None else _Waiter(rank)

    with (
        patched(queue, SimpleQueue=_SimpleQueue),
        patched(time, sleep=sleep),
        patched(threading.Thread, join=join),
        patched(threading, _allocate_lock=allocate_lock),
    ):
        yield


def _waiting_rank() -> Rank | None:
    """The calling rank, if threads may be waiting for it. A forked child runs on its own."""
    rank = current_rank()
    return rank if rank is not None and rank.run_has_helpers() and not rank.is_forked() else None


class _SimpleQueue(queue.SimpleQueue[Any]):
    """The native one blocks without a lock of ``threading``."""

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        get = super().get
        if (rank := _waiting_rank()) is None or not block:
            return get(block, timeout)
        items = []

        def attempt(seconds: float) -> bool:
            with contextlib.suppress(queue.Empty):
                items.append(get(True, seconds))
            return bool(items)

        if not _wait(rank, attempt, lambda: not self.empty(), timeout):
            raise queue.Empty
        return items[0]


class _Waiter:
    """A lock on which ``rank`` blocks, and which another thread releases."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lock = _thread.allocate_lock()
        self.release = self._lock.release

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        return self._lock.acquire(blocking=False) or (
            blocking
            and _wait(
                self._rank,
                lambda seconds: self._lock.acquire(timeout=seconds),
                lambda: not self._lock.locked(),
                None if timeout < 0 else timeout,
            )
        )


def _wait(
    rank: Rank, attempt: Callable[[float], Any], is_over: Callable[[], bool], timeout: float | None
) -> bool:
    """Block in ``attempt``, a slice at a time, until it succeeds. False if the time is up first."""
    end = time.monotonic() + (math.inf if timeout is None else timeout)
    while not attempt(max(0.0, min(_SLICE, end - time.monotonic()))):
        if (awaited := rank.gate.awaited()) is not None:
            # A thread of this rank is in a collective, which the other ranks have to reach.
            rank.wait_until(
                lambda: is_over() or rank.gate.awaited() is None, awaited, None if timeout is None else end
            )
        else:
            rank.let_helpers_run()
        if time.monotonic() >= end:
            return bool(attempt(0))
    return True
