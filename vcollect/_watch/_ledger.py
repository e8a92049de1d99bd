"""Numbers a rank's calls, compares them with those of the other ranks, and sees them matched."""

from __future__ import annotations

import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from vcollect.virtual._agreement import Description, conflict, disagreement

from ._backends import Transport
from ._board import Board
from ._status import Blocks, OpenCall, Wait


@dataclass(eq=False)
class Call:
    """One rank's call. The n-th calls of all its ranks in one ``sequence`` belong together."""

    transport: Transport
    description: Description
    site: str
    # For a message, the sender and the receiver within the group, and the tag. The sender may be left open.
    route: tuple[int | None, int, int] | None = None
    number: int = 0
    # The rank has been counted in, the backend has been given the call, and all its ranks have made it.
    arrived: bool = False
    launched: bool = False
    matched: bool = False
    made_at: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        return self.description.on(self.transport.channel, self.site)

    @property
    def mailbox(self) -> str:
        """All messages to one rank with one tag share this."""
        return f"{self.transport.key}/to{self.route[1]}/tag{self.route[2]}" if self.route else ""

    @property
    def sequence(self) -> str:
        return f"{self.mailbox}/from{self.route[0]}" if self.route else self.transport.key

    @property
    def key(self) -> str:
        return f"{self.sequence}/{self.number}"

    @property
    def from_any_source(self) -> bool:
        return self.route is not None and self.route[0] is None

    @property
    def peers(self) -> list[int]:
        """The global ranks that make the call, or those from which it can receive."""
        members = self.transport.channel.members
        if self.route is None:
            return list(members)
        source, destination, _ = self.route
        if source is None:
            return [member for index, member in enumerate(members) if index != destination]
        return [members[source], members[destination]]

    def conflict(self, calls: dict[int, Description]) -> str | None:
        if self.route is None:
            return conflict(self.transport.channel, calls)
        return disagreement(list(calls.values()))

    def as_open(self) -> OpenCall:
        return OpenCall(self.key, self.description, self.site, self.arrived)

    def as_wait(self, blocks: Blocks) -> Wait:
        # A receive from any source has no number yet, so its time tells it from the next.
        key = f"{self.key}@{self.made_at}" if self.from_any_source else self.key
        return Wait(key, str(self), self.peers, self.from_any_source, self.transport.on_gpu, blocks)


class Ledger:
    """Any thread may use it. No method waits for another rank."""

    def __init__(self, board: Board, rank: int) -> None:
        self._board, self._rank = board, rank
        self._lock = threading.RLock()
        self._made: Counter[str] = Counter()
        self._open: dict[Call, None] = {}
        self._unwatched_mailboxes: set[str] = set()

    def post(self, call: Call) -> dict[int, Description] | None:
        """Open a call. If it disagrees with earlier ones it never arrives, and those are returned."""
        with self._lock:
            if call.mailbox in self._unwatched_mailboxes:
                call.matched = True
                return None
            # The two ends of a message are counted apart, since NCCL lets a rank send to itself.
            counter = call.sequence + (call.description.name if call.route else "")
            call.number = self._made[counter] = self._made[counter] + 1
            self._open[call] = None
            earlier = self._board.describe(call.key, call.description)
            if earlier and call.conflict(earlier | {self._rank: call.description}):
                return earlier
            call.arrived = True
            if self._board.arrive(call.key, len(call.peers)):
                self._close(call)
            return None

    def poll(self, call: Call) -> bool:
        """Whether ``call`` is matched."""
        with self._lock:
            if call.arrived and not call.matched:
                self._look_up(call)
            return call.matched

    def sweep(self) -> None:
        """Close the matched calls that nobody waits for. Those of one sequence are matched in order."""
        unmatched = set()
        for call in self.open_calls():
            if call.sequence not in unmatched and not self.poll(call):
                unmatched.add(call.sequence)

    def choose_source(self, call: Call) -> bool:
        """Give a receive from any source the sender of a message that is waiting, if there is one."""
        assert call.route is not None
        _, destination, tag = call.route
        senders = [each for each in range(len(call.transport.channel.members)) if each != destination]
        with self._lock:
            received = {each: self._made[f"{call.mailbox}/from{each}recv"] for each in senders}
            for source in sorted(senders, key=received.__getitem__):  # so that no sender starves
                if self._board.is_described(f"{call.mailbox}/from{source}/{received[source] + 1}"):
                    call.route = source, destination, tag
                    return True
        return False

    def is_watched(self, mailbox: str) -> bool:
        return mailbox not in self._unwatched_mailboxes

    def give_up_on(self, mailbox: str) -> None:
        """Stop pairing the messages to a mailbox of this rank, because the backend will pick a sender."""
        with self._lock:
            self._unwatched_mailboxes.add(mailbox)
            self._board.give_up_on(mailbox)

    def open_calls(self) -> list[Call]:
        with self._lock:
            return list(self._open)

    def in_flight(self) -> list[Call]:
        """The open calls that a backend has been given and must finish. Gloo can drop a message."""
        return [c for c in self.open_calls() if c.launched and (c.transport.on_gpu or c.route is None)]

    def _look_up(self, call: Call) -> None:
        if self._board.is_matched(call.key):
            self._close(call)
        elif call.route and call.description.name == "send" and self._board.is_given_up(call.mailbox):
            self._unwatched_mailboxes.add(call.mailbox)
            self._board.forget(call.key)
            self._close(call)

    def _close(self, call: Call) -> None:
        call.matched = True
        del self._open[call]
