"""Counts the bytes of the tensors that a rank has alive."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .._faults import UNKNOWN_SITE, call_site
from .._slot import shadowed
from .modes import DEVICE_QUERY, PlainMode, device_of, has_inner_tensors, in_torchs_fake_mode, tensors_in


class _ThisThread(threading.local):
    meters: tuple[MemoryMeter, ...] = ()


_this_thread = _ThisThread()


@dataclass(slots=True)
class _Level:
    """The bytes on one kind of device."""

    now: int = 0
    peak: int = 0
    site: str = UNKNOWN_SITE
    recent_peak: int = 0  # since the program last reset it

    def reset_recent_peak(self) -> None:
        self.recent_peak = self.now


@dataclass(slots=True)
class _Allocation:
    level: _Level
    size: int
    storage: weakref.ref[torch.UntypedStorage]


class MemoryMeter(PlainMode):
    """A storage counts from when an operator first makes or reads it, until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self._levels: dict[str, _Level] = {}
        self._allocations: dict[int, _Allocation] = {}

    def __enter__(self) -> Any:
        _this_thread.meters += (self,)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _this_thread.meters = _this_thread.meters[:-1]
        self._allocations.clear()
        super().__exit__(*error)

    def level(self) -> _Level:
        """That of the GPU if it was used, and otherwise that of the CPU."""
        return self._levels.get("cuda") or self._levels.get("cpu") or _Level()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY and type(args[0]) is FakeTensor:
            return device_of(args[0])
        if has_inner_tensors(types):
            return NotImplemented  # the subclass comes back with the operators on its inner tensors
        result = func(*args, **kwargs or {})
        if not in_torchs_fake_mode():
            self._count(tensors_in((*args, result)))
        return result

    def resized(self, storage: torch.UntypedStorage) -> None:
        if allocation := self._allocations.get(id(storage)):
            level, size = allocation.level, storage.nbytes()
            level.now += size - allocation.size
            allocation.size = size
            level.recent_peak = max(level.recent_peak, level.now)
            if level.now > level.peak:
                level.peak, level.site = level.now, call_site(sys._getframe())

    def _count(self, tensors: Iterable[torch.Tensor]) -> None:
        with torch._C.DisableTorchFunction():
            for tensor in tensors:
                if tensor.layout != torch.strided or has_inner_tensors([type(tensor)]):
                    continue
                storage = tensor.untyped_storage()
                if (key := id(storage)) not in self._allocations:
                    device = getattr(tensor, "fake_device", None) or tensor.device
                    level = self._levels.setdefault(device.type, _Level())
                    freed = functools.partial(self._freed, key)
                    self._allocations[key] = _Allocation(level, 0, weakref.ref(storage, freed))
                self.resized(storage)

    def _freed(self, key: int, reference: object) -> None:
        if allocation := self._allocations.pop(key, None):
            allocation.level.now -= allocation.size


def running_meter() -> MemoryMeter:
    """The one around the calling rank's whole program. On other threads, one that has counted nothing."""
    return next(iter(_this_thread.meters), None) or MemoryMeter()


@contextlib.contextmanager
def resizes_are_counted() -> Iterator[None]:
    """FSDP frees and regains a parameter by resizing its storage, which no operator does."""
    original = torch.UntypedStorage.resize_

    def resize(storage: torch.UntypedStorage, size: int) -> Any:
        result = original(storage, size)
        for meter in _this_thread.meters:
            meter.resized(storage)
        return result

    with shadowed(torch.UntypedStorage, "resize_", resize):
        yield
