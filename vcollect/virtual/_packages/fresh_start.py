"""Undoes, for a rank, what the caller's import of a module has already worked out about the caller's rank.

A real rank imports the module with its own ``RANK`` set, and nothing has used the module yet. The caller's
import believes that it is process 0 of 1. The module's source tells which variables that can affect.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

# The ways to ask for the rank or the number of ranks, and the names under which packages keep the answers.
_VARIABLES = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"}
_GETTER = re.compile(r"get_(\w+_)?(rank|world_size)")
_MENTION = re.compile(rf"(RANK|WORLD_SIZE)[\"']|{_GETTER.pattern}\(")
_RANK = re.compile(r"_*((global|local)_)?(rank|process_index)", re.IGNORECASE)
_WORLD_SIZE = re.compile(r"_*(world_size|num_processes)", re.IGNORECASE)

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


class CannotSwap(RuntimeError):
    def __init__(self, module: str, reason: str, remedy: str | None = None) -> None:
        package = module.partition(".")[0]
        remedy = remedy or (
            f"Import {package} and the packages built on it only inside the function that the ranks run, so "
            "that each rank can import its own copy"
        )
        super().__init__(
            f"virtual ranks cannot each have their own state of {package}: {reason}. {remedy}. Or use "
            f"`vcollect run`, or real ranks. If no result depends on that state, pass share=[{package!r}]"
        )


class FreshStart(NamedTuple):
    # What each rank calls before it uses the module.
    steps: list[Callable[[], object]]
    # Why the steps are not enough, if they are not.
    obstacle: str | None = None


def fresh_start(module: ModuleType) -> FreshStart:
    namespace = vars(module)
    file = namespace.get("__file__") or ""
    source = _read_source(file)
    steps: list[Callable[[], object]] = []
    for path, declared in source.variables.items():
        owner = module if len(path) == 1 else namespace.get(path[0])
        value = getattr(owner, "__dict__", {}).get(path[-1])
        if path[-1] in source.set_by_readers or holds_rank({path[-1]: value}) or holds_rank(value):
            if isinstance(declared, ast.Constant):
                steps.append(functools.partial(setattr, owner, path[-1], declared.value))
            elif isinstance(value, dict) and re.fullmatch(r"\{\}|[\w.]+\(\)", ast.unparse(declared)):
                steps.append(value.clear)  # Accelerate's `PartialState._shared_state` is one
    obstacle = source.cached_reader and f"{module.__name__}.{source.cached_reader} caches the rank"
    for statement in source.reads_at_import:
        # Other statements can have passed the rank on, as `from module import RANK` does.
        if isinstance(statement, ast.Assign) and all(type(to) is ast.Attribute for to in statement.targets):
            steps.append(functools.partial(_assign_again, statement, file, namespace))
        else:
            obstacle = f"{module.__name__} reads the rank when it is imported, at {file}:{statement.lineno}"
    return FreshStart(steps, obstacle)


def holds_rank(value: object) -> bool:
    """Whether a dictionary or an object has a number under a name such as ``rank`` or ``process_index``."""
    return _number_named(_RANK, value) is not None


def world_size_in(value: object) -> int | None:
    return _number_named(_WORLD_SIZE, value)


def _number_named(pattern: re.Pattern[str], value: Any) -> int | None:
    if not issubclass(type(value), dict):
        try:
            value = object.__getattribute__(value, "__dict__")  # ``vars`` would wake up a proxy
        except (AttributeError, TypeError):
            return None
    numbers = (item for key, item in value.items() if type(item) is int and pattern.fullmatch(str(key)))
    return next(numbers, None)


def _assign_again(statement: ast.Assign, file: str, namespace: dict[str, Any]) -> None:
    """As for Lightning's ``rank_zero_only.rank = getattr(rank_zero_only, "rank", _get_rank() or 0)``."""
    with contextlib.suppress(AttributeError):
        exec(f"del {', '.join(map(ast.unparse, statement.targets))}", namespace)
    exec(compile(ast.Module([statement], []), file, "exec"), namespace)


class _Source(NamedTuple):
    """A *reader* is a function or a class that asks for the rank, itself or through another of its module."""

    # The expression that each global, or each (class, attribute), starts as.
    variables: Mapping[tuple[str, ...], ast.expr] = {}
    set_by_readers: frozenset[str] = frozenset()
    cached_reader: str | None = None
    reads_at_import: tuple[ast.stmt, ...] = ()


@functools.cache
def _read_source(file: str) -> _Source:
    try:
        text = Path(file).read_text(encoding="utf-8", errors="replace") if file.endswith(".py") else ""
    except OSError:  # inside a zip file, for example
        text = ""
    if not _MENTION.search(text):
        return _Source()
    tree = ast.parse(text, file)
    definitions = {node: _uses(node) for node in tree.body if isinstance(node, (*_FUNCTIONS, ast.ClassDef))}
    readers: set[str] = set()
    while more := {node.name for node, uses in definitions.items() if _reads(uses, readers)} - readers:
        readers |= more
    reading = [node for node in definitions if node.name in readers]
    at_import = list(_run_at_import(tree.body))
    return _Source(
        variables={
            (*scope, target.id): node.value
            for scope, node in at_import
            if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value
            for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
            if isinstance(target, ast.Name)
        },
        set_by_readers=frozenset(
            name
            for top in reading
            for node in ast.walk(top)
            if isinstance(node, ast.Global)
            for name in node.names
        ),
        cached_reader=next((node.name for node in reading if _is_cached(node)), None),
        reads_at_import=tuple(node for _, node in at_import if _reads(_uses(node, bodies=False), readers)),
    )


def _is_cached(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    return any(re.match(r"(functools\.)?(lru_)?cache\b", ast.unparse(each)) for each in node.decorator_list)


def _run_at_import(
    body: list[ast.stmt], scope: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], ast.stmt]]:
    for node in body:
        if isinstance(node, ast.ClassDef):
            yield from _run_at_import(node.body, (*scope, node.name))
        elif not (isinstance(node, ast.If) and "__main__" in ast.unparse(node.test)):
            yield scope, node


def _reads(uses: set[str], readers: set[str]) -> bool:
    from_environment = not uses.isdisjoint(_VARIABLES) and not uses.isdisjoint({"environ", "getenv"})
    calls = (name.removesuffix("()") for name in uses if name.endswith("()"))
    return from_environment or any(name in readers or _GETTER.fullmatch(name.lstrip("_")) for name in calls)


def _uses(node: ast.AST, *, bodies: bool = True) -> set[str]:
    """The names and strings in ``node``. A name that is called is also there with ``()`` after it.

    Without ``bodies``, those of functions are left out, since defining one does not run it.
    """
    uses, pending = set(), [node]
    while pending:
        node = pending.pop()
        if not bodies and isinstance(node, (*_FUNCTIONS, ast.Lambda)):
            pending.append(node.args)  # the default values
            continue
        pending += ast.iter_child_nodes(node)
        uses.add(f"{_name_of(node.func)}()" if isinstance(node, ast.Call) else _name_of(node))
    return uses


def _name_of(node: ast.AST) -> str:
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return getattr(node, "id", None) or getattr(node, "attr", "")
