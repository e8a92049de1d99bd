"""Tells the user about a package that works on its first import in a process, and fails on a later one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from importlib.machinery import SourceFileLoader
from types import ModuleType

from .._scheduler import Rank, owning_rank
from .._slot import shadowed
from .rule import top_level


@contextlib.contextmanager
def failed_imports_explained(is_library: Callable[[str], bool], imported: set[str]) -> Iterator[None]:
    """Surrounds a run.

    Args:
        is_library: Tells whether a package is copied for each rank, and is not the program's own.
        imported: The modules that have been imported without an error so far.
    """
    exec_module = SourceFileLoader.exec_module
    failures: dict[tuple[str, Rank | None], Exception] = {}

    def execute(loader: SourceFileLoader, module: ModuleType) -> None:
        try:
            exec_module(loader, module)
        except Exception as error:
            if loader.name in imported and is_library(top_level(loader.name)):
                failures[loader.name, owning_rank()] = error
            raise
        imported.add(loader.name)
        failures.pop((loader.name, owning_rank()), None)  # a circular import can work at the second try

    with shadowed(SourceFileLoader, "exec_module", execute):
        try:
            yield
        except Exception as error:
            if failures:
                name, _ = next(iter(failures))
                vars(error).setdefault("__notes__", []).append(_explanation(name))
            raise
    if failures:  # the program has caught it, so that rank went on as if the package were not installed
        (name, _), cause = next(iter(failures.items()))
        raise RuntimeError(_explanation(name)) from cause


def _explanation(module: str) -> str:
    package = top_level(module)
    return (
        f"Each virtual rank imports its own copy of {package}, and {module} failed when it was imported "
        f"again. If no result depends on that package's state, use share=[{package!r}] or --share "
        f"{package}. Otherwise use real ranks: vcollect run --real"
    )
