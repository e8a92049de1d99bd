"""Sends what each rank prints to the console, with or without a prefix, and to the rank's log file."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ._scheduler import Rank, owning_rank
from ._slot import patched

# A carriage return ends a line too, so that a progress bar keeps its prefix.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Route(NamedTuple):
    """Where one stream of one rank goes. Only the lines on the console get the prefix."""

    console: bool = True
    prefix: str = ""
    log_file: str | None = None


@contextlib.contextmanager
def routed_output(name: str, routes: Sequence[Route]) -> Iterator[None]:
    """Replace ``sys.stdout`` or ``sys.stderr``, as ``name`` says. ``routes`` has an entry for each rank."""
    with contextlib.ExitStack() as undo:
        if any(route != Route() for route in routes):
            logs = {
                rank: undo.enter_context(_open_log(route.log_file))
                for rank, route in enumerate(routes)
                if route.log_file is not None
            }
            undo.enter_context(patched(sys, **{name: _Routed(getattr(sys, name), routes, logs)}))
        yield


def _open_log(path: str) -> TextIO:
    # Line by line, so that `tail -f` can follow it.
    return Path(path).open("w", buffering=1, encoding="utf-8", errors="backslashreplace")


class _Routed:
    """One stream for all ranks: a shared logger keeps the stream of the rank that set it up."""

    def __init__(self, console: TextIO, routes: Sequence[Route], logs: dict[int, TextIO]) -> None:
        self._console = console
        self._routes = routes
        self._logs = logs
        self._mid_line = False
        self._writer: Rank | None = None

    def write(self, text: str) -> int:
        rank = owning_rank()
        route = Route() if rank is None else self._routes[rank.index]
        if rank is not None and rank.index in self._logs:
            self._logs[rank.index].write(text)
        for line in _LINE.findall(text) if route.console else ():
            if self._mid_line and rank is not self._writer:
                self._console.write("\n")
                self._mid_line = False
            self._console.write(line if self._mid_line or line == "\r" else route.prefix + line)
            self._mid_line, self._writer = not line.endswith(("\r", "\n")), rank
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._console, name)
