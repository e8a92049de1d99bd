"""Runs a program written for torchrun on virtual ranks, each as if it had an interpreter to itself."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from . import _torch_internals
from ._main_module import run_as_main
from ._one_gpu import OneGpu
from ._output import Route, routed_output
from ._packages import Copies, ExitHandlers, Loggers, PackageRule, Script, SearchPath
from ._run import exclusive, run_world
from ._scenario import Scenario
from ._signals import Signals
from ._slot import attributes, patched
from ._threads import like_an_interpreter


class Worker(NamedTuple):
    """What the launcher gives one rank."""

    arguments: Sequence[str]
    environment: Mapping[str, str]
    stdout: Route
    stderr: Route


def run_script(
    name: str,
    workers: Sequence[Worker],
    *,
    is_module: bool,
    timeout: float | None,
    forwarded_signals: Sequence[int],
    shutdown_timeout: float,
    rule: PackageRule,
    scenario: Scenario,
) -> None:
    """Run ``python name``, or ``python -m name``, on a rank for each worker.

    Raises:
        SystemExit: A rank exited with a failure, or the job got a signal. The message says which.
        BaseException: What `run` raises.
    """
    program = name if is_module else str(Path(name).absolute())
    folder = Path.cwd() if is_module else Path(program).resolve().parent
    modules = Copies(rule, Script(folder, package=program.partition(".")[0] if is_module else None))
    exit_handlers = ExitHandlers(modules.is_copied)
    loggers, search_path = Loggers(modules.is_copied), SearchPath(modules.is_copied)
    signals = Signals(len(workers), forwarded_signals, shutdown_timeout)
    gpu = None if scenario.fake else _one_gpu()

    def main(rank: int) -> None:
        os.environ.update(workers[rank].environment)
        sys.argv = [name, *workers[rank].arguments]
        with gpu or contextlib.nullcontext(), _exit_status(rank), contextlib.ExitStack() as at_exit:
            at_exit.callback(exit_handlers.run)
            with like_an_interpreter(), _successful_exit():
                run_as_main(program, is_module=is_module)

    try:
        with (
            exclusive(),
            patched(sys, path=[str(folder), *sys.path]),
            modules.watching(),
            loggers.watching(),
            search_path.watching(),
            exit_handlers.held_back(),
            signals.forwarding(),
            gpu.elsewhere() if gpu else contextlib.nullcontext(),
            routed_output("stdout", [worker.stdout for worker in workers]),
            routed_output("stderr", [worker.stderr for worker in workers]),
        ):
            programs = [functools.partial(main, rank) for rank in range(len(workers))]
            slots = [modules.slot(), attributes(sys, "argv"), loggers.slot(), search_path.slot()]
            run_world(programs, timeout, scenario, slots)
    except (KeyboardInterrupt, SystemExit) as stop:
        if signals.received is None:
            raise
        notes = getattr(stop, "__notes__", [])
        raise SystemExit("\n".join([f"stopped by {signals.received.name}", *notes])) from None
    if signals.received is not None:
        raise SystemExit(f"stopped by {signals.received.name}")


def _one_gpu() -> OneGpu | None:
    return OneGpu(torch.cuda.current_device()) if _torch_internals.cuda_is_usable() else None


@contextlib.contextmanager
def _successful_exit() -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if stop.code not in (None, 0):
            raise


@contextlib.contextmanager
def _exit_status(rank: int) -> Iterator[None]:
    """Let a rank that exits with success end alone. Any other exit ends the job."""
    try:
        yield
    except SystemExit as stop:
        if stop.code is not None and stop.code != 0:
            how = f"with code {stop.code:d}" if isinstance(stop.code, int) else f"with: {stop.code}"
            raise SystemExit(f"rank {rank} exited {how}") from None
