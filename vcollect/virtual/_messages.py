"""Pairs sends with receives: by group, receiver and tag, and otherwise in the order of the calls."""

from __future__ import annotations

import random
from collections.abc import Set
from typing import NamedTuple

from ._agreement import Channel, disagreement, message_mismatch
from ._call import Call


class Route(NamedTuple):
    """The way of a message. Ranks are numbered within the group, and a receive may leave the source open."""

    source: int | None
    destination: int
    tag: int


class Mailboxes:
    """The sends and receives of one run that have no partner yet.

    A send is complete only when its receive has been called. Real backends may buffer a small message, but a
    program that relies on it hangs on a large one.
    """

    def __init__(self, lost: Set[int], draws: random.Random | None) -> None:
        """``lost`` holds the global ranks that have been lost. ``draws`` chooses between senders."""
        self._lost, self._draws = lost, draws
        # A box maps each of its calls to that call's source, oldest first.
        self._boxes: dict[tuple[Channel, int, int], dict[Call, int | None]] = {}

    def post(self, call: Call, route: Route) -> None:
        key = call.channel, route.destination, route.tag
        box = self._boxes.setdefault(key, {})
        if (other := self._partner(box, call, route)) is None:
            box[call] = route.source
            self.give_up_on_the_lost()
            return
        source = box.pop(other)
        if not box:
            del self._boxes[key]
        send, receive = (call, other) if call.share.name == "send" else (other, call)
        if fault := disagreement([send.share.description, receive.share.description]):
            ends = [(end.rank.index, end.share.description.at(end.site)) for end in (send, receive)]
            call.rank.fail_run(message_mismatch(fault, call.channel, ends))
        receive.source = route.source if send is call else source
        receive.partner.append(send.serial)
        send.complete(None)
        receive.complete(None if send.is_fake else send.sent)

    def give_up_on_the_lost(self) -> None:
        """Drop the calls of killed ranks, and fail those that only a killed rank could answer."""
        for (channel, destination, _), box in self._boxes.items() if self._lost else ():
            for call, source in list(box.items()):
                peer = destination if call.share.name == "send" else source
                peers = {*channel.members} - {call.rank.index} if peer is None else {channel.members[peer]}
                if call.rank.index in self._lost or (peers and peers <= self._lost):
                    del box[call]
                    call.give_up(min(peers))

    def _partner(self, box: dict[Call, int | None], call: Call, route: Route) -> Call | None:
        fitting = (
            other
            for other, source in box.items()
            if other.share.name != call.share.name
            and (source == route.source or None in (source, route.source))
        )
        if self._draws is None or route.source is not None:
            return next(fitting, None)
        # Messages of one sender do not overtake each other.
        oldest = {other.rank.index: other for other in reversed(list(fitting))}
        return self._draws.choice(list(oldest.values())) if oldest else None

    def clear(self) -> None:
        self._boxes.clear()
