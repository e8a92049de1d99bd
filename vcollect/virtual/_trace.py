"""Records the collectives, sends and receives that virtual ranks call."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, overload

import torch

from ._faults import format_ranks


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


class Record(Sequence[Entry]):
    """The entries of a trace, in the order of the calls."""

    def __init__(self, entries: list[Entry]) -> None:
        self._entries = entries

    def __len__(self) -> int:
        return len(self._entries)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | Sequence[Entry]:
        return self._entries[index]

    def __repr__(self) -> str:
        return repr(self._entries)

    def summary(self) -> str:
        """A table with a row for each distinct call. Ranks that made it equally often share the row."""
        if not self._entries:
            return "no collectives"
        callers: dict[tuple[Any, ...], Counter[int]] = defaultdict(Counter)
        for e in self._entries:
            callers[e.operation, len(e.group), e.shape, e.dtype, e.bytes, e.site][e.rank] += 1
        rows = [("operation", "ranks", "group size", "shape", "dtype", "calls/rank", "bytes/rank", "site")]
        for (operation, size, shape, dtype, nbytes, site), counts in callers.items():
            tensor = ("-", "-") if shape is None else (str(list(shape)), str(dtype).removeprefix("torch."))
            for calls in sorted(set(counts.values())):
                ranks = format_ranks(rank for rank in counts if counts[rank] == calls).partition(" ")[2]
                rows.append((operation, ranks, str(size), *tensor, str(calls), f"{calls * nbytes:,}", site))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


# Ranks start from the caller's context, so a trace around a run sees them all, and one in a rank only that.
_open_traces: ContextVar[tuple[list[Entry], ...]] = ContextVar("open_traces", default=())


@contextlib.contextmanager
def trace() -> Iterator[Record]:
    """Record every collective, send and receive of the virtual runs in the ``with`` block.

    Inside a rank, it records the calls of that rank alone. Traces may nest.

    Yields:
        A sequence with one immutable entry per rank and call, in the order of the calls. Its ``summary()``
        returns a table as a string. An entry has these fields:

        - ``rank``: the caller's global rank.
        - ``operation``: for example ``"all_reduce"`` or ``"send"``, the same on every torch version.
        - ``group``: the global ranks of the group, as a tuple.
        - ``shape``, ``dtype``: those of the rank's input, or of its output if it only receives. Of a list
          of tensors, those of the first. ``None`` for a barrier.
        - ``bytes``: the size of that tensor, or of the whole list.
        - ``site``: ``file:line`` of the call in the user's code.

    Example:
        >>> with trace() as record:
        ...     _ = run(lambda: dist.all_reduce(torch.ones(3)), 2)
        >>> [(entry.rank, entry.operation, entry.bytes) for entry in record]
        [(0, 'all_reduce', 12), (1, 'all_reduce', 12)]
    """
    entries: list[Entry] = []
    token = _open_traces.set((*_open_traces.get(), entries))
    try:
        yield Record(entries)
    finally:
        _open_traces.reset(token)


def note(
    rank: int, operation: str, group: tuple[int, ...], tensors: Sequence[torch.Tensor], site: str
) -> None:
    """Add a call to the open traces, if there are any."""
    for entries in _open_traces.get():
        shape, dtype = (tuple(tensors[0].shape), tensors[0].dtype) if tensors else (None, None)
        entries.append(Entry(rank, operation, group, shape, dtype, sum(t.nbytes for t in tensors), site))
