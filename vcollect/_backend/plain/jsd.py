"""The twin of kernels/passes/jsd.h."""

import math

import torch

from vcollect._backend.passes import MASKED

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
    if _is_scheduled(params):
        bits = divergence_p.where(params.share_p == 0, divergence_q.where(params.share_q == 0, bits))
    return [(bits * math.log(2)).clamp(min=0)]


def save(state: Fields, status: torch.Tensor, params: Named) -> Fields:
    return *state[:2], status


def gradient(inputs: Fields, params: Named) -> Fields:
    *divergences, status = fetch_fields(params.saved)
    factor = loss.row_factor(params, params.inverse_temperature) * math.log(2)
    sides, shares, grads = _compare(inputs, params), (params.share_p, params.share_q), []
    for k, (p, ratio) in enumerate(sides):
        grad = p * (ratio - divergences[k])
        if _is_scheduled(params):
            of_mixture = (p - sides[1 - k][0]) / math.log(2)
            grads.append(grad.where(shares[k] == 0, of_mixture.where(shares[1 - k] == 0, grad * shares[k])))
        else:
            grads.append(grad * shares[k])
    return loss.if_row_counts(status, *[grad * factor for grad in grads])


def _is_scheduled(params: Named) -> bool:
    """Whether beta may be 0 or 1, where the mixture is one of the sides."""
    return isinstance(params.share_p, torch.Tensor)


def _compare(inputs: Fields, params: Named) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The probability of each side, and log2 of its ratio to the mixture."""
    mixed = _compare_with_mixture(inputs, params)
    if not _is_scheduled(params):
        return mixed
    is_one_side = (params.share_p == 0) | (params.share_q == 0)
    return [
        (p.where(is_one_side, mixed[k][0]), ratio.where(is_one_side, mixed[k][1]))
        for k, (p, ratio) in enumerate(_compare_sides(inputs, params))
    ]


def _compare_sides(inputs: Fields, params: Named) -> list[tuple[torch.Tensor, torch.Tensor]]:
    max_p, sum_p, max_q, sum_q, *_ = fetch_fields(params.kl_logits_saved)
    below, log2_sums, sides = (inputs[0] - max_p, inputs[1] - max_q), (sum_p.log2(), sum_q.log2()), []
    for k in (0, 1):
        p = (below[k] * params.rate - log2_sums[k]).exp2()
        unmatched = (inputs[1 - k] == -math.inf) & (inputs[k] > MASKED)
        p = p.masked_fill(unmatched & (p == 0), torch.finfo(p.dtype).tiny)
        gap = (below[k] - below[1 - k]) * params.rate + (log2_sums[1 - k] - log2_sums[k])
        sides.append((p, gap.masked_fill(p == 0, 0)))
    return sides


def _compare_with_mixture(inputs: Fields, params: Named) -> list[tuple[torch.Tensor, torch.Tensor]]:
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
