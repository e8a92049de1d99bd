"""What a trace keeps of one call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .._agreement import Channel


@dataclass(frozen=True, slots=True)
class Entry:
    """One call by one rank. `trace` describes the fields."""

    rank: int
    operation: str
    group: tuple[int, ...]
    shape: tuple[int, ...] | None
    dtype: torch.dtype | None
    bytes: int
    site: str


class Event(NamedTuple):
    """An entry, with what its traffic and its place in a timeline follow from."""

    entry: Entry
    channel: Channel
    sent: int
    # Tells calls apart. For a receive, `partner` gives that of its send once the two have met.
    serial: int
    partner: list[int]
