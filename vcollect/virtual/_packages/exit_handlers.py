"""Calls what a rank's own modules give to ``atexit`` when that rank ends, and not when the process does."""

from __future__ import annotations

import atexit
import contextlib
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from .._scheduler import Rank, owning_rank
from .._slot import patched


class ExitHandlers:
    """``is_own`` tells from the name of a module whether each rank has its own copy of it."""

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._entries: dict[Rank | None, list[tuple[Any, Any, Any]]] = defaultdict(list)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        register_for_process, unregister_for_process = atexit.register, atexit.unregister

        def register(handler: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            rank = owning_rank()
            if rank is None or not self._is_own(sys._getframe(1).f_globals.get("__name__", "")):
                return register_for_process(handler, *args, **kwargs)
            self._entries[rank].append((handler, args, kwargs))
            return handler

        def unregister(handler: Callable[..., Any]) -> None:
            unregister_for_process(handler)
            entries = self._entries[owning_rank()]
            entries[:] = [entry for entry in entries if entry[0] != handler]

        with patched(atexit, register=register, unregister=unregister):
            yield

    def run(self) -> None:
        """Call those of this rank, while its groups and modules exist. As at exit, errors are only shown."""
        entries = self._entries[owning_rank()]
        while entries:
            handler, args, kwargs = entries.pop()
            try:
                handler(*args, **kwargs)
            except Exception:
                traceback.print_exc()
