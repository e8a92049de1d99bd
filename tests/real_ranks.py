"""Start real ranks from a test, talking over loopback only."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parent

# With port 0 the launcher binds a free port itself and shares that store with its ranks, so tests that run
# side by side cannot race for one.
_RENDEZVOUS = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
_FORK = ["--start-method=fork", "--run-path"]
# Put before a program, these make torchrun fork its ranks and run the program through strict_exit.py.
FORKED = [*_FORK, TESTS / "strict_exit.py"]
# Autograd imports the last of these, and with it sympy, at the first backward that is given a gradient.
_PRELOADED = ["torch.distributed.run", "vcollect", "torch.fx.experimental.symbolic_shapes"]


def free_port() -> int:
    """A loopback port that nothing uses at this moment."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_launcher(
    command: Sequence[object], *, timeout: float = 180, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a command that starts ranks. They can import the checkout and the modules in tests/."""
    path = [str(ROOT), str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(path),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        **(env or {}),
    }
    argv = [str(word) for word in command]
    pipe = subprocess.PIPE
    with subprocess.Popen(argv, env=environment, stdout=pipe, stderr=pipe, text=True) as launcher:
        try:
            stdout, stderr = launcher.communicate(timeout=timeout)
        except BaseException as error:
            _kill_tree(launcher.pid)
            if isinstance(error, subprocess.TimeoutExpired):
                stdout, stderr = launcher.communicate()
                raise TimeoutError(f"{argv} ran for over {timeout} s:\n{stdout}\n{stderr}") from None
            raise
    return subprocess.CompletedProcess(argv, launcher.returncode, stdout, stderr)


def torchrun(
    nproc: int, *args: object, timeout: float = 180, env: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `torchrun --nproc-per-node nproc *args` and capture its text. `env` adds to the environment."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={nproc}", *_RENDEZVOUS]
    return run_launcher([*launcher, *args], timeout=timeout, env=env)


def forked_torchrun(
    nproc: int,
    *args: object,
    preload: Sequence[str] = (),
    strict: bool = True,
    timeout: float = 180,
    env: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    """As `torchrun`, for CPU ranks. If `strict`, they fail when a process group outlives their program.

    Most of a rank's time goes to imports, so the ranks are forks of the launcher, which has imported torch,
    vcollect and the modules in `preload` once for all of them. Without `strict`, the program has to be a
    script that ends without `sys.exit(0)`.
    """
    start = f"import {', '.join([*_PRELOADED, *preload])}; torch.distributed.run.main()"
    launcher = [sys.executable, "-c", start, f"--nproc-per-node={nproc}", *_RENDEZVOUS]
    return run_launcher([*launcher, *(FORKED if strict else _FORK), *args], timeout=timeout, env=env)


def without_torchrun(commands: Sequence[Sequence[object]]) -> list[subprocess.CompletedProcess[str]]:
    """Run each command as one rank. torchrun would hide their exit codes, and end them when one fails."""
    group = {"WORLD_SIZE": str(len(commands)), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}

    def start(rank: int) -> subprocess.CompletedProcess[str]:
        return run_launcher(commands[rank], env={**group, "RANK": str(rank), "LOCAL_RANK": str(rank)})

    with ThreadPoolExecutor(len(commands)) as pool:
        return list(pool.map(start, range(len(commands))))


def _kill_tree(pid: int) -> None:
    """Kill a process and its descendants. torchrun gives each rank a session, so `killpg` would miss them."""
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGSTOP)  # it must not start a child while we list them
        for child in _children(pid):
            _kill_tree(child)
        os.kill(pid, signal.SIGKILL)


def _children(pid: int) -> list[int]:
    children = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # the process has ended since the listing
            _state, parent, *_ = stat.read_text().rpartition(")")[2].split()
            if int(parent) == pid:
                children.append(int(stat.parent.name))
    return children
