"""The process-wide state of which each rank has its own copy, swapped in for the rank's turn."""

from __future__ import annotations

import builtins
import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from . import _torch_internals
from ._assignments import Assignments
from ._patches import RankPatches
from ._random_state import random_slot
from ._slot import Slot, attributes


class RankStates:
    """Every rank's values of every slot, and the caller's."""

    def __init__(self, world_size: int, more_slots: Iterable[Slot]) -> None:
        self._slots = [*_python_slots(world_size), *_torch_slots(), *_torch_internals.slots(), *more_slots]
        self._callers = self._read()
        self._ranks = [
            [slot.initial(value, rank) for slot, value in zip(self._slots, self._callers, strict=True)]
            for rank in range(world_size)
        ]
        self._installed: int | None = None
        self._patches = RankPatches(world_size)

    @contextlib.contextmanager
    def swapping(self) -> Iterator[None]:
        """Surrounds all calls of `install`. Afterwards the process has the values that it had before."""
        with self._patches.watching():
            self._assignments = Assignments(self._patches)
            try:
                yield
            finally:
                self._swap(self._callers)
                self._assignments.undo_contested()
                self._ranks.clear()
        self._assignments.report_contested()

    def install(self, rank: int) -> None:
        """Put away the values of the rank that ran last, and give the process those of ``rank``."""
        if rank != self._installed:
            self._swap(self._ranks[rank], rank)
            self._patches.apply(rank)

    def _swap(self, wanted: list[Any], rank: int | None = None) -> None:
        last = self._installed
        if last is None:
            present = self._callers
        else:
            self._patches.put_away(last)  # first, since a patch can cover the value of a slot
            present = self._ranks[last] = self._read()
        self._installed = rank
        self._write(present, wanted)
        if last is not None:
            self._assignments.sort_out(last)

    def _read(self) -> list[Any]:
        return [slot.read() for slot in self._slots]

    def _write(self, present: list[Any], wanted: list[Any]) -> None:
        for index, (slot, new) in enumerate(zip(self._slots, wanted, strict=True)):
            if slot.comparable and present[index] == new:
                present[index] = new  # so that thousands of ranks keep one copy of what none has changed
            else:
                slot.write(new)


def _python_slots(world_size: int) -> Iterator[Slot]:
    yield Slot(
        lambda: _encoded_environment().copy(),
        _write_environment,
        functools.partial(_rank_environment, world_size),
    )
    yield random_slot()
    # Context managers save and restore these, and those of different ranks overlap instead of nesting.
    yield attributes(sys, "stdout", "stderr", "excepthook")
    yield attributes(warnings, "showwarning", "_showwarnmsg_impl")
    yield Slot(lambda: warnings.filters, _write_filters, lambda callers, rank: list(callers))
    yield attributes(builtins, "print")  # often replaced to silence all ranks but the first
    yield Slot(_read_directory, _write_directory, comparable=True)
    with contextlib.suppress(ImportError):  # torch works without NumPy
        from ._numpy_state import numpy_slot

        yield numpy_slot()


def _torch_slots() -> Iterator[Slot]:
    yield Slot(torch.get_default_dtype, torch.set_default_dtype, comparable=True)
    generators = [torch.default_generator]
    if _torch_internals.cuda_is_usable():
        # Before CUDA is initialised, seeds wait in one queue for the whole process, where ranks would
        # overwrite each other's. It also keeps DeviceMesh from selecting the GPU numbered LOCAL_RANK.
        torch.cuda.init()
        generators += torch.cuda.default_generators
    for generator in generators:
        yield Slot(generator.get_state, generator.set_state)


def _write_filters(filters: list[Any]) -> None:
    namespace = vars(warnings)
    changed = filters != namespace["filters"]
    namespace["filters"] = filters
    if changed:  # or a warning that one rank has shown would skip the filters of the next
        namespace["_filters_mutated"]()


def _read_directory() -> str | None:
    try:
        return os.getcwd()  # noqa: PTH109 (a Path would slow every hand-over)
    except FileNotFoundError:  # it was removed
        return None


def _write_directory(directory: str | None) -> None:
    if directory is not None:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(directory)


def _encoded_environment() -> dict[bytes, bytes]:
    # What ``os.environ`` wraps. Decoding every entry, as its methods do, would dominate a hand-over.
    entries: dict[bytes, bytes] = vars(os.environ)["_data"]
    return entries


def _write_environment(wanted: dict[bytes, bytes]) -> None:
    # With ``putenv``, so that native code and child processes see the rank's values too.
    present = _encoded_environment()
    for key, value in wanted.items():
        if present.get(key) != value:
            os.putenv(key, value)
            present[key] = value
    if len(present) > len(wanted):
        for key in present.keys() - wanted.keys():
            os.unsetenv(key)
            del present[key]


def _rank_environment(world_size: int, callers: dict[Any, Any], rank: int) -> dict[Any, Any]:
    added = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": world_size, "LOCAL_WORLD_SIZE": world_size}
    return callers | {os.environ.encodekey(k): os.environ.encodevalue(str(v)) for k, v in added.items()}
