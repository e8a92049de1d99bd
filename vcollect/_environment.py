"""Reads the environment variables that every call has to look at."""

import os


def variable(name: bytes) -> str | None:
    """`os.environ.get`, which raises and catches a KeyError for an unset name: a tenth of a small call."""
    try:
        value = os.environ._data.get(name)  # type: ignore[attr-defined]
    except AttributeError:  # another mapping stands in for os.environ
        return os.environ.get(name.decode())
    return None if value is None else os.fsdecode(value)
