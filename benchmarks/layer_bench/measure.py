"""The time and the peak memory of steps that take turns."""

import math
import random
import statistics
import time
from typing import NamedTuple

import torch

from .work import Step

MIB = 1 << 20
_RUN_IN_SECONDS, _LEAST_SECONDS = 0.6, 1.5


class Cost(NamedTuple):
    ms: float
    peak_mib: float | None  # beyond what was allocated before the step; torch counts it only on a GPU


def peak_bytes(step: Step, device: torch.device) -> int | None:
    """Runs the step. The allocator counts on the host, so this does not wait for the GPU."""
    if device.type != "cuda":
        step()
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


class TimedStep:
    """A step that times each of its turns, on a GPU between two events."""

    def __init__(self, step: Step, device: torch.device, calls: int) -> None:
        self.step, self.device, self.calls = step, device, calls
        self.marks: list[tuple[torch.cuda.Event, torch.cuda.Event] | tuple[float, float]] = []

    def now(self) -> torch.cuda.Event | float:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def __call__(self) -> tuple[torch.Tensor, ...]:
        start = self.now()
        for _ in range(self.calls):
            self.step()
        self.marks.append((start, self.now()))
        return ()

    def median_ms(self) -> float:
        if self.device.type != "cuda":
            return statistics.median(1e3 * (stop - start) for start, stop in self.marks) / self.calls
        torch.cuda.synchronize()
        return statistics.median(start.elapsed_time(stop) for start, stop in self.marks) / self.calls


def take_turns(
    steps: dict[str, Step], device: torch.device, rounds: int, calls: int = 1, settles: bool = False
) -> dict[str, Cost]:
    """The costs of steps that have all run before.

    A card at its power limit sets its clock by what it has run in the last second or so. So the steps take
    turns, in a new order each round. If it `settles`, the first rounds do not count, and quick steps get
    more of them.
    Short steps need several `calls` a turn. Such a turn starts on an idle GPU, so that a step which is bound
    by the host cannot hide behind the work that the last one left in the queue.
    """
    timed = {name: TimedStep(step, device, calls) for name, step in steps.items()}
    names, peaks, order = list(steps), {}, random.Random(0)

    def run(rounds: int) -> None:
        for name in [name for _ in range(rounds) for name in order.sample(names, len(names))]:
            if calls > 1 and device.type == "cuda":
                torch.cuda.synchronize()
            peaks[name] = peak_bytes(timed[name], device)

    if device.type == "cuda" and settles:
        run(1)
        seconds = sum(each.median_ms() for each in timed.values()) / 1e3
        run(math.ceil(_RUN_IN_SECONDS / seconds) - 1)
        for each in timed.values():
            each.marks.clear()
        rounds = max(rounds, math.ceil(_LEAST_SECONDS / seconds))
    run(rounds)
    return {name: Cost(timed[name].median_ms(), in_mib(peaks[name])) for name in names}


def in_mib(size: int | None) -> float | None:
    return None if size is None else size / MIB


def cell(value: float | None, width: int, style: str) -> str:
    """A number for a printed table, or a dash if it was not measured."""
    return f" {'-' if value is None else format(value, style):>{width}}"
