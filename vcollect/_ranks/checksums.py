"""Compares tensors across ranks in a few numbers, which are computed in pieces on the tensor's device."""

from collections.abc import Iterator
from typing import Any

import torch

from vcollect import _tracing

_PIECE = 1 << 18
# Ranks may round differently on their way to the same gradient.
_TOLERANCE = 1e-5


def checksum(x: torch.Tensor) -> dict[str, Any]:
    """JSON with a hash of what has to be equal exactly, and for floats some sums with their tolerances."""
    if _tracing.is_traced(x) or x.is_meta:
        return {"hash": 0, "sums": []}
    hashed, sums, squares = 0, [0.0, 0.0], [0.0, 0.0]
    for values, keys in _pieces(x):
        if values.is_floating_point():
            finite = values.double().nan_to_num(0, 0, 0)
            weights = (keys & 0xFFFF).double() / 0x10000 + 0.5
            # The second sum is for when masks such as -1e9 drown out the other values in the first.
            for index, terms in enumerate((finite * weights, finite.asinh() * weights)):
                sums[index] += terms.sum().item()
                squares[index] += terms.square().sum().item()
            values = values.double().nan_to_num(1, 2, 3).where(values != finite, 0)
        hashed += int(_scramble(keys + values.long()).sum())
    bounds = [[total, _TOLERANCE * square**0.5] for total, square in zip(sums, squares, strict=True)]
    return {"hash": hashed % 2**64, "sums": bounds if x.is_floating_point() or x.is_complex() else []}


def agree(a: dict[str, Any], b: dict[str, Any]) -> bool:
    pairs = zip(a["sums"], b["sums"], strict=False)
    return a["hash"] == b["hash"] and not any(abs(x - y) > max(dx, dy) for (x, dx), (y, dy) in pairs)


def show(summary: dict[str, Any]) -> str:
    return "checksum " + "/".join([f"{summary['hash']:x}"[:6], *[f"{x:.9g}" for x, _ in summary["sums"]]])


def sample(x: torch.Tensor) -> torch.Tensor:
    """Up to 1024 elements from all over x."""
    count = min(x.numel(), 1024)
    return x.detach().take(torch.arange(count, device=x.device) * x.numel() // max(count, 1))


def _pieces(x: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Runs of elements, with a pseudo-random key for each position."""
    flat = x.detach().reshape(-1)
    if flat.is_complex():
        flat = torch.cat([flat.real, flat.imag])
    for start in range(0, len(flat), _PIECE):
        values = flat[start : start + _PIECE]
        values = values if values.is_cuda else values.cpu()  # other devices may have no float64
        yield values, _scramble(torch.arange(start + 1, start + 1 + len(values), device=values.device))


def _scramble(integers: torch.Tensor) -> torch.Tensor:
    """A hash of each int64. With weights that are linear in the position, many permutations would agree."""
    for shift in (29, 32):
        integers = integers * 0x2545F4914F6CDD1D
        integers = integers ^ (integers >> shift)
    return integers
