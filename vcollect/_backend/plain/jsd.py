"""The twin of kernels/passes/jsd.h."""

import math

import torch

from . import loss
from .fields import Fields, Named, fetch_fields
from .sum import merge

__all__ = ["finish", "gradient", "local_state", "merge", "row_status", "save"]


def local_state(inputs: Fields, params: Named) -> Fields:
    terms = [probability * ratio for probability, ratio in _compare(inputs, params)]
    return *merge(terms, params), fetch_fields(params.kl_logits_saved)[-1][:, 0]


def row_status(state: Fields, params: Named) -> torch.Tensor:
    return loss.status_of(state[-1], params)


def finish(state: Fields, params: Named) -> Fields:
    divergence_p, divergence_q, _ = state
    bits = params.share_p * divergence_p + params.share_q * divergence_q
    return [(bits * math.log(2)).clamp(min=0)]


def save(state: Fields, status: torch.Tensor) -> Fields:
    return *state[:2], status


def gradient(inputs: Fields, params: Named) -> Fields:
    *divergences, status = fetch_fields(params.saved)
    factor = loss.row_factor(params, params.inverse_temperature) * math.log(2)
    sides = zip(_compare(inputs, params), divergences, (params.share_p, params.share_q), strict=True)
    return loss.if_row_counts(
        status, *[p * (ratio - mean) * share * factor for (p, ratio), mean, share in sides]
    )


def _compare(inputs: Fields, params: Named) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The probability of each side, and log2 of its ratio to the mixture."""
    max_p, sum_p, max_q, sum_q, *_ = fetch_fields(params.kl_logits_saved)
    logs = [
        (logits - top).clamp(min=params.lowest_logit) * params.rate - total.log2()
        for logits, top, total in zip(inputs, (max_p, max_q), (sum_p, sum_q), strict=True)
    ]
    top = torch.maximum(*logs)
    p, q = ((log - top).exp2() for log in logs)
    # A share near 0 may underflow, and equal sides have to give exactly 0.
    mixed = (params.share_p * p + params.share_q * q).clamp(min=torch.finfo(p.dtype).tiny).log2()
    return [(log.exp2(), log - top - torch.where(p == q, 0.0, mixed)) for log in logs]
