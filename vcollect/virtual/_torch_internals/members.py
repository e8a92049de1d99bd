"""Torch's table from a group to its members, of which each rank would otherwise build and keep its own."""

from __future__ import annotations

import sys
from typing import Any

from .identity import Identity
from .names import c10d


class GroupRanks(dict[Any, dict[int, int]]):
    """One rank's table. Ranks share equal entries, or memory would be quadratic."""

    def __init__(self, shared: dict[object, dict[int, int]]) -> None:
        super().__init__()
        self._shared = shared

    def __setitem__(self, group: Any, members: dict[int, int]) -> None:
        if group is c10d._world.default_pg and not members:  # as `set_default_group` leaves it
            everyone = range(group.size())
            if everyone not in self._shared:
                self._shared[everyone] = {rank: rank for rank in everyone}
            members = self._shared[everyone]
        else:
            members = self._shared.setdefault(tuple(members), members)
        super().__setitem__(group, members)


def set_default_group(identity: Identity, original: Any, group: Any) -> None:
    """For ``_update_default_pg``, which ``init_process_group`` follows with this line:

        _world.pg_group_ranks[group] = {i: i for i in range(group.size())}

    On every rank, that takes quadratic time in all. So the group answers 0 to that one question.
    """
    original(group)

    def size_for_the_listing() -> int:
        del group.size
        return 0

    caller = sys._getframe(2)  # past ``on_ranks``
    if caller.f_code.co_name == "init_process_group" and caller.f_globals is vars(c10d):
        group.size = size_for_the_listing
