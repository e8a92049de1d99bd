"""Finds a package's variables: whatever can be reached from its modules' globals and changed in place."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import CellType, FunctionType, ModuleType
from typing import Any

from .caches import CACHED_FUNCTION, RankCaches
from .containers import Container, Containers, container_for
from .fingerprints import fingerprint
from .fresh_start import Step
from .reach import module_of
from .readers import member_asks_for_rank
from .refusal import CannotSwap

_BUILT_IN = (dict, list, set, collections.deque, CellType)
_CONSTANTS = {str, int, float, bool, bytes, type(None)}
_NAMESPACES = {("types", "SimpleNamespace"), ("argparse", "Namespace")}
_WEAK_TABLES = {("weakref", "WeakValueDictionary"), ("weakref", "WeakKeyDictionary")}


class Variables:
    """``is_isolated`` tells from the name of a module whether each rank has its own state of it."""

    def __init__(self, is_isolated: Callable[[str], bool], caches: RankCaches) -> None:
        self.containers = Containers()
        self.modules: dict[Container, str] = {}  # through which each was found
        self._is_isolated = is_isolated
        self._caches = caches
        # By id. The interpreter's own tables are not a package's state, though it can refer to them.
        self._seen: dict[int, object] = {id(table): table for table in (sys.modules, sys.path, sys.meta_path)}
        self._unswapped: list[tuple[str, object, object]] = []
        self._steps: list[Step] = []
        self._cached_ranks: dict[type, list[str]] = {}

    def add(self, module: ModuleType) -> list[Step]:
        """Returns the steps by which a rank forgets the cached properties that hold the caller's rank."""
        self._steps = []
        self._caches.replace_in(vars(module))
        containers = list(self._containers_in(module))
        self.containers.extend(containers)
        self.modules.update(dict.fromkeys(containers, module.__name__))
        return self._steps

    def check_the_unswapped(self) -> None:
        """Raise if a rank has changed an object, such as a tensor, that all of them have had to share."""
        overwritten = self.containers.overwritten()
        for container, changes in overwritten.items():
            container.revert(changes)
        for container, changes in overwritten.items():
            module = self.modules[container]
            entry = f"the entry {next(iter(changes))!r} of a long table"
            raise CannotSwap(module, f"a rank has changed {entry} that {module} keeps")
        for module, value, before in self._unswapped:
            if fingerprint(value) != before:
                reason = f"a rank has changed a {type(value).__name__} that {module} keeps"
                raise CannotSwap(module, reason)

    def _containers_in(self, module: ModuleType) -> Iterator[Container]:
        pending: list[Any] = [vars(module)]
        while pending:
            value = pending.pop()
            kind = type(value)  # ``isinstance`` would wake up proxies and lazy modules
            if kind in _CONSTANTS or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            if (before := fingerprint(value)) is not None:
                self._unswapped.append((module.__name__, value, before))
            pending += self._parts_of(value)
            if self._is_container(value):
                if issubclass(kind, type):
                    self._caches.replace_in(value)
                yield (container := container_for(value))
                pending += _state_in(container)

    def _is_container(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type):
            return self._is_isolated(module_of(value))
        has_slots = self._is_isolated(module_of(kind)) and "__slots__" in vars(kind)
        return issubclass(kind, _BUILT_IN) or (has_slots and not issubclass(kind, tuple))

    def _parts_of(self, value: Any) -> list[Any]:
        """What ``value`` holds for good, as an object holds the dictionary of its attributes."""
        kind = type(value)
        if issubclass(kind, tuple):
            return list(value)
        if kind is FunctionType:
            if not self._is_isolated(module_of(value)):
                return []
            return [vars(value), *(value.__closure__ or ()), *_defaults_of(value)]
        if kind is CACHED_FUNCTION and self._is_isolated(module_of(value)):
            return _results_in(value)
        name = module_of(kind), kind.__name__
        if name in _WEAK_TABLES:
            return [value.data]
        if not issubclass(kind, type) and (self._is_isolated(module_of(kind)) or name in _NAMESPACES):
            with contextlib.suppress(AttributeError):
                fields = object.__getattribute__(value, "__dict__")
                self._steps += (
                    functools.partial(fields.pop, name, None)
                    for name in self._properties_that_cache_the_rank(kind)
                    if name in fields
                )
                return [fields]
        return []

    def _properties_that_cache_the_rank(self, cls: type) -> list[str]:
        if cls not in self._cached_ranks:
            self._cached_ranks[cls] = [
                name
                for base in cls.__mro__
                for name, member in vars(base).items()
                if issubclass(type(member), functools.cached_property) and member_asks_for_rank(cls, name)
            ]
        return self._cached_ranks[cls]


def _defaults_of(member: Any) -> Iterator[Any]:
    """The default arguments of a function or a method, which can serve it as a memo."""
    function = member.__func__ if type(member) in (staticmethod, classmethod) else member
    while type(function) is FunctionType:
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        function = getattr(function, "__wrapped__", None)


def _state_in(container: Container) -> Iterator[Any]:
    is_class = issubclass(type(container.storage), type)
    for key, value in container.baseline.items():
        is_special = type(key) is str and key.startswith("__") and key.endswith("__")
        is_method = is_class and type(value) is FunctionType  # they are many, so only their defaults count
        is_names = container.is_catalogue and bool(value)
        if not (is_special or is_method or is_names):
            yield value
        if is_class:
            yield from _defaults_of(value)


def _results_in(cached: Any) -> list[Any]:
    """What a cached function refers to, its results included. Only the garbage collector can list those."""
    parts = [part for part in gc.get_referents(cached) if part is not vars(cached)]
    # The cache's own table must not be swapped. With a size limit, the results come before it.
    table = [part for part in parts if type(part) is dict][-1]
    return [*table.values(), *(part for part in parts if part is not table)]
