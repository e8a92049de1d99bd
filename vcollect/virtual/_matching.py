"""Pairs each rank's n-th collective on a group with the n-th of the other members, and checks they agree."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import _faults, _torch_internals
from ._collectives import Share
from ._parcel import Parcel
from ._scheduler import Rank


@dataclass(eq=False)
class Channel:
    """A process group as all its members see it. ``members`` are global ranks, in the group's order."""

    name: str
    members: tuple[int, ...]

    def __str__(self) -> str:
        return f"group {self.name} ({_faults.format_ranks(self.members)})"


class Call:
    """One rank's call of a collective, from when it is made until its outputs are written."""

    def __init__(self, rank: Rank, channel: Channel, share: Share) -> None:
        self.rank = rank
        self.channel = channel
        self.share = share
        self.site = _faults.call_site(sys._getframe())
        self.matched = False
        with _torch_internals.unobserved():
            copies = [t.detach().clone(memory_format=torch.contiguous_format) for t in share.inputs]
        # Holds the inputs until the call is matched, then the results until they are delivered.
        self.parcel: Parcel | None = Parcel(copies)

    def __str__(self) -> str:
        return f"{self.share} on {self.channel} at {self.site}"

    def take(self) -> Sequence[torch.Tensor]:
        parcel, self.parcel = self.parcel, None
        return () if parcel is None else parcel.open()

    def deliver(self) -> None:
        """Write the outputs of a matched call, on the current stream. Only the first use writes."""
        with _torch_internals.unobserved():
            for output, value in zip(self.share.outputs, self.take(), strict=False):
                # Real backends write behind autograd's back. ``data`` likewise leaves the version alone.
                output.data.copy_(value.view(output.shape))


class Matcher:
    """The collectives of one run that some members have called and others have not."""

    def __init__(self) -> None:
        self._channels: dict[tuple[str, Sequence[int]], Channel] = {}
        self._calls_made: Counter[tuple[Channel, int]] = Counter()
        self._meetings: dict[tuple[Channel, int], dict[int, Call]] = {}

    def channel(self, name: str, members: Sequence[int]) -> Channel:
        """The same object for every rank that asks with the same name and (hashable) members."""
        if (name, members) not in self._channels:
            self._channels[name, members] = Channel(name, tuple(members))
        return self._channels[name, members]

    def post(self, call: Call) -> None:
        """Enter ``call`` in its meeting. The last member to arrive computes the results of all."""
        channel, rank = call.channel, call.rank
        self._calls_made[channel, rank.index] += 1
        key = channel, self._calls_made[channel, rank.index]
        meeting = self._meetings.setdefault(key, {})
        meeting[rank.index] = call
        if len(meeting) < len(channel.members):
            return
        del self._meetings[key]
        calls = [meeting[member] for member in channel.members]
        fault = _disagreement(calls) or _complete(calls)
        if fault:
            rank.fail_run(_mismatch(fault, *key, _describe(meeting)))

    def explain_stall(self, ranks: list[Rank]) -> Exception:
        """Why no rank can run: a meeting whose early arrivals already disagree, or else a deadlock."""
        for (channel, number), meeting in self._meetings.items():
            if fault := _disagreement(list(meeting.values())):
                states = {member: ranks[member].status() for member in channel.members}
                return _mismatch(fault, channel, number, states | _describe(meeting))
        states = {rank.index: rank.status() for rank in ranks}
        return _faults.Deadlock(_faults.report("no rank can continue", states))

    def clear(self) -> None:
        """Let go of the tensors of calls that were never matched."""
        self._meetings.clear()


def _disagreement(calls: Sequence[Call]) -> str | None:
    first, *others = (call.share for call in calls)
    if any(share.name != first.name for share in others):
        return "the ranks call different collectives"
    labels = [label for label, term in first.terms.items() if any(s.terms[label] != term for s in others)]
    return f"the ranks disagree on {' and '.join(labels)}" if labels else None


def _complete(calls: Sequence[Call]) -> str | None:
    """Hand every call its results and wake its rank, or say which result does not fit."""
    with _torch_internals.unobserved():
        results = calls[0].share.combine([call.take() for call in calls])
    for call, values in zip(calls, results, strict=True):
        # Agreed terms fix all sizes except in all-to-all, where a rank's n-th output comes from member n.
        for source, (output, value) in enumerate(zip(call.share.outputs, values, strict=True)):
            if output.numel() != value.numel():
                return (
                    f"rank {calls[source].rank.index} sends {value.numel()} elements "
                    f"to rank {call.rank.index}, which expects {output.numel()}"
                )
    for call, values in zip(calls, results, strict=True):
        call.parcel, call.matched = Parcel(values), True
        call.rank.wake(call)
    return None


def _describe(meeting: dict[int, Call]) -> dict[int, str]:
    return {index: f"{call.share} at {call.site}" for index, call in meeting.items()}


def _mismatch(fault: str, channel: Channel, number: int, states: dict[int, str]) -> Exception:
    return _faults.CollectiveMismatch(_faults.report(f"in collective {number} of {channel}, {fault}", states))
