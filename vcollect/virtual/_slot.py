"""How to read and write one piece of process-wide state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Slot(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]
    # From the caller's value and a rank to the value that the rank starts with.
    initial: Callable[[Any, int], Any] = lambda callers, rank: callers
    # Whether equal values are interchangeable, so that a write can be skipped.
    comparable: bool = False


def attributes(owner: object, *names: str) -> Slot:
    """A slot for the bindings of some attributes of a module or an object, as a dictionary."""
    namespace = vars(owner)
    return Slot(lambda: {name: namespace[name] for name in names}, namespace.update)
