"""Puts the patches of this package in place for the length of a run."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import device_mesh

from . import creation
from .dynamo import force_eager
from .group_names import unregister_own
from .identity import Identity, on_ranks
from .memory import resizes_are_counted
from .names import c10d, private, require
from .operators import RankOperators
from .profiler import OneProfiler
from .state import own_safe_globals
from .threads import set_guard_from_lasting_thread


@contextlib.contextmanager
def virtualized() -> Iterator[None]:
    """Patch torch so that, on the thread of a rank, every process group that it creates is virtual."""
    profiler, operators = OneProfiler(), RankOperators()
    with contextlib.ExitStack() as undo:
        undo.callback(operators.close)
        patches: list[tuple[Any, str, Callable[..., Any]]] = [
            (c10d, "rendezvous", creation.rendezvous),
            (sys.modules["torch.distributed.rendezvous"], "_rendezvous_helper", creation.direct_rendezvous),
            (c10d, "_unregister_all_process_groups", unregister_own),
            (c10d, "_new_process_group_helper", creation.create_group),
            (c10d, "_is_barrier_after_init", creation.no_store_barrier),
            (dist, "split_group", creation.refuse_to_split),
            (device_mesh.DeviceMesh, "__init__", creation.init_mesh),
            (device_mesh.DeviceMesh, "__setstate__", creation.init_mesh),
            (device_mesh.DeviceMesh, "__getstate__", creation.portable_mesh_state),
            (torch.autograd.profiler, "_prepare_profiler", profiler.claim),
            (torch.autograd.profiler, "_enable_profiler", profiler.claim),
            (torch.autograd.profiler, "_disable_profiler", profiler.release),
            (torch.autograd, "_engine_run_backward", _backward_on_this_thread),
            (private._C, "_ensureCUDADeviceGuardSet", set_guard_from_lasting_thread),
            (private._weights_only_unpickler, "_get_user_allowed_globals", own_safe_globals),
            *operators.patches(),
        ]
        for owner, name, replacement in patches:
            original = require(owner, name)
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, on_ranks(replacement, original))
        # C++ log lines carry this number, and ``init_process_group`` sets it.
        undo.callback(
            private._C._distributed_c10d._set_global_rank, dist.get_rank() if dist.is_initialized() else -1
        )
        force_eager(undo)
        undo.enter_context(resizes_are_counted())
        yield


def _backward_on_this_thread(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> Any:
    # CUDA backward otherwise runs on one thread shared by all ranks, where a collective would block them all.
    # It is set for each call, because ``inference_mode(False)`` turns multithreading back on.
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)
