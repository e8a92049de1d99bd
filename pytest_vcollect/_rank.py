"""The program of a real rank: a pytest session that runs the tests which `_processes.py` sends it.

It sends back pytest's reports and warnings, and a bool whenever it is idle: whether it can take another test.
"""

import contextlib
import faulthandler
import io
import os
import queue
import random
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import numpy
import pytest
import torch
import torch.distributed as dist

from pytest_vcollect._protocol import RankWarning, address


class Rank:
    def __init__(self, connection: Connection, files: list[str], device_type: str, store: Path) -> None:
        self._connection, self._files, self._device_type, self._store = connection, files, device_type, store
        self._items: dict[object, pytest.Item] = {}
        self._orders: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._tmp_path = ""
        self._saw_fault = False
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                self._orders.put(self._connection.recv())
        os.killpg(0, signal.SIGKILL)  # pytest was killed, and nobody else would end a rank that is stuck

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self._config = config
        vars(config.option).update(usepdb=False, trace=False, lf=False, log_file=os.devnull)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        sys.stdout = sys.__stdout__  # pytest's reporter keeps the one that `main` gave it
        _seed()
        session.perform_collect(self._files)
        return True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items[address(item)] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            print(report.longreprtext)

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            self._connection.send(RankWarning.of(warning_message))

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr)
        os._exit(1)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.pytest_internalerror(excinfo.exconly())  # pytest.exit lands here too

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        # Only now, since pytest warns of an installed vcollect that was imported before it started.
        from vcollect._launch import LOOPBACK, joined

        os.environ.update(LOOPBACK)
        # A file, because torch's TCP store listens on every interface.
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        with joined(
            self._device_type, store=dist.FileStore(str(self._store), size), rank=rank, world_size=size
        ):
            world = dist.group.WORLD
            self._connection.send(True)
            while (order := self._orders.get()) is not None:
                test, following, self._tmp_path = order
                if test not in self._items:
                    raise LookupError(
                        f"this rank did not collect {test}: ids must not vary between processes"
                    )
                _seed()
                self._config.hook.pytest_runtest_protocol(
                    item=self._items[test], nextitem=self._items.get(following)
                )
                self._connection.send(dist.group.WORLD is world and not self._saw_fault)
            session._setupstate.teardown_exact(None)
        # The end of a session would write caches and reports over those of the main one. And if a test has
        # kept the group alive, gloo's threads could abort the interpreter as it shuts down.
        os._exit(0)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        # The test that was announced as the next may have been skipped, and never sent here.
        item.session._setupstate.teardown_exact(item)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_pyfunc_call(self) -> Iterator[None]:
        """Watch the body, and take back what it may leave changed, as the end of a virtual run does."""
        from vcollect._watch import FAULTS, Watcher

        environment, dtype = dict(os.environ), torch.get_default_dtype()
        watcher = Watcher()
        with torch.enable_grad():
            outcome: Any = yield
        try:
            # A failure or a skip here is the test's outcome. A deadlock of the others would hide it.
            watcher.stop(outcome.exception, tell_others=outcome.exception is None)
        except FAULTS as fault:
            outcome.force_exception(fault)
        self._saw_fault = watcher.saw_fault  # even if the body has caught it, the group may be broken
        torch.set_default_dtype(dtype)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        if self._device_type == "cuda" and outcome.excinfo is None and not self._saw_fault:
            torch.cuda.synchronize()  # an unmatched collective has to stall this test, not the next

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        self._connection.send(data | {"user_properties": []})  # these may not pickle

    @pytest.fixture
    def tmp_path(self) -> Path:
        """One folder for all ranks, as virtual ranks have."""
        return Path(self._tmp_path)


def _seed() -> None:
    """Virtual ranks draw the same numbers until they seed themselves, so real ones do too."""
    for seed in (random.seed, numpy.random.seed, torch.manual_seed):
        seed(0)


def main(connection: Connection, environment: dict[str, str], log: Path) -> NoReturn:
    """Turn a freshly forked process into a rank."""
    try:
        os.setsid()  # a group that can be killed whole
        os.environ.clear()
        os.environ.update(environment)
        output = os.open(log, os.O_WRONLY | os.O_APPEND)
        for stream in (1, 2):
            os.dup2(output, stream)
        # A child of this rank that held the line open would hide the rank's death.
        os.set_inheritable(connection.fileno(), False)
        os.register_at_fork(after_in_child=connection.close)
        faulthandler.register(signal.SIGUSR1, file=output, all_threads=False)
        arguments, *options = connection.recv()
        sys.stdout = io.StringIO()  # the main session does the reporting
        pytest.main(arguments, plugins=[Rank(connection, *options)])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # a session that went well has left by itself
