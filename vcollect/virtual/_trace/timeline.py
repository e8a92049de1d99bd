"""A trace in Chrome's event format. Its time axis counts steps, since a virtual run has no real times."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .._agreement import Channel
from .entry import Event

# The format counts microseconds, so a viewer shows a step as a millisecond.
_STEP = 1000


def chrome_trace(events: Sequence[Event]) -> dict[str, Any]:
    ranks = sorted({event.entry.rank for event in events})
    shown: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 0, "args": {"name": "ranks"}}]
    for rank in ranks:
        track = {"ph": "M", "pid": 0, "tid": rank + 1}  # Perfetto takes thread 0 for the idle one
        shown.append(track | {"name": "thread_name", "args": {"name": f"rank {rank}"}})
        shown.append(track | {"name": "thread_sort_index", "args": {"sort_index": rank}})
    steps: Counter[int] = Counter()
    for meeting in _meetings(events):
        step = max(steps[event.entry.rank] for event in meeting)
        for entry, channel, sent, *_ in meeting:
            steps[entry.rank] = step + 1
            details = {
                "group": channel.label,
                "shape": entry.shape,
                "dtype": entry.dtype and str(entry.dtype).removeprefix("torch."),
                "bytes": entry.bytes,
                "bytes sent": sent,
                "site": entry.site,
            }
            place = {"ph": "X", "pid": 0, "tid": entry.rank + 1, "ts": step * _STEP, "dur": _STEP}
            shown.append(place | {"name": entry.operation, "args": details})
    return {"traceEvents": shown}


def _meetings(events: Sequence[Event]) -> Iterator[list[Event]]:
    """The calls of each collective or message, when the last is made. Those that lack one come last."""
    made: Counter[tuple[Channel, int]] = Counter()
    incomplete: dict[object, list[Event]] = {}
    for event in events:
        key: object
        if event.entry.operation in ("send", "recv"):
            key, size = (*event.partner, event.serial)[0], 2
        else:
            made[event.channel, event.entry.rank] += 1
            key, size = (event.channel, made[event.channel, event.entry.rank]), len(event.channel.members)
        incomplete.setdefault(key, []).append(event)
        if len(incomplete[key]) == size:
            yield incomplete.pop(key)
    yield from incomplete.values()
