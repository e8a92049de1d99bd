"""Starts, drives and ends the processes of one world. `_rank.py` is their program."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from typing import Any

import pytest

from pytest_vcollect import _mark

Verdict = dict[str, Any]
"""The attributes of a test's report that say how it went."""

# Seconds for the ranks to start, to finish a test once one of them has left it, and to exit.
_START, _GRACE, _EXIT = 300.0, 2.0, 30.0


def address(item: pytest.Item | None) -> tuple[str, str] | None:
    """Names a test in any process. Node ids do not: they depend on the command line, and on xdist."""
    return (str(item.path), item.getmodpath()) if isinstance(item, pytest.Function) else None


class Processes:
    """One pytest session for each rank. They collect ``files``, and run the tests that they are sent."""

    def __init__(self, world: _mark.World, config: pytest.Config, files: list[str]) -> None:
        self.alive = True
        self._config, self._started = config, False
        self._folder = Path(tempfile.mkdtemp(prefix="vcollect-ranks-"))
        self._ranks = [_Rank(index, world, config, files, self._folder) for index in range(world.size)]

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
    def __init__(
        self, index: int, world: _mark.World, config: pytest.Config, files: list[str], folder: Path
    ) -> None:
        self.index, self.reusable = index, False
        self.passed: Verdict = {}
        self._size = world.size
        self.connection, theirs = Pipe()
        log = folder / f"{index}.log"
        with theirs, log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-m", "pytest_vcollect._rank", str(theirs.fileno())],
                cwd=config.invocation_params.dir,
                env=_environment(index, world.size),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # a group that can be killed whole, and that Ctrl-C does not reach
            )
        self._log = log.open(errors="replace")
        arguments = [*config.invocation_params.args, "-s", f"--basetemp={folder / str(index)}"]
        arguments += [
            "-p",
            f"no:{_mark.RUNNER}",
            *(["-n0"] if hasattr(config.option, "numprocesses") else []),
        ]
        self.send((arguments, files, world.device_type, folder / "store"))

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # `receive` reports a rank that has died
            self.connection.send(message)

    def receive(self, config: pytest.Config) -> tuple[bool, Verdict | None]:
        """Take one message. Returns whether the rank is idle, and its verdict if it has not passed."""
        try:
            message = self.connection.recv()
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_GRACE)
            code = self._process.returncode
            how = f"signal {-code}" if code and code < 0 else f"exit code {code}"
            return True, _failure(f"rank {self.index} of {self._size} ended with {how}:\n{self._log.read()}")
        if isinstance(message, bool):
            self.reusable = message
            return True, None
        report = config.hook.pytest_report_from_serializable(config=config, data=message)
        verdict = {k: v for k, v in vars(report).items() if k in ("outcome", "longrepr", "wasxfail")}
        if report.passed:
            if report.when == "call":
                self.passed = verdict
            return False, None
        if report.skipped and "wasxfail" not in verdict:
            verdict["longrepr"] = tuple(report.longrepr)
        elif hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection(
                f"raised on real rank {self.index} of {self._size}", f"in {report.when}"
            )
        return False, verdict

    def stack(self) -> str:
        """Where the rank is, up to pytest's frames. Native code answers too, through faulthandler."""
        self.show_output()
        self._process.send_signal(signal.SIGUSR1)
        time.sleep(0.2)
        lines = self._log.read().splitlines()
        return "\n".join(line for line in lines if "/_pytest/" not in line and "/pluggy/" not in line)

    def show_output(self) -> None:
        for line in self._log.read().splitlines():
            print(f"[rank {self.index}] {line}")

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self.connection.close()
        self._log.close()


def _environment(rank: int, size: int) -> dict[str, str]:
    return {
        "OMP_NUM_THREADS": "1",  # as torchrun does
        **os.environ,
        **dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)),
        **dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(size)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], "lo"),
        "NCCL_IB_DISABLE": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }


def _failure(text: str) -> Verdict:
    return {"outcome": "failed", "longrepr": text}


def _merge(verdicts: dict[int, Verdict]) -> Verdict:
    """The first failure, since later ones are often its consequences. Without one, the first skip."""
    failed = [verdict for verdict in verdicts.values() if verdict["outcome"] == "failed"]
    if not failed:
        return next(iter(verdicts.values()))
    first = failed[0]["longrepr"]
    if isinstance(first, str):  # a death or a timeout, of which every rank's side matters
        return _failure("\n".join(dict.fromkeys(str(verdict["longrepr"]) for verdict in failed)))
    for rank, verdict in verdicts.items():
        if verdict["outcome"] == "failed" and (other := verdict["longrepr"]) is not first:
            first.addsection(f"rank {rank} failed too", str(getattr(other, "reprcrash", None) or other))
    return failed[0]
