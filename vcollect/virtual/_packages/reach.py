"""Finds the isolated packages that a function can get at, among those that the caller has imported."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any

from .caches import CACHED_FUNCTION
from .readers import names_in
from .rule import ALWAYS_SHARED, PackageRule, is_source, places_of, top_level

_TESTS = re.compile(r"(^|\.)(tests?|test_\w*|\w*_test|conftest)(\.|$)")
# Like frames, the objects of these modules lead to everything in the process.
_LEADS_EVERYWHERE = re.compile(r"(_pytest|logging|typing|vcollect\.virtual)(\.|$)")
# Code that uses one of these can import a package without naming it.
_IMPORTS_ANYTHING = {"import_module", "__import__", "importorskip", "run_path", "run_module", "exec", "eval"}


class Reach:
    """Follows globals, closures and attributes from a function and its arguments, through the caller's code.

    Attributes:
        held: The isolated packages of which it came upon a module, a class, a function or an object.
        imported: Those that the code may import.
        objects: The instances of their classes that it came upon.
        cached: Their functions under ``lru_cache`` that it came upon.
        namespaces: The globals of the caller's modules that it went through.
    """

    def __init__(self, fn: object, arguments: object, rule: PackageRule) -> None:
        self.held: set[str] = set()
        self.imported: set[str] = set()
        self.objects: list[object] = []
        self.cached: list[Any] = []
        self.namespaces: dict[int, dict[str, Any]] = {}
        self._rule = rule
        home = module_of(fn)
        self._home = home if is_source(places_of(top_level(home))) else None
        self._isolated: dict[str, bool] = {}
        self._followed: dict[str, bool] = {}
        pending, seen = [fn, arguments], {}
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += filter(gc.is_tracked, self._referents(value))

    def is_isolated(self, module: str) -> bool:
        if module not in self._isolated:
            self._isolated[module] = not self._is_callers(module) and self._rule.isolates(top_level(module))
        return self._isolated[module]

    def _is_callers(self, module: str) -> bool:
        """Tests and the function's source file keep their globals shared, even in an isolated package."""
        return module == self._home or bool(_TESTS.search(module))

    def _follows(self, module: str) -> bool:
        """Whether a module is the caller's own code. If it is isolated instead, that is noted."""
        if module not in self._followed:
            package = top_level(module)
            if package in ALWAYS_SHARED:
                self._followed[module] = False
                return False
            if self._rule.isolates(package):
                self.held.add(package)
                self._followed[module] = self._is_callers(module)
            elif self._is_callers(module) or not (places := places_of(package)) or is_source(places):
                self._followed[module] = True
            else:  # a shared package, which can be built on an isolated one
                self.held.update(filter(self._rule.isolates, packages_used_by(sys.modules.get(module))))
                self._followed[module] = False
        return self._followed[module]

    def _referents(self, value: Any) -> Iterator[Any]:
        kind = type(value)  # ``isinstance`` would wake up proxies and lazy modules
        if kind is FunctionType:
            yield from self._used_by(value)
        elif issubclass(kind, ModuleType):
            if self._follows(vars(value).get("__name__", "")):
                self.namespaces[id(vars(value))] = vars(value)
                yield from (item for name, item in vars(value).items() if not name.startswith("__"))
        elif issubclass(kind, type):
            if self._follows(module_of(value)):
                yield from (*value.__bases__, *vars(value).values())
        elif kind is not FrameType and not _LEADS_EVERYWHERE.match(module := module_of(kind)):
            self._follows(module)
            if any(self.is_isolated(module_of(base)) for base in kind.__mro__[:-1]):
                self.objects.append(value)
            if kind is CACHED_FUNCTION and self.is_isolated(module_of(value)):
                self.cached.append(value)
            yield from gc.get_referents(value)

    def _used_by(self, function: FunctionType) -> Iterator[Any]:
        # A decorator from any package can hold the caller's function in its closure.
        yield from (function.__defaults__, function.__kwdefaults__, function.__dict__, function.__closure__)
        namespace = function.__globals__
        if self._follows(namespace.get("__name__", "")):
            self.namespaces[id(namespace)] = namespace
            names = names_in(function.__code__)
            if not names.isdisjoint(_IMPORTS_ANYTHING):
                self.imported |= self._rule.imported()
            for name in names:
                yield namespace.get(name)
                # Any name may be that of an import, absolute or relative.
                for module in (name, top_level(name), f"{namespace.get('__package__')}.{name}"):
                    if module in sys.modules and self.is_isolated(module):
                        self.imported.add(top_level(module))
                    else:
                        yield sys.modules.get(module)


def packages_used_by(module: object) -> set[str]:
    """The packages of the modules, classes, functions and objects in a module's globals."""
    names = set()
    for value in list(getattr(module, "__dict__", {}).values()):
        kind = type(value)
        if issubclass(kind, ModuleType):
            names.add(vars(value).get("__name__", ""))
        elif issubclass(kind, type):
            names.update(map(module_of, value.__mro__))
        else:
            names.add(module_of(value if kind is FunctionType else kind))
    return set(map(top_level, names))


def module_of(definition: object) -> str:
    module = getattr(definition, "__module__", "")
    return module if isinstance(module, str) else ""
