"""Decides which packages can hold the state of one rank, so that ranks must not share them."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from .installed import holds_installed_code, installed

# pytest tells outcomes by the classes of exceptions, and NumPy refuses to be imported twice.
ALWAYS_SHARED = frozenset(
    {"torch", "torchgen", "functorch", "vcollect", "pytest_vcollect", "pytest", "_pytest", "numpy"}
    | sys.stdlib_module_names
)
_NOT_CODE = ("tests", "__pycache__", "include")


class PackageRule:
    """The rule that docs/virtual-ranks.md states, with the user's additions and exemptions.

    A package is named by its top-level import name, and has been imported when it is asked about.
    """

    def __init__(self, isolate: Collection[str] = (), share: Collection[str] = ()) -> None:
        for option, names in (("isolate", isolate), ("share", share)):
            if isinstance(names, str) or not isinstance(names, Collection):
                raise TypeError(f"{option} is {names!r}, expected a list of names of packages")
            for name in names:
                if not (isinstance(name, str) and name.isidentifier()):
                    raise ValueError(
                        f"{option} names {name!r}, expected the import name of a top-level package"
                    )
        for name in isolate:
            if name in ALWAYS_SHARED:
                raise ValueError(f"isolate names {name!r}, which ranks always share")
            if name in share:
                raise ValueError(f"isolate and share both name {name!r}")
            if name not in sys.modules and importlib.util.find_spec(name) is None:
                raise ValueError(f"isolate names {name!r}, which cannot be imported")
        self._isolate, self._share = frozenset(isolate), frozenset(share)

    def exempts(self, package: str) -> bool:
        return package in ALWAYS_SHARED or package in self._share

    def isolates(self, package: str) -> bool:
        if self.exempts(package):
            return False
        return package in self._isolate or _holds_rank_state(package, places_of(package))

    def imported(self) -> set[str]:
        """The isolated packages that are in ``sys.modules``."""
        packages = {name for name in sys.modules.copy() if "." not in name} - ALWAYS_SHARED
        return set(filter(self.isolates, packages))


def top_level(name: str) -> str:
    return name.partition(".")[0]


def places_of(package: str) -> tuple[str, ...]:
    """The folders of an imported package, or the file of a plain module."""
    # Not ``getattr``, which makes a lazy module import things.
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    return tuple(namespace.get("__path__") or filter(None, [namespace.get("__file__")]))


def may_import(package: str, other: str) -> bool:
    """Whether one imported package requires another, or has a statement that imports it."""
    return other in installed().requirements(package) or _imports(places_of(package), other)


@functools.lru_cache(maxsize=1024)
def _imports(places: tuple[str, ...], package: str) -> bool:
    statements = f"import {package}".encode(), f"from {package}".encode()
    return any(statement in source for source in _sources(places) for statement in statements)


@functools.lru_cache(maxsize=1024)
def is_source(places: tuple[str, ...]) -> bool:
    """Whether a package comes from a folder of source files, as an editable install does too."""
    return bool(places) and not any(holds_installed_code(Path(place).resolve().parent) for place in places)


@functools.lru_cache(maxsize=1024)
def _holds_rank_state(package: str, places: tuple[str, ...]) -> bool:
    # An underscore marks `__main__`, and the hooks that installers leave in an environment.
    if not places or _is_native(places[0]) or package.startswith("_") or package in ("test", "tests"):
        return False
    if is_source(places) and not Path(places[0]).is_dir():  # the caller's own file, such as a test's helper
        return False
    index = installed()
    if package in index.requirements("torch"):
        return False
    if "torch" in index.requirements(package):
        return True
    # Many packages work with torch and do not require it. Of those, transformers asks for its rank. datasets
    # does not, and could not be imported twice.
    imports_torch = asks_for_rank = has_rank = False
    for source in _sources(places):
        imports_torch = imports_torch or b"import torch" in source or b"from torch" in source
        asks_for_rank = asks_for_rank or _asks_for_rank(source)
        has_rank = has_rank or bool(b"rank" in source and re.search(rb"[.\"']rank\b", source))
        if imports_torch and asks_for_rank:
            return True
    if imports_torch or not (asks_for_rank or has_rank) or any(map(_is_native, _files(places))):
        return False
    # lightning_utilities keeps the rank for Lightning, though it knows nothing of torch.
    return asks_for_rank or any("torch" in index.requirements(user) for user in index.dependents(package))


def _asks_for_rank(source: bytes) -> bool:
    if (
        b"RANK" in source
        and re.search(rb"[\"'](LOCAL_)?RANK[\"']", source)
        and re.search(rb"environ\b|getenv", source)
    ):
        return True
    return b"torch" in source and (b"get_rank(" in source or b"get_local_rank(" in source)


def _is_native(file: str) -> bool:
    return file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))


def _sources(places: tuple[str, ...]) -> Iterator[bytes]:
    for file in _files(places):
        if file.endswith(".py"):
            with contextlib.suppress(OSError):  # inside a zip file, for example
                yield Path(file).read_bytes()


def _files(places: tuple[str, ...]) -> Iterator[str]:
    for place in places:
        yield place
        for folder, folders, names in os.walk(place):
            # The rest are data or tests, which can be most of the files.
            folders[:] = [name for name in folders if name.isidentifier() and name not in _NOT_CODE]
            yield from (f"{folder}/{name}" for name in names)
