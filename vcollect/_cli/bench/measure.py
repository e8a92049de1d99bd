"""Check and time one row of `vcollect bench`. The fields of the results are the keys of its JSON."""

import functools
import os
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Literal

import torch
from torch import Tensor

from vcollect import _backend
from vcollect._catalog.tensors import Function
from vcollect._cli.bench import timing
from vcollect._cli.bench.rows import Mode, Row
from vcollect._cli.output import dtype_text, error_text

Libraries = Mapping[str, Callable[[Row], Function | None]]
"""Other libraries, by name. Each gives its form of a row's work or None, and may raise ImportError."""

_DIFFERS = "the result differs from eager torch's"


@dataclass
class Rate:
    bytes_per_second: float | None = None
    error: str | None = None


@dataclass
class Timing:
    time_us: float | None = None
    peak_extra_bytes: int | None = None
    error: str | None = None
    missing: bool = False


@dataclass
class Result:
    name: str
    shape: tuple[int, ...]
    dtype: str
    ceiling: timing.Ceiling | None
    backend: str | None = None
    status: Literal["ok", "wrong", "failed", "out_of_memory"] = "ok"
    error: str | None = None
    timings: dict[str, Timing] = field(default_factory=dict)
    limit_us: float | None = None
    share_of_limit: float | None = None
    speedup_over_eager: float | None = None
    speedup_over_best_peer: float | None = None
    scratch_bytes: int | None = None
    scratch_share_of_input: float | None = None


def measure_ceiling(ceiling: timing.Ceiling, device: torch.device) -> Rate:
    try:
        return Rate(timing.ceiling_rate(ceiling, device))
    except Exception as error:  # with no compiler or little memory, the rows can still be timed
        return Rate(error=error_text(error))


def measure_row(
    row: Row, device: torch.device, rate: Rate | None, *, with_compile: bool, libraries: Libraries
) -> Result:
    """Time vcollect and its peers on the same inputs. A result that differs from eager's gets no time."""
    result = Result(row.name, row.shape, dtype_text(row.dtype), row.ceiling)
    try:
        with torch.autograd.set_multithreading_enabled(row.mode is not Mode.BACKWARD_ON_CALLING_THREAD):
            _time_all(result, row, device, with_compile, libraries)
    except Exception as error:
        result.status = "out_of_memory" if isinstance(error, torch.OutOfMemoryError) else "failed"
        result.error = error_text(error)
    if result.status != "ok":
        return result

    times = {name: entry.time_us for name, entry in result.timings.items() if entry.time_us is not None}
    ours_us = times.pop("vcollect")
    if rate and rate.bytes_per_second and row.bytes_moved:
        result.limit_us = row.bytes_moved / rate.bytes_per_second * 1e6
        result.share_of_limit = result.limit_us / ours_us
    if "eager" in times:
        result.speedup_over_eager = times["eager"] / ours_us
    if times:
        result.speedup_over_best_peer = min(times.values()) / ours_us
    return result


