"""Shows each call to the session before its backend gets it, and knows which calls a wait is for."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from vcollect.virtual._faults import UNKNOWN_SITE, call_site

from . import _operators, _threads
from ._backends import Transport
from ._ledger import Call
from ._operators import Arguments
from ._session import Session
from ._status import Blocks

# From these modules, C++ code makes async calls and waits for them before it returns.
_DDP_SETUP = ("torch.distributed.utils", "torch.nn.parallel.distributed")
_DDP_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_C10D = (c10d.__name__, "torch.distributed.c10d_logger", "torch.overrides", "torch.utils._device")


class _ThisThread(threading.local):
    def __init__(self) -> None:
        # Torch gives the program this same Python object for the work, as long as it is alive.
        self.newest_work: dist.Work | None = None
        # The calls of NCCL's open batch, which get one work for all when it ends.
        self.batch: list[Call] = []


class Interceptor:
    def __init__(self, session: Session, owner: int) -> None:
        self.session, self._owner = session, owner
        self._transports: weakref.WeakKeyDictionary[dist.ProcessGroup, dict[torch.device, Transport | None]]
        self._transports = weakref.WeakKeyDictionary()
        self._calls_of: weakref.WeakKeyDictionary[dist.Work, Sequence[Call]] = weakref.WeakKeyDictionary()
        # Functional collectives find their work by the storage of its output.
        self._writing_to: weakref.WeakValueDictionary[int, Call] = weakref.WeakValueDictionary()
        self._thread = _ThisThread()

    def call(self, operator: str, launch: Callable[..., Any], args: Any, kwargs: Any, caller: Any) -> Any:
        """Call a ``c10d::`` operator. ``launch()`` hands it on, and ``launch(name, *args)`` another one."""
        arguments = _operators.name_arguments(operator, args, kwargs)
        group = dist.ProcessGroup.unbox(arguments.process_group)
        with torch._C.DisableTorchFunction():
            tensors = _operators.tensors_in(args)
            transport = self._transport(group, tensors[0].device) if tensors else None
            call = transport and self._describe(operator, arguments, transport, caller)
        if not call:
            return launch()
        if not call.description.terms and not call.description.name.endswith("barrier"):
            # The call must not count if the backend refuses its arguments. Only its name is compared.
            result = launch()
            self.session.start(call, "nothing")
            return result
        from_any_source = call.from_any_source
        blocks = _blocks(call, arguments, group, caller)
        call.transport.used |= not call.route
        self.session.start(call, blocks)
        if from_any_source and call.route and not call.from_any_source:
            result = launch("recv_", arguments.tensors, arguments.process_group, call.route[0], arguments.tag)
        else:
            result = launch()
        if not call.matched and (blocks == "nothing" or not call.transport.on_gpu):
            self._remember(call, result, _operators.tensors_in(args[0]), caller)
        return result

    def wait(self, work: dist.Work, wait: Callable[[], bool], *, timed: bool) -> bool:
        """A wait with a timeout is no deadlock, and is left to the backend."""
        self._thread.newest_work = None
        return self._wait(self._calls_of.get(work, ()), wait, timed)

    def wait_tensor(self, tensor: torch.Tensor, wait: Callable[[], torch.Tensor]) -> torch.Tensor:
        self._thread.newest_work = None
        call = self._writing_to.pop(_storage(tensor), None)
        return self._wait([call] if call and not call.matched else [], wait, False)

    def end_batch(self, work: dist.Work | None) -> None:
        calls, self._thread.batch = self._thread.batch, []
        if work is not None and calls:
            self._calls_of[work] = calls

    def _wait(self, calls: Sequence[Call], wait: Callable[[], Any], timed: bool) -> Any:
        if not calls:
            return wait()
        if not timed:
            self.session.await_match(calls)
        with self.session.in_backend(calls, timed=timed):
            return wait()

    def _transport(self, group: dist.ProcessGroup, device: torch.device) -> Transport | None:
        """None where there is nobody to compare with, or where the call moves no data."""
        known = self._transports.setdefault(group, {})
        if device not in known:
            watched = (
                group in c10d._world.pg_group_ranks
                and group.size() > 1
                and device.type in {each.type for each in group._device_types}
                and dist.get_backend(group) != "fake"
            )
            known[device] = Transport(group, device) if watched else None
        return known[device]

    def _describe(self, operator: str, a: Arguments, transport: Transport, caller: Any) -> Call | None:
        a.members, a.rank = transport.channel.members, transport.rank
        a.size = len(a.members)
        description = _operators.describe(operator, a)
        route = None
        if hasattr(a, "tag"):
            source, destination = (a.rank, a.dst) if hasattr(a, "dst") else (getattr(a, "src", None), a.rank)
            if not {source or 0, destination} <= set(range(a.size)) or (source is None and transport.on_gpu):
                return None  # the backend refuses it
            route = source, destination, 0 if transport.on_gpu else a.tag  # NCCL ignores tags
            if source is not None and not a.tensors[0].is_contiguous():
                description = None
        if (site := call_site(caller)) == UNKNOWN_SITE:  # as on autograd's thread
            site = _threads.site_of(self._owner)
        return Call(transport, description or _operators.name_only(operator), site, route)

    def _remember(self, call: Call, result: Any, outputs: list[torch.Tensor], caller: Any) -> None:
        """Let a later wait find the call, in each of the ways that torch waits."""
        boxed = result[-1] if isinstance(result, tuple) else result
        if boxed is None:  # a monitored barrier, which is over
            return
        if (work := dist.Work.unbox(boxed)) is None:
            self._thread.batch = [*(each for each in self._thread.batch if not each.matched), call]
            return
        self._thread.newest_work, self._calls_of[work] = work, (call,)
        for output in outputs:
            self._writing_to[_storage(output)] = call
        if call.description.name == "all_reduce" and _is_ddp_bucket(caller):
            # DDP waits in C++ at the end of backward, from a callback that it queues after its last bucket.
            callback = functools.partial(self.session.await_match, [call])
            torch.autograd.Variable._execution_engine.queue_callback(callback)


def _blocks(call: Call, arguments: Arguments, group: dist.ProcessGroup, caller: FrameType | None) -> Blocks:
    """What would wait for the other ranks in an unwatched program, once the call is made."""
    if group in c10d._world.pg_coalesce_state:
        return "nothing"
    if call.route:
        functions = {frame.f_code.co_name for frame in _inside_c10d(caller)}
        blocking = not functions.isdisjoint(("send", "recv"))
    else:
        # A monitored barrier has no ``async_op``. It reports the missing ranks itself, after its timeout.
        blocking = not getattr(arguments, "async_op", True) or _module(caller) in _DDP_SETUP
    if not blocking:
        # NCCL connects the ranks in a group's first collective, and cannot be aborted meanwhile. It may have
        # done so ahead, so the call is held like one on a side stream, which is let through in a cycle.
        return (
            "side stream" if call.transport.on_gpu and not (call.route or call.transport.used) else "nothing"
        )
    return "host" if call.description.name == "barrier" else call.transport.blocked_by_a_wait()


def _is_ddp_bucket(caller: FrameType | None) -> bool:
    if torch._C._current_graph_task_id() == -1:
        return False
    if caller is None or _threads.is_backward(caller):
        return True
    frames = _inside_c10d(caller)
    return bool(frames) and _module(frames[-1].f_back).startswith(_DDP_HOOKS)


def _inside_c10d(frame: FrameType | None) -> list[FrameType]:
    """The innermost frames, as far as they belong to the functions of ``torch.distributed``."""
    frames = []
    while frame is not None and _module(frame) in _C10D:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _module(frame: FrameType | None) -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def _storage(tensor: torch.Tensor) -> int:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0
