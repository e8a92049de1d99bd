"""The watch of one rank over one default group: when a call waits for the other ranks, and how the watch ends."""

from __future__ import annotations

import contextlib
import math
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

# Seconds that a rank waits where the unwatched program would not: for a call on the GPU, and as it leaves.
# It is longer than the monitor takes to find a deadlock.
PATIENCE = 5.0
# Seconds that the report of a mismatch waits for the ranks that have not made the call yet.
_STRAGGLERS = 2.0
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
        # Lines at which the host has had to run ahead of the other ranks. It is not held there again.
        self._runs_ahead: set[str] = set()

    def start(self, call: Call, blocks: Blocks) -> None:
        """Publish a call before its backend sees it. Unless it ``blocks`` nothing, wait for its other ranks."""
        self.monitor.raise_fault()
        self.monitor.callers.add(threading.get_ident())
        with self.monitor.using_store():
            if call.from_any_source and not self._find_sender(call, blocks):
                call.matched = True
                return
            in_stream_order = call.transport.on_gpu and blocks != "nothing"
            if earlier := self.ledger.post(call, in_stream_order=in_stream_order):
                self._report_mismatch(call, earlier)
            if blocks != "nothing":
                self._hold(call, blocks)
        call.launched = True

    def await_match(self, calls: Sequence[Call]) -> None:
        """Wait for the other ranks of async calls here, where a fault can be raised, and not in the backend."""
        self.monitor.raise_fault()
        with self.monitor.using_store():
            for call in calls:
                if call.matched:
                    continue
                if not call.transport.on_gpu:
                    self._hold(call, "host")
                elif call.transport.on_default_stream():
                    self.ledger.block_stream(call)
                    self._hold(call, "stream")

    @contextlib.contextmanager
    def in_backend(self, calls: Sequence[Call], *, timed: bool) -> Iterator[None]:
        """Surrounds the backend's own wait. Its error is replaced if the watch knows the cause."""
        unmatched = next((call for call in calls if not call.matched and not call.transport.on_gpu), None)
        try:
            with self.monitor.waiting(unmatched) if unmatched and not timed else contextlib.nullcontext():
                yield
        except RuntimeError as error:
            self.monitor.look_for_fault()
            self.monitor.raise_fault()
            if unmatched and "by peer" in str(error) and (ended := self.monitor.silent & {*unmatched.peers}):
                states = {self._rank: f"waits in {unmatched}"} | dict.fromkeys(ended, "has ended")
                raise deadlock(self.monitor.last_states | states) from error
            raise

    def close(self, error: BaseException | None, *, tell_others: bool = True) -> None:
        """End the watch. Raises the job's fault if this rank has not, unless ``error`` is a failure of its own."""
        succeeded = error is None or (isinstance(error, SystemExit) and not error.code)
        try:
            with self.monitor.using_store():
                if tell_others:
                    self._leave("returned" if succeeded else f"raised {type(error).__name__}", succeeded)
        finally:
            self.monitor.stop()
            with self.monitor.using_store():
                self._board.leave()
                if self._serves_store and tell_others:
                    _poll(self._board.all_have_left, PATIENCE)
        if not self.monitor.raised and (succeeded or isinstance(error, RuntimeError)):
            self.monitor.raise_fault()

    def _leave(self, state: str, succeeded: bool) -> None:
        def settled(calls: Callable[[], object]) -> bool:
            self.ledger.sweep()
            return self.monitor.fault is not None or not calls()

        if succeeded:
            _poll(lambda: settled(self.ledger.stream_head), PATIENCE)
        self.ledger.release_stream()
        self.monitor.final_state = state
        if succeeded:
            _poll(lambda: settled(self.ledger.in_flight), PATIENCE)
        self.monitor.look_for_fault()

    def _hold(self, call: Call, blocks: Blocks) -> None:
        if self.ledger.poll(call):
            return
        if blocks == "host":
            with self.monitor.waiting(call):
                self._until(call, self.ledger.poll, call.transport.timeout)
        elif call.site not in self._runs_ahead:
            # The other ranks may need something from this host first, which a wait on the GPU would allow.
            if not self._until(call, self.ledger.poll, PATIENCE):
                self._runs_ahead.add(call.site)

    def _until(self, call: Call, done: Callable[[Call], bool], limit: float) -> bool:
        """Wait for ``done(call)``. Only the backend can tell whether a silent rank is dead, so that ends it too."""

        def over() -> bool:
            self.monitor.raise_fault()
            return not self.monitor.active or not self.monitor.silent.isdisjoint(call.peers) or done(call)

        return _poll(over, limit, pause_first=True)

    def _find_sender(self, call: Call, blocks: Blocks) -> bool:
        """Turn a receive from any source into one from a certain rank, which can be compared with its send."""
        if not self.ledger.is_watched(call.mailbox):
            return False
        if not self.ledger.choose_source(call) and blocks == "host":
            with self.monitor.waiting(call):
                self._until(call, self.ledger.choose_source, call.transport.timeout)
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


def _poll(condition: Callable[[], bool], limit: float = math.inf, *, pause_first: bool = False) -> bool:
    """Whether ``condition`` comes to hold in ``limit`` seconds. The pauses grow with the wait."""
    start = time.monotonic()
    if pause_first:
        time.sleep(_FIRST_PAUSE)
    while not condition():
        if (waited := time.monotonic() - start) > limit:
            return False
        time.sleep(min(max(waited / 4, _FIRST_PAUSE), _LAST_PAUSE))
    return True
