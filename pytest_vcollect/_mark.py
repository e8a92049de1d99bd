"""Reads the `ranks` mark."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import pytest

HELP = (
    "ranks(*world_sizes, device=None, timeout=None, isolate=(), share=()): "
    "run the test's body on each of these numbers of ranks"
)

# The name of the plugin that runs marked tests. A real rank blocks it, and so calls them as plain tests.
RUNNER = "vcollect-ranks"

_CHOICE = "_vcollect_ranks"


class World(NamedTuple):
    """The ranks that a test needs."""

    size: int
    device_type: str


class _Choice(NamedTuple):
    """One number of ranks that a test's marks ask for, with the options that go with it."""

    size: int
    device: str | None
    timeout: float | None


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Make one test for each number of ranks and device."""
    definition = metafunc.definition
    if not definition.get_closest_marker("ranks"):
        return
    metafunc.fixturenames.append(_CHOICE)
    # pytest has no public way to parametrize each of the earlier cases by the marks of its `pytest.param`.
    cases = metafunc._calls
    if not any(_ranks_marks(case.marks) for case in cases):
        _parametrize_by(metafunc, _closest_marks(definition))
        return
    expanded = []
    for case in cases:
        metafunc._calls = [case]
        own = _ranks_marks([*definition.own_markers, *case.marks])
        _parametrize_by(metafunc, own or _closest_marks(definition))
        expanded += metafunc._calls
    metafunc._calls = expanded


def world_of(item: pytest.Item | None) -> World | None:
    """None for a test without the mark."""
    if item is None or item.get_closest_marker("ranks") is None:
        return None
    choice = _choice_of(item)
    on_cuda = any(_names_cuda(value) for value in _parameters(item).values())
    return World(choice.size, choice.device or ("cuda" if on_cuda else "cpu"))


def timeout_of(item: pytest.Item) -> float | None:
    return _choice_of(item).timeout


def packages_of(item: pytest.Item) -> dict[str, Any]:
    """The options ``isolate`` and ``share``, each from the closest mark that has it."""
    marks = reversed(list(item.iter_markers("ranks")))
    return {name: mark.kwargs[name] for mark in marks for name in ("isolate", "share") if name in mark.kwargs}


def _parametrize_by(metafunc: pytest.Metafunc, marks: list[pytest.Mark]) -> None:
    choices = _choices(marks, metafunc.definition)
    ids: list[str] = []
    for choice in choices:
        name = f"{choice.size}ranks"
        ids.append(f"{name}-{choice.device or 'default'}" if name in ids else name)
    metafunc.parametrize(_CHOICE, choices, ids=ids)


def _choice_of(item: pytest.Item) -> _Choice:
    marks = _closest_marks(item)
    choices = _choices(marks, item)
    chosen: _Choice | None = _parameters(item).get(_CHOICE)
    if chosen is None:
        if len(choices) > 1:
            _refuse(item, "takes one number of ranks when it is added by pytest.param or a hook")
        return choices[0]
    if chosen in choices:
        return chosen
    # A hook has added a mark since. It is too late for another number of ranks, but not for options.
    same_world = (choice for choice in choices if choice[:2] == chosen[:2])
    return next(same_world, choices[0]._replace(size=chosen.size))


def _closest_marks(item: pytest.Item) -> list[pytest.Mark]:
    """Those of the function, or else of its class, or else of its module: the outer ones are defaults."""
    return next(marks for node in reversed(item.listchain()) if (marks := _ranks_marks(node.own_markers)))


def _ranks_marks(marks: Iterable[pytest.Mark]) -> list[pytest.Mark]:
    return [mark for mark in marks if mark.name == "ranks"]


def _choices(marks: list[pytest.Mark], item: pytest.Item) -> list[_Choice]:
    """A number of ranks and a device that are named twice count once, with the longest timeout given."""
    timeouts: dict[tuple[int, str | None], list[float | None]] = {}
    for mark in marks:
        _check(mark, item)
        for size in mark.args:
            timeouts.setdefault((size, mark.kwargs.get("device")), []).append(mark.kwargs.get("timeout"))
    return [_Choice(*world, max(filter(None, given), default=None)) for world, given in timeouts.items()]


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _names_cuda(value: object) -> bool:
    is_device = isinstance(value, str) or (type(value).__module__, type(value).__name__) == (
        "torch",
        "device",
    )
    return is_device and str(value).partition(":")[0] == "cuda"


def _check(mark: pytest.Mark, item: pytest.Item) -> None:
    if not mark.args or not all(type(size) is int and size > 0 for size in mark.args):
        _refuse(item, f"got {mark.args}; expected positive numbers of ranks, as in ranks(2, 4)")
    if unknown := sorted(mark.kwargs.keys() - {"device", "timeout", "isolate", "share"}):
        _refuse(item, f"got the options {unknown}; expected device, timeout, isolate or share")
    if (device := mark.kwargs.get("device")) not in (None, "cpu", "cuda"):
        _refuse(item, f"got device={device!r}; expected 'cpu' or 'cuda'")
    timeout = mark.kwargs.get("timeout")
    if timeout is not None and not (type(timeout) in (int, float) and timeout > 0):
        _refuse(item, f"got timeout={timeout!r}; expected a positive number of seconds")
    # Other kinds of test do not go through `pytest_pyfunc_call`, and would pass without any rank.
    if type(item).__name__ == "TestCaseFunction" or not isinstance(item, pytest.Function):
        _refuse(item, "works on pytest's test functions and methods, not on unittest's or on doctests")
    if inspect.iscoroutinefunction(item.obj):
        _refuse(item, "does not work on async tests")


def _refuse(item: pytest.Item, problem: str) -> NoReturn:
    pytest.fail(f"{item.nodeid}: the ranks mark {problem}", pytrace=False)
