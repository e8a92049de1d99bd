"""Gives each rank of a script its own settings of logging."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

from .._scheduler import owning_rank
from .._slot import Slot, patched
from .rule import top_level

Settings = dict[str, Any]


def _defaults() -> Settings:
    return {"level": logging.NOTSET, "handlers": [], "filters": [], "propagate": True, "disabled": False}


_NAMES = tuple(_defaults())
# Weak references to the handlers that `logging.shutdown` and `dictConfig` close.
_OPEN_HANDLERS: list[Any] = vars(logging)["_handlerList"]


class _State(NamedTuple):
    settings: dict[logging.Logger, Settings]
    asked_for: frozenset[logging.Logger]
    disable: int
    open_handlers: list[Any]


class Loggers:
    """Swaps the settings of the root logger and of those that a rank's own modules create.

    The loggers of shared packages are left alone, since only one rank's import sets them up. Those that are
    named after a copied module need no swapping, since `Copies` gives each rank its own.

    ``is_own`` tells from the name of a module whether each rank has its own copy of it.
    """

    def __init__(self, is_own: Callable[[str], bool]) -> None:
        self._is_own = is_own
        self._swapped: set[logging.Logger] = {logging.root}
        self._asked_for: set[logging.Logger] = {logging.root}  # by the running rank
        self._all_handlers: dict[int, Any] = {}

    def slot(self) -> Slot:
        def initial(callers: _State, rank: int) -> _State:
            root = callers.settings[logging.root]
            root = root | {name: list(root[name]) for name in ("handlers", "filters")}
            return _State({logging.root: root}, callers.asked_for, callers.disable, [])

        return Slot(self._read, self._write, initial)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        get_for_process, table = logging.Manager.getLogger, logging.root.manager.loggerDict

        def get(manager: logging.Manager, name: str) -> logging.Logger:
            is_new = not isinstance(manager.loggerDict.get(name), logging.Logger)
            logger = get_for_process(manager, name)
            if (is_new or logger in self._swapped) and owning_rank() is not None:
                self._note_request(logger, sys._getframe(1))
            return logger

        try:
            with patched(logging.Manager, getLogger=get):
                yield
        finally:
            # All of them are flushed and closed when the process exits.
            _OPEN_HANDLERS[:] = (self._all_handlers | {id(each): each for each in _OPEN_HANDLERS}).values()
            for logger in self._swapped:
                if table.get(logger.name) is logger:
                    del table[logger.name]

    def _note_request(self, logger: logging.Logger, frame: FrameType) -> None:
        while frame.f_back and top_level(_module_of(frame)) == "logging":
            frame = frame.f_back
        if logger not in self._swapped:
            if self._is_own(_module_of(frame)) and not self._is_own(logger.name):
                self._swapped.add(logger)
                self._asked_for.add(logger)
        elif not self._is_own(_module_of(frame)) and self._claims(logger, frame):
            self._swapped.remove(logger)
        elif logger not in self._asked_for:
            # A real rank would create it now, so its `dictConfig` could not have disabled it.
            self._asked_for.add(logger)
            logger.disabled = False

    def _claims(self, logger: logging.Logger, frame: FrameType) -> bool:
        """Whether shared code asks for a logger that is named after its package, or as it is imported."""
        if top_level(_module_of(frame)) == top_level(logger.name):
            return True
        while frame.f_back and frame.f_code.co_name != "<module>":
            frame = frame.f_back
        return frame.f_code.co_name == "<module>" and not self._is_own(_module_of(frame))

    def _read(self) -> _State:
        self._all_handlers.update((id(each), each) for each in _OPEN_HANDLERS.copy())
        settings = {
            logger: {name: getattr(logger, name) for name in _NAMES} for logger in self._swapped.copy()
        }
        return _State(
            settings, frozenset(self._asked_for), logging.root.manager.disable, _OPEN_HANDLERS.copy()
        )

    def _write(self, wanted: _State) -> None:
        levels_differ = logging.root.manager.disable != wanted.disable
        for logger in self._swapped.copy():
            settings = wanted.settings.get(logger) or _defaults()
            levels_differ = levels_differ or logger.level != settings["level"]
            vars(logger).update(settings)
        self._asked_for = set(wanted.asked_for)
        _OPEN_HANDLERS[:] = wanted.open_handlers
        if levels_differ:
            logging.disable(wanted.disable)  # this also makes every logger forget which levels are enabled


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
