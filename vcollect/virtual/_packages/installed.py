"""What the metadata of the installed distributions says, by the names under which they are imported."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()
_TOP_LEVEL_NAME = re.compile(r"^(\w+)(?:/|\.py,)", re.MULTILINE)


class _Distribution:
    """Reads the files itself, since ``importlib.metadata`` would take seconds for a large environment."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.name = _normalized(folder.stem.partition("-")[0])

    @functools.cached_property
    def packages(self) -> set[str]:
        listed = self._read("top_level.txt").split() or _TOP_LEVEL_NAME.findall(self._read("RECORD"))
        # An editable install may list no package. That is then named as the distribution is.
        return set(listed) - {"__pycache__"} or {self.name}

    @functools.cached_property
    def required(self) -> set[str]:
        """The names of the distributions that this one requires without any of its extras."""
        header = self._read("METADATA").partition("\n\n")[0]
        lines = re.findall(r"^Requires-Dist: *(.*)", header, re.MULTILINE)
        lines += f"\n{self._read('requires.txt')}".partition("\n[")[0].splitlines()  # that of an egg
        names = (re.match(r"[\w.-]+", line) for line in lines if "extra" not in line.partition(";")[2])
        return {_normalized(name[0]) for name in names if name}

    def _read(self, name: str) -> str:
        try:
            return (self._folder / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""


class Installed:
    """An index of distributions. It reads only those that a question needs."""

    def __init__(self, metadata_folders: Iterable[Path]) -> None:
        self._distributions: dict[str, _Distribution] = {}
        for distribution in map(_Distribution, metadata_folders):
            self._distributions.setdefault(
                distribution.name, distribution
            )  # as for imports, the first counts

    def requirements(self, package: str) -> set[str]:
        """The packages that installing ``package`` brings along, directly or not."""
        names, pending = set(), [name for owner in self._owners(package) for name in owner.required]
        while pending:
            if (name := pending.pop()) not in names and name in self._distributions:
                names.add(name)
                pending += self._distributions[name].required
        return {package for name in names for package in self._distributions[name].packages}

    def dependents(self, package: str) -> set[str]:
        """The packages that require ``package`` directly."""
        names = {owner.name for owner in self._owners(package)}
        users = (user for user in self._distributions.values() if not names.isdisjoint(user.required))
        return {package for user in users for package in user.packages}

    def _owners(self, package: str) -> list[_Distribution]:
        """A namespace package, such as ``megatron``, can belong to several distributions."""
        namesake = self._distributions.get(_normalized(package))
        if namesake is not None and package in namesake.packages:
            return [namesake]
        return [each for each in self._distributions.values() if package in each.packages]


def installed() -> Installed:
    """The index of ``sys.path``. It is built again only if a distribution has come or gone."""
    return _index(tuple((folder, name) for folder in sys.path for name in _metadata_in(folder or ".")))


def holds_installed_code(folder: Path) -> bool:
    """Whether a folder on the path is one that packages are installed in, and not one of source files."""
    return (
        folder.is_relative_to(_STANDARD_LIBRARY)
        or not {"site-packages", "dist-packages"}.isdisjoint(folder.parts)
        # As after `pip install --target`.
        or any(name.endswith(".dist-info") for name in _metadata_in(folder))
    )


@functools.lru_cache(maxsize=4)
def _index(listing: tuple[tuple[str, str], ...]) -> Installed:
    return Installed(Path(folder, name).absolute() for folder, name in listing)


def _metadata_in(folder: str | Path) -> list[str]:
    try:
        names = os.listdir(folder)  # noqa: PTH208
    except OSError:  # a zip file on the path, for example
        return []
    return [name for name in names if name.endswith((".dist-info", ".egg-info"))]


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()
