"""`watch`: keeps a session for each default group that the process has while it is open."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import ClassVar

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from vcollect.virtual._scheduler import current_rank

from . import _hooks
from ._interceptor import Interceptor
from ._session import Session


@contextlib.contextmanager
def watch() -> Iterator[None]:
    """Check the collectives and messages of real ranks, on gloo and NCCL, as virtual ranks do.

    Every rank has to enter the block, before or after ``init_process_group``, and around the same calls. A
    rank that leaves it, or destroys the default group, counts as having returned. A rank that is only slow is
    no fault. Inside another watch, and on virtual ranks, it does nothing.

    Raises:
        CollectiveMismatch: Ranks disagree on a collective or a message. No data has moved between them.
        Deadlock: Ranks wait for each other, or for a rank that has left.

    Example:
        >>> with watch():
        ...     pass  # dist.init_process_group(...), and the program
    """
    watcher = Watcher()
    try:
        yield
    except BaseException as error:
        watcher.stop(error)
        raise
    watcher.stop(None)


class Watcher:
    """Watches from its creation until `stop`."""

    _in_charge: ClassVar[Watcher | None] = None

    def __init__(self) -> None:
        # Whether there has been a group with other ranks, and whether they had a fault.
        self.has_watched = self.saw_fault = False
        self._interceptor: Interceptor | None = None
        self._pid, self._owner = os.getpid(), threading.get_ident()
        if Watcher._in_charge is not None or current_rank() is not None:
            return
        with _hooks.install(self) as hooks:
            Watcher._in_charge = self
            hooks.callback(setattr, Watcher, "_in_charge", None)
            if dist.is_initialized():
                self.default_group_changes(dist.group.WORLD)
            self._hooks = hooks.pop_all()

    def stop(self, error: BaseException | None, *, tell_others: bool = True) -> None:
        """``error`` is what ended the program, if anything. Ranks that are not told go on waiting."""
        if self._is_responsible():
            with self._hooks:
                self._end_session(error, tell_others)

    def interceptor(self) -> Interceptor | None:
        interceptor = self._interceptor
        if interceptor is None or not self._is_responsible():
            return None
        monitor = interceptor.session.monitor
        return interceptor if monitor.active or monitor.fault else None

    def default_group_changes(self, group: dist.ProcessGroup | None) -> None:
        if not self._is_responsible():
            return
        self._end_session(sys.exc_info()[1], True)  # as in a ``finally`` that destroys the group
        if group is not None and group.size() > 1:
            backend, store = c10d._world.pg_map[group]
            if backend != "fake":
                session = Session(store, group.rank(), group.size(), self._owner)
                self._interceptor = Interceptor(session, self._owner)
                self.has_watched = True

    def _is_responsible(self) -> bool:
        """Not in a forked child, which shares the rank's connection to the store, nor in a virtual rank."""
        return Watcher._in_charge is self and os.getpid() == self._pid and current_rank() is None

    def _end_session(self, error: BaseException | None, tell_others: bool) -> None:
        interceptor, self._interceptor = self._interceptor, None
        if interceptor is not None:
            try:
                interceptor.session.close(error, tell_others=tell_others)
            finally:
                self.saw_fault |= interceptor.session.monitor.fault is not None
