"""What a watched rank tells the others about itself, as JSON."""

from __future__ import annotations

import json
from typing import Any, Literal, NamedTuple

from vcollect.virtual._agreement import Description

Blocks = Literal["host", "default stream", "side stream", "nothing"]
"""What cannot go on until a call is matched, in a program that is not watched.

A wait for gloo blocks the host. A wait for NCCL blocks only a CUDA stream, and the host runs on.
"""


class OpenCall(NamedTuple):
    """A call that some of its ranks have yet to make."""

    key: str
    description: Description
    site: str
    # False if the call disagrees with an earlier one.
    arrived: bool


class Wait(NamedTuple):
    """An open call that has to be matched for the job to end well."""

    key: str
    text: str
    # The ranks that make the call. With ``any_peer``, one of them is enough.
    peers: list[int]
    any_peer: bool
    on_gpu: bool
    blocks: Blocks
    # What it blocks if the rank's threads that have made no call so far never make one.
    may_block: Blocks = "nothing"


class Status(NamedTuple):
    """``beat`` rises for as long as the rank is alive and watching. ``state`` is its line in a report."""

    beat: int
    state: str
    left: bool
    calls: list[OpenCall]
    waits: list[Wait]

    def call(self, key: str) -> OpenCall | None:
        return next((call for call in self.calls if call.key == key), None)


UNKNOWN = Status(0, "is not watched", False, [], [])


def parse_status(text: bytes) -> Status:
    beat, state, left, calls, waits = json.loads(text)
    calls = [OpenCall(key, parse_description(fields), *rest) for key, fields, *rest in calls]
    return Status(beat, state, left, calls, [Wait(*wait) for wait in waits])


def parse_description(fields: list[Any]) -> Description:
    name, terms, details = fields
    # A term with a value for each tensor is a tuple, which JSON has turned into a list.
    return Description(name, {k: tuple(v) if isinstance(v, list) else v for k, v in terms.items()}, details)
