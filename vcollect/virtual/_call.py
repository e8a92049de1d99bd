"""One rank's call of a collective, a send or a receive."""

from __future__ import annotations

import sys

import torch

from . import _faults, _torch_internals
from ._agreement import Channel
from ._collectives import Share, Tensors
from ._parcel import Parcel
from ._scheduler import Rank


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
        return self.share.description.on(self.channel, self.site)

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
