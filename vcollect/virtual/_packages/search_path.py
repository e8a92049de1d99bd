"""Gives each rank of a script its own ``sys.path``."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType

from .._slot import Slot, shadowed

# A rank's list, and how many of the additions for all ranks it has had.
_State = tuple[list[str], int]


class SearchPath:
    """What a shared module adds as it is imported is for all ranks, since only one of them imports it.

    ``is_own`` tells from the name of a module whether each rank has its own copy of it.
    """

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._additions: list[tuple[str, bool]] = []  # each folder, and whether it comes last

    def slot(self) -> Slot:
        return Slot(self._read, self._write, lambda callers, rank: (list(callers[0]), callers[1]))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        exec_module = SourceFileLoader.exec_module

        def execute(loader: SourceFileLoader, module: ModuleType) -> None:
            before = list(sys.path)
            exec_module(loader, module)
            if sys.path != before and not self._is_own(loader.name):
                first_old = next((index for index, folder in enumerate(sys.path) if folder in before), 0)
                self._additions += [(folder, False) for folder in reversed(sys.path[:first_old])]
                self._additions += [(folder, True) for folder in sys.path[first_old:] if folder not in before]

        with shadowed(SourceFileLoader, "exec_module", execute):
            yield

    def _read(self) -> _State:
        return sys.path, len(self._additions)

    def _write(self, wanted: _State) -> None:
        sys.path, taken = wanted
        for folder, is_last in self._additions[taken:]:
            if folder not in sys.path:
                sys.path.insert(len(sys.path) if is_last else 0, folder)
