"""One rank's call of a collective, a send or a receive, and the group that it is made on."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from . import _faults, _torch_internals
from ._collectives import Share, Tensors
from ._parcel import Parcel
from ._scheduler import Rank


@dataclass(eq=False)
class Channel:
    """A process group as all its members see it. ``members`` are global ranks, in the group's order."""

    name: str
    members: tuple[int, ...]

    @functools.cached_property
    def label(self) -> str:
        return f"group {self.name} ({_faults.format_ranks(self.members)})"


class Call:
    """Lasts from when the call is made until its outputs are written."""

    def __init__(self, rank: Rank, channel: Channel, share: Share) -> None:
        self.rank = rank
        self.channel = channel
        self.share = share
        self.site = _faults.call_site(sys._getframe(1))
        self.by_torch = _faults.called_by_torch(sys._getframe(1))
        # For a receive, the sender's rank within the group.
        self.source: int | None = None
        self.matched = False
        with _torch_internals.Unobserved():
            self.sent = Parcel([t.clone(memory_format=torch.contiguous_format) for t in share.inputs])
        self._results: Parcel | None = None

    def __str__(self) -> str:
        return f"{self.share} on {self.channel.label} at {self.site}"

    def complete(self, results: Parcel | None) -> None:
        """Hand over the values of the outputs, and wake the rank if it waits for them."""
        self._results, self.matched = results, True
        self.rank.wake(self)

    def deliver(self) -> None:
        """Write the outputs of a matched call, on the current stream, and let go of the copies."""
        values: Tensors = () if self._results is None else self._results.open()
        self._results, self.sent = None, _NOTHING
        with _torch_internals.Unobserved():
            for output, value in zip(self.share.outputs, values, strict=True):
                # Real backends write behind autograd's back. ``data`` likewise leaves the version alone.
                output.data.copy_(value if value.shape == output.shape else value.view(output.shape))


_NOTHING = Parcel(())


def disagreement(calls: Sequence[Call]) -> str | None:
    """The terms on which the calls differ, in words."""
    terms, *others = (call.share.terms for call in calls)
    if all(other == terms for other in others):
        return None
    labels = [label for label, term in terms.items() if any(other[label] != term for other in others)]
    return f"the ranks disagree on {' and '.join(labels)}"
