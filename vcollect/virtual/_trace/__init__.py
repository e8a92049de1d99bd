"""Records the collectives, sends and receives that virtual ranks call, and their peaks of memory."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from .. import _torch_internals
from .._call import Call
from .._faults import UNKNOWN_SITE
from .._scheduler import owning_rank
from .entry import Entry, Event
from .record import Peak, Record
from .traffic import bytes_sent

__all__ = ["counting_memory", "note", "trace"]


class _OpenTrace(NamedTuple):
    events: list[Event]
    peaks: dict[int, Peak]
    memory: bool


# Ranks start from the caller's context, so a trace around a run sees them all, and one in a rank only that.
_open_traces: ContextVar[tuple[_OpenTrace, ...]] = ContextVar("open_traces", default=())


@contextlib.contextmanager
def trace(memory: bool = False) -> Iterator[Record]:
    """Record every collective, send and receive of the virtual runs in the ``with`` block.

    Inside a rank, it records the calls of that rank alone. Traces may nest.

    Args:
        memory: Whether to count each rank's tensors too, for ``peak_memory``. Runs on fake tensors always do.

    Yields:
        A sequence with one immutable entry per rank and call, in the order of the calls. Its ``summary()``
        returns a table as a string, ``traffic()`` the bytes that each rank sends, and
        ``export_chrome_trace(path)`` saves it for Perfetto. An entry has these fields:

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
    if not isinstance(memory, bool):
        raise TypeError(f"memory is {memory!r}, expected True or False")
    opened = _OpenTrace([], {}, memory)
    token = _open_traces.set((*_open_traces.get(), opened))
    try:
        with _counting_for([opened]):
            yield Record(opened.events, opened.peaks)
    finally:
        _open_traces.reset(token)


def note(call: Call, rank_in_group: int) -> None:
    """Add a call to the open traces, if there are any."""
    if traces := _open_traces.get():
        share, members = call.share, call.channel.members
        tensors = share.subject or share.inputs or share.outputs
        shape, dtype = (tuple(tensors[0].shape), tensors[0].dtype) if tensors else (None, None)
        size = sum(tensor.nbytes for tensor in tensors)
        entry = Entry(call.rank.index, share.name, members, shape, dtype, size, call.site)
        event = Event(
            entry, call.channel, bytes_sent(share, rank_in_group, len(members)), call.serial, call.partner
        )
        for each in traces:
            each.events.append(event)


def counting_memory() -> contextlib.AbstractContextManager[None]:
    """Surrounds the program of a rank, for the traces that the caller has opened."""
    return _counting_for(_open_traces.get(), whole_run=True)


@contextlib.contextmanager
def _counting_for(traces: Sequence[_OpenTrace], *, whole_run: bool = False) -> Iterator[None]:
    rank = owning_rank()
    fake = _torch_internals.tensors_are_fake()  # then the meter also answers for ``torch.cuda``'s statistics
    traces = [each for each in traces if each.memory or fake]
    if rank is None or not (traces or fake):
        yield
        return
    for each in traces:
        if whole_run and len(each.peaks) < len(rank.peers):  # a failed run may never start some ranks
            each.peaks.update({p.index: Peak(0, UNKNOWN_SITE) for p in rank.peers} | each.peaks)
    meter = _torch_internals.MemoryMeter()
    try:
        with meter:
            yield
    finally:
        peak = Peak(meter.level().peak, meter.level().site)
        for each in traces:
            each.peaks[rank.index] = max(each.peaks.get(rank.index, peak), peak)
