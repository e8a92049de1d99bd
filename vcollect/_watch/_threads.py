"""Tells from the stacks of a rank's threads where it is, and whether one of them may still make a call."""

from __future__ import annotations

import sys
import threading
import traceback
from collections.abc import Collection
from types import FrameType

from vcollect.virtual._faults import call_site


def site_of(thread: int) -> str:
    """The thread's innermost line outside the standard library, torch and vcollect."""
    frames = _stack(sys._current_frames().get(thread))
    return call_site(next((frame for frame in frames if not _in_standard_library(frame)), None))


def all_wait(waiting: Collection[int], callers: Collection[int], *, only_callers: bool = False) -> bool:
    """Whether no thread is left that could make a call, if those in ``waiting`` cannot.

    Daemon threads serve progress bars, loggers and loaders, so they count only if they are among the
    ``callers``, which have made a call before. With ``only_callers``, that goes for all threads.
    """
    frames = sys._current_frames()
    threads = {t.ident: t for t in threading.enumerate() if not isinstance(t, threading._DummyThread)}
    # On a GPU, backward runs on a thread of autograd's own, while the thread that asked for it sleeps.
    autograd_waits = any(ident not in threads for ident in waiting)
    for ident, thread in threads.items():
        if ident is None or ident in waiting or ((thread.daemon or only_callers) and ident not in callers):
            continue
        stack = _stack(frames.get(ident))
        if isinstance(thread, threading.Timer) or not (
            _is_idle(stack) or (autograd_waits and is_backward(stack[0]))
        ):
            return False
    return True


def is_backward(frame: FrameType) -> bool:
    """Whether this is the frame from which Python enters autograd's engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def _is_idle(stack: list[FrameType]) -> bool:
    """Whether the thread is a pool's worker with no task, or does nothing until another thread ends."""
    for frame in stack:
        if not _in_standard_library(frame):
            return False
        if frame.f_code is threading.Thread.join.__code__ and frame.f_locals["timeout"] is None:
            return True
    return True


def _stack(innermost: FrameType | None) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _in_standard_library(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names
