"""Tells whether a function can ask for the rank, itself or through the functions that it uses."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from .rule import ALWAYS_SHARED, top_level

_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
_GETTER = re.compile(r"_*get_(\w+_)?(rank|world_size)")

_known: WeakKeyDictionary[FunctionType, bool] = WeakKeyDictionary()


def asks_directly(names: Collection[str]) -> bool:
    """Whether code with these names and strings reads a variable such as ``RANK``, or calls ``get_rank``."""
    from_environment = not _VARIABLES.isdisjoint(names) and ("environ" in names or "getenv" in names)
    return from_environment or any(map(_GETTER.fullmatch, names))


def asks_for_rank(callee: object) -> bool:
    """Whether calling a function or a class can ask for the rank. Calls of methods are not followed."""
    return any(map(_search_from, _functions_called_by(callee)))


def named_values(names: Collection[str], namespace: Mapping[str, Any]) -> Iterator[Any]:
    """What the names can mean: globals, and attributes of the modules and classes among those."""
    pending, seen = [namespace], set()
    while pending:
        namespace = pending.pop()
        for value in (namespace[name] for name in names if name in namespace):
            yield value
            # Not ``isinstance``, which would wake up proxies and lazy modules.
            if issubclass(type(value), (ModuleType, type)) and id(value) not in seen:
                seen.add(id(value))
                pending.append(vars(value))


def names_in(code: CodeType, *, nested: bool = True) -> set[str]:
    """The names that some code uses. Strings count, for ``os.environ`` and for ``import_module``."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, str):
            names.add(constant)
        elif isinstance(constant, (tuple, frozenset)):
            names.update(item for item in constant if isinstance(item, str))
        elif isinstance(constant, CodeType) and (nested or constant.co_name.endswith(("comp>", "expr>"))):
            names |= names_in(constant, nested=nested)
    return names


def _search_from(start: FunctionType) -> bool:
    pending, seen = [start], {start}
    while pending:
        function = pending.pop()
        if _known.get(function) is False:
            continue
        # A decorator defines a function without calling it, so the code of inner functions is left out.
        names = names_in(function.__code__, nested=False)
        if _known.get(function) or asks_directly(names):
            _known[start] = True
            return True
        for value in named_values(names, function.__globals__):
            callees = set(_functions_called_by(value)) - seen
            seen |= callees
            pending += callees
    _known.update(dict.fromkeys(seen, False))
    return False


def _functions_called_by(callee: Any) -> Iterator[FunctionType]:
    """The Python functions that run first when something is called. Torch's own count only by their names."""
    kind = type(callee)
    if issubclass(kind, type):
        for base in callee.__mro__[:-1]:
            for name in ("__new__", "__init__", "__post_init__"):
                yield from _functions_called_by(vars(base).get(name))
    elif kind in (staticmethod, classmethod):
        yield from _functions_called_by(callee.__func__)
    elif kind is FunctionType or kind.__module__ == "functools":
        if kind is FunctionType and top_level(callee.__globals__.get("__name__", "")) not in ALWAYS_SHARED:
            yield callee
        yield from _functions_called_by(getattr(callee, "__wrapped__", None))
