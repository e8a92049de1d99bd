"""The twin of kernels/states/kl_logits.h."""

import math

import torch

from vcollect._backend.kernels import MASKED, Options, Tensors

from . import max_sum
from .class_loss import counted, if_counted, mask_counts, rate, scale

_MOMENT_SCALE = 2.0**-40


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    p, q = inputs
    unmatched = ((q == -math.inf) & (p > MASKED)).any(-1).to(p.dtype)
    return *_merge(p, 1.0, q, 1.0, 0.0, options), unmatched, mask_counts(row_data[0], p)


def merge(fields: Tensors, options: Options) -> Tensors:
    max_p, sum_p, max_q, sum_q, moments, unmatched, counts = fields
    return *_merge(max_p, sum_p, max_q, sum_q, moments, options), unmatched.sum(-1), counts.sum(-1)


def finish(fields: Tensors, options: Options) -> Tensors:
    _, sum_p, _, sum_q, _, _, counts = fields
    divergence = _mean(fields) / options[0] + (max_sum.normaliser(sum_q) / sum_p).log()
    return *if_counted(counted(counts, options), divergence.clamp(min=0)), counted(counts, options)


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    (x_p, x_q), state = inputs, row_data[3]
    fields = max_p, sum_p, max_q, sum_q, _, _, counts = max_sum.columns(state)
    sum_p, sum_q = max_sum.normaliser(sum_p), max_sum.normaliser(sum_q)
    p, q = (
        max_sum.weights(x_p, max_p, rate(options)) / sum_p,
        max_sum.weights(x_q, max_q, rate(options)) / sum_q,
    )
    factor = scale(row_data, options).view(-1, 1) + (sum_p + sum_q) * 0
    gap = ((x_p - max_p) - (x_q - max_q) - _mean(fields)) / options[0]
    return if_counted(counted(counts, options), max_sum.weigh(p, gap) * factor, (q - p) * factor)


def _mean(fields: Tensors) -> torch.Tensor:
    _, sum_p, _, _, moment, unmatched, _ = fields
    return torch.where(unmatched > 0, math.inf, moment) / max_sum.normaliser(sum_p) / _MOMENT_SCALE


def _merge(
    maxima_p: torch.Tensor,
    sums_p: torch.Tensor | float,
    maxima_q: torch.Tensor,
    sums_q: torch.Tensor | float,
    moments: torch.Tensor | float,
    options: Options,
) -> Tensors:
    max_p, sum_p = max_sum.merge(maxima_p, sums_p, rate(options))
    max_q, sum_q = max_sum.merge(maxima_q, sums_q, rate(options))
    decay = max_sum.weights(maxima_p, max_p[:, None], rate(options))
    shift = ((maxima_p - max_p[:, None]) - (maxima_q - max_q[:, None])) * _MOMENT_SCALE
    moment = torch.where(decay * sums_p == 0, 0.0, decay * (sums_p * shift + moments)).sum(-1)
    return max_p, sum_p, max_q, sum_q, moment
