"""The time and the peak memory of steps that take turns."""

import math
import random
import statistics
import time
from typing import NamedTuple

import torch

from .work import Step

MIB = 1 << 20
_SETTLING_MS = 70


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

    The steps take turns, in a new order each round.

    A card at its power limit runs about 7% faster just after a pause. If it `settles`, each turn starts with
    a run-in that does not count, so that it matters less what ran before. A quick step is repeated in both.

    Otherwise a turn is that many `calls`. A turn of several starts on an idle GPU, so that a step which is
    bound by the host cannot hide behind the work that the last one left in the queue.
    """
    names, peaks, order = list(steps), {}, random.Random(0)
    counts, settles = dict.fromkeys(names, calls), settles and device.type == "cuda"
    if settles:
        counts = {
            name: math.ceil(_SETTLING_MS / cost.ms) for name, cost in take_turns(steps, device, 1).items()
        }
    timed = {name: TimedStep(step, device, counts[name]) for name, step in steps.items()}
    for name in [name for _ in range(rounds) for name in order.sample(names, len(names))]:
        if settles:
            for _ in range(counts[name]):
                steps[name]()
        elif calls > 1 and device.type == "cuda":
            torch.cuda.synchronize()
        peaks[name] = peak_bytes(timed[name], device)
    return {name: Cost(timed[name].median_ms(), in_mib(peaks[name])) for name in names}


def in_mib(size: int | None) -> float | None:
    return None if size is None else size / MIB


def cell(value: float | None, width: int, style: str) -> str:
    """A number for a printed table, or a dash if it was not measured."""
    return f" {'-' if value is None else format(value, style):>{width}}"
