"""The C++ table from names to groups, through which functional collectives find theirs.

It is swapped at each hand-over, like torch's tables in Python. Torch can also keep one for each thread, but
it never frees those, so every rank of every run would leave one behind.
"""

from __future__ import annotations

from typing import Any

from .._slot import Slot
from .identity import Identity
from .names import c10d, private


def group_names_slot() -> Slot:
    """It has to be written before torch's tables in Python, which tell it what to take out."""
    return Slot(_read, _write, lambda callers, rank: {})


def register(name: str, group: Any) -> None:
    native = private._C._distributed_c10d
    native._unregister_process_group(name)  # a group that was never destroyed leaves its name behind
    native._register_process_group(name, group)


def unregister_own(identity: Identity, original: Any) -> None:
    """In place of clearing the whole table, which can have entries that the caller has made by hand."""
    while identity.group_names:
        private._C._distributed_c10d._unregister_process_group(identity.group_names.pop())


def _read() -> dict[Any, str]:
    return dict(c10d._world.pg_names)


def _write(names: dict[Any, str]) -> None:
    for name in _read().values():
        private._C._distributed_c10d._unregister_process_group(name)
    for group, name in names.items():
        register(name, group)
