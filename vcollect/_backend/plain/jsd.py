"""The twin of kernels/states/jsd.h."""

import math

import torch

from vcollect._backend.kernels import Options, Tensors

from . import max_sum
from .class_loss import counted, if_counted, rate, scale
from .sum import merge

__all__ = ["finish", "gradient", "local_state", "merge"]


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    first = row_data[3]
    terms = [probability * ratio for probability, ratio in _compare(inputs, first, options)]
    return *merge(terms, options), counted(max_sum.columns(first)[-1][:, 0], options)


def finish(fields: Tensors, options: Options) -> Tensors:
    of_p, of_q, counts = fields
    bits = options[1] * of_p + (1 - options[1]) * of_q
    return *if_counted(counted(counts, options), (bits * math.log(2)).clamp(min=0)), counted(counts, options)


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    first, second = row_data[3:]
    *divergences, counts = max_sum.columns(second)
    factor = scale(row_data, options).view(-1, 1) * math.log(2)
    sides = zip(_compare(inputs, first, options), divergences, (options[1], 1 - options[1]), strict=True)
    return if_counted(
        counted(counts, options), *[p * (ratio - mean) * share * factor for (p, ratio), mean, share in sides]
    )


def _compare(
    inputs: Tensors, first: torch.Tensor, options: Options
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The probability of each side, and log2 of its ratio to the mixture."""
    fields, beta = max_sum.columns(first), options[1]
    logs = [
        ((x - top) * rate(options)).clamp(min=-1e4) - max_sum.normaliser(total).log2()
        for x, top, total in zip(inputs, fields[0:4:2], fields[1:4:2], strict=True)
    ]
    top = torch.maximum(*logs)
    p, q = ((log - top).exp2() for log in logs)
    # A share near 0 may underflow, and equal sides have to give exactly 0.
    mixture = torch.where(
        p == q, 0.0, (beta * p + (1 - beta) * q).clamp(min=torch.finfo(p.dtype).tiny).log2()
    )
    return [(log.exp2(), log - top - mixture) for log in logs]
