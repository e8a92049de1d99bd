"""Torch's table from a group to its members, of which each rank would otherwise keep its own."""

from __future__ import annotations

from typing import Any


class GroupRanks(dict[Any, dict[int, int]]):
    """One rank's table. Ranks share equal entries, or memory would be quadratic."""

    def __init__(self, shared: dict[tuple[int, ...], dict[int, int]]) -> None:
        super().__init__()
        self._shared = shared

    def __setitem__(self, group: Any, members: dict[int, int]) -> None:
        super().__setitem__(group, self._shared.setdefault(tuple(members), members))
