"""Swaps the variables of packages at each hand-over, where ranks have to use the caller's import of them.

A rank's state is kept as its changes to the caller's values, as a forked process keeps only changed pages.
"""

from __future__ import annotations

import contextlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType
from typing import Any, NamedTuple

from .._slot import Slot
from .caches import RankCaches, is_shared
from .containers import Changes, Container
from .fresh_start import fresh_start, holds_rank, world_size_in
from .reach import Reach, module_of
from .refusal import CannotSwap
from .rule import ALWAYS_SHARED, may_import, top_level
from .variables import Variables


class _State(NamedTuple):
    changes: dict[Container, Changes]
    # How many of the steps of `fresh_start` this rank has taken. None for the caller, who takes none.
    steps_taken: int | None


class Swapping(importlib.abc.MetaPathFinder):
    """Covers every isolated package that is imported, before the run or, as a finder sees, during it."""

    def __init__(self, reach: Reach, world_size: int) -> None:
        self._reach = reach
        self._caches = RankCaches(reach.is_isolated, lambda: self._import_depth > 0)
        self._variables = Variables(reach.is_isolated, self._caches)
        self._containers = self._variables.containers
        self._modules: set[str] = set()
        self._steps: list[Callable[[], object]] = []
        self._installed = _State({}, None)
        self._import_depth = 0
        self._refusal: CannotSwap | None = None
        self._used = reach.held | reach.imported
        for value in reach.objects:
            if holds_rank(value) and (size := world_size_in(value)) not in (None, world_size):
                name = type(value).__name__
                reason = f"the function uses a {name} that was made before the run, for a world of {size}"
                remedy = "Make that object, or the one that holds it, inside the function"
                raise CannotSwap(module_of(type(value)), reason, remedy)
        with contextlib.ExitStack() as on_refusal:
            on_refusal.push(self._caches.undo)
            self._track_new_modules()
            self._replace_callers_cached_functions()
            on_refusal.pop_all()

    def slot(self) -> Slot:
        return Slot(self._read, self._write, lambda callers, rank: _State({}, 0))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        with self._caches.undo as undo:
            undo.callback(sys.meta_path.remove, self)
            yield
        if self._refusal:  # the program has caught it, as it may any failure of an import
            raise self._refusal
        self._variables.check_the_unswapped()

    def _needs(self, package: str) -> bool:
        """Whether the function can get to a package, through those that it uses."""
        pending, others = (
            list(self._used),
            set(map(top_level, filter(self._reach.is_isolated, self._modules))),
        )
        while pending:
            if (user := pending.pop()) == package:
                return True
            found = {other for other in others if may_import(user, other)}
            others -= found
            pending += found
        return False

    def _replace_callers_cached_functions(self) -> None:
        """The caller's globals can refer to those too, after `from package import function`."""
        namespaces = self._reach.namespaces.values()
        for cached in self._reach.cached:
            in_globals = any(value is cached for namespace in namespaces for value in namespace.values())
            if not in_globals and not is_shared(cached):
                reason = f"the function holds {cached.__name__}, whose cache would serve all ranks"
                raise CannotSwap(module_of(cached), reason, "Call it through its module")
        for namespace in namespaces:
            self._caches.replace_in(namespace)

    # Hand-overs

    def _read(self) -> _State:
        self._installed = self._installed._replace(changes=self._containers.changes())
        return self._installed

    def _write(self, wanted: _State) -> None:
        for container, changes in self._installed.changes.items():
            container.revert(changes)
        for container, changes in wanted.changes.items():
            container.apply(changes)
        self._installed = wanted
        self._take_steps()

    def _take_steps(self) -> None:
        if (taken := self._installed.steps_taken) is not None:
            self._installed = self._installed._replace(steps_taken=len(self._steps))
            for step in self._steps[taken:]:
                step()

    # Imports during the run

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if self._import_depth or top_level(name) in ALWAYS_SHARED:
            return None
        finders = [finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            loader: Any = spec.loader

            def execute(module: ModuleType) -> None:
                del loader.exec_module
                with self._for_all_ranks(name) if self in sys.meta_path else contextlib.nullcontext():
                    loader.exec_module(module)
                    parent, _, child = name.rpartition(".")
                    if parent in sys.modules and name in sys.modules:
                        # Python does this a moment later, when it would be a change of this rank alone.
                        setattr(sys.modules[parent], child, sys.modules[name])

            loader.exec_module = execute
        return spec

    @contextlib.contextmanager
    def _for_all_ranks(self, name: str) -> Iterator[None]:
        """A module is imported only once, so what that changes, such as a registry, is for all ranks."""
        before = self._containers.changes() | self._containers.overwritten()
        self._import_depth += 1
        try:
            yield
        finally:
            self._import_depth -= 1
        try:
            for container, changes in (self._containers.changes() | self._containers.overwritten()).items():
                earlier = before.get(container, {})
                new = {key: item for key, item in changes.items() if earlier.get(key, self) is not item}
                if holds_rank(new) and not self._reach.is_isolated(name):
                    reason = f"{name} sets it up when it is imported, which only one rank does"
                    raise CannotSwap(self._variables.modules[container], reason, "Do that in a function")
                container.add_to_baseline(new)
            self._used.add(top_level(name))
            self._track_new_modules()
        except CannotSwap as refusal:
            self._refusal = refusal
            raise
        self._take_steps()

    def _track_new_modules(self) -> None:
        modules = {name: module for name, module in sys.modules.copy().items() if name not in self._modules}
        self._modules.update(modules)
        for name, module in modules.items():
            if issubclass(type(module), ModuleType) and self._reach.is_isolated(name):
                steps, obstacle = fresh_start(module)
                if obstacle and self._needs(top_level(name)):
                    raise CannotSwap(name, obstacle)
                self._steps += [*steps, *self._variables.add(module)]
