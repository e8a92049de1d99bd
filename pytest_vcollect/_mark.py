"""Reads the `ranks` mark."""

import inspect
from typing import NamedTuple, NoReturn

import pytest

HELP = "ranks(*world_sizes, device=None, timeout=None): run the test's body on each of these numbers of ranks"

# The name of the plugin that runs marked tests. A real rank blocks it, and so calls them as plain tests.
RUNNER = "vcollect-ranks"

_SIZE = "_vcollect_world_size"


class World(NamedTuple):
    """The ranks that a test needs."""

    size: int
    device_type: str


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Make one test for each number of ranks."""
    if mark := metafunc.definition.get_closest_marker("ranks"):
        _check(mark, metafunc.definition)
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, mark.args, ids="{}ranks".format)


def world_of(item: pytest.Item | None) -> World | None:
    """None for a test without the mark."""
    if item is None or (mark := item.get_closest_marker("ranks")) is None:
        return None
    _check(mark, item)
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if _SIZE not in params and len(mark.args) > 1:
        _refuse(item, "takes one number of ranks when it is added by pytest.param or a hook")
    on_cuda = any(_names_cuda(value) for value in params.values())
    return World(params.get(_SIZE, mark.args[0]), mark.kwargs.get("device") or ("cuda" if on_cuda else "cpu"))


def timeout_of(item: pytest.Item) -> float | None:
    return next(item.iter_markers("ranks")).kwargs.get("timeout")


def _names_cuda(value: object) -> bool:
    is_device = isinstance(value, str) or (type(value).__module__, type(value).__name__) == (
        "torch",
        "device",
    )
    return is_device and str(value).partition(":")[0] == "cuda"


def _check(mark: pytest.Mark, item: pytest.Item) -> None:
    if not mark.args or not all(type(size) is int and size > 0 for size in mark.args):
        _refuse(item, f"got {mark.args}; expected positive numbers of ranks, as in ranks(2, 4)")
    if unknown := sorted(mark.kwargs.keys() - {"device", "timeout"}):
        _refuse(item, f"got the options {unknown}; expected device or timeout")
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
