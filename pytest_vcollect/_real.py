"""Runs marked tests on real ranks, and reports what they found as one test."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import pytest

from pytest_vcollect import _mark
from pytest_vcollect._fork_server import ForkServer
from pytest_vcollect._processes import Processes, Verdict

# The watcher cannot see a wait on anything but a collective, so there is always a limit, in seconds.
DEFAULT_TIMEOUT = 300


class Runner:
    """Keeps one set of processes, for as long as the tests need the same world and leave it in order."""

    def __init__(self) -> None:
        self._server: ForkServer | None = None
        self._processes: Processes | None = None
        self._next: pytest.Item | None = None
        self._verdict: Verdict | None = None

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.get_closest_marker("ranks"):
            self._started_server(item.config)  # it imports torch while the collection goes on

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield
        items.sort(key=lambda item: _valid_world(item) or ())

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> Iterator[None]:
        self._next = nextitem if _valid_world(nextitem) == _valid_world(item) else None
        yield
        if self._next is None:
            self._close_processes()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if _mark.world_of(item):
            item.setup = lambda: None  # type: ignore[method-assign]  # each rank sets up the fixtures

    @pytest.hookimpl(tryfirst=True)
    def pytest_pyfunc_call(self, pyfuncitem: pytest.Function) -> bool | None:
        if (world := _mark.world_of(pyfuncitem)) is None:
            return None
        if self._processes is None or not self._processes.alive:
            files = {str(item.path): None for item in pyfuncitem.session.items if _valid_world(item) == world}
            self._processes = Processes(
                self._started_server(pyfuncitem.config), world, pyfuncitem.config, list(files)
            )
        timeout = _mark.timeout_of(pyfuncitem) or DEFAULT_TIMEOUT
        self._verdict = self._processes.run(pyfuncitem, self._next, timeout)
        return True

    # Outermost, to overrule what pytest makes of an xfail mark here: only the ranks saw the exception.
    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if self._verdict is not None:
            vars(report).pop("wasxfail", None)
            vars(report).update(self._verdict)
            self._verdict = None

    def pytest_sessionfinish(self) -> None:
        self._close_processes()
        if self._server is not None:
            self._server.close()

    def _started_server(self, config: pytest.Config) -> ForkServer:
        self._server = self._server or ForkServer(config.invocation_params.dir)
        return self._server

    def _close_processes(self) -> None:
        if self._processes is not None:
            self._processes.close()
            self._processes = None


def _valid_world(item: pytest.Item | None) -> _mark.World | None:
    with contextlib.suppress(pytest.fail.Exception):  # a bad mark fails its own test, at setup
        return _mark.world_of(item)
    return None
