"""What the metadata of the installed distributions says, by the names under which they are imported."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import re
import sys
import sysconfig
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_REQUIREMENT = re.compile(r"^Requires-Dist: *([\w.-]+)(.*)", re.MULTILINE)
_TOP_LEVEL_NAME = re.compile(r"^(\w+)(?:/|\.py,)", re.MULTILINE)


class Installed:
    """An index of the distributions in some folders. A namespace package can belong to several."""

    def __init__(self, folders: list[str]) -> None:
        self._distributions: dict[str, _Distribution] = {}
        self._providers: dict[str, set[str]] = defaultdict(set)
        for found in importlib.metadata.distributions(path=folders):
            distribution = _read(found)
            # As for imports, the first one on the path counts.
            if self._distributions.setdefault(distribution.name, distribution) is distribution:
                for package in distribution.packages:
                    self._providers[package].add(distribution.name)

    def has_metadata(self, package: str) -> bool:
        return package in self._providers

    def requirements(self, package: str) -> set[str]:
        """The packages that installing ``package`` brings along, directly or not."""
        names, pending = set(), [name for owner in self._owners(package) for name in owner.required]
        while pending:
            if (name := pending.pop()) not in names and name in self._distributions:
                names.add(name)
                pending += self._distributions[name].required
        return {package for name in names for package in self._distributions[name].packages}

    def has_torch_as_extra(self, package: str) -> bool:
        return any("torch" in owner.extras for owner in self._owners(package))

    def dependents(self, package: str) -> set[str]:
        """The packages that require ``package`` directly."""
        names = self._providers.get(package, set())
        users = (user for user in self._distributions.values() if not names.isdisjoint(user.required))
        return {package for user in users for package in user.packages}

    def _owners(self, package: str) -> list[_Distribution]:
        return [self._distributions[name] for name in self._providers.get(package, ())]


def installed() -> Installed:
    """The index of ``sys.path``. It is built again only if a distribution has come or gone."""
    listings = ((folder, _metadata_in(folder or ".")) for folder in sys.path)
    return _index(tuple((folder, names) for folder, names in listings if names))


def holds_installed_code(folder: Path) -> bool:
    """Whether a folder on the path is one that packages are installed in, and not one of source files."""
    return (
        folder.is_relative_to(_STANDARD_LIBRARY)
        or not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
        # As after `pip install --target`.
        or any(name.endswith(".dist-info") for name in _metadata_in(folder))
    )


class _Distribution(NamedTuple):
    name: str
    packages: set[str]
    required: set[str]
    extras: set[str]


@functools.lru_cache(maxsize=4)
def _index(listings: tuple[tuple[str, frozenset[str]], ...]) -> Installed:
    return Installed([folder for folder, _ in listings])


def _metadata_in(folder: str | Path) -> frozenset[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:  # a zip file on the path, for example
        return frozenset()
    return frozenset(name for name in names if name.endswith((".dist-info", ".egg-info")))


def _read(found: importlib.metadata.Distribution) -> _Distribution:
    # The properties ``requires`` and ``files`` would take seconds for a large environment.
    metadata = found.read_text("METADATA")
    if metadata is None:  # an egg, whose requirements are in a file of another format
        lines = [f"Requires-Dist: {requirement}" for requirement in found.requires or ()]
        metadata = "\n".join([*lines, found.read_text("PKG-INFO") or ""])
    header = metadata.partition("\n\n")[0]
    named = re.search(r"^Name: *(\S+)", header, re.MULTILINE)
    name = _normalized(named[1]) if named else ""
    listed = found.read_text("top_level.txt") or ""
    # An editable install may list no package. That is then named as the distribution is.
    packages = listed.split() or _TOP_LEVEL_NAME.findall(found.read_text("RECORD") or "") or [name]
    required: set[str] = set()
    extras: set[str] = set()
    for requirement, condition in _REQUIREMENT.findall(header):
        (extras if "extra" in condition.partition(";")[2] else required).add(_normalized(requirement))
    return _Distribution(name, set(packages) - {"__pycache__"}, required, extras)


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
