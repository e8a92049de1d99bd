"""The time and memory of a call, and the rates that the hardware allows."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Literal

import torch

from vcollect import _backend

Call = Callable[[], object]
Ceiling = Literal["read", "copy", "host_to_device"]

MOST_BATCHES, FEWEST_BATCHES = 9, 3
BATCH_SECONDS = 0.02
TURNS_PER_BATCH = 3  # calls that take turns are the noisy ones, so they get this many times the batches
# About the size of the rows' inputs, so that caches help a ceiling as much as they help a row.
CEILING_BYTES = {"cuda": 2**31, "cpu": 2**26}
PINNED_BYTES = 2**29


def wall_seconds(call: Call, device: torch.device) -> float:
    """The median time of a whole call by the host's clock: Python, the launch and the device's work."""
    batches, calls = _batches_and_calls(call, device)
    return statistics.median(_batch_seconds(call, calls, device) for _ in range(batches)) / calls


def wall_seconds_in_turns(contenders: Mapping[str, Call], device: torch.device) -> dict[str, float]:
    """`wall_seconds` of each call. They take turns, so that a slow spell of the host hits them all alike."""
    plans = {name: _batches_and_calls(call, device) for name, call in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(TURNS_PER_BATCH * min(batches for batches, _ in plans.values())):
        for name, (_, calls) in plans.items():
            seconds[name].append(_batch_seconds(contenders[name], calls, device) / calls)
    return {name: statistics.median(each) for name, each in seconds.items()}


def once_seconds(call: Call, device: torch.device) -> float:
    """The time of one call by the host's clock, with no warm-up."""
    _batch_seconds(call, 0, device)  # waits for earlier work
    return _batch_seconds(call, 1, device)


def device_seconds(call: Call, device: torch.device) -> float:
    """The median time that a call keeps the device busy."""
    if device.type != "cuda":
        return wall_seconds(call, device)
    batches, calls = _batches_and_calls(call, device)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(batches + 1)]
    # Nothing waits between batches, and the first is not timed, so no interval starts on an idle GPU.
    for mark in marks:
        for _ in range(calls):
            call()
        mark.record()
    torch.cuda.synchronize(device)
    milliseconds = statistics.median(start.elapsed_time(stop) for start, stop in itertools.pairwise(marks))
    return float(milliseconds) / 1e3 / calls


def peak_extra_bytes(call: Call, device: torch.device) -> int | None:
    """The most GPU memory that a call holds beyond its inputs, its result included. None on the CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    call()
    return torch.cuda.max_memory_allocated(device) - before


def scratch_bytes(call: Call, device: torch.device) -> int | None:
    """The most GPU memory that a call holds beyond its inputs and its result. None on the CPU."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    _result = call()  # kept alive, so that it is subtracted at the size that the allocator gave it
    return torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)


def ceiling_rate(ceiling: Ceiling, device: torch.device) -> float:
    """Bytes per second of a call that only moves them. A copy counts the bytes read and the bytes written."""
    size = PINNED_BYTES if ceiling == "host_to_device" else CEILING_BYTES[device.type]
    data = torch.randn(size // 4, device=device)
    if ceiling == "read":
        return size / device_seconds(lambda: _backend.read_all(data), device)
    if ceiling == "copy":
        copy = torch.empty_like(data)
        return 2 * size / device_seconds(lambda: copy.copy_(data), device)
    host = pinned(data)
    return size / device_seconds(lambda: data.copy_(host, non_blocking=True), device)


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in pinned host memory."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def _batches_and_calls(call: Call, device: torch.device) -> tuple[int, int]:
    """How many batches of how many calls to time. A call that outlasts a batch gets fewer of them."""
    _batch_seconds(call, 2, device)  # the first calls build, compile and allocate
    calls = BATCH_SECONDS * 3 / _batch_seconds(call, 3, device)
    return max(FEWEST_BATCHES, round(MOST_BATCHES * min(calls, 1))), max(1, round(calls))


def _batch_seconds(call: Call, calls: int, device: torch.device) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter() - start
