"""Makes a package's later imports much cheaper than its first, since ranks import one after the other."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import importlib.metadata
import pickle
import sys
from collections.abc import Callable, Hashable, Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from .._slot import patched, shadowed

# By module, a slow function whose result depends only on the installed files. This one reads all the source
# files of transformers, which is three quarters of that package's import.
_SAME_FOR_ALL_RANKS = {"transformers.utils.import_utils": "define_import_structure"}

# New objects between garbage collections during an import, which makes many objects and little garbage.
_COLLECTION_THRESHOLD = 200_000


class RepeatedImports:
    """Remembers, for one run, the steps of an import that come out the same on every rank."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._imports = 0  # how many installed modules are being executed
        self._thresholds = gc.get_threshold()
        self._frozen = False

    @contextlib.contextmanager
    def made_cheap(self) -> Iterator[None]:
        queries = {name: getattr(importlib.metadata, name) for name in ("version", "packages_distributions")}
        compiled = functools.cache(
            functools.partial(compile, filename="<string>", mode="exec", dont_inherit=True)
        )
        with (
            shadowed(SourceFileLoader, "get_code", self._loading_once(SourceFileLoader.get_code)),
            shadowed(SourceFileLoader, "exec_module", self._executing(SourceFileLoader.exec_module)),
            # A dataclass's methods are compiled from text.
            shadowed(dataclasses, "exec", lambda text, *namespaces: exec(compiled(text), *namespaces)),
            patched(Path, rglob=self._listing_once(Path.rglob)),
            patched(importlib.metadata, **{name: self._remembering(each) for name, each in queries.items()}),
        ):
            try:
                yield
            finally:
                self._results.clear()
                if self._imports:  # a rank is stuck in an import
                    gc.set_threshold(*self._thresholds)
                self.hide_from_collector(is_first_turn=False)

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

    def _loading_once(self, get_code: Callable[..., Any]) -> Callable[..., Any]:
        def get_code_once(loader: SourceFileLoader, name: str) -> Any:
            load = functools.partial(get_code, loader, name)
            return self._once(loader.path, load) if _is_installed(loader.path) else load()

        return get_code_once

    def _executing(self, exec_module: Callable[..., None]) -> Callable[..., None]:
        def execute(loader: SourceFileLoader, module: ModuleType) -> None:
            with self._importing() if _is_installed(loader.path) else contextlib.nullcontext():
                exec_module(loader, module)
            if (name := _SAME_FOR_ALL_RANKS.get(loader.name, "")) in vars(module):
                setattr(module, name, self._remembering(vars(module)[name]))

        return execute

    def _listing_once(self, rglob: Callable[..., Iterator[Path]]) -> Callable[..., Iterator[Path]]:
        def rglob_once(folder: Path, pattern: str, **options: Any) -> Iterator[Path]:
            if options or not (self._imports and _is_installed(str(folder))):
                return rglob(folder, pattern, **options)
            return iter(self._once((folder, pattern), lambda: list(rglob(folder, pattern))))

        return rglob_once

    def _remembering(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """During imports, ``function`` is called once for each choice of arguments. Each call gets a copy."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not self._imports:
                return function(*args, **kwargs)
            key = function.__name__, args, *kwargs.items(), *sys.path
            return pickle.loads(self._once(key, lambda: pickle.dumps(function(*args, **kwargs))))

        return call

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._results:
            self._results[key] = compute()
        return self._results[key]

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        if not self._imports:
            self._thresholds = gc.get_threshold()
            gc.set_threshold(self._thresholds[0] and _COLLECTION_THRESHOLD)  # zero means never
        self._imports += 1
        try:
            yield
        finally:
            self._imports -= 1
            if not self._imports:
                gc.set_threshold(*self._thresholds)


def _is_installed(path: str) -> bool:
    """Whether a file is among the installed packages, which a program does not change as it runs."""
    return "/site-packages/" in path or "/dist-packages/" in path
