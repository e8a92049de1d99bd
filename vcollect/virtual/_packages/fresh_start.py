"""Undoes, for a rank, what the caller's import of a module has already worked out about the caller's rank.

A real rank imports the module with its own ``RANK`` set, and nothing has used the module yet. The caller's
import believes that it is process 0 of 1. The module's code tells which variables that can affect.
"""

from __future__ import annotations

import ast
import builtins
import contextlib
import dis
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .readers import asks_for_rank, running_asks

Step = Callable[[], object]

# The names under which packages keep the rank and the number of ranks.
_RANK = re.compile(r"_*((global|local)_)?(rank|process_index)", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"_*(world_size|num_processes)", re.IGNORECASE)
_MEMOS = (dict, list, set)


class FreshStart(NamedTuple):
    # What each rank calls before it uses the module.
    steps: list[Step]
    # Why the steps are not enough, if they are not.
    obstacle: str | None


def fresh_start(module: ModuleType) -> FreshStart:
    namespace, source = vars(module), _source_of(module)
    steps, obstacle = [*_resets(module, source), *_emptied_memos(module, source)], None
    for statement in source.asks_at_import:
        # An assignment to a global would not do, since `from module import RANK` can have passed it on.
        if isinstance(statement, ast.Assign) and all(type(to) is ast.Attribute for to in statement.targets):
            steps.append(functools.partial(_assign_again, statement, source.file, namespace))
        else:
            place = f"{source.file}:{statement.lineno}"
            obstacle = f"{module.__name__} reads the rank when it is imported, at {place}"
    return FreshStart(steps, obstacle)


def holds_rank(value: object) -> bool:
    """Whether a dictionary or an object has a number under a name such as ``rank`` or ``process_index``."""
    return _number_named(_RANK, value) is not None


def world_size_in(value: object) -> int | None:
    return _number_named(_WORLD_SIZE, value)


def _number_named(pattern: re.Pattern[str], value: object) -> int | None:
    fields = dict.items(_fields_of(value))  # a subclass's own ``items`` may import or compute anything
    return next((item for key, item in fields if type(item) is int and pattern.fullmatch(str(key))), None)


def _fields_of(value: Any) -> dict[Any, Any]:
    if issubclass(type(value), dict):
        return value
    try:
        fields = object.__getattribute__(value, "__dict__")  # ``vars`` would wake up a proxy
    except (AttributeError, TypeError):
        return {}
    return fields if isinstance(fields, dict) else {}


def _resets(module: ModuleType, source: _Source) -> Iterator[Step]:
    """Steps that put back the declared values of variables in which the caller's own calls left a rank."""
    namespace, callers_rank = vars(module), dist.get_rank() if dist.is_initialized() else 0
    for (*scope, name), declared in source.variables.items():
        owner = namespace.get(scope[0]) if scope else module
        value = getattr(owner, "__dict__", {}).get(name)
        # Other numbers are not ranks of processes. LoRA has a rank too.
        in_fields = _number_named(_RANK, value) == callers_rank
        if not (
            in_fields or name in source.set_from_rank or _number_named(_RANK, {name: value}) == callers_rank
        ):
            continue
        if isinstance(declared, ast.Constant):
            yield functools.partial(setattr, owner, name, declared.value)
        elif in_fields and not isinstance(declared, (ast.Name, ast.Attribute)):
            # Accelerate's `PartialState._shared_state` is one. Others refer to it, so it is changed in place.
            code = compile(ast.Expression(declared), source.file, "eval")
            yield functools.partial(_refill, _fields_of(value), code, namespace, owner)


def _refill(fields: dict[Any, Any], declared: CodeType, namespace: dict[str, Any], owner: object) -> None:
    fresh = dict(_fields_of(eval(declared, namespace, vars(owner))))
    fields.clear()
    fields.update(fresh)


def _emptied_memos(module: ModuleType, source: _Source) -> Iterator[Step]:
    for memo, declared in source.memos:
        code = compile(ast.Expression(declared), source.file, "eval")
        # One that needs the names of a class body is left as it is.
        if all(name in vars(module) or name in vars(builtins) for name in _variables_of(declared)):
            yield functools.partial(_refill_memo, memo, code, vars(module))


