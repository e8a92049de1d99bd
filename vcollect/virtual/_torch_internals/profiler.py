"""Lets one rank at a time use torch's profiler."""

from __future__ import annotations

from typing import Any

from .._faults import unsupported
from .identity import Identity


class OneProfiler:
    """The native profiler has one session per process, and crashes if a second thread opens another."""

    def __init__(self) -> None:
        self._rank: int | None = None

    def claim(self, identity: Identity, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rank not in (None, identity.rank):
            raise unsupported(
                f"a profiler on several ranks at once, and rank {self._rank} has one open; profile one rank"
            )
        result = original(*args, **kwargs)
        self._rank = identity.rank
        return result

    def release(self, identity: Identity, original: Any) -> Any:
        if self._rank not in (None, identity.rank):
            raise unsupported(f"stopping the profiler of another rank, here rank {self._rank}")
        self._rank = None
        return original()
