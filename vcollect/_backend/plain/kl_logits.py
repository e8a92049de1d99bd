"""The twin of kernels/passes/kl_logits.h."""

import math

import torch

from vcollect._backend.passes import MASKED

from . import loss, max_sum
from .fields import Fields, Named, Option, fetch_fields

_MOMENT_SCALE = 2.0**-40


def local_state(inputs: Fields, params: Named) -> Fields:
    p, q = inputs
    unmatched = ((q == -math.inf) & (p > MASKED)).any(-1).to(p.dtype)
    return *_merge(p, 1.0, q, 1.0, 0.0, params.rate), unmatched, loss.active_by_mask(params, p)


def merge(states: Fields, params: Named) -> Fields:
    max_p, sum_p, max_q, sum_q, moments, unmatched, active_ranks = states
    return *_merge(max_p, sum_p, max_q, sum_q, moments, params.rate), unmatched.sum(-1), active_ranks.sum(-1)


def row_status(state: Fields, params: Named) -> torch.Tensor:
    return loss.status_of(state[-1], params)


def finish(state: Fields, params: Named) -> Fields:
    _, sum_p, _, sum_q, *_ = state
    divergence = _mean_gap(state) * params.inverse_temperature + (max_sum.normaliser(sum_q) / sum_p).log()
    return [divergence.clamp(min=0)]


def save(state: Fields, status: torch.Tensor, params: Named) -> Fields:
    max_p, sum_p, max_q, sum_q, *_ = state
    kept = loss.if_row_counts(status, max_sum.normaliser(sum_p), max_sum.normaliser(sum_q), _mean_gap(state))
    return max_p, kept[0], max_q, kept[1], kept[2], status


def gradient(inputs: Fields, params: Named) -> Fields:
    logits_p, logits_q = inputs
    max_p, sum_p, max_q, sum_q, mean_gap, status = fetch_fields(params.saved)
    p = max_sum.weights(logits_p, max_p, params.rate) / sum_p
    q = max_sum.weights(logits_q, max_q, params.rate) / sum_q
    # If either side has no softmax, neither has a gradient.
    factor = loss.row_factor(params, params.inverse_temperature) + (sum_p + sum_q) * 0
    gap = ((logits_p - max_p) - (logits_q - max_q) - mean_gap) * params.inverse_temperature
    return loss.if_row_counts(status, max_sum.weigh(p, gap) * factor, (q - p) * factor)


def _mean_gap(state: Fields) -> torch.Tensor:
    _, sum_p, _, _, moment, unmatched, _ = state
    return torch.where(unmatched > 0, math.inf, moment) / max_sum.normaliser(sum_p) / _MOMENT_SCALE


def _merge(
    maxima_p: torch.Tensor,
    sums_p: torch.Tensor | float,
    maxima_q: torch.Tensor,
    sums_q: torch.Tensor | float,
    moments: torch.Tensor | float,
    rate: Option,
) -> Fields:
    max_p, sum_p = max_sum.merge(maxima_p, sums_p, rate)
    max_q, sum_q = max_sum.merge(maxima_q, sums_q, rate)
    decay = max_sum.weights(maxima_p, max_p[:, None], rate)
    shift = ((maxima_p - max_p[:, None]) - (maxima_q - max_q[:, None])) * _MOMENT_SCALE
    moment = torch.where(decay * sums_p == 0, 0.0, decay * (sums_p * shift + moments)).sum(-1)
    return max_p, sum_p, max_q, sum_q, moment
