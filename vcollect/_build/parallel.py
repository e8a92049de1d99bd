"""How many compilers run at once, and the threads in which NVRTC does."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def max_jobs() -> int:
    """MAX_JOBS, or else the number of cores that this process may use."""
    jobs = os.environ.get("MAX_JOBS", "")
    if jobs.isdecimal() and int(jobs):
        return int(jobs)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[tuple[Item, Result]]:
    """Yield each item with its result, as they finish. After an error or Ctrl-C no further item starts.

    Threads are enough for NVRTC, since ctypes releases the GIL during a call.
    """
    if len(items) <= 1:  # a first call compiles in its own thread
        yield from ((item, function(item)) for item in items)
        return
    pool = ThreadPoolExecutor(max_jobs(), thread_name_prefix="vcollect-build")
    try:
        futures = {pool.submit(function, item): item for item in items}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)
