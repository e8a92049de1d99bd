"""What the cases of the operations on logits share: their inputs, their file forms and their reference."""

import argparse
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import vcollect as vc
from vcollect._cli.options import number
from vcollect._cli.verify.checks import Case, Dims, Split
from vcollect._cli.verify.files import load_floats, reject_where

CLASSES, ROWS = Dims(rows=0, columns=-1), Dims(rows=0)


class Inputs(NamedTuple):
    """Pairs of logits. Their sizes are odd, so that the shards are uneven."""

    peaked: Tensor
    shifted: Tensor
    masked: Tensor
    spoilt: Tensor
    narrow: Tensor
    counts: Tensor
    """False for the rows of `spoilt` that hold NaN."""


def make_inputs() -> Inputs:
    generator = torch.Generator().manual_seed(0)

    def pair(*shape: int) -> Tensor:
        return torch.randn(2, *shape, generator=generator)

    peaked = pair(3, 50257)
    peaked[:, 0, 7] = peaked[0, 1, 7] = peaked[1, 1, -7] = 18  # a running fp32 sum loses the other terms
    masked = 2 * pair(7, 1021)
    # The second of the pair lacks more classes than the first. Some shards hold nothing else.
    for rows, fill in zip(masked.split(3, 1), (-math.inf, -1e9, torch.finfo().min), strict=True):
        rows[0, :, 700:] = rows[1, :, 500:] = fill
    spoilt = 2 * pair(5, 3, 257)
    counts = torch.ones(5, 3, dtype=torch.bool)
    counts[:2] = counts[3, 1] = False  # some ranks have no row left
    spoilt[:, ~counts] = math.nan
    return Inputs(peaked, 3 * pair(5, 1021) + 1000, masked, spoilt, 2 * pair(2, 3), counts)


def add_temperature(parser: argparse.ArgumentParser) -> None:
    positive = number("a positive number", lambda x: 0 < x < math.inf)
    parser.add_argument("--temperature", metavar="T", type=positive, default=1.0, help="divides the logits")


def add_fraction(parser: argparse.ArgumentParser, flag: str, default: float, meaning: str) -> None:
    fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
    parser.add_argument(
        flag, metavar="X", type=fraction, default=default, help=f"{meaning} (default: {default})"
    )


def load_logits(path: str) -> Tensor:
    """Logits whose every row has a softmax. Otherwise both sides would give NaN, and agree."""
    x = load_floats(path)
    reject_where(x == math.inf, x, path, "expected logits that are finite or -inf")
    reject_where(x.isinf().all(-1, keepdim=True), x, path, "and in all of that row: expected a finite logit")
    return x


def log_ratio(log_p: Tensor, log_q: Tensor | float = 0.0) -> Tensor:
    """log(p / q), but 0 where p is, so that 0·log 0 is 0 in the value and in the gradient."""
    return (log_p - log_q).masked_fill(log_p.exp() == 0, 0)


def row_case(
    operation: str,
    name: str,
    logits: Sequence[Tensor],
    selector: Tensor,
    counts: Tensor,
    *,
    sharded: Callable[..., Tensor],
    per_row: Callable[..., Tensor],
    sizes: Callable[..., Sequence[Tensor]],
    temperature: float = 1.0,
    mean: bool = False,
) -> Case:
    """A case for an operation that gives results for each row of logits, or with `mean` their mean.

    Args:
        selector: The mask or the labels.
        counts: Which rows those leave.
        sharded: vcollect's result, from a `Sharding` and the shards of the logits and of the selector.
        per_row: Each row's results along the last dimension, from the logits over the temperature.
        sizes: The size of each gradient's terms, from the upstream gradient of those results and the same
            logits.
    """
    left_out = ~counts[..., None]
    divisor = max(1, int(counts.sum())) if mean else 1

    def scaled(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [x.masked_fill(left_out, 0) / temperature for x in inputs[:-1]]

    def run(split: Split, *shards: Tensor) -> Tensor:
        sharding: vc.Sharding = dataclasses.replace(split.sharding, vocab_size=logits[0].shape[-1])
        return sharded(sharding, *shards)

    def reference(*inputs: Tensor) -> Tensor:
        results = per_row(*scaled(inputs)).masked_fill(left_out, 0).squeeze(-1)
        return results.sum() / divisor if mean else results

    def gradient_sizes(inputs: Sequence[Tensor], _: Sequence[Tensor], upstream: Tensor) -> Sequence[Tensor]:
        upstream = upstream if mean else upstream.view(*counts.shape, -1)
        return sizes(upstream * ~left_out / (divisor * temperature), *scaled(inputs))

    dims = (*[CLASSES] * len(logits), ROWS)
    result_dims = Dims() if mean else ROWS
    return Case(
        operation, name, (*logits, selector), dims, result_dims, run, reference, gradient_sizes=gradient_sizes
    )
