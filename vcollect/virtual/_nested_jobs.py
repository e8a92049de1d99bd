"""Refuses a job that a rank launches: every virtual rank would start all of it, on real processes."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.multiprocessing

from . import _torch_internals
from ._faults import nested_job
from ._scheduler import unforked_owner
from ._slot import patched

# The launcher is the command itself, after any variables and folders, or it is the module of ``python -m``.
_LAUNCHER = re.compile(
    r"(?:^|[;&|(]|\s-c\s)\s*(?:(?:\w+=\S*|env|exec)\s+)*(?:\S*/)?(torchrun|accelerate\s+launch)(?:\s|$)"
    r"|\s-m\s*(torch\.distributed\.(?:run|launch))(?:\s|$)"
)


@contextlib.contextmanager
def no_nested_jobs() -> Iterator[None]:
    """Patch the ways to launch a job, for one run. Off a rank they act as before."""

    def checked(original: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if unforked_owner() is not None:
                check(*args, **kwargs)
            return original(*args, **kwargs)

        return call

    with contextlib.ExitStack() as undo:

        def guard(owner: Any, name: str, check: Callable[..., None]) -> None:
            undo.enter_context(patched(owner, **{name: checked(getattr(owner, name), check)}))

        guard(torch.multiprocessing, "start_processes", _check_spawn)
        guard(sys.modules["torch.multiprocessing.spawn"], "start_processes", _check_spawn)
        guard(subprocess.Popen, "__init__", lambda popen, args, *_, **__: _check_command(args))
        guard(os, "system", _check_command)
        _torch_internals.when_imported(
            "torch.distributed.launcher.api", lambda api: guard(api, "launch_agent", _refuse_agent), undo
        )
        yield


def _check_spawn(fn: object, args: object = (), nprocs: int = 1, *_: object, **__: object) -> None:
    if nprocs > 1:
        name = getattr(fn, "__name__", "fn")
        raise nested_job(
            f"torch.multiprocessing.spawn with nprocs={nprocs}",
            f"Call {name}(int(os.environ['RANK']), *args) in its place, with {nprocs} virtual ranks",
        )


def _check_command(command: Any) -> None:
    words = command if isinstance(command, (list, tuple)) else [command]
    line = " ".join(os.fsdecode(word) for word in words if isinstance(word, (str, bytes, os.PathLike)))
    if launcher := _LAUNCHER.search(line):
        raise nested_job(launcher[1] or launcher[2], "Give the script that it launches to vcollect run")


def _refuse_agent(*_: object, **__: object) -> None:
    raise nested_job("torchrun's launcher", "Give the script that it launches to vcollect run")
