"""Passes the signals that end a job on to the ranks of a script, as torchrun does to its workers."""

from __future__ import annotations

import bdb
import contextlib
import functools
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

from vcollect._warnings import VirtualRankWarning, warn_once

from ._scheduler import Rank, current_rank
from ._slot import patched

_set_handler = signal.signal


class Signals:
    """The ranks' signal handlers. Python itself lets only the main thread have any.

    Once their handlers of a ``forwarded`` signal have run, ranks get ``shutdown_timeout`` seconds to finish.
    """

    def __init__(self, world_size: int, forwarded: Sequence[int], shutdown_timeout: float) -> None:
        self._forwarded = forwarded
        self.received: signal.Signals | None = None
        self._world_size = world_size
        self._handlers: dict[int, dict[Rank, Any]] = {}
        self._callers_handlers: dict[int, Any] = {}
        self._pid = os.getpid()
        self._deadline = threading.Timer(shutdown_timeout, self._repeat)

    @contextlib.contextmanager
    def forwarding(self) -> Iterator[None]:
        with patched(signal, signal=self._register), contextlib.ExitStack() as undo:
            for number in self._forwarded if _on_main_thread() else ():
                if signal.getsignal(number) not in (signal.SIG_IGN, None):  # ignored, as under nohup
                    self._callers_handlers[number] = _set_handler(number, self._receive)
                    undo.callback(_set_handler, number, self._callers_handlers[number])
            undo.callback(self._deadline.cancel)
            yield

    def _register(self, number: int, handler: Any) -> Any:
        rank = current_rank()
        # A debugger's handler would stop in the wrong thread, and pdb expects to be refused here.
        if rank is None or _on_main_thread() or isinstance(getattr(handler, "__self__", None), bdb.Bdb):
            return _set_handler(number, handler)
        if number not in self._forwarded and callable(handler):
            warn_once(
                f"virtual ranks do not call handlers of signal {number}. If it is meant to end the job, name "
                "it in --signals-to-handle. Otherwise use torchrun",
                VirtualRankWarning,
            )
        handlers = self._handlers.setdefault(number, {})
        previous = handlers.pop(
            rank, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
        )
        if handler not in (signal.SIG_DFL, signal.default_int_handler, self._receive):
            handlers[rank] = handler
        return previous

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid:  # a forked child, such as a worker of a DataLoader
            _set_handler(number, self._callers_handlers[number])
            signal.raise_signal(number)
            return
        if self.received is not None:
            raise KeyboardInterrupt
        self.received = signal.Signals(number)
        handlers = self._handlers.get(number, {})
        # The running rank comes last, because its handler is called here and may raise.
        for rank in sorted(handlers, key=lambda rank: rank.coroutine.running):
            if callable(handlers[rank]):
                rank.interrupt(functools.partial(handlers[rank], number, rank.coroutine.frame()))
        if len(handlers) < self._world_size:
            raise KeyboardInterrupt
        self._deadline.start()

    def _repeat(self) -> None:
        signal.raise_signal(self.received or signal.SIGINT)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