def _time_all(
    result: Result, row: Row, device: torch.device, with_compile: bool, libraries: Libraries
) -> None:
    """Fills in the timings. A peer's error is noted there, and one of vcollect's is raised."""
    taking_turns: dict[str, timing.Call] = {}

    def time(name: str, call: timing.Call) -> Timing:
        if row.ceiling:
            return _time(call, row, device)
        if row.mode is Mode.FIRST_CALL:
            return Timing(_first_call_seconds(name, row, device) * 1e6, timing.peak_extra_bytes(call, device))
        call()  # the first call compiles, and shows whether this one works at all
        taking_turns[name] = call
        return Timing(peak_extra_bytes=timing.peak_extra_bytes(call, device))

    def time_library(name: str) -> Timing | None:
        try:
            function = libraries[name](row)
        except ImportError as error:
            return Timing(error=error_text(error), missing=True)
        if function is None:
            return None
        own = row.inputs(device)  # since some libraries overwrite their inputs
        expected, call = _bind(row.operation.eager(), own, row.mode)(), _bind(function, own, row.mode)
        if not all(_agrees(a, b, row.dtype) for a, b in zip(call(), expected, strict=True)):
            return Timing(error=_DIFFERS)
        del expected
        return time(name, call)

    if row.mode is Mode.FIRST_CALL:
        with_compile, libraries = False, {}  # their caches are not ours to empty
    result.backend = _backend.backend_name(device, row.dtype)
    inputs = row.inputs(device)
    ours, eager = (_bind(form(), inputs, row.mode) for form in (row.operation.timed, row.operation.eager))
    if not all(_agrees(a, b, b.dtype) for a, b in zip(ours(), eager(), strict=True)):
        result.status, result.error = "wrong", _DIFFERS
        return
    result.timings["vcollect"] = time("vcollect", ours)
    # Forward is also weighed alone: what it frees before backward would hide under the gradient's size.
    forward = _bind(row.operation.timed(), inputs, Mode.FORWARD)
    scratch = [size for call in (forward, ours) if (size := timing.scratch_bytes(call, device)) is not None]
    if scratch:
        result.scratch_bytes = max(scratch)
        result.scratch_share_of_input = max(scratch) / inputs[0].nbytes

    peers: dict[str, Callable[[], Timing | None]] = {"eager": lambda: time("eager", eager)}
    if with_compile:
        peers["compile"] = lambda: time("compile", _bind(_compile(row.operation.eager()), inputs, row.mode))
    peers |= {name: functools.partial(time_library, name) for name in libraries}
    for name, time_peer in peers.items():
        try:
            if entry := time_peer():
                result.timings[name] = entry
        except Exception as error:
            result.timings[name] = Timing(error=error_text(error))
    if taking_turns:
        for name, seconds in timing.wall_seconds_in_turns(taking_turns, device).items():
            result.timings[name].time_us = seconds * 1e6


def _first_call_seconds(name: str, row: Row, device: torch.device) -> float:
    with (
        tempfile.TemporaryDirectory(prefix="vcollect-") as cache,
        ProcessPoolExecutor(1, get_context("spawn")) as process,
    ):
        return process.submit(_call_once, name, row, device, cache).result()


def _call_once(name: str, row: Row, device: torch.device, cache: str) -> float:
    os.environ["VCOLLECT_CACHE_DIR"] = cache
    function = row.operation.eager() if name == "eager" else row.operation.timed()
    return timing.once_seconds(_bind(function, row.inputs(device), row.mode), device)


def _compile(function: Function) -> Function:
    torch.compiler.reset()  # rows share code objects, and dynamo compiles each for only a few shapes
    return torch.compile(function, dynamic=False, fullgraph=True)


def _bind(function: Function, inputs: tuple[Tensor, ...], mode: Mode) -> Callable[[], tuple[Tensor, ...]]:
    """A call that returns the function's values, then any gradient of the first value by the first input."""
    detach, backward = inputs[0].requires_grad and mode is not Mode.RECORDED, mode.has_backward

    def call() -> tuple[Tensor, ...]:
        value = function(*inputs)
        values = value if isinstance(value, tuple) else (value,)
        if not detach:
            return values
        gradients = torch.autograd.grad(values[:1], inputs[:1]) if backward else ()
        return values[0].detach(), *values[1:], *gradients

    return call


def _agrees(ours: Tensor, eager: Tensor, dtype: torch.dtype) -> bool:
    """Equal but for rounding to `dtype`, which in 16 bits eager does at every step. NaN never agrees."""
    if ours.shape != eager.shape:
        return False
    if not eager.is_floating_point():
        return torch.equal(ours, eager)
    rtol = max(1e-4, 2 * torch.finfo(dtype).eps)
    atol = rtol * eager.abs().mean(dtype=torch.float32).item()
    return torch.allclose(ours.to(eager.device, torch.float32), eager.float(), rtol=rtol, atol=atol)


def _time(call: timing.Call, row: Row, device: torch.device) -> Timing:
    # Events on the current stream would miss copies on other streams.
    clock = timing.device_seconds if row.ceiling in ("read", "copy") else timing.wall_seconds
    return Timing(clock(call, device) * 1e6, timing.peak_extra_bytes(call, device))
