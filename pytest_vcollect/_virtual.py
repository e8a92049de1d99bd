"""Runs marked tests on virtual ranks."""

import copy
import unittest
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytest

from pytest_vcollect import _mark, _schedules


def pytest_runtest_setup(item: pytest.Item) -> None:
    _mark.world_of(item)  # refuses the kinds of test that never reach the hook below


@pytest.hookimpl(hookwrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Iterator[None]:
    world, body = _mark.world_of(pyfuncitem), pyfuncitem.obj
    if world is None:
        yield
        return

    def on_ranks(**arguments: Any) -> object:
        __tracebackhide__ = True
        from vcollect import virtual

        copies = [_own_copy(arguments, pyfuncitem, warn=rank == 1) for rank in range(world.size)]
        skips: list[BaseException] = []
        returned: list[object] = []

        def program() -> None:
            __tracebackhide__ = True
            try:
                returned.append(body(**copies.pop()))
            except (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest) as skip:
                skips.append(skip)  # the others go on, since a failure of theirs counts for more

        try:
            options = _mark.packages_of(pyfuncitem) | _schedules.options_of(pyfuncitem)
            virtual.run(program, world.size, timeout=_mark.timeout_of(pyfuncitem), **options)
        except (virtual.CollectiveMismatch, virtual.Deadlock) as fault:
            if not (skips and isinstance(fault, virtual.Deadlock)):  # ranks may wait for one that skipped
                # The message has each rank's line. The traceback has only the scheduler's.
                raise fault.with_traceback(None) from None
        if skips:
            raise skips[0]
        return next((value for value in returned if value is not None), None)  # pytest warns of any other

    pyfuncitem.obj = on_ranks
    yield
    pyfuncitem.obj = body


def _own_copy(arguments: dict[str, Any], item: pytest.Item, *, warn: bool) -> dict[str, Any]:
    """One rank's arguments. pytest's own objects, and those that cannot be copied, are shared."""
    own = dict(arguments)
    memo: dict[int, Any] = {}  # one for all, so that an optimizer still points at its model
    for name, value in arguments.items():
        if isinstance(value, ModuleType) or type(value).__module__.startswith(("_pytest.", "pytest")):
            continue
        try:
            attempt = dict(memo)  # a failure leaves half-built objects in it
            own[name] = copy.deepcopy(value, attempt)
            memo = attempt
        except Exception as error:
            if warn:
                _warn_of_sharing(name, error, item)
    return own


def _warn_of_sharing(name: str, error: Exception, item: pytest.Item) -> None:
    from vcollect._warnings import VirtualRankWarning, warn_once  # this imports torch

    _, line, _ = item.location  # as it was before the test's function was wrapped
    warn_once(
        f"virtual ranks share the fixture {name!r}, since it cannot be deep-copied, so each sees what the "
        f"others do to it. Make it in the test's body, or use --real-ranks. The cause: {error}",
        VirtualRankWarning,
        (str(item.path), (line or 0) + 1),
    )
