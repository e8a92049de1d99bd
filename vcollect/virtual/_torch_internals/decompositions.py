"""Lets each copy of a package register the same decompositions, as torchao does when it is imported."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .names import private, require


@contextlib.contextmanager
def repeatable_decompositions(is_copied: Callable[[str], bool]) -> Iterator[None]:
    """Torch refuses a second entry for an operator. Here the first one stays, until the run ends."""
    add = require(private._decomp, "_add_op_to_registry")

    def add_once(registry: dict[Any, Any], op: Any, fn: Callable[..., Any]) -> None:
        if not is_copied(getattr(fn, "__module__", None) or ""):
            add(registry, op, fn)
            return
        entries: dict[Any, Any] = {}
        add(entries, op, fn)
        for overload in entries.keys() - registry.keys():
            registry[overload] = fn
            undo.callback(registry.pop, overload, None)

    with contextlib.ExitStack() as undo:
        undo.callback(setattr, private._decomp, "_add_op_to_registry", add)
        private._decomp._add_op_to_registry = add_once
        yield
