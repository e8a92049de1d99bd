"""Starts each line that a rank prints with the rank's number."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from ._scheduler import Rank, current_rank
from ._slot import patched

# A carriage return ends a line too, so that a progress bar keeps its prefix.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


@contextlib.contextmanager
def prefixed_output() -> Iterator[None]:
    with patched(sys, stdout=_Prefixed(sys.stdout), stderr=_Prefixed(sys.stderr)):
        yield


class _Prefixed:
    """One stream for all ranks: a shared logger keeps the stream of the rank that set it up."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._mid_line = False
        self._writer: Rank | None = None

    def write(self, text: str) -> int:
        rank = current_rank()
        for line in _LINE.findall(text):
            if self._mid_line and rank is not self._writer:
                self._stream.write("\n")
                self._mid_line = False
            prefix = "" if self._mid_line or rank is None or line == "\r" else f"[rank{rank.index}]: "
            self._stream.write(prefix + line)
            self._mid_line, self._writer = not line.endswith(("\r", "\n")), rank
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
