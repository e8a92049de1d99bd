"""Pairs sends with receives: by group, receiver and tag, and otherwise in the order of the calls."""

from __future__ import annotations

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

    def __init__(self) -> None:
        # A box maps each of its calls to that call's source, oldest first.
        self._boxes: dict[tuple[Channel, int, int], dict[Call, int | None]] = {}

    def post(self, call: Call, route: Route) -> None:
        key = call.channel, route.destination, route.tag
        box = self._boxes.setdefault(key, {})
        for other, source in box.items():
            if other.share.name != call.share.name and (
                source == route.source or None in (source, route.source)
            ):
                break
        else:
            box[call] = route.source
            return
        del box[other]
        if not box:
            del self._boxes[key]
        send, receive = (call, other) if call.share.name == "send" else (other, call)
        if fault := disagreement([send.share.description, receive.share.description]):
            ends = [(end.rank.index, end.share.description.at(end.site)) for end in (send, receive)]
            call.rank.fail_run(message_mismatch(fault, call.channel, ends))
        receive.source = route.source if send is call else source
        send.complete(None)
        receive.complete(send.sent)

    def clear(self) -> None:
        self._boxes.clear()
