"""Pairs each rank's n-th collective on a group with the n-th of the other members, and checks they agree."""

from __future__ import annotations

import random
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from . import _faults, _hazards, _torch_internals
from ._agreement import Channel, collective_mismatch, conflict, deadlock, never_waited
from ._call import Call
from ._in_flight import InFlightTensors
from ._messages import Mailboxes, Route
from ._scheduler import Rank

# Polls in a row, by all ranks together and with no new call between them, that count as waiting.
_POLL_LIMIT = 2000


@dataclass(eq=False)
class Forgotten:
    """What holds a rank back that returned with async work in flight, so that one report names them all."""

    calls: Sequence[Call]

    def __str__(self) -> str:
        return never_waited(self.calls[0], len(self.calls))


class Matcher:
    """The calls of one run that some of their ranks have made and others have not."""

    def __init__(self, draws: random.Random | None = None) -> None:
        self._lost: dict[int, None] = {}  # in the order in which they were lost
        self._returned: list[int] = []
        self._channels: dict[tuple[str, Sequence[int]], Channel] = {}
        self._creators: dict[tuple[int, str], tuple[Channel, int, str]] = {}
        self._calls_made: Counter[tuple[Channel, int]] = Counter()
        self._meetings: dict[tuple[Channel, int], dict[int, Call]] = {}
        self._mailboxes = Mailboxes(self._lost.keys(), draws)
        self._polls: Counter[int] = Counter()

    def channel(self, name: str, members: Sequence[int]) -> Channel:
        """The same object for every rank that asks with the same name and (hashable) members."""
        if (name, members) not in self._channels:
            self._channels[name, members] = Channel(name, tuple(members))
        return self._channels[name, members]

    def check_members(self, rank: Rank, world: int, channel: Channel) -> None:
        """Fail if another rank gave the group of this name other members. Real ones would meet by name."""
        own = channel, rank.index, _faults.call_site(sys._getframe())
        first = self._creators.setdefault((world, channel.name), own)
        if first[0] is not channel:
            states = {
                index: f"new_group({_faults.format_ranks(group.members)}) at {site}"
                for group, index, site in (first, own)
            }
            headline = (
                f"the ranks disagree on the members of group {channel.name}. "
                "Every rank must create every group, in the same order"
            )
            rank.fail_run(_faults.CollectiveMismatch(_faults.report(headline, states)))

    def post(self, call: Call, route: Route | None) -> None:
        """Enter a collective, or a message if it has a route. The last to arrive computes all results."""
        self._polls.clear()
        if route is not None:
            self._mailboxes.post(call, route)
            return
        channel, rank = call.channel, call.rank
        number = self._calls_made[channel, rank.index] = self._calls_made[channel, rank.index] + 1
        meeting = self._meetings.setdefault((channel, number), {})
        meeting[rank.index] = call
        if len(meeting) < len(channel.members):
            self._give_up_if_in_vain(channel, number)
            return
        del self._meetings[channel, number]
        calls = [meeting[member] for member in channel.members]
        if fault := _conflict(channel, meeting):
            rank.fail_run(collective_mismatch(fault, channel, number, _describe(meeting)))
        _complete(calls)
        _hazards.check_layouts(calls)

    def lose(self, rank: int) -> None:
        """Fail the calls that wait for ``rank``, and those that will."""
        self._lost |= dict.fromkeys([rank, *self._returned])
        self._returned.clear()
        for channel, number in list(self._meetings):
            self._give_up_if_in_vain(channel, number)
        self._mailboxes.give_up_on_the_lost()

    def note_return(self, rank: int) -> None:
        """After a loss, survivors give up one by one. As on gloo, each ends the waits for it in turn."""
        if self._lost:
            self.lose(rank)
        else:
            self._returned.append(rank)

    def _give_up_if_in_vain(self, channel: Channel, number: int) -> None:
        for lost in self._lost:
            if lost in channel.members and self._calls_made[channel, lost] < number:
                for call in self._meetings.pop((channel, number)).values():
                    call.give_up(lost)
                return

    def polls_in_vain(self, rank: Rank) -> bool:
        """Count a poll that found nothing. True once polling is all that has happened for a long time."""
        self._polls[rank.index] += 1
        return self._polls[rank.index] > max(10, _POLL_LIMIT // len(self._polls))

    def explain_stall(self, ranks: list[Rank]) -> Exception:
        """Why no rank can run: early arrivals that already disagree, forgotten work, or else a deadlock."""
        forgotten = {rank.index: rank.awaited for rank in ranks if isinstance(rank.awaited, Forgotten)}
        states = {rank.index: rank.status() for rank in ranks} | {r: str(f) for r, f in forgotten.items()}
        for (channel, number), meeting in self._meetings.items():
            if fault := _conflict(channel, meeting):
                members = {member: states[member] for member in channel.members}
                return collective_mismatch(fault, channel, number, members | _describe(meeting))
        nobody_waits = all(rank.awaited is None or rank.index in forgotten for rank in ranks)
        if forgotten and nobody_waits and all(c.matched for f in forgotten.values() for c in f.calls):
            return RuntimeError(_faults.report("async work was never waited for", states))
        return deadlock(states)

    def clear(self) -> None:
        """Let go of the tensors of calls that were never matched."""
        self._meetings.clear()
        self._mailboxes.clear()


def _conflict(channel: Channel, meeting: dict[int, Call]) -> str | None:
    return conflict(channel, {index: call.share.description for index, call in meeting.items()})


def _complete(calls: Sequence[Call]) -> None:
    """Hand every call its results and wake its rank."""
    if any(call.is_fake for call in calls):
        for call in calls:
            call.complete(None)
        return
    with _torch_internals.Unobserved():
        results = calls[0].share.combine([call.sent.open() for call in calls])
    for call, values in zip(calls, results, strict=True):
        call.complete(InFlightTensors(values))


def _describe(meeting: dict[int, Call]) -> dict[int, str]:
    return {index: call.share.description.at(call.site) for index, call in meeting.items()}
