"""What `trace` gives: the entries, and the tables that are made of them."""

from __future__ import annotations

import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

from .._faults import format_ranks
from .entry import Entry, Event
from .timeline import chrome_trace
from .traffic import Traffic


class Peak(NamedTuple):
    bytes: int
    site: str


class Record(Sequence[Entry]):
    """The entries of a trace, in the order of the calls."""

    def __init__(self, events: Sequence[Event], peaks: Mapping[int, Peak]) -> None:
        self._events = events
        self._peaks = peaks

    def __len__(self) -> int:
        return len(self._events)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        if isinstance(index, slice):
            return [event.entry for event in self._events[index]]
        return self._events[index].entry

    def __repr__(self) -> str:
        return repr(self[:])

    @property
    def peak_memory(self) -> list[int] | None:
        """Each rank's peak of bytes in live tensors, in rank order. None if memory was not counted."""
        return [self._peaks[rank].bytes for rank in sorted(self._peaks)] or None

    @property
    def peak_sites(self) -> list[str] | None:
        """The ``file:line`` at which each rank first reached its `peak_memory`."""
        return [self._peaks[rank].site for rank in sorted(self._peaks)] or None

    def traffic(self) -> list[Traffic]:
        """The bytes that each rank sends, for each operation, group and line, if collectives use a ring."""
        rows: dict[tuple[object, ...], tuple[Entry, dict[int, int]]] = {}
        for entry, channel, sent, *_ in self._events:
            _, totals = rows.setdefault((entry.operation, channel, entry.site), (entry, {}))
            totals[entry.rank] = totals.get(entry.rank, 0) + sent
        return [
            Traffic(e.operation, e.group, e.site, dict(sorted(sent.items()))) for e, sent in rows.values()
        ]

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Save the calls in Chrome's trace format, with a track for each rank, to open in Perfetto."""
        Path(path).write_text(json.dumps(chrome_trace(self._events)), encoding="utf-8")

    def summary(self, *, traffic: bool = False) -> str:
        """A table with a row for each distinct call. Ranks that made it equally often share the row.

        A table of the `traffic` follows if asked for, and one of the peaks of memory if they were counted.
        """
        tables = [self._calls_table() if self._events else "no collectives"]
        if traffic and self._events:
            tables.append(self._traffic_table())
        if self._peaks:
            tables.append(self._memory_table())
        return "\n\n".join(tables)

    def _calls_table(self) -> str:
        callers: dict[tuple[Any, ...], Counter[int]] = defaultdict(Counter)
        for e, *_ in self._events:
            callers[e.operation, len(e.group), e.shape, e.dtype, e.bytes, e.site][e.rank] += 1
        rows = [("operation", "ranks", "group size", "shape", "dtype", "calls/rank", "bytes/rank", "site")]
        for (operation, size, shape, dtype, nbytes, site), counts in callers.items():
            tensor = ("-", "-") if shape is None else (str(list(shape)), str(dtype).removeprefix("torch."))
            for calls, ranks in _ranks_by_value(counts):
                rows.append((operation, ranks, str(size), *tensor, str(calls), f"{calls * nbytes:,}", site))
        return _table(rows)

    def _traffic_table(self) -> str:
        # Groups of one size from one line, such as those along a dimension of a mesh, share a row.
        senders: dict[tuple[str, int, str], Counter[int]] = defaultdict(Counter)
        for operation, group, site, sent in self.traffic():
            senders[operation, len(group), site].update(sent)
        rows = [("operation", "ranks", "group size", "bytes sent/rank", "site")]
        for (operation, size, site), totals in senders.items():
            rows += [(operation, ranks, str(size), f"{n:,}", site) for n, ranks in _ranks_by_value(totals)]
        return _table(rows)

    def _memory_table(self) -> str:
        rows = [("ranks", "peak bytes in tensors", "site")]
        rows += [(ranks, f"{peak.bytes:,}", peak.site) for peak, ranks in _ranks_by_value(self._peaks)]
        return _table(rows)


def _ranks_by_value(values: Mapping[int, Any]) -> list[tuple[Any, str]]:
    """Each distinct value, from the least, with the ranks that have it."""
    ranks = defaultdict(list)
    for rank, value in values.items():
        ranks[value].append(rank)
    return [(value, format_ranks(ranks[value]).partition(" ")[2]) for value in sorted(ranks)]


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
