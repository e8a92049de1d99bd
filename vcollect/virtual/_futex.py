"""Keeps a hand-over cheap when thousands of ranks are paused.

Linux finds the thread that waits on a lock in a hash table. Since 6.17 each process has its own, sized by the
number of cores. On a laptop, waking one rank then means a search through hundreds of others.
"""

from __future__ import annotations

import ctypes
import sys

# From linux/prctl.h.
_PR_FUTEX_HASH, _SET_SLOTS, _GET_SLOTS = 78, 1, 2

# With fewer threads than this, even the smallest table is fast.
_MANY_THREADS = 128


def make_room_for(threads: int) -> None:
    """Give the table a slot for each thread. It stays that large. A kernel that refuses is only slower."""
    if threads >= _MANY_THREADS and sys.platform == "linux" and 0 <= slots() < threads:
        _prctl(_SET_SLOTS, 1 << (threads - 1).bit_length())


def slots() -> int:
    """The size of the table: 0 if the process has none of its own, and -1 if the kernel knows of none."""
    return _prctl(_GET_SLOTS, 0)


def _prctl(operation: int, argument: int) -> int:
    return int(ctypes.CDLL(None).prctl(_PR_FUTEX_HASH, *map(ctypes.c_ulong, (operation, argument, 0, 0))))
