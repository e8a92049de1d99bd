"""How to read, write and replace one piece of process-wide state."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def patched(owner: object, **replacements: object) -> Iterator[None]:
    """Rebind attributes of a module, a class or an object for the length of a ``with`` block."""
    originals = {name: vars(owner)[name] for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


@contextlib.contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """As `patched`, for a name that a class may have from its base, or a module from the builtins."""
    with contextlib.ExitStack() as undo:
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, replacement)
        yield
