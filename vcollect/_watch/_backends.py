"""What the watcher needs to know of gloo and NCCL, and how it frees a rank from a call that cannot end."""

from __future__ import annotations

import contextlib
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from vcollect.virtual._agreement import Channel

from ._status import Blocks

# A tag for a receive that no rank answers.
_UNUSED_TAG = 2**31 - 16


class Transport:
    """A process group's backend for one type of device. It does not keep the group alive.

    A group can have gloo for the CPU and NCCL for the GPU, and each of them orders its own calls.
    """

    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        backend: Any = group._get_backend(device)
        self.channel = Channel(group.group_name, tuple(dist.get_process_group_ranks(group)))
        self.rank = group.rank()
        self.on_gpu = device.type == "cuda" and backend.name() != "gloo"
        # Whether the watch has seen a collective on it.
        self.used = False
        # Groups with no member in common can have the same name.
        self.key = f"{group.group_name}/{self.channel.members[0]}/{'gpu' if self.on_gpu else 'host'}"
        options = getattr(backend, "options", None)
        self.timeout: float = getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()
        self._group, self._device = weakref.ref(group), device

    def blocked_by_a_wait(self) -> Blocks:
        """What would be blocked if the calling thread waited for a call now."""
        if not self.on_gpu:
            return "host"
        on_default = torch.cuda.current_stream(self._device) == torch.cuda.default_stream(self._device)
        return "default stream" if on_default else "side stream"

    def abort(self) -> None:
        """Fail the calls in flight, for which the rank would otherwise wait as it exits."""
        if (group := self._group()) is None:
            return
        with contextlib.suppress(RuntimeError):
            backend: Any = group._get_backend(self._device)
            if self.on_gpu:
                backend.abort()
                return
            # Gloo cannot be told to abort, but it closes all its connections when a receive times out.
            for peer in range(group.size()):
                if peer != self.rank:
                    with contextlib.suppress(RuntimeError):
                        buffer = torch.empty(1, device="cpu")
                        backend.recv([buffer], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
