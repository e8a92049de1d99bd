"""Gives each rank of a script its own copy of the script's own modules. Installed packages stay shared."""

from __future__ import annotations

import atexit
import contextlib
import importlib.abc
import logging
import os
import sys
import sysconfig
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from . import _torch_internals
from ._scheduler import Rank, current_rank
from ._slot import Slot, patched


class OwnModules(importlib.abc.MetaPathFinder):
    """Watches imports, to learn which modules are the script's.

    Those are the package of the program, and whatever else is first imported during the run from outside
    the standard library and the folders that packages are installed in.

    Nothing that `find_spec` calls may import a module, since that would call it again halfway through.
    ``sysconfig`` and ``Path.glob`` both import on first use, depending on the version of Python.
    """

    def __init__(self, folder: Path, package: str | None) -> None:
        self._package = package
        self._names = {"__main__"}
        self._is_own_folder = {folder: True}
        self._standard_library = Path(sysconfig.get_path("stdlib")).resolve()
        # A rank can hand over halfway through an import, so the lock that it holds has to go with it.
        locks = _torch_internals.import_locks()
        self._tables: list[dict[str, Any]] = [sys.modules, locks, logging.root.manager.loggerDict]
        self._exit_handlers: dict[Rank | None, list[tuple[Any, Any, Any]]] = defaultdict(list)

    def slot(self) -> Slot:
        return Slot(self._read, self._write, lambda callers, rank: [{} for _ in self._tables])

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch imports, and hold back what the modules give to ``atexit``, for `run_exit_handlers`."""
        register_for_process, unregister_for_process = atexit.register, atexit.unregister

        def register(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            rank = current_rank()
            if rank is None or sys._getframe(1).f_globals.get("__name__") not in self._names:
                return register_for_process(handler, *args, **kwargs)
            self._exit_handlers[rank].append((handler, args, kwargs))
            return handler

        def unregister(handler: Callable[..., Any]) -> None:
            unregister_for_process(handler)
            entries = self._exit_handlers[current_rank()]
            entries[:] = [entry for entry in entries if entry[0] != handler]

        sys.meta_path.insert(0, self)
        try:
            with patched(atexit, register=register, unregister=unregister):
                yield
        finally:
            sys.meta_path.remove(self)

    def run_exit_handlers(self) -> None:
        """Call those of this rank, while its groups and modules exist. As at exit, errors are only shown."""
        entries = self._exit_handlers[current_rank()]
        while entries:
            handler, args, kwargs = entries.pop()
            try:
                handler(*args, **kwargs)
            except Exception:
                traceback.print_exc()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name == self._package or name.partition(".")[0] in self._names:
            self._names.add(name)
        elif path is None and name not in sys.modules:
            for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
                # Up to Python 3.11, a finder may have only the older ``find_module``.
                if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                    if self._is_own(spec):
                        self._names.add(name)
                    return spec
        return None

    def _is_own(self, spec: ModuleSpec) -> bool:
        places = spec.submodule_search_locations or (
            [spec.origin] if spec.has_location and spec.origin else []
        )
        folders = [Path(place).resolve().parent for place in places]
        for folder in folders:
            if folder not in self._is_own_folder:
                self._is_own_folder[folder] = not self._holds_installed_code(folder)
        return bool(folders) and all(self._is_own_folder[folder] for folder in folders)

    def _holds_installed_code(self, folder: Path) -> bool:
        return (
            folder.is_relative_to(self._standard_library)
            or not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
            or _holds_package_metadata(folder)  # as after `pip install --target`
        )

    def _read(self) -> list[dict[str, Any]]:
        return [{name: table[name] for name in self._names if name in table} for table in self._tables]

    def _write(self, entries: list[dict[str, Any]]) -> None:
        for table, own in zip(self._tables, entries, strict=True):
            for name in self._names - own.keys():
                table.pop(name, None)
            table.update(own)


def _holds_package_metadata(folder: Path) -> bool:
    try:
        return any(name.endswith(".dist-info") for name in os.listdir(folder))  # noqa: PTH208
    except OSError:  # a zip file on the path, for example
        return False
