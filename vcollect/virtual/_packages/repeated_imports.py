"""Makes a package's later imports much cheaper than its first, since ranks import one after the other."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.metadata
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from .._slot import patched

# By module, a slow function whose result depends only on the installed files. This one reads all the source
# files of transformers, which is three quarters of that package's import.
_SAME_FOR_ALL_RANKS = {"transformers.utils.import_utils": "define_import_structure"}

# New objects between garbage collections during an import, which makes many objects and little garbage.
_COLLECTION_THRESHOLD = 200_000


class RepeatedImports:
    """Remembers, for one run, the steps of an import that come out the same on every rank."""

    def __init__(self) -> None:
        self._codes: dict[Hashable, CodeType | None] = {}
        self._results: dict[Hashable, bytes] = {}
        self._imports: list[str] = []  # the installed modules that are being executed
        self._thresholds = gc.get_threshold()
        self._frozen = False

    @contextlib.contextmanager
    def made_cheap(self) -> Iterator[None]:
        get_code, exec_module, rglob = SourceFileLoader.get_code, SourceFileLoader.exec_module, Path.rglob
        listing = self._remembering(lambda *args, **kwargs: list(rglob(*args, **kwargs)))

        def get_code_once(loader: SourceFileLoader, name: str) -> CodeType | None:
            if not _is_installed(loader.path):
                return get_code(loader, name)
            if loader.path not in self._codes:
                self._codes[loader.path] = get_code(loader, name)
            return self._codes[loader.path]

        def execute(loader: SourceFileLoader, module: ModuleType) -> None:
            with self._importing(loader.name) if _is_installed(loader.path) else contextlib.nullcontext():
                exec_module(loader, module)
            if (name := _SAME_FOR_ALL_RANKS.get(loader.name, "")) in vars(module):
                setattr(module, name, self._remembering(vars(module)[name]))

        def rglob_once(folder: Path, *args: Any, **kwargs: Any) -> Iterator[Path]:
            is_fixed = self._imports and _is_installed(str(folder))
            return iter(listing(folder, *args, **kwargs)) if is_fixed else rglob(folder, *args, **kwargs)

        queries = {name: getattr(importlib.metadata, name) for name in ("version", "packages_distributions")}
        with contextlib.ExitStack() as undo:
            for name, replacement in (("get_code", get_code_once), ("exec_module", execute)):
                setattr(SourceFileLoader, name, replacement)
                undo.callback(delattr, SourceFileLoader, name)  # it inherits the originals
            undo.enter_context(patched(Path, rglob=rglob_once))
            remembering = {name: self._remembering(query) for name, query in queries.items()}
            undo.enter_context(patched(importlib.metadata, **remembering))
            undo.callback(self._codes.clear)
            undo.callback(self._results.clear)
            undo.callback(self.hide_from_collector, is_first_turn=False)
            yield

    def hide_from_collector(self, *, is_first_turn: bool) -> None:
        """Called before each turn. In a rank's first one, all older objects are shared or of other ranks.

        So the garbage collector can leave them out. Libraries such as Accelerate call it as they start, and
        each call would otherwise go through all of torch and every copy so far.
        """
        if is_first_turn:
            gc.freeze()
        elif self._frozen:
            gc.unfreeze()
        self._frozen = is_first_turn

    @contextlib.contextmanager
    def _importing(self, name: str) -> Iterator[None]:
        if not self._imports:
            self._thresholds = gc.get_threshold()
            gc.set_threshold(_COLLECTION_THRESHOLD)
        self._imports.append(name)
        try:
            yield
        finally:
            self._imports.remove(name)
            if not self._imports:
                gc.set_threshold(*self._thresholds)

    def _remembering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """During imports, ``function`` is called once for each choice of arguments. Each call gets a copy."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._imports:
                return function(*args, **kwargs)
            key = function.__name__, args, *kwargs.items(), *sys.path
            if key not in self._results:
                self._results[key] = pickle.dumps(function(*args, **kwargs))
            return pickle.loads(self._results[key])

        return call


def _is_installed(path: str) -> bool:
    """Whether a file is among the installed packages, which a program does not change as it runs."""
    return "/site-packages/" in path or "/dist-packages/" in path
