"""A rank's connection to the others: it starts collectives, and tracks them until they are waited for."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _torch_internals, _trace
from ._collectives import Share
from ._matching import Call, Channel, Matcher
from ._scheduler import Rank, current_rank


class Endpoint:
    """What all the process groups of one rank share."""

    def __init__(self, rank: Rank, matcher: Matcher) -> None:
        self.rank = rank
        self.matcher = matcher
        self.closed = False
        self._outstanding: dict[Call, None] = {}  # an ordered set

    def start(self, channel: Channel, share: Share) -> Work:
        """Begin a collective without blocking. The inputs are read now."""
        self._check_caller()
        call = Call(self.rank, channel, share)
        _trace.note(self.rank.index, share.name, channel.members, share.inputs or share.outputs, call.site)
        self._outstanding[call] = None
        self.matcher.post(call)
        return Work(self, call)

    def wait(self, call: Call) -> None:
        """Block until ``call`` is matched, and write its outputs."""
        if call not in self._outstanding:
            return
        self._check_caller()
        if call.matched:
            # The last to arrive queues behind those it woke, so that ranks keep running in rank order.
            self.rank.pass_turn()
        else:
            self.rank.wait_for(call)
        del self._outstanding[call]
        call.deliver()

    def poll(self, call: Call) -> bool:
        """Whether ``call`` is complete. The others get a turn, or a polling loop would never end."""
        if not call.matched:
            self._check_caller()
            self.rank.pass_turn()
        if call.matched:
            self.wait(call)
        return call.matched

    def drain(self) -> None:
        """Wait for all outstanding calls. A rank may return the lazy result of a functional collective."""
        for call in list(self._outstanding):
            self.wait(call)
            _torch_internals.release_work(call.share.outputs)

    def close(self) -> None:
        """Drop the outstanding calls, and refuse new ones."""
        self.closed = True
        dropped, self._outstanding = self._outstanding, {}
        for call in dropped:
            _torch_internals.release_work(call.share.outputs)

    def _check_caller(self) -> None:
        caller = current_rank()
        if self.closed:
            problem = "after that rank returned"
        elif caller is None:
            problem = f"from another thread, {threading.current_thread().name}"
        elif caller is not self.rank:
            problem = f"by rank {caller.index}; globals and closures are shared between ranks"
        else:
            self.rank.coroutine.raise_if_cancelled()
            return
        raise RuntimeError(f"a process group of virtual rank {self.rank.index} was used {problem}")


class Work(dist.Work):
    """The handle of a collective. Outputs are written only on waiting, so a forgotten wait always shows."""

    def __init__(self, endpoint: Endpoint, call: Call) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._call = call

    def wait(self, timeout: timedelta | None = None) -> bool:
        self._endpoint.wait(self._call)
        return True

    def is_completed(self) -> bool:
        return self._endpoint.poll(self._call)

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return list(self._call.share.outputs or self._call.share.inputs)

    def get_future(self) -> torch.futures.Future[Sequence[torch.Tensor]]:
        # Torch waits on a future in C++ without handing over, so it must be complete from the start.
        future: torch.futures.Future[Sequence[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future
