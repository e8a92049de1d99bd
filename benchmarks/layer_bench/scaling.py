"""vcollect over many shapes against not fusing, and the growth of its memory with the tokens."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from .contenders import Fused, NotFused
from .inputs import Inputs, Size
from .measure import cell, in_mib, peak_bytes, take_turns
from .work import CrossEntropy, PerToken, Trained, Work, step_of

# These cover the ends and the middle of each dimension. 16032 and 18992 are eighths of two vocabularies.
POINTS = [
    Size(512, 768, 32000),
    Size(512, 768, 50257),
    Size(512, 4096, 16032),
    Size(512, 4096, 128256),
    Size(512, 8192, 262144),
    Size(1024, 1152, 262144),
    Size(1024, 2048, 32001),
    Size(2048, 896, 151936),
    Size(2048, 4096, 32000),
    Size(2048, 8192, 16032),
    Size(3000, 2880, 201088),
    Size(4096, 768, 50257),
    Size(4096, 5120, 100277),
    Size(8192, 1024, 32000),
    Size(8192, 3584, 18992),
    Size(8192, 8192, 128256),
    Size(16384, 1536, 151665),
    Size(16384, 2560, 262144),
    Size(32768, 4096, 16032),
    Size(65536, 768, 32000),
    Size(65536, 2048, 128256),
    Size(65536, 8192, 16032),
]
SWEPT: dict[str, Work] = {"mean": CrossEntropy(), "per-token": PerToken()}
GROWN: dict[str, tuple[Work, Trained]] = {
    "mean": (CrossEntropy(), "both"),
    "per-token": (PerToken(entropy=True), "both"),
    "frozen": (PerToken(), "hidden"),
    "no-grad": (PerToken(), "nothing"),
}
TURN_MS = 20  # a shorter step is repeated within its turn on a GPU
SLOWER = 1.03  # a ratio of times above this is marked

SWEEP_HEADING = f"{'Fused against not fused':24}" + " |".join(
    f"{name:>10} ms ratio   MiB (not fused)" for name in SWEPT
)
GROWTH_HEADING = "MiB beyond inputs and gradients, at 1× and 10× the tokens, and the growth in bytes a token"


def run_point(size: Size, fused: Fused, device: torch.device, rounds: int) -> dict[str, Any]:
    inputs = Inputs(size, device)
    point: dict[str, Any] = {"size": size}
    for name, work in SWEPT.items():
        steps = {"fused": step_of(work, fused, inputs), "not_fused": step_of(work, NotFused(), inputs)}
        for step in steps.values():
            step()
        calls = 1
        if device.type == "cuda":
            calls = math.ceil(TURN_MS / take_turns({"fused": steps["fused"]}, device, 1)["fused"].ms)
        costs = take_turns(steps, device, rounds, calls)
        point[name] = {way: cost._asdict() for way, cost in costs.items()}
        point[name]["ratio"] = costs["fused"].ms / costs["not_fused"].ms
    return point


def line_of_point(point: dict[str, Any]) -> str:
    if "failure" in point:
        return f" {Size(*point['size'])!s:23} failed: {point['failure']}"
    parts = []
    for name in SWEPT:
        fused, not_fused, ratio = (point[name][key] for key in ("fused", "not_fused", "ratio"))
        larger = fused["peak_mib"] is not None and fused["peak_mib"] > not_fused["peak_mib"]
        marks = "T" * (ratio > SLOWER) + "M" * larger
        peaks = cell(fused["peak_mib"], 5, ".0f") + cell(not_fused["peak_mib"], 8, ".0f")
        parts.append(f"{fused['ms']:13.3f} {ratio:5.3f}{peaks} {marks:2}")
    return f" {Size(*point['size'])!s:23}" + " |".join(parts)


def run_growth(size: Size, fused: Fused, device: torch.device) -> Iterator[dict[str, Any]]:
    few, many = Inputs(size, device), Inputs(size._replace(tokens=10 * size.tokens), device)
    for name, (work, trained) in GROWN.items():
        step_of(work, fused, few, trained)()  # a first call also allocates workspaces that stay
        extras = []
        for inputs in (few, many):
            gradients = (trained != "nothing") * inputs.hidden.nbytes + (
                trained == "both"
            ) * inputs.weight.nbytes
            peak = peak_bytes(step_of(work, fused, inputs, trained), device)
            extras.append(None if peak is None else peak - gradients)
        growth = None if None in extras else (extras[1] - extras[0]) / (9 * size.tokens)
        yield {"name": name, "size": size, "extra_mib": list(map(in_mib, extras)), "bytes_per_token": growth}


def line_of_growth(growth: dict[str, Any]) -> str:
    extras = "".join(cell(extra, 8, ".1f") for extra in growth["extra_mib"])
    return f" {growth['name']:10}{Size(*growth['size'])}{extras}{cell(growth['bytes_per_token'], 8, '.1f')}"
