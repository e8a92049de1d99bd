"""Gives each rank its own import of some packages, by swapping their entries in ``sys.modules``."""

from __future__ import annotations

import contextlib
import importlib.abc
import logging
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from .. import _torch_internals
from .._scheduler import owning_rank
from .._slot import Slot
from .failed_imports import failed_imports_explained
from .installed import installed
from .native import keep_native_modules
from .reach import packages_used_by
from .repeated_imports import RepeatedImports
from .rule import ALWAYS_SHARED, PackageRule, is_source, places_of, top_level

# A rank's entries in each of the tables that are keyed by the name of a module.
Entries = list[dict[str, Any]]


class Script(NamedTuple):
    """The folder that a script imports its own modules from, and its package if it is run with ``-m``."""

    folder: Path
    package: str | None


class Copies(importlib.abc.MetaPathFinder):
    """The packages that ``rule`` isolates, those that refer to one, and a script's own modules.

    Only one rank runs at a time, so what has been imported during a turn is sorted out when the turn ends.
    As a finder this finds nothing, and only learns that something is being imported.
    """

    def __init__(self, rule: PackageRule, script: Script | None = None, *, at_once: bool = False) -> None:
        """Without ``script`` or ``at_once``, nothing happens until a rank imports a module that is new."""
        self._rule = rule
        self._script = script
        self._at_once = at_once or script is not None
        self._copied = {"__main__", script.package or "__main__"} if script else set()
        self._libraries: set[str] = set()  # those of the copied packages that are not the script's own
        self._shared: set[str] = set()
        self._submodules: set[str] = set()  # modules that are copied although their package is shared
        self._tables: list[dict[str, Any]] = []  # none until there is a need
        self._installed: Entries = []
        self._sizes: list[int] = []
        self._imported: list[str] = []
        self._repeated = RepeatedImports()
        self._undo = contextlib.ExitStack()

    def slot(self) -> Slot:
        return Slot(self._read, self._write, lambda callers, rank: [])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds the run. The caller has its own modules back afterwards."""
        with self._undo:
            if self._at_once:
                self._begin()
            sys.meta_path.insert(0, self)
            self._undo.callback(sys.meta_path.remove, self)
            yield

    def is_copied(self, module: str) -> bool:
        """Whether each rank has its own copy of a module that has been imported, or is being."""
        package = top_level(module)
        if package not in self._copied and package not in self._shared and package in sys.modules:
            if self._is_scripts_own(package):
                self._copied.add(package)
            elif self._rule.isolates(package):
                self._copied.add(package)
                self._libraries.add(package)
        return package in self._copied or module in self._submodules

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        # Nothing here may import from outside the standard library, since that would come back here.
        if top_level(name) not in ALWAYS_SHARED:
            if not self._tables and owning_rank() is not None:
                self._begin()
            if self._tables:
                self._imported.append(name)
        return None

    def _begin(self) -> None:
        """Set aside the caller's own imports of isolated packages, so that ranks import theirs."""
        # A rank can hand over halfway through an import, so the lock that it holds has to go with it.
        locks, loggers = _torch_internals.import_locks(), logging.root.manager.loggerDict
        self._tables = [sys.modules, locks, loggers]
        callers = [dict(table) for table in self._tables]
        for package in set(map(top_level, callers[0])) - self._copied:
            if self._rule.isolates(package):
                self._copied.add(package)
                self._libraries.add(package)
            else:
                self._shared.add(package)
        self._find_entries()
        self._write([])
        self._undo.enter_context(self._repeated.made_cheap())
        self._undo.enter_context(failed_imports_explained(self._libraries.__contains__, set(callers[0])))
        self._undo.enter_context(_torch_internals.repeatable_decompositions(self.is_copied))
        self._undo.callback(lambda: self._write([self._own_part(table) for table in callers]))

    def _is_scripts_own(self, package: str) -> bool:
        if self._script is None or self._rule.exempts(package):
            return False
        places = places_of(package)
        beside = [Path(place).resolve().parent == self._script.folder for place in places]
        return is_source(places) or (bool(beside) and all(beside))

    def _sort_imports(self) -> None:
        imported, self._imported = self._imported, []
        imported = [name for name in imported if name in sys.modules and name not in self._submodules]
        shared = {package for package in set(map(top_level, imported)) if not self.is_copied(package)}
        suspects = shared - installed().requirements("torch") if shared and self._libraries else set()
        # A shared module would go on using one rank's copy of what it has imported, for all ranks.
        uses = {
            name: packages_used_by(sys.modules[name])
            for name in imported
            if top_level(name) in suspects and not self._rule.exempts(top_level(name))
        }
        tainted = set(self._libraries)
        while name := next((name for name in uses if uses[name] & tainted), None):
            del uses[name]
            tainted.add(package := top_level(name))
            if package in self._shared:
                self._submodules.add(name)
            else:
                self._copied.add(package)
                self._libraries.add(package)
        self._shared |= shared - self._copied

    def _read(self) -> Entries:
        if self._imported or (self._tables and self._sizes != list(map(len, self._tables))):
            self._sort_imports()
            self._find_entries()
        elif self._tables:  # an entry can have been replaced, as that of ``__main__`` is
            self._installed = [
                {name: table[name] for name in own if name in table}
                for table, own in zip(self._tables, self._installed, strict=True)
            ]
        return self._installed

    def _find_entries(self) -> None:
        self._installed = [self._own_part(table) for table in self._tables]
        self._sizes = list(map(len, self._tables))
        keep_native_modules(self._installed[0])

    def _own_part(self, table: dict[str, Any]) -> dict[str, Any]:
        names, prefixes = self._copied | self._submodules, tuple(f"{package}." for package in self._copied)
        return {
            name: entry for name, entry in table.copy().items() if name in names or name.startswith(prefixes)
        }

    def _write(self, wanted: Entries) -> None:
        if not self._tables:
            return
        if self._script and self._libraries:
            self._repeated.hide_from_collector(is_first_turn=not wanted)
        wanted = wanted or [{} for _ in self._tables]
        for table, old, new in zip(self._tables, self._installed, wanted, strict=True):
            for name in old.keys() - new.keys():
                table.pop(name, None)
            table.update(new)
        for name in self._submodules:  # `from package import module` looks in the package first
            parent, _, child = name.rpartition(".")
            namespace = getattr(sys.modules.get(parent), "__dict__", {})
            namespace.pop(child, None)
            if name in sys.modules:
                namespace[child] = sys.modules[name]
        self._installed, self._sizes = wanted, list(map(len, self._tables))
