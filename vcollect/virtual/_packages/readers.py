"""Tells whether a function can ask for the rank, itself or through the functions that it uses."""

from __future__ import annotations

import ast
import functools
import inspect
import re
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from .rule import ALWAYS_SHARED, top_level

_VARIABLES = frozenset({"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"})
_GETTER = re.compile(r"_*get_(\w+_)?(rank|world_size)")

_known: WeakKeyDictionary[FunctionType, bool] = WeakKeyDictionary()


def _asks_directly(names: Collection[str]) -> bool:
    """Whether code with these names and strings reads a variable such as ``RANK``, or calls ``get_rank``."""
    from_environment = not _VARIABLES.isdisjoint(names) and ("environ" in names or "getenv" in names)
    return from_environment or any(map(_GETTER.fullmatch, names))


def asks_for_rank(callee: object) -> bool:
    """Whether a function or a class can lead to code that asks for the rank. Methods are not followed.

    This is quick, and errs on the side of yes: it takes every function that is named for one that is called.
    """
    return any(map(_search_from, _functions_called_by(callee)))


def member_asks_for_rank(cls: type, name: str) -> bool:
    """As `asks_for_rank` for a method or a property. This follows the other members that it names."""
    members = {key: member for base in reversed(cls.__mro__) for key, member in vars(base).items()}
    pending = [members.pop(name)]
    while pending:
        member = pending.pop()
        if issubclass(type(member), functools.cached_property):
            member = member.func
        elif type(member) is property:
            member = member.fget
        for function in _functions_called_by(member):
            if _search_from(function):
                return True
            pending += [members.pop(key) for key in names_in(function.__code__) if key in members]
    return False


def running_asks(
    statements: list[ast.stmt], namespace: Mapping[str, Any], seen: set[FunctionType] | None = None
) -> bool:
    """Whether running statements can ask for the rank. This goes by the source, and follows only calls."""
    seen = set() if seen is None else seen
    names: set[str] = set()
    for node in _nodes_that_run(statements):
        if isinstance(node, ast.Call):
            path = re.findall(r"\w+", ast.unparse(node.func))
            names.update(path[-1:])
            for value in _named_values(path, namespace):
                for function in filter(_search_from, set(_functions_called_by(value)) - seen):
                    seen.add(function)
                    body = _body_of(function)
                    if body is None or running_asks(body, function.__globals__, seen):
                        return True
        elif isinstance(node, ast.Constant):
            names |= _variables_in(node.value)
        elif isinstance(node, (ast.Name, ast.Attribute)):
            name = node.id if isinstance(node, ast.Name) else node.attr
            names |= {name} & {"environ", "getenv"} | _variables_in(namespace.get(name))
    return _asks_directly(names)


def _nodes_that_run(statements: list[ast.stmt]) -> Iterator[ast.AST]:
    pending: list[ast.AST] = list(statements)
    while pending:
        yield (node := pending.pop())
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)):
            pending += filter(None, [*node.args.defaults, *node.args.kw_defaults])
        else:
            pending += ast.iter_child_nodes(node)


def _body_of(function: FunctionType) -> list[ast.stmt] | None:
    try:
        source = inspect.getsource(function.__code__)
        # A method is indented, which is fine inside a block.
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, SyntaxError):
        return None
    definition = tree.body[0].body[0] if isinstance(tree.body[0], ast.If) else tree.body[0]
    return definition.body if isinstance(definition, ast.FunctionDef) else None


def _variables_in(value: Any) -> set[str]:
    """The names of the rank's environment variables in a constant, such as ``("RANK", "SLURM_PROCID")``."""
    items = value if type(value) in (tuple, list, set, frozenset) else [value]
    return {item for item in items if type(item) is str and item in _VARIABLES}


def _named_values(names: Collection[str], namespace: Mapping[str, Any]) -> Iterator[Any]:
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
        values = list(_named_values(names, function.__globals__))
        if "environ" in names or "getenv" in names:
            names.update(*map(_variables_in, values))
        if _known.get(function) or _asks_directly(names):
            _known[start] = True
            return True
        for value in values:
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
