"""A process that has imported torch and forks the ranks, so that a new world costs no further import.

pytest's own process cannot fork them: by then it may have threads, and a CUDA context.
"""

import contextlib
import gc
import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path


class ForkServer:
    def __init__(self, cwd: Path) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", f"import {__name__} as m; m.serve({theirs.fileno()})"],
                cwd=cwd,
                env=_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # out of reach of Ctrl-C, on which pytest ends the ranks in order
            )

    def fork(self, rank: int, size: int, log: Path) -> tuple[int, Connection]:
        """Start a rank whose output goes to ``log``. Returns its process id, and the line to it."""
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        ours, theirs = Pipe()
        with theirs:
            self._connection.send((_environment() | {k: str(v) for k, v in place.items()}, log))
            send_handle(self._connection, theirs.fileno(), self._process.pid)
        return self._connection.recv(), ours

    def end(self, pid: int) -> int:
        """Kill a rank and its children, if they still run. Returns its exit code, or minus its signal."""
        self._connection.send(pid)
        return self._connection.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


def _environment() -> dict[str, str]:
    # One thread each, as under torchrun.
    return {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}


def serve(descriptor: int) -> None:
    # This imports torch, but must never touch CUDA: a forked child can use it only if its parent has not.
    from pytest_vcollect import _rank

    gc.freeze()  # a collection in a rank would copy every page that it shares with this process
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            if isinstance(order := connection.recv(), int):
                for kill in (os.killpg, os.kill):  # a rank that has only just started has no group yet
                    with contextlib.suppress(ProcessLookupError):
                        kill(order, signal.SIGKILL)
                connection.send(os.waitstatus_to_exitcode(os.waitpid(order, 0)[1]))
                continue
            with Connection(recv_handle(connection)) as line:
                if (pid := os.fork()) == 0:
                    connection.close()
                    _rank.main(line, *order)
            connection.send(pid)
