"""Hands a native module that is already loaded to each further copy of its package."""

from __future__ import annotations

import importlib.abc
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import Any


class _LoadedNativeModules(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Many native modules fail if they are initialised twice in a process, so this lasts as long as that.

    Leaving them in ``sys.modules`` would not do: Python would then not bind them in the new parent package.
    """

    def __init__(self) -> None:
        # For each native module, its entry in ``sys.modules`` and those of the submodules that it creates.
        self.entries: dict[str, dict[str, ModuleType]] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self.entries:
            return None
        return ModuleSpec(name, self, origin=self.entries[name][name].__file__)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules.update(self.entries[module.__name__])  # an import returns what it finds there


_loaded = _LoadedNativeModules()


def keep_native_modules(modules: Mapping[str, Any]) -> None:
    """Let later imports reuse the native ones among ``modules``, which are about to leave ``sys.modules``."""
    for name, module in modules.items():
        loader = getattr(module, "__dict__", {}).get("__loader__")
        if isinstance(loader, ExtensionFileLoader) and name not in _loaded.entries:
            family = (other for other in modules if f"{other}.".startswith(f"{name}."))
            _loaded.entries[name] = {other: modules[other] for other in family}
    if _loaded.entries and _loaded not in sys.meta_path:
        sys.meta_path.insert(0, _loaded)
