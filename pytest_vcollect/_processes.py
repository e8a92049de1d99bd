"""Starts, drives and ends the processes of one world. `_rank.py` is their program."""

import contextlib
import itertools
import os
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pytest

from pytest_vcollect import _mark
from pytest_vcollect._fork_server import ForkServer
from pytest_vcollect._protocol import RankWarning, address

Verdict = dict[str, Any]
"""The attributes of a test's report that say how it went."""

# Seconds for the ranks to start, to finish a test once one of them has left it, and to exit.
_START, _GRACE, _EXIT = 300.0, 2.0, 30.0


class Processes:
    """One pytest session for each rank. They collect ``files``, and run the tests that they are sent."""

    def __init__(
        self, server: ForkServer, world: _mark.World, config: pytest.Config, files: list[str]
    ) -> None:
        self.alive = True
        self._config, self._started = config, False
        self._folder = Path(tempfile.mkdtemp(prefix="vcollect-ranks-"))
        self._ranks = [_Rank(server, index, world.size, self._folder) for index in range(world.size)]
        arguments = [*config.invocation_params.args, "-s", "-p", f"no:{_mark.RUNNER}"]
        arguments += ["-n0"] if hasattr(config.option, "numprocesses") else []
        for rank in self._ranks:
            own = f"--basetemp={self._folder / str(rank.index)}"  # pytest empties the one that it is given
            rank.send(([*arguments, own], files, world.device_type, self._folder / "store"))

    def run(self, item: pytest.Item, following: pytest.Item | None, timeout: float) -> Verdict:
        """Run a test on every rank. The processes end, unless they are fit for another."""
        reusable = False
        try:
            if not self._started:
                self._started = True
                if verdicts := self._hear_all(_START):
                    return _merge(verdicts)
            tmp_path = tempfile.mkdtemp(dir=self._folder)
            for rank in self._ranks:
                rank.send((address(item), address(following), tmp_path))
            verdicts = self._hear_all(timeout)
            # Ranks that left the test at different lines, or by an error, may be out of step.
            in_step = not verdicts or (
                len(verdicts) == len(self._ranks)
                and all(v["outcome"] == "skipped" and "wasxfail" not in v for v in verdicts.values())
                and len({v["longrepr"] for v in verdicts.values()}) == 1
            )
            reusable = in_step and all(rank.reusable for rank in self._ranks)
            return _merge(verdicts) if verdicts else self._ranks[0].passed
        finally:
            for rank in self._ranks:
                rank.show_output()
            if not reusable:
                self._kill()
            # Once each, however many ranks gave it.
            for warning in dict.fromkeys(each for rank in self._ranks for each in rank.take_warnings()):
                warning.report(item)

    def close(self) -> None:
        """Let the ranks take their group down and exit."""
        if self.alive:
            try:
                for rank in self._ranks:
                    rank.send(None)
                self._hear_all(_EXIT)
            finally:
                self._kill()

    def _kill(self) -> None:
        self.alive = False
        for rank in self._ranks:
            rank.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _hear_all(self, timeout: float) -> dict[int, Verdict]:
        """Wait until the ranks are idle. Returns the verdicts of those that did not pass, earliest first."""
        busy = {rank.connection: rank for rank in self._ranks}
        verdicts: dict[int, Verdict] = {}
        deadline = time.monotonic() + timeout
        for rank in self._ranks:
            rank.reusable = False
        while busy and (ready := wait(list(busy), max(deadline - time.monotonic(), 0))):
            for rank in [rank for connection, rank in busy.items() if connection in ready]:
                idle, verdict = rank.receive(self._config)
                if idle:
                    del busy[rank.connection]
                if verdict is not None and verdicts.get(rank.index, {}).get("outcome") != "failed":
                    verdicts[rank.index] = verdict
                    deadline = min(deadline, time.monotonic() + _GRACE)  # the others may wait for this one
        if busy and not verdicts:
            for rank in busy.values():
                stack = rank.stack()
                verdicts[rank.index] = _failure(f"rank {rank.index} still ran after {timeout} s:\n{stack}")
        return verdicts


class _Rank:
    def __init__(self, server: ForkServer, index: int, size: int, folder: Path) -> None:
        self.index, self.reusable = index, False
        self.passed: Verdict = {}
        self._server, self._name = server, f"rank {index} of {size}"
        self._exit_code: int | None = None
        self._warnings: list[RankWarning] = []
        (log := folder / f"{index}.log").touch()
        self._log = log.open(errors="replace")
        self._pid, self.connection = server.fork(index, size, log)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a rank that has died
            self.connection.send(message)

    def receive(self, config: pytest.Config) -> tuple[bool, Verdict | None]:
        """Take one message. Returns whether the rank is idle, and its verdict if it has not passed."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            code = self._end()
            how = f"signal {-code}" if code < 0 else f"exit code {code}"
            return True, _failure(f"{self._name} ended with {how}:\n{self._log.read()}")
        if isinstance(message, bool):
            self.reusable = message
            return True, None
        if isinstance(message, RankWarning):
            self._warnings.append(message)
            return False, None
        report = config.hook.pytest_report_from_serializable(config=config, data=message)
        verdict = {k: v for k, v in vars(report).items() if k in ("outcome", "longrepr", "wasxfail")}
        # A strict xfail that passes here is a failure only if it passes on every rank.
        if report.passed or report.longreprtext.startswith("[XPASS(strict)]"):
            if report.when == "call":
                self.passed = verdict
            return False, None
        if report.skipped and "wasxfail" not in verdict:
            verdict["longrepr"] = tuple(report.longrepr)
        elif hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection(f"raised on real {self._name}", f"in {report.when}")
        return False, verdict

    def take_warnings(self) -> list[RankWarning]:
        taken, self._warnings = self._warnings, []
        return taken

    def stack(self) -> str:
        """Where the rank is, up to pytest's frames. Native code answers too, through faulthandler."""
        self.show_output()
        os.kill(self._pid, signal.SIGUSR1)
        time.sleep(0.2)
        lines = self._log.read().splitlines()
        return "\n".join(itertools.takewhile(lambda line: "/_pytest/" not in line, lines))

    def show_output(self) -> None:
        for line in self._log.read().splitlines():
            print(f"[rank {self.index}] {line}")

    def kill(self) -> None:
        self._end()
        self.connection.close()
        self._log.close()

    def _end(self) -> int:
        if self._exit_code is None:
            self._exit_code = self._server.end(self._pid)
        return self._exit_code


def _failure(text: str) -> Verdict:
    return {"outcome": "failed", "longrepr": text}


def _merge(verdicts: dict[int, Verdict]) -> Verdict:
    """The first failure, since later ones are often its consequences. Without one, the first skip."""
    failed = [verdict for verdict in verdicts.values() if verdict["outcome"] == "failed"]
    if not failed:
        return next(iter(verdicts.values()))
    first = failed[0]["longrepr"]
    if not hasattr(first, "addsection"):  # a death or a timeout. Raised, so that an xfail mark applies to it
        pytest.fail("\n".join(str(verdict["longrepr"]) for verdict in failed), pytrace=False)
    for rank, verdict in verdicts.items():
        if verdict["outcome"] == "failed" and (other := verdict["longrepr"]) is not first:
            first.addsection(f"rank {rank} failed too", str(getattr(other, "reprcrash", None) or other))
    return failed[0]
