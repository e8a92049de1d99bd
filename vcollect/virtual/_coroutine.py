"""A function that can pause at any depth, inside C++ frames too, because it has a thread to itself."""

from __future__ import annotations

import ctypes
import math
import sys
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from types import FrameType

# Seconds that a cancelled coroutine gets to unwind before it is left behind.
GRACE = 2.0

# Seconds between checks for Ctrl-C. A signal that lands on another thread does not end the owner's wait.
_SIGNAL_INTERVAL = 0.1


class Cancelled(BaseException):
    """Unwinds a rank whose run has failed. Not an ``Exception``, so that ordinary handlers let it pass."""


class Interrupted(Cancelled, KeyboardInterrupt):
    """Unwinds a rank after Ctrl-C, which the rank's handlers of ``KeyboardInterrupt`` see."""


class Coroutine:
    """Runs ``body``, which handles its own errors, only while its owner is inside `resume` or `cancel`."""

    def __init__(self, body: Callable[[], None]) -> None:
        self.finished = False
        self.running = False
        self._body: Callable[[], None] | None = body
        self._thread: threading.Thread | None = None
        self._cancelled = False
        self._cancellation = Cancelled
        self._to_body: SimpleQueue[None] = SimpleQueue()
        self._to_owner: SimpleQueue[None] = SimpleQueue()
        # Set only while the thread runs the body, so that an interrupt cannot hit another thread.
        self._thread_id: int | None = None
        self._thread_id_lock = threading.Lock()

    def resume(self, timeout: float | None) -> bool:
        """Run the body until it pauses or finishes. False if it still runs after ``timeout`` seconds.

        After that, another call goes on waiting.
        """
        if self._thread is None:
            self._thread = _RankThread(target=self._live, name="vcollect-rank", daemon=True)
            self.running = True
            try:
                self._thread.start()
            except RuntimeError:  # the system allows no more threads
                self._thread, self.running = None, False
                raise
        elif not self.running:
            self.running = True
            self._to_body.put(None)
        if not self._hear_back(timeout):
            return False
        self.running = False
        return True

    def pause(self) -> None:
        """Called by the body: give control back to the owner until the next `resume`."""
        self.raise_if_cancelled()
        self._to_owner.put(None)
        self._to_body.get()
        self.raise_if_cancelled()

    def raise_if_cancelled(self) -> None:
        if self._cancelled:
            raise self._take_cancellation()

    def cancel(self, cancellation: type[Cancelled]) -> None:
        """Raise ``cancellation`` in the body, and wait for it to unwind.

        A body that is blocked in native code cannot be stopped. It is left behind, and unwinds when the
        blocking call returns.
        """
        self._cancelled, self._cancellation = True, cancellation
        if self._thread is None:
            self._body = None
            return
        self._to_body.put(None)
        if self.running or not self._join():
            self._interrupt()
            self._join()

    def reap(self) -> None:
        """Wait for the thread of a finished body to end."""
        if self.finished and self._thread is not None:
            self._thread.join()

    def frame(self) -> FrameType | None:
        """The innermost frame of the body, if it has started and not finished."""
        return None if self._thread_id is None else sys._current_frames().get(self._thread_id)

    def processor_time(self) -> float | None:
        """The seconds that the body's thread has computed, while the body is running."""
        thread = self._thread_id
        return time.clock_gettime(time.pthread_getcpuclockid(thread)) if thread and self.running else None

    def _take_cancellation(self) -> type[Cancelled]:
        # Only once, or a loop that catches ``KeyboardInterrupt`` would never end.
        cancellation, self._cancellation = self._cancellation, Cancelled
        return cancellation

    def _hear_back(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (left := deadline - time.monotonic()) > 0:
            try:
                self._to_owner.get(timeout=min(left, _SIGNAL_INTERVAL))
            except Empty:
                continue
            return True
        return False

    def _join(self) -> bool:
        while not self.finished and self._hear_back(GRACE):
            pass
        return self.finished

    def _interrupt(self) -> None:
        with self._thread_id_lock:
            if self._thread_id is not None:
                thread = ctypes.c_ulong(self._thread_id)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    thread, ctypes.py_object(self._take_cancellation())
                )

    def _live(self) -> None:
        try:
            self._execute()
            # Python delivers an interrupt on entry to a function, so one sent at the last moment lands here.
            self._drop_body()
        except Cancelled:
            self._drop_body()
        self.finished = True
        self._to_owner.put(None)

    def _execute(self) -> None:
        try:
            self._thread_id = threading.get_ident()
            if self._body is not None and not self._cancelled:
                self._body()
        finally:
            with self._thread_id_lock:
                self._thread_id = None

    def _drop_body(self) -> None:
        self._body = self._thread_id = None


class _RankThread(threading.Thread):
    """A daemon, since it can be left behind. The threads that a body starts must not inherit that."""

    _serving = False

    @property
    def daemon(self) -> bool:  # type: ignore[override]
        return not (self._serving and threading.current_thread() is self)

    def run(self) -> None:
        self._serving = True
        super().run()
