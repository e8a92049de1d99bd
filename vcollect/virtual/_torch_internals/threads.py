"""Torch's thread-local state: what a rank's thread starts with, and what it must not leave behind."""

from __future__ import annotations

import _thread
import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .identity import Identity, this_thread
from .names import DTENSOR, lookup, private, require


@dataclass
class ThreadSettings:
    """The thread-local settings that a rank takes over from the caller."""

    num_threads: int
    stream: torch.cuda.Stream | None
    flush_denormal: bool

    @classmethod
    def of_this_thread(cls) -> ThreadSettings:
        # Asking for the stream would create a CUDA context, which a run on the CPU should not pay for.
        in_use = torch.cuda.is_initialized() and private._C._cuda_hasPrimaryContext(
            torch.cuda.current_device()
        )
        # Torch has no getter for this mode of the processor, but Python's floats obey it too.
        flush_denormal = sys.float_info.min / 2 == 0
        return cls(torch.get_num_threads(), torch.cuda.current_stream() if in_use else None, flush_denormal)

    def apply(self) -> None:
        torch.set_flush_denormal(self.flush_denormal)
        if torch.get_num_threads() != self.num_threads:
            torch.set_num_threads(self.num_threads)
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)


@contextlib.contextmanager
def rank_thread(identity: Identity, settings: ThreadSettings) -> Iterator[None]:
    """Make the calling thread a rank."""
    settings.apply()
    this_thread.identity = identity
    try:
        yield
    finally:
        this_thread.identity = None
        torch.set_default_device(None)
        if lookup(DTENSOR, "DTensor") is not None:
            _clear_dtensor_caches()


def set_guard_from_lasting_thread(identity: Identity, original: Any) -> None:
    """What fake tensors, which DTensor uses, call first.

    Without a GPU, a CUDA build of torch 2.11 then keeps a pointer into the calling thread's own memory, and
    crashes once that thread has ended.
    """
    if _guard_lives_in_a_thread():
        _call_on_lasting_thread(original)
    else:
        original()


@functools.cache
def _guard_lives_in_a_thread() -> bool:
    return torch.__version__ < "2.13" and torch.backends.cuda.is_built() and not torch.cuda.is_available()


@functools.cache
def _call_on_lasting_thread(function: Callable[[], None]) -> None:
    called = _thread.allocate_lock()

    def call_and_stay() -> None:
        function()
        called.release()
        threading.Event().wait()

    called.acquire()
    _thread.start_new_thread(call_and_stay, ())  # ``threading`` would give it to the rank
    called.acquire()


def inheritance() -> contextlib.AbstractContextManager[None]:
    """What another thread enters to create groups as the calling one does, and to use its GPU."""
    modes = [
        *private.overrides._get_current_function_mode_stack(),
        *private.utils._python_dispatch._get_current_dispatch_mode_stack(),
    ]
    return _inherit(this_thread.identity, [mode for mode in modes if hasattr(mode, "inherited")])


@contextlib.contextmanager
def _inherit(identity: Identity | None, modes: list[Any]) -> Iterator[None]:
    outer, this_thread.identity = this_thread.identity, identity
    try:
        with contextlib.ExitStack() as stack:
            for mode in modes:
                stack.enter_context(mode)
            yield
    finally:
        this_thread.identity = outer


def _clear_dtensor_caches() -> None:
    # They are unbounded and keyed by meshes, and no later rank has an equal mesh.
    lookup(DTENSOR, "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding").cache_clear()
    require(torch, "_C._clear_DTensor_sharding_propagator_cache")()
    lookup(f"{DTENSOR}._redistribute", "_gen_transform_infos.cache_clear")()
    lookup(f"{DTENSOR}._redistribute", "clear_redistribute_planner_cache")()
    topology = lookup(f"{DTENSOR}._collective_utils", "MeshTopoInfo.build_from_mesh")
    if hasattr(topology, "cache_clear"):  # not cached in torch 2.11
        topology.cache_clear()
