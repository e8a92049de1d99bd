"""Hooks into Python's import system."""

from __future__ import annotations

import contextlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any


def when_imported(name: str, action: Callable[[ModuleType], None], undo: contextlib.ExitStack) -> None:
    """Call ``action`` with a submodule now, or when it is imported, if that is before ``undo`` closes."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        hook = _AfterImport(name, action)
        sys.meta_path.insert(0, hook)
        undo.callback(sys.meta_path.remove, hook)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls ``action`` with a submodule as soon as that has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None:
            return None

        def execute(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._action(module)

        spec.loader.exec_module = execute
        return spec


def import_locks() -> dict[str, Any]:
    """Python's table of the locks that threads hold while they import, by module name."""
    locks: dict[str, Any] = vars(importlib)["_bootstrap"]._module_locks
    return locks
