"""Gives each rank its own cache for a function under ``lru_cache``, whose entries cannot be swapped."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from .._scheduler import Rank, owning_rank
from .readers import asks_for_rank

CACHED_FUNCTION: type = type(functools.cache(print))


def is_shared(cached: Any) -> bool:
    """Ranks use what the caller has put in a cache, such as a registry, unless it can depend on the rank."""
    return cached.cache_info().currsize > 0 and not asks_for_rank(cached)


class RankCaches:
    """Replaces cached functions for one run.

    Args:
        is_isolated: Tells from the name of a module whether each rank has its own state of it.
        is_importing: Tells whether a module is being imported, which happens once for all ranks.
    """

    def __init__(self, is_isolated: Callable[[str], bool], is_importing: Callable[[], bool]) -> None:
        self._is_isolated = is_isolated
        self._is_importing = is_importing
        self._replacements: dict[Any, Callable[..., Any]] = {}
        self.undo = contextlib.ExitStack()

    def replace_in(self, namespace: dict[str, Any] | type) -> None:
        """``namespace`` is a class, or the globals of a module."""
        assign: Callable[[str, Any], None]
        if isinstance(namespace, type):
            members, assign = dict(vars(namespace)), functools.partial(type.__setattr__, namespace)
        else:
            members, assign = dict(namespace), namespace.__setitem__
        for name, member in members.items():
            is_bound = type(member) in (staticmethod, classmethod)
            cached = member.__func__ if is_bound else member
            if (
                type(cached) is CACHED_FUNCTION
                and self._is_isolated(cached.__module__ or "")
                and not is_shared(cached)
            ):
                replacement = self._replacement(cached)
                assign(name, type(member)(replacement) if is_bound else replacement)
                self.undo.callback(assign, name, member)

    def _replacement(self, cached: Any) -> Callable[..., Any]:
        if cached in self._replacements:
            return self._replacements[cached]
        own: WeakKeyDictionary[Rank, Any] = WeakKeyDictionary()

        def in_use() -> Any:
            rank = owning_rank()
            if rank is None or self._is_importing() or is_shared(cached):
                return cached
            if rank not in own:
                own[rank] = functools.lru_cache(**cached.cache_parameters())(cached.__wrapped__)
            return own[rank]

        def call(*args: Any, **kwargs: Any) -> Any:
            return in_use()(*args, **kwargs)

        functools.update_wrapper(call, cached)
        vars(call).update(
            cache_clear=lambda: in_use().cache_clear(), cache_info=lambda: in_use().cache_info()
        )
        return self._replacements.setdefault(cached, call)
