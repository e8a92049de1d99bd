"""Keeps apart the state that packages such as Accelerate, Lightning and Megatron hold for "this process".

`rule` says which packages are isolated. There are two ways to give each rank its own state of those:

- `copies`: each rank imports the package afresh, as a real process would.
- `swapping`: the ranks use the caller's import, and its variables are swapped at each hand-over. This is for
  a function that uses a package which the caller has imported, since the caller's classes, objects and
  patches would not work with another copy.
"""

from __future__ import annotations

from .copies import Copies, Script
from .exit_handlers import ExitHandlers
from .loggers import Loggers
from .reach import Reach
from .refusal import CannotSwap
from .rule import PackageRule
from .search_path import SearchPath
from .swapping import Swapping

__all__ = ["Copies", "ExitHandlers", "Loggers", "PackageRule", "Script", "SearchPath", "isolation_for"]


def isolation_for(fn: object, arguments: object, world_size: int, rule: PackageRule) -> Copies | Swapping:
    """Choose between the two ways for ``fn``. Raises `CannotSwap` if neither would give each rank its own."""
    if not rule.imported():
        return Copies(rule)
    reach = Reach(fn, arguments, rule)
    if reach.held or reach.imported:
        try:
            return Swapping(reach, world_size)
        except CannotSwap:
            if reach.held:
                raise
    return Copies(rule, at_once=True)