def _variables_of(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _refill_memo(memo: Any, declared: CodeType, namespace: dict[str, Any]) -> None:
    if (fresh := eval(declared, namespace)) is not memo:
        memo.clear()
        (memo.extend if isinstance(memo, list) else memo.update)(fresh)


def _assign_again(statement: ast.Assign, file: str, namespace: dict[str, Any]) -> None:
    """As for Lightning's ``rank_zero_only.rank = getattr(rank_zero_only, "rank", _get_rank() or 0)``."""
    with contextlib.suppress(AttributeError):
        exec(f"del {', '.join(map(ast.unparse, statement.targets))}", namespace)
    exec(compile(ast.Module([statement], []), file, "exec"), namespace)


class _Source(NamedTuple):
    file: str
    # The expression that each (global,) and each (class, attribute) starts as.
    variables: dict[tuple[str, ...], ast.expr]
    # The globals that are assigned to by functions which ask for the rank.
    set_from_rank: set[str]
    asks_at_import: list[ast.stmt]
    # The mutable default arguments of functions which ask for the rank, and the expression of each.
    memos: list[tuple[Any, ast.expr]]


_sources: WeakKeyDictionary[ModuleType, _Source] = WeakKeyDictionary()


def _source_of(module: ModuleType) -> _Source:
    if module not in _sources:
        _sources[module] = _read_source(vars(module))
    return _sources[module]


def _read_source(namespace: dict[str, Any]) -> _Source:
    file = namespace.get("__file__") or ""
    try:
        text = Path(file).read_text(encoding="utf-8-sig", errors="replace") if file.endswith(".py") else ""
    except OSError:  # inside a zip file, for example
        text = ""
    # Parsing is slow, and most modules neither ask for the rank nor have a function that does.
    if not re.search(r"RANK|WORLD_SIZE|rank\(|world_size\(", text) and not (
        text and _has_a_reader(namespace)
    ):
        return _Source(file, {}, set(), [], [])
    tree = ast.parse(text, file)
    at_import = list(_run_at_import(tree.body))
    readers = list(filter(asks_for_rank, _functions_defined_in(namespace)))
    variables = {
        (*scope, target.id): node.value
        for scope, node in at_import
        if readers and isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
        if isinstance(target, ast.Name)
    }
    set_from_rank = {name for function in readers for name in _globals_set_by(function)}
    asks_at_import = [node for _, node in at_import if running_asks([node], namespace)]
    memos = [memo for function in readers for memo in _memos_of(function, tree)]
    return _Source(file, variables, set_from_rank, asks_at_import, memos)


def _memos_of(function: FunctionType, tree: ast.Module) -> Iterator[tuple[Any, ast.expr]]:
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if not any(issubclass(type(value), _MEMOS) for value in defaults):
        return
    code = function.__code__
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            declared = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
            if first_line == code.co_firstlineno and len(declared) == len(defaults):
                for value, expression in zip(defaults, declared, strict=True):
                    is_its_own = not isinstance(expression, (ast.Name, ast.Attribute, ast.Subscript))
                    if is_its_own and issubclass(type(value), _MEMOS):
                        yield value, expression


def _has_a_reader(namespace: dict[str, Any]) -> bool:
    """Whether a module defines or imports something that asks for the rank, or a module that does."""
    name = namespace.get("__name__", "")
    modules = (vars(value) for value in namespace.values() if type(value) is ModuleType)
    siblings = [each for each in modules if each["__name__"].partition(".")[0] == name.partition(".")[0]]
    return any(asks_for_rank(value) for each in (namespace, *siblings) for value in list(each.values()))


def _functions_defined_in(namespace: dict[str, Any]) -> Iterator[FunctionType]:
    for value in list(namespace.values()):
        for member in vars(value).values() if issubclass(type(value), type) else [value]:
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            while type(function) is FunctionType and function.__globals__ is not namespace:
                function = vars(function).get("__wrapped__")  # it is decorated, or not of this module
            if type(function) is FunctionType:
                yield function


def _globals_set_by(function: FunctionType) -> Iterator[str]:
    code = function.__code__
    if dis.opmap["STORE_GLOBAL"] in code.co_code[::2]:  # disassembling is slow
        yield from (step.argval for step in dis.get_instructions(code) if step.opname == "STORE_GLOBAL")


def _run_at_import(
    body: list[ast.stmt], scope: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], ast.stmt]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _run_at_import(node.body, (*scope, node.name))
        elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
            yield scope, node
