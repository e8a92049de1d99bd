"""Tells a library's own function from one that has taken its place."""

from typing import Any


def module_of(function: Any) -> str:
    """The name of the module that defines it, or "". A wrapper can copy `__module__`, but not globals."""
    return getattr(function, "__globals__", {}).get("__name__", "")
