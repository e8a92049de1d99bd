"""Tells which rank the calling thread belongs to, for patches that act on ranks only."""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .groups import PythonProcessGroup


@dataclass
class Identity:
    """Who the calling thread is, for the patches of `virtualized`."""

    rank: int
    world_size: int
    store: dist.Store
    # From a group's name and its global ranks to this rank's handle on it.
    make_group: Callable[[str, Sequence[int]], PythonProcessGroup]
    # Unique to the run and the rank, which a thread id is not.
    serial: int = field(default_factory=itertools.count(1).__next__)
    # The names of the groups that it has made.
    group_names: set[str] = field(default_factory=set)
    # Whether the process is a forked child of the run.
    is_forked: Callable[[], bool] = lambda: False
    # A thread that the rank has started can outlive the run.
    run_is_over: Callable[[], bool] = lambda: False


class _ThisThread(threading.local):
    identity: Identity | None = None


this_thread = _ThisThread()


def on_ranks(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        identity = this_thread.identity
        if identity is None or identity.run_is_over():
            return original(*args, **kwargs)
        return replacement(identity, original, *args, **kwargs)

    return patched
