"""One rank's watch over one default group: when a call waits for the other ranks, and how the watch ends."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

import torch.distributed as dist

from vcollect.virtual._agreement import Description, collective_mismatch, deadlock, message_mismatch

from ._board import Board, is_served_by_a_rank
from ._ledger import Call, Ledger
from ._monitor import Monitor
from ._status import Blocks

# Seconds that a rank waits for the others as it leaves. It is longer than it takes to find a deadlock.
_EXIT_WAIT = 5.0
# Seconds that the report of a mismatch waits for the ranks that have not made the call yet.
_STRAGGLERS = 4.0
# The shortest and the longest pause between two looks at the store, in seconds.
_FIRST_PAUSE, _LAST_PAUSE = 5e-5, 0.02


class Session:
    """If the store is lost, as when the rank that served it has exited, calls pass unwatched."""

    def __init__(self, store: dist.Store, rank: int, world_size: int, owner: int) -> None:
        self._rank = rank
        self._serves_store = rank == 0 and is_served_by_a_rank(store)
        self._board = Board(store, rank, world_size)
        self.ledger = Ledger(self._board, rank)
        self.monitor = Monitor(self._board, self.ledger, rank, world_size, owner)

    def start(self, call: Call, blocks: Blocks) -> None:
        """Publish a call before its backend sees it. If it ``blocks`` anything, wait for its other ranks."""
        self.monitor.raise_fault()
        self.monitor.callers.add(threading.get_ident())
        with self.monitor.using_store():
            if call.from_any_source and not self._find_sender(call, blocks):
                call.matched = True
                return
            if earlier := self.ledger.post(call):
                self._report_mismatch(call, earlier)
            if blocks != "nothing":
                self._hold(call, blocks)
        call.launched = True

    def await_match(self, calls: Sequence[Call]) -> None:
        """Wait for the other ranks of async calls here, where a fault can be raised, not in the backend."""
        self.monitor.raise_fault()
        with self.monitor.using_store():
            for call in calls:
                if not call.matched:
                    self._hold(call, call.transport.blocked_by_a_wait())

    @contextlib.contextmanager
    def in_backend(self, calls: Sequence[Call], *, timed: bool) -> Iterator[None]:
        """Surrounds the backend's own wait. Its error is replaced if the watch knows the cause."""
        unmatched = next((call for call in calls if not call.matched and not call.transport.on_gpu), None)
        blocked = self.monitor.waiting(unmatched, "host") if unmatched and not timed else None
        try:
            with blocked or contextlib.nullcontext():
                yield
        except RuntimeError as error:
            self.monitor.look_for_fault()
            self.monitor.raise_fault()
            if unmatched and "by peer" in str(error) and (ended := self.monitor.silent & {*unmatched.peers}):
                states = {self._rank: f"waits in {unmatched}"} | dict.fromkeys(ended, "has ended")
                raise deadlock(self.monitor.last_states | states) from error
            raise

    def close(self, error: BaseException | None, *, tell_others: bool = True) -> None:
        """End the watch, and raise a fault that the program has not been given yet.

        ``error`` is what ended the program. It stands, unless an aborted backend may have raised it.
        """
        succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            with self.monitor.using_store():
                if tell_others:
                    self._leave("returned" if succeeded else f"raised {type(error).__name__}", succeeded)
        finally:
            self.monitor.stop()
            with self.monitor.using_store():
                if self.monitor.active:
                    self._board.leave()
                    if self._serves_store and tell_others:
                        _poll(self._board.all_have_left, _EXIT_WAIT)
            self.monitor.active = False  # this releases any other thread that is still held
        if not self.monitor.raised and (succeeded or isinstance(error, RuntimeError)):
            self.monitor.raise_fault()

    def _leave(self, state: str, succeeded: bool) -> None:
        def settled() -> bool:
            self.ledger.sweep()
            return self.monitor.fault is not None or not self.ledger.in_flight()

        self.monitor.final_state = state
        if succeeded and self.monitor.active:
            _poll(settled, _EXIT_WAIT)
        self.monitor.look_for_fault()

    def _hold(self, call: Call, blocks: Blocks) -> None:
        def may_go_on(call: Call) -> bool:
            return (blocks != "host" and call.site in self.monitor.not_held) or self.ledger.poll(call)

        if not call.matched:
            self._until(may_go_on, call, blocks)

    def _until(self, done: Callable[[Call], bool], call: Call, blocks: Blocks) -> None:
        """Wait for ``done(call)``, or until the backend has to take over.

        Only the backend can tell whether a silent rank is dead, and it enforces the group's timeout.
        """

        def over() -> bool:
            self.monitor.raise_fault()
            return not self.monitor.active or not self.monitor.silent.isdisjoint(call.peers) or done(call)

        with self.monitor.waiting(call, blocks):
            _poll(over, call.made_at + call.transport.timeout - time.monotonic())

    def _find_sender(self, call: Call, blocks: Blocks) -> bool:
        """Turn a receive from any source into one from a certain rank, to compare it with that send."""
        if not self.ledger.is_watched(call.mailbox):
            return False
        if not self.ledger.choose_source(call) and blocks == "host":
            self._until(self.ledger.choose_source, call, blocks)
        if call.from_any_source:
            self.ledger.give_up_on(call.mailbox)
        return not call.from_any_source

    def _report_mismatch(self, call: Call, earlier: dict[int, Description]) -> NoReturn:
        def all_are_here() -> bool:
            self.monitor.raise_fault()
            statuses = self._board.statuses()
            return all(statuses[peer].left or statuses[peer].call(call.key) for peer in call.peers)

        _poll(all_are_here, _STRAGGLERS)
        statuses = self._board.statuses()
        calls = earlier | {self._rank: call.description}
        states = {peer: statuses[peer].state for peer in call.peers} | {r: str(d) for r, d in calls.items()}
        for peer in call.peers:
            if theirs := call.as_open() if peer == self._rank else statuses[peer].call(call.key):
                calls[peer], states[peer] = theirs.description, theirs.description.at(theirs.site)
        fault, channel = str(call.conflict(calls)), call.transport.channel
        if call.route:
            error = message_mismatch(fault, channel, [(peer, states[peer]) for peer in call.peers])
        else:
            error = collective_mismatch(fault, channel, call.number, states)
        self.monitor.fault = self._board.report(error)
        self.monitor.raise_fault()
        raise AssertionError("a reported fault is always raised")


def _poll(condition: Callable[[], bool], limit: float) -> bool:
    """Whether ``condition`` comes to hold in ``limit`` seconds. The pauses grow with the wait."""
    start = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - start) > limit:
            return False
        time.sleep(min(max(waited / 8, _FIRST_PAUSE), _LAST_PAUSE))
    return True
