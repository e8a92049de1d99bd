"""Runs marked tests on virtual ranks."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import pytest

from pytest_vcollect import _mark


def pytest_runtest_setup(item: pytest.Item) -> None:
    _mark.world_of(item)  # refuses the kinds of test that never reach the hook below


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    world, body = _mark.world_of(pyfuncitem), pyfuncitem.obj
    if world is None:
        yield
        return

    def on_ranks(**arguments: Any) -> None:
        __tracebackhide__ = True
        from vcollect import virtual

        copies = [_own_copy(arguments) for _ in range(world.size)]
        try:
            virtual.run(lambda: body(**copies.pop()), world.size, timeout=_mark.timeout_of(pyfuncitem))
        except (virtual.CollectiveMismatch, virtual.Deadlock) as fault:
            # The message has each rank's line. The traceback has only the scheduler's.
            raise fault.with_traceback(None) from None
        except pytest.skip.Exception as skip:
            vars(skip).pop("__notes__", None)  # pytest would print the rank as a part of the reason
            raise

    pyfuncitem.obj = on_ranks
    yield
    pyfuncitem.obj = body


def _own_copy(arguments: dict[str, Any]) -> dict[str, Any]:
    """One rank's arguments. pytest's own objects, and those that cannot be copied, are shared."""
    own = dict(arguments)
    memo: dict[int, Any] = {}  # one for all, so that an optimizer still points at its model
    for name, value in arguments.items():
        if not type(value).__module__.startswith(("_pytest.", "pytest")):
            with contextlib.suppress(Exception):
                attempt = dict(memo)  # a failure leaves half-built objects in it
                own[name] = copy.deepcopy(value, attempt)
                memo = attempt
    return own
