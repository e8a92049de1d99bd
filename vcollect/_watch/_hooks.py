"""Puts the watcher into torch, and takes it out again.

A kernel at the dispatcher's BackendSelect key sees every call of a ``c10d::`` operator just before its
backend does. Waits, and the start and end of the default group, are wrapped as Python functions.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from . import _operators
from ._board import FAULTS
from ._interceptor import Interceptor

_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


class Listener(Protocol):
    def interceptor(self) -> Interceptor | None:
        """None if the calling thread's calls are not watched."""

    def default_group_changes(self, group: dist.ProcessGroup | None) -> None: ...


def install(listener: Listener) -> contextlib.ExitStack:
    """Closing the result restores torch."""
    with contextlib.ExitStack() as undo:
        kernels = {("c10d", name): _collective_kernel(listener, name) for name in _operators.operators()}
        kernels["_c10d_functional", "wait_tensor"] = _wait_kernel(listener)
        libraries = {space: torch.library.Library(space, "IMPL") for space in ("c10d", "_c10d_functional")}
        for library in libraries.values():
            undo.callback(library._destroy)
        for (space, name), kernel in kernels.items():
            libraries[space].impl(name, kernel, "BackendSelect", with_keyset=True)
        wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
            (dist.Work, "wait", _wait),
            (dist.ProcessGroup, "_end_coalescing", _end_coalescing),
            (c10d, "_update_default_pg", _update_default_pg),
            (c10d, "destroy_process_group", _destroy_process_group),
            (dist, "destroy_process_group", _destroy_process_group),
        ]
        for owner, name, wrapper in wrappers:
            # Through ``vars``, since a native method that is read from its class no longer binds.
            undo.callback(setattr, owner, name, vars(owner)[name])
            setattr(owner, name, _wrap(getattr(owner, name), wrapper, listener))
        return undo.pop_all()


def _entry_point(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function through which torch enters the watcher."""

    def enter(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except FAULTS as fault:
            # The watcher's own frames would only bury the program's.
            raise fault.with_traceback(None) from fault.__cause__

    # As ``torch.compiler.disable``, which would take seconds to import the compiler.
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(enter.__code__, frames._FrameExecStrategy(skip, skip))
    vars(enter)["_torchdynamo_disable"] = True
    return functools.wraps(function)(enter)


def _collective_kernel(listener: Listener, name: str) -> Callable[..., Any]:
    @_entry_point
    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        def launch(operator: str = name, *other_args: Any) -> Any:
            overload = getattr(torch.ops.c10d, operator).default
            return overload.redispatch(keys & _BELOW, *other_args or args, **kwargs)

        if (interceptor := listener.interceptor()) is None:
            return launch()
        # The frame under the entry point. Autograd's own thread has none.
        return interceptor.call(name, launch, args, kwargs, sys._getframe(1).f_back)

    return kernel


def _wait_kernel(listener: Listener) -> Callable[..., Any]:
    @_entry_point
    def kernel(keys: torch.DispatchKeySet, tensor: torch.Tensor) -> Any:
        overload = torch.ops._c10d_functional.wait_tensor.default
        wait = functools.partial(overload.redispatch, keys & _BELOW, tensor)
        interceptor = listener.interceptor()
        return wait() if interceptor is None else interceptor.wait_tensor(tensor, wait)

    return kernel


def _wrap(
    original: Callable[..., Any], wrapper: Callable[..., Any], listener: Listener
) -> Callable[..., Any]:
    @_entry_point
    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(listener, functools.partial(original, *args, **kwargs), *args, **kwargs)

    return wrapped


def _wait(listener: Listener, original: Callable[[], bool], work: dist.Work, timeout: Any = None) -> bool:
    interceptor = listener.interceptor()
    return original() if interceptor is None else interceptor.wait(work, original, timed=bool(timeout))


def _end_coalescing(listener: Listener, original: Callable[[], Any], *_: Any, **__: Any) -> Any:
    work = original()
    if interceptor := listener.interceptor():
        interceptor.end_batch(work)
    return work


def _update_default_pg(
    listener: Listener, original: Callable[[], None], pg: dist.ProcessGroup | None
) -> None:
    """Every way to make or end the default group comes through here."""
    original()
    listener.default_group_changes(pg)


def _destroy_process_group(listener: Listener, original: Callable[[], None], group: Any = None) -> None:
    """The rank has to say that it leaves before NCCL shuts down, which may wait for the other ranks."""
    try:
        if group is None or group is dist.group.WORLD:
            listener.default_group_changes(None)
    finally:
        original()
