"""Decides which packages can hold the state of one rank, so that ranks must not share them."""

from __future__ import annotations

import functools
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from .installed import Installed, holds_installed_code, installed

# pytest tells outcomes by the classes of exceptions, and NumPy refuses to be imported twice.
ALWAYS_SHARED = frozenset(
    {"torch", "vcollect", "pytest_vcollect", "pytest", "_pytest", "numpy", *sys.stdlib_module_names}
)

_IMPORTS_TORCH = re.compile(rb"import torch\b|from torch\b")
_ASKS_FOR_RANK = re.compile(rb"get_rank\(|get_local_rank\(|RANK[\"']")
_IS_TOLD_RANK = re.compile(rb"\.rank\b")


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


def top_level(name: str) -> str:
    return name.partition(".")[0]


def places_of(package: str) -> tuple[str, ...]:
    """The folders of an imported package, or the file of a plain module."""
    # Not ``getattr``, which makes a lazy module import things.
    namespace = getattr(sys.modules.get(package), "__dict__", {})
    return tuple(namespace.get("__path__") or filter(None, [namespace.get("__file__")]))


@functools.lru_cache(maxsize=1024)
def is_source(places: tuple[str, ...]) -> bool:
    """Whether a package comes from a folder of source files, as an editable install does too."""
    return bool(places) and not any(holds_installed_code(Path(place).resolve().parent) for place in places)


@functools.lru_cache(maxsize=1024)
def _holds_rank_state(package: str, places: tuple[str, ...]) -> bool:
    if not places or _is_native(places[0]) or package == "__main__":
        return False
    index = installed()
    if not index.has_metadata(package):
        if is_source(places):  # a checkout of a library, unless it is a single file such as a test's helper
            return Path(places[0]).is_dir() and _mentions(places, _ASKS_FOR_RANK)
        return _mentions(places, _IMPORTS_TORCH) or _mentions(places, _ASKS_FOR_RANK)
    if package in index.requirements("torch"):
        return False
    if "torch" in index.requirements(package):
        return True
    if index.has_torch_as_extra(package):
        # transformers does, and datasets does not. The latter could not be imported twice.
        return _mentions(places, _ASKS_FOR_RANK)
    return _keeps_rank_for_another(package, places, index)


def _keeps_rank_for_another(package: str, places: tuple[str, ...], index: Installed) -> bool:
    """As lightning_utilities does for Lightning, though it knows nothing of torch."""
    return (
        any("torch" in index.requirements(dependent) for dependent in index.dependents(package))
        and not any(map(_is_native, _files(places)))
        and (_mentions(places, _IS_TOLD_RANK) or _mentions(places, _ASKS_FOR_RANK))
    )


def _is_native(file: str) -> bool:
    return file.endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))


def _mentions(places: tuple[str, ...], pattern: re.Pattern[bytes]) -> bool:
    sources = (Path(file) for file in _files(places) if file.endswith(".py"))
    return any(source.is_file() and pattern.search(source.read_bytes()) for source in sources)


def _files(places: tuple[str, ...]) -> Iterator[str]:
    for place in places:
        yield place
        for folder, _, names in os.walk(place):
            yield from (f"{folder}/{name}" for name in names)
