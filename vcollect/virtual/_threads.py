"""Makes a thread that a rank starts, and a task that it gives to a pool of threads, belong to that rank."""

from __future__ import annotations

import concurrent.futures.thread
import contextlib
import functools
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from . import _torch_internals
from ._coroutine import Cancelled
from ._gate import Helper
from ._scheduler import current_rank, unforked_owner
from ._slot import patched
from ._waits import cooperative_waits

# Seconds that a rank which has returned keeps its turn for its threads, so that ranks end in order. Then it
# hands over, since they may be waiting for another rank.
PATIENCE = 5.0


@contextlib.contextmanager
def owned_threads() -> Iterator[None]:
    """Patch the standard library for one run. Off a rank it acts as before."""
    executor = concurrent.futures.thread.ThreadPoolExecutor
    start_for_process, submit_for_process = threading.Thread.start, executor.submit

    def start(thread: threading.Thread) -> None:
        rank = unforked_owner()
        if rank is None or thread.ident is not None:
            start_for_process(thread)
            return
        # A pool's threads idle until the process exits, when ``concurrent.futures`` ends and joins them.
        daemon, pooled = thread.daemon, _serves_a_pool(thread)
        helper = rank.add_helper(daemon=daemon or pooled)
        vars(thread)["run"] = functools.partial(_run_thread, thread, _as_helper(helper, thread.run))
        if rank.is_script:
            rank.main_module = rank.main_module or sys.modules.get("__main__")
            # To the interpreter it is a daemon, so that it cannot keep a failed job alive.
            thread.daemon = daemon or not pooled
        try:
            start_for_process(thread)
        except RuntimeError:  # no more threads can be started
            helper.end()
            raise
        finally:
            vars(thread)["_daemonic"] = daemon

    def submit(pool: Any, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if (rank := unforked_owner()) is None:
            return submit_for_process(pool, fn, *args, **kwargs)
        helper = rank.add_helper(daemon=False)
        try:
            future = submit_for_process(pool, _as_helper(helper, fn), *args, **kwargs)
        except RuntimeError:  # the pool is shut down
            helper.end()
            raise
        future.add_done_callback(lambda _: helper.end())  # a task that is cancelled never runs
        return future

    with patched(threading.Thread, start=start), patched(executor, submit=submit), cooperative_waits():
        yield


@contextlib.contextmanager
def like_an_interpreter() -> Iterator[None]:
    """Around a script: if it succeeds, wait for its threads however long they take. If it fails, do not."""
    rank = current_rank()
    assert rank is not None
    rank.is_script = True
    yield
    if rank.main_module is not None:  # ``runpy`` has removed it, and pickle looks for classes there
        sys.modules["__main__"] = rank.main_module
    join_threads(math.inf)


def join_threads(timeout: float) -> None:
    """Wait for the calling rank's tasks and non-daemon threads, as an interpreter does at exit."""
    rank = current_rank()
    assert rank is not None

    def ended() -> bool:
        return all(helper.daemon for helper in list(rank.gate.helpers))

    start = time.monotonic()
    while not ended() and time.monotonic() - start < min(PATIENCE, timeout / len(rank.peers)):
        time.sleep(0.005)
    rank.wait_until(ended, "its exit, for threads that it started", start + timeout)


def _as_helper(helper: Helper, fn: Callable[..., Any]) -> Callable[..., Any]:
    inherited = _torch_internals.inheritance()

    def run(*args: Any, **kwargs: Any) -> Any:
        with helper.running(), inherited:
            return fn(*args, **kwargs)

    return run


def _run_thread(thread: threading.Thread, run: Callable[[], Any]) -> None:
    del vars(thread)["run"]  # it would keep the thread alive in a cycle
    with contextlib.suppress(Cancelled):
        run()


def _serves_a_pool(thread: threading.Thread) -> bool:
    code = vars(thread).get("_target") or type(thread)
    return str(getattr(code, "__module__", "")).startswith("concurrent.futures.")
