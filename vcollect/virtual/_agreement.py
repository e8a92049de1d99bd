"""What ranks must agree on in a call, and the reports when they do not.

Virtual ranks and the watcher of real ranks both compare and word their calls here.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ._faults import CollectiveMismatch, Deadlock, abridge, format_ranks, report


@dataclass(eq=False)
class Channel:
    """A process group as all its members see it. ``members`` are global ranks, in the group's order."""

    name: str
    members: tuple[int, ...]

    @functools.cached_property
    def label(self) -> str:
        return f"group {self.name} ({format_ranks(self.members)})"


class Description(NamedTuple):
    """One rank's call of a collective, a send or a receive, without its tensors."""

    name: str
    # What all ranks must agree on besides the name, under the labels that reports use.
    terms: Mapping[str, Any]
    # Shown in reports, and free to differ between ranks.
    details: Mapping[str, Any]

    def __str__(self) -> str:
        fields = {**self.terms, **self.details}
        return f"{self.name}({', '.join(f'{label}={_show(value)}' for label, value in fields.items())})"

    def at(self, site: str) -> str:
        return f"{self} at {site}"

    def on(self, channel: Channel, site: str) -> str:
        return f"{self} on {channel.label} at {site}"


def _show(term: object) -> str:
    """Terms become text only for a report: formatting them costs more than a small collective."""
    if isinstance(term, (torch.Size, list)):
        return f"[{', '.join(abridge([str(number) for number in term]))}]"
    if isinstance(term, tuple):  # one value per tensor
        return " ".join(abridge([_show(each) for each in term]))
    return str(term).removeprefix("torch.")


def disagreement(calls: Sequence[Description]) -> str | None:
    """The terms on which the calls differ, in words. A term that some of them lack is not compared."""
    terms, *others = (call.terms for call in calls)
    if all(other == terms for other in others):
        return None
    labels = [label for label, term in terms.items() if any(o.get(label, term) != term for o in others)]
    return f"the ranks disagree on {' and '.join(labels)}" if labels else None


def conflict(channel: Channel, calls: Mapping[int, Description]) -> str | None:
    """Why these calls, by global rank, cannot be one collective. Some members may be missing."""
    if len({call.name for call in calls.values()}) > 1:
        return "the ranks call different collectives"
    return disagreement(list(calls.values())) or _misfit(channel, calls)


def _misfit(channel: Channel, calls: Mapping[int, Description]) -> str | None:
    """Agreed terms fix all sizes except in all-to-all, where a rank's n-th output comes from member n."""
    if not all("sends" in call.details for call in calls.values()):
        return None
    present = [(index, member) for index, member in enumerate(channel.members) if member in calls]
    for to_index, receiver in present:
        for from_index, sender in present:
            sent, expected = calls[sender].details["sends"], calls[receiver].details["expects"]
            if sent[to_index] != expected[from_index]:
                return (
                    f"rank {sender} sends {sent[to_index]} elements "
                    f"to rank {receiver}, which expects {expected[from_index]}"
                )
    return None


def collective_mismatch(
    fault: str, channel: Channel, number: int, states: Mapping[int, str]
) -> CollectiveMismatch:
    return CollectiveMismatch(report(f"in collective {number} of {channel.label}, {fault}", states))


def message_mismatch(fault: str, channel: Channel, ends: Sequence[tuple[int, str]]) -> CollectiveMismatch:
    """``ends`` has the rank and the call of the sender, and then of the receiver."""
    lines = [f"  rank {rank}: {call}" for rank, call in ends]
    return CollectiveMismatch("\n".join([f"in a message on {channel.label}, {fault}:", *lines]))


def deadlock(states: Mapping[int, str]) -> Deadlock:
    return Deadlock(report("no rank can continue", states))


def never_waited(first: object, count: int) -> str:
    """The state of a rank that has returned with ``count`` calls in flight."""
    more = f", and {count - 1} more" if count > 1 else ""
    return f"returned without waiting for {first}{more}"
