"""One rank's call of a collective, a send or a receive."""

from __future__ import annotations

import itertools
import sys

import torch

from . import _faults, _torch_internals
from ._agreement import Channel
from ._collectives import Share
from ._in_flight import InFlightTensors
from ._scheduler import Rank

_serials = itertools.count()


class Call:
    """Lasts from when the call is made until its outputs are written."""

    def __init__(self, rank: Rank, channel: Channel, share: Share, *, in_fake_run: bool) -> None:
        self.rank = rank
        self.channel = channel
        self.share = share
        self.site = _faults.call_site(sys._getframe(1))
        self.by_torch = _faults.called_by_torch(sys._getframe(1))
        # For a receive, the sender's rank within the group.
        self.source: int | None = None
        self.serial = next(_serials)
        # For a receive, the serial of its send. A trace holds this list, and so sees it filled in later.
        self.partner: list[int] = []
        self.matched = False
        # The lost rank that this call would have had to wait for.
        self.lost_peer: int | None = None
        self._in_fake_run = in_fake_run
        # A run with data can have fake tensors too, if the program enters torch's ``FakeTensorMode``.
        self.is_fake = _torch_internals.any_is_fake((*share.inputs, *share.outputs)) or (
            in_fake_run and _torch_internals.any_is_stale(share.inputs)
        )
        self.sent = _NOTHING
        if not self.is_fake:
            with _torch_internals.Unobserved():
                self.sent = InFlightTensors(
                    [t.clone(memory_format=torch.contiguous_format) for t in share.inputs]
                )
        self._results: InFlightTensors | None = None

    def __str__(self) -> str:
        return self.share.description.on(self.channel, self.site)

    def complete(self, results: InFlightTensors | None) -> None:
        """Hand over the values of the outputs, if there are any, and wake the rank if it waits for them."""
        self._results, self.matched = results, True
        self.rank.wake(self)

    def give_up(self, lost_peer: int) -> None:
        """End the call without results."""
        self.lost_peer, self.sent = lost_peer, _NOTHING
        self.complete(None)

    def deliver(self) -> None:
        """Write the outputs of a matched call, on the current stream, and let go of the copies."""
        results, self._results, self.sent = self._results, None, _NOTHING
        if results is None or self.is_fake:
            _torch_internals.forget_values(self.share.outputs)
            return
        with _torch_internals.Unobserved():
            for output, value in zip(self.share.outputs, results.open(), strict=True):
                if self._in_fake_run and not _torch_internals.may_write(output):
                    _torch_internals.forget_values([output])
                    continue
                # Real backends write behind autograd's back. ``data`` likewise leaves the version alone.
                output.data.copy_(value if value.shape == output.shape else value.view(output.shape))


_NOTHING = InFlightTensors(())
