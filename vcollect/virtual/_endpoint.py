"""A rank's connection to the others: it starts calls, and tracks them until they are waited for."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from . import _hazards, _torch_internals, _trace
from ._agreement import Channel
from ._call import Call
from ._collectives import Share
from ._gate import current_helper
from ._matching import Forgotten, Matcher
from ._messages import Route
from ._scheduler import Rank, owning_rank


class Endpoint:
    """What all the process groups of one rank share."""

    def __init__(self, rank: Rank, matcher: Matcher, fatal_collective: int | None, *, fake: bool) -> None:
        """The rank is killed as it enters the collective with the number ``fatal_collective``."""
        self.collectives = 0
        self._fatal_collective = fatal_collective
        self._fake = fake
        self.rank = rank
        self.matcher = matcher
        self.closed = False
        self._outstanding: dict[Call, _hazards.InputWatch] = {}
        self._worlds = 0

    def join(self, name: str, members: Sequence[int]) -> Channel:
        """The channel of a group that this rank is creating."""
        if not dist.is_initialized():  # with each default group, torch's names start over
            self._worlds += 1
        channel = self.matcher.channel(name, members)
        self.matcher.check_members(self.rank, self._worlds, channel)
        return channel

    def start(self, channel: Channel, rank_in_group: int, share: Share, route: Route | None = None) -> Call:
        """Begin a collective, or a message if it has a route, without blocking. The inputs are read now."""
        self._check_caller()
        self.rank.store_polls.clear()
        call = Call(self.rank, channel, share, in_fake_run=self._fake)
        if route is None:
            self.collectives += 1
            if self.collectives == self._fatal_collective:
                with self.rank.exclusively():
                    self.matcher.lose(self.rank.index)
                self.rank.die(call.site)
        _hazards.check_arguments(call)
        _trace.note(call, rank_in_group)
        self._outstanding[call] = _hazards.InputWatch(call, overlaps=bool(self._outstanding))
        with self.rank.exclusively():
            self.matcher.post(call, route)
        return call

    def wait(self, call: Call) -> None:
        """Block until ``call`` is matched, and write its outputs."""
        if call in self._outstanding:
            self._settle(call)
        if call.lost_peer is not None:
            lost = self.rank.peers[call.lost_peer]
            raise RuntimeError(
                f"Connection closed by peer: rank {lost.index} {lost.status()}, so {call} cannot end"
            )

    def _settle(self, call: Call) -> None:
        self._check_caller()
        if current_helper() is not None:
            self.rank.wait_until(lambda: call.matched, call, None)
        elif call.matched:
            # The last to arrive queues behind those it woke, so that ranks keep running in rank order.
            self.rank.pass_turn()
        else:
            self.rank.wait_for(call)
        inputs = self._outstanding.pop(call)
        if call.lost_peer is not None:
            return
        try:
            inputs.check()
        finally:  # the warning may be turned into an error
            call.deliver()

    def poll(self, call: Call) -> bool:
        """Whether ``call`` is complete. The others get a turn, or a polling loop would never end."""
        if not call.matched:
            self._check_caller()
            self.rank.pass_turn()
        # A loop that polls for something that never comes has to end as a deadlock too.
        if call in self._outstanding and (call.matched or self.matcher.polls_in_vain(self.rank)):
            self._settle(call)
        return call.matched

    def drain(self) -> None:
        """Settle the outstanding calls of a rank that has returned. Those of the user's code are a fault."""
        for call in list(self._outstanding):
            # The lazy result of a functional collective may be returned, and DDP's join drops its handles.
            if call.by_torch or call.lost_peer is not None:
                self._settle(call)
                call.lost_peer = None  # nobody is left to be told
            _torch_internals.release_work(call.share.outputs or call.share.inputs)
        if self._outstanding:
            self.rank.wait_for(Forgotten(list(self._outstanding)))
        with self.rank.exclusively():
            self.matcher.note_return(self.rank.index)

    def close(self) -> None:
        """Drop the outstanding calls, and refuse new ones."""
        self.closed = True
        dropped, self._outstanding = self._outstanding, {}
        for call in dropped:
            call.lost_peer = None
            _torch_internals.release_work(call.share.outputs or call.share.inputs)

    def _check_caller(self) -> None:
        caller = owning_rank()
        if self.closed:
            problem = "after that rank returned"
        elif caller is None:
            problem = f"from another thread, {threading.current_thread().name}, which no rank has started"
        elif caller is not self.rank:
            problem = f"by rank {caller.index}; globals and closures are shared between ranks"
        else:
            self.rank.coroutine.raise_if_cancelled()
            return
        raise RuntimeError(f"a process group of virtual rank {self.rank.index} was used {problem}")


class Work(_torch_internals.PythonWork):
    """The handle of a call, or a batch. Outputs are written only on waiting, so a forgotten wait shows."""

    def __init__(self, endpoint: Endpoint, calls: Sequence[Call]) -> None:
        super().__init__()
        self._endpoint = endpoint
        self._calls = calls

    def wait(self, timeout: timedelta | None = None) -> bool:
        for call in self._calls:
            self._endpoint.wait(call)
        return True

    def is_completed(self) -> bool:
        return all(self._endpoint.poll(call) for call in self._calls)

    def source_rank(self) -> int:
        if len(self._calls) != 1 or self._calls[0].source is None:
            raise RuntimeError("only a completed receive has a source rank")
        return self._calls[0].source

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return [tensor for call in self._calls for tensor in call.share.outputs or call.share.inputs]

    def get_future(self) -> torch.futures.Future[Sequence[torch.Tensor]]:
        # Torch waits on a future in C++ without handing over, so it must be complete from the start.
        future: torch.futures.Future[Sequence[torch.Tensor]] = torch.futures.Future()
        future.set_result(self.result())
        return future
